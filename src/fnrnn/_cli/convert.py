"""`fnrnn convert IN OUT`."""

import argparse
import os
from pathlib import Path

import jax

from fnrnn._checkpoint import load, save
from fnrnn._cli.notices import warnings_as_notices
from fnrnn._cli.overrides import add_override_flags, read_overrides


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="any file that `fnrnn layers` reads")
    parser.add_argument("output", metavar="OUT", help="a .safetensors, .pt or .onnx file to write")
    parser.add_argument("--name", help="the layer, if there are several; see `fnrnn layers IN`")
    add_override_flags(parser)


def run(args: argparse.Namespace) -> int:
    if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
        raise ValueError("IN and OUT are the same file, whose other contents would be lost.")
    with warnings_as_notices("convert"), jax.enable_x64(True):  # so that float64 stays float64
        layer = load(args.input, args.name, **read_overrides(args))
        save(layer, args.output)
    kind = type(layer).__name__
    print(f"Wrote {kind}({layer.input_size}, {layer.hidden_size}) to {args.output}.")
    if Path(args.output).suffix.lower() == ".pt":
        defaults = {"nonlinearity": None, "batch_first": False, "dropout": 0.0}
        values = {key: getattr(layer, key, default) for key, default in defaults.items()}
        if lost := [f"{key}={value!r}" for key, value in values.items() if value != defaults[key]]:
            print(f"A state dict does not record {', '.join(lost)}: give that when you load it.")
    return 0
