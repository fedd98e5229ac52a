"""`fnrnn parity [FILE]`."""

import argparse
import json
import math
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from fnrnn._base.tables import printable
from fnrnn._cli.notices import warnings_as_notices
from fnrnn._cli.overrides import add_override_flags, read_overrides
from fnrnn._parity import ParityReport, surveys
from fnrnn._parity.report import number

Outcome = ParityReport | str  # The text says why a layer could not be checked.


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", help="any file that `fnrnn layers` reads (default: a grid of layers)"
    )
    parser.add_argument("--name", help="check only this layer; see `fnrnn layers FILE`")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")
    add_override_flags(parser)


def run(args: argparse.Namespace) -> int:
    overrides = read_overrides(args)
    if args.file is None and (overrides or args.name is not None):
        raise ValueError(f"--{next(iter(overrides), 'name').replace('_', '-')} needs a FILE.")
    with warnings_as_notices("parity"):
        if args.file is None:
            cases = surveys.grid_cases()
        else:
            cases = surveys.file_cases(args.file, args.name, overrides)
        errors = Console(stderr=True)
        steps = track(
            cases, "Checking", console=errors, transient=True, disable=not errors.is_terminal
        )
        results = [(case.name, _attempt(case, alone=len(cases) == 1)) for case in steps]
    if args.json:
        print(json.dumps([_as_json(*result) for result in results], indent=2, allow_nan=False))
    else:
        _print(results)
    return 0 if all(_passed(outcome) for _, outcome in results) else 1


def _attempt(case: surveys.Case, alone: bool) -> Outcome:
    try:
        return case.check()
    except ValueError as error:
        if alone:
            raise
        return str(error)


def _passed(outcome: Outcome) -> bool:
    return isinstance(outcome, ParityReport) and outcome.ok


def _as_json(name: str, outcome: Outcome) -> dict[str, object]:
    def finite(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return {key: None if value == math.inf else value for key, value in pairs}

    if isinstance(outcome, str):
        return {"name": name, "ok": False, "error": outcome}
    return {"name": name, **asdict(outcome, dict_factory=finite)}


def _print(results: list[tuple[str, Outcome]]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # so that a long name stays on one line for grep
    if len(results) == 1:
        console.print(results[0][1])
        return
    console.print(_table(results))
    console.print("Each line shows the tensor that comes nearest to its limit.", style="dim")
    for name, outcome in results:
        if not _passed(outcome):
            console.print(Text(f"\n{printable(name)}", style="bold"))
            console.print(Text(printable(outcome)) if isinstance(outcome, str) else outcome)
    passed = sum(_passed(outcome) for _, outcome in results)
    style = "bold green" if passed == len(results) else "bold red"
    console.print(Text(f"\n{passed} of {len(results)} match PyTorch.", style=style))


def _table(results: list[tuple[str, Outcome]]) -> Table:
    table = Table(
        Column("layer", overflow="fold"),
        Column("dtype", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in ("fnrnn", "PyTorch", "limit")),
        Column("result", no_wrap=True),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for name, outcome in results:
        if isinstance(outcome, str):
            table.add_row(Text(printable(name)), "", "", "", "", Text("not loaded", style="red"))
            continue
        worst = max(outcome.rows, key=lambda row: (row.error or 0) / (row.limit or 1))
        numbers = map(number, (worst.error, worst.torch_error, worst.limit))
        result = Text("ok", style="green") if outcome.ok else Text("failed", style="bold red")
        table.add_row(Text(printable(name)), outcome.dtype, *numbers, result)
    return table
