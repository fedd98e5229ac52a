"""`fnrnn convert IN OUT`."""

import argparse
import os

import jax

from fnrnn._checkpoint import layers, save, variants
from fnrnn._checkpoint.loading import Loaded, load_layer
from fnrnn._cli.notices import warnings_as_notices
from fnrnn._cli.overrides import add_override_flags, read_overrides
from fnrnn._nnx.recurrent import Recurrent

_LEADING = ("kind", "input_size", "hidden_size")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="any file that `fnrnn layers` reads")
    parser.add_argument(
        "output", metavar="OUT", help="a .safetensors, .pt, .pth or .onnx file to write"
    )
    parser.add_argument("--name", help="the layer, if there are several; see `fnrnn layers IN`")
    add_override_flags(parser)


def run(args: argparse.Namespace) -> int:
    if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
        raise ValueError("IN and OUT are the same file, whose other contents would be lost.")
    with warnings_as_notices("convert"), jax.enable_x64(True):  # so that float64 stays float64
        loaded = load_layer(args.input, args.name, read_overrides(args))
        save(layer := loaded.layer, args.output)
    print(f"Wrote {_describe(loaded)} to {args.output}.")
    if loaded.assumed:
        values = " and ".join(f"{key}={getattr(layer, key)!r}" for key in loaded.assumed)
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in loaded.assumed)
        print(f"Assumed {values}, which {args.input} does not record. See {flags}.")
    return 0


def _describe(loaded: Loaded) -> str:
    layer, info, _ = loaded
    sizes = f"{info.input_size}, {info.hidden_size}"
    if isinstance(layer, Recurrent):
        options = (
            f"bias={info.bias}, batch_first={layer.batch_first}, bidirectional={info.bidirectional}"
        )
        return f"Recurrent({sizes}, {options}), {variants.describe(layer)},"
    config = layers.config_of(layer)
    shown = (f"{key}={value!r}" for key, value in config.items() if key not in _LEADING)
    return f"{info.kind}({', '.join([sizes, *shown])})"
