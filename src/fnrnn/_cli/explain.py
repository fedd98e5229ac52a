"""`fnrnn explain [MODE | FILE]`."""

import argparse
import contextlib
import os
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._cells import CELLS
from fnrnn._checkpoint.loading import load_layer
from fnrnn._cli.notices import warnings_as_notices
from fnrnn._cli.overrides import add_override_flags, read_overrides
from fnrnn._inspect.explanation import PLATFORMS, explain
from fnrnn._nnx import GRU, LSTM, RNN, Recurrent
from fnrnn._nnx.layers import Stack

_SIZES = {
    "--steps": ("T", 128),
    "--batch": ("B", 32),
    "--input-size": ("I", 128),
    "--hidden-size": ("H", 256),
    "--num-layers": ("L", 1),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "mode",
        nargs="?",
        default="gru",
        metavar="MODE|FILE",
        help=f"{', '.join(CELLS)}, or any file that `fnrnn layers` reads (default: gru)",
    )
    parser.add_argument("--name", help="the file's layer, if there are several")
    for flag, (letter, size) in _SIZES.items():
        parser.add_argument(flag, type=int, metavar=letter, help=f"default: {size}")
    parser.add_argument(
        "--bidirectional", action="store_true", default=None, help="run both directions"
    )
    parser.add_argument("--proj-size", type=int, metavar="P", help="for an LSTM")
    parser.add_argument("--checkpoint-every", type=int, metavar="K", help="keep every K-th state")
    dtypes = ("float32", "bfloat16", "float16", "float64")
    parser.add_argument("--dtype", choices=dtypes, help="default: float32, or the file's")
    parser.add_argument(
        "--implementation", default="auto", choices=IMPLEMENTATIONS, help="default: auto"
    )
    parser.add_argument("--platform", choices=PLATFORMS, help="default: this machine's")
    parser.add_argument(
        "--show",
        choices=("jaxpr", "stablehlo", "hlo"),
        help="print this listing instead of the summary",
    )
    parser.add_argument("--training", action="store_true", help="list training, not inference")
    add_override_flags(parser)


def run(args: argparse.Namespace) -> int:
    if args.training and not args.show:
        raise ValueError("--training chooses a listing, so it needs --show.")
    of_layer = ("input_size", "hidden_size", "num_layers", "proj_size", "bidirectional")
    given = {key: vars(args)[key] for key in of_layer if vars(args)[key] is not None}
    for flag, (_, size) in _SIZES.items():
        key = flag[2:].replace("-", "_")
        vars(args)[key] = size if vars(args)[key] is None else vars(args)[key]
    sizes = (checks.integer("--steps", args.steps), checks.integer("--batch", args.batch))
    options = {"checkpoint_every": args.checkpoint_every, "implementation": args.implementation}
    options |= {"param_dtype": jnp.dtype(args.dtype)} if args.dtype else {}
    with jax.enable_x64(True) if args.dtype == "float64" else contextlib.nullcontext():
        layer, width = (
            _built(args, options) if args.mode in CELLS else _loaded(args, given | options)
        )
        dtype = jax.tree.leaves(nnx.state(layer, nnx.Param))[0].dtype
        x = jax.ShapeDtypeStruct((*sizes[:: -1 if layer.batch_first else 1], width), dtype)
        explanation = explain(layer, x, platform=args.platform)
    if not args.show:
        print(explanation)
        return 0
    listing = getattr(explanation.training if args.training else explanation.inference, args.show)
    if listing is None:
        raise ValueError(
            f"optimised HLO needs a {explanation.platform} device, and this machine has none. "
            "Try --show stablehlo."
        )
    print(listing)
    return 0


def _built(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Stack | Recurrent, int]:
    """A layer of that mode, and the width of its input."""
    if flags := list(read_overrides(args)) if args.name is None else ["name"]:
        raise ValueError(f"--{flags[0].replace('_', '-')} needs a FILE.")
    if args.proj_size and args.mode != "lstm":
        raise ValueError(f"--proj-size is for lstm only, but the mode is {args.mode}.")
    kind, settings = {
        "gru": (GRU, {}),
        "lstm": (LSTM, {"proj_size": args.proj_size or 0}),
    }.get(args.mode, (RNN, {"nonlinearity": args.mode.removeprefix("rnn_")}))
    sizes = (args.input_size, args.hidden_size, args.num_layers)
    settings |= {"bidirectional": bool(args.bidirectional), "rngs": nnx.Rngs(0)}
    return kind(*sizes, **settings, **options), args.input_size


def _loaded(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Stack | Recurrent, int]:
    """The same from a file. A cell is run over a sequence."""
    if not os.path.exists(args.mode):
        raise ValueError(f"{args.mode!r} is no file, and none of the modes {', '.join(CELLS)}.")
    steps = options.pop("checkpoint_every")
    with warnings_as_notices("explain"):
        keywords = options | read_overrides(args)
        layer, info, _ = load_layer(args.mode, args.name, keywords, any_layout=True)
    if not isinstance(layer, Stack | Recurrent):
        layer = Recurrent(layer, implementation=args.implementation)
    layer.checkpoint_every = steps
    return layer, info.input_size
