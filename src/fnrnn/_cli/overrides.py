"""Flags for what a checkpoint may not record, shared by the commands that load a layer."""

import argparse
from typing import Any


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--nonlinearity`, `--batch-first` and `--dropout`."""
    group = parser.add_argument_group("what a state dict does not record")
    group.add_argument("--nonlinearity", choices=("tanh", "relu"), help="needed by a plain RNN")
    group.add_argument(
        "--batch-first",
        action=argparse.BooleanOptionalAction,
        help="whether the batch is the input's first axis (default: as recorded, or no)",
    )
    group.add_argument("--dropout", type=float, metavar="P", help="(default: as recorded, or 0)")


def read_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for `fnrnn.load`."""
    values = {key: getattr(args, key) for key in ("nonlinearity", "batch_first", "dropout")}
    return {key: value for key, value in values.items() if value is not None}
