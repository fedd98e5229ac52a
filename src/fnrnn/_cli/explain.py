"""`fnrnn explain MODE`."""

import argparse
import contextlib

import jax
import jax.numpy as jnp
from flax import nnx

from fnrnn import _checks
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._cells import CELLS
from fnrnn._inspect.explanation import PLATFORMS, explain
from fnrnn._nnx import GRU, LSTM, RNN

_SIZES = {
    "--steps": ("T", 128),
    "--batch": ("B", 32),
    "--input-size": ("I", 128),
    "--hidden-size": ("H", 256),
    "--num-layers": ("L", 1),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mode", nargs="?", default="gru", choices=CELLS, help="default: gru")
    for flag, (letter, size) in _SIZES.items():
        parser.add_argument(flag, type=int, default=size, metavar=letter, help=f"default: {size}")
    parser.add_argument("--bidirectional", action="store_true", help="run both directions")
    parser.add_argument("--proj-size", type=int, default=0, metavar="P", help="for an LSTM")
    parser.add_argument("--checkpoint-every", type=int, metavar="K", help="keep every K-th state")
    dtypes = ("float32", "bfloat16", "float16", "float64")
    parser.add_argument("--dtype", default="float32", choices=dtypes, help="default: float32")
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


def run(args: argparse.Namespace) -> int:
    if args.training and not args.show:
        raise ValueError("--training chooses a listing, so it needs --show.")
    if args.proj_size and args.mode != "lstm":
        raise ValueError(f"--proj-size is for lstm only, but the mode is {args.mode}.")
    sizes = (_checks.integer("--steps", args.steps), _checks.integer("--batch", args.batch))
    with jax.enable_x64(True) if args.dtype == "float64" else contextlib.nullcontext():
        layer = _layer(args)
        x = jax.ShapeDtypeStruct((*sizes, args.input_size), jnp.dtype(args.dtype))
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


def _layer(args: argparse.Namespace) -> nnx.Module:
    kind, options = {
        "gru": (GRU, {}),
        "lstm": (LSTM, {"proj_size": args.proj_size}),
    }.get(args.mode, (RNN, {"nonlinearity": args.mode.removeprefix("rnn_")}))
    return kind(
        args.input_size,
        args.hidden_size,
        args.num_layers,
        bidirectional=args.bidirectional,
        rngs=nnx.Rngs(0),
        param_dtype=jnp.dtype(args.dtype),
        checkpoint_every=args.checkpoint_every,
        implementation=args.implementation,
        **options,
    )
