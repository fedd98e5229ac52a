"""`fnrnn layers FILE`."""

import argparse
import json
import math
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fnrnn._base.tables import printable
from fnrnn._checkpoint import LayerInfo, list_layers
from fnrnn._checkpoint.contents import weight_shapes
from fnrnn._cli.notices import warnings_as_notices


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a PyTorch, safetensors, NumPy, ONNX or Keras file")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")


def run(args: argparse.Namespace) -> int:
    with warnings_as_notices("layers"):
        infos = list_layers(args.file)
    if args.json:
        print(json.dumps([asdict(info) for info in infos], indent=2))
    elif infos:
        console = Console()
        if not console.is_terminal:
            console.width = 10_000  # so that a long name stays on one line for grep
        console.print(_table(infos))
    else:
        print(f"{args.file} has no recurrent layer that fnrnn can read.")
    return 0


def _table(infos: list[LayerInfo]) -> Table:
    numbers = ("input", "hidden", "layers", "parameters")
    table = Table(
        Column("name", overflow="fold"),
        Column("kind", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        "options",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for info in infos:
        applies = {
            "bidirectional": info.bidirectional,
            "no bias": not info.bias,
            f"proj_size={info.proj_size}": info.proj_size > 0,
        }
        options = [option for option in applies if applies[option]]
        count = sum(map(math.prod, weight_shapes(info).values()))
        sizes = (info.input_size, info.hidden_size, info.num_layers)
        name = Text(printable(info.name) or '""')
        table.add_row(name, info.kind, *map(str, sizes), f"{count:,}", ", ".join(options))
    return table
