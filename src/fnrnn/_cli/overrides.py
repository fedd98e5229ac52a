"""Flags for what a checkpoint may not record, shared by the commands that load a layer."""

import argparse
from typing import Any

from fnrnn._checkpoint.formats.keras import layers as keras_layers


def add_override_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each keyword of `fnrnn.load` that changes the numbers."""
    flag = argparse.BooleanOptionalAction
    parser.add_argument(
        "--strict", action=flag, help="whether to refuse a module that holds more than the layer"
    )
    group = parser.add_argument_group("what a state dict does not record")
    group.add_argument("--nonlinearity", choices=("tanh", "relu"), help="needed by a plain RNN")
    group.add_argument(
        "--batch-first", action=flag, help="whether the batch is the input's first axis"
    )
    group.add_argument("--dropout", type=float, metavar="P", help="(default: as recorded, or 0)")
    group = parser.add_argument_group("what Keras's weights alone do not record")
    group.add_argument("--activation", metavar="NAME", help="needed; Keras's default is tanh")
    group.add_argument("--recurrent-activation", metavar="NAME", help="(default: Keras's)")
    group.add_argument("--reset-after", action=flag, help="for a GRU with no bias")
    group.add_argument("--go-backwards", action=flag, help="(default: no)")
    group.add_argument("--merge-mode", choices=("concat", "sum", "mul", "ave"))
    group.add_argument("--keras-version", metavar="N.N", help="needed by hard_sigmoid")


def read_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as keywords for `fnrnn.load`."""
    keys = ("nonlinearity", "batch_first", "dropout", *keras_layers.KEYWORDS, "strict")
    return {key: getattr(args, key) for key in keys if getattr(args, key) is not None}
