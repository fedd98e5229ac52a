"""The `fnrnn` command.

The command line goes into `main`, and an exit status comes out. Each subcommand is a module with
`configure(parser)` and `run(args)`, which is imported only when it is asked for.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "demo": "train a small byte-level language model",
    "info": "print versions, devices and the state of the CPU kernel",
    "parity": "compare fnrnn's numbers with PyTorch's",
    "layers": "list the recurrent layers in a checkpoint",
    "convert": "write one layer of a checkpoint in another format",
    "explain": "follow one call from Python to the machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. A user's mistake prints one line."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="fnrnn", description="PyTorch's recurrent layers in JAX.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            command = import_module(f"fnrnn._cli.{name}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError, ImportError) as error:
        print(f"fnrnn {args.command}: {_describe(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
