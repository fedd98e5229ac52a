"""The result of `check_parity`, and its table in a terminal and in Jupyter."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from rich import box
from rich.console import Group
from rich.text import Text

from fnrnn._base.tables import COLOURS, Grid, Tone, as_text, printable

Status = Literal["ok", "differs", "unclear", "skipped"]

MOST_NAMED = 3
_HEADINGS = ("tensor", "port", "PyTorch", "limit", "result")
_TONES: dict[str, Tone] = {
    "ok": "good",
    "differs": "bad",
    "unclear": "doubtful",
    "skipped": "doubtful",
}


@dataclass(frozen=True)
class Row:
    """One compared tensor.

    `error` is the port's largest distance from PyTorch in float64, and `torch_error` is PyTorch's
    own in the working dtype. They and `limit` are fractions of the tensor's largest value, and are
    None where nothing was measured. Where only a smaller part differs, they are that part's.
    """

    name: str
    status: Status
    error: float | None = None
    torch_error: float | None = None
    limit: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Divergence:
    """The first place at which the two models part.

    `submodule` is PyTorch's dotted name, and "" for the model itself. `where` says whether the
    difference is already in its "input", appears in its "output", or is only in its "gradient" or
    "weights". `layer`, `reverse` and `step` are None where they do not apply.
    """

    submodule: str
    where: Literal["input", "output", "gradient", "weights"]
    layer: int | None = None
    reverse: bool | None = None
    step: int | None = None

    def __str__(self) -> str:
        parts = [f"the {self.where} of {self.submodule or 'the model'}"]
        if self.layer is not None:
            parts += [f"layer {self.layer}", "reverse" if self.reverse else "forward"]
        if self.step is not None:
            parts.append(f"step {self.step}")
        return ", ".join(parts)


@dataclass(frozen=True, repr=False)
class ParityReport:
    """What `check_parity` found. Print it, or leave it as the last value of a notebook cell.

    Attributes:
        ok: Whether no row differs, no output was skipped, and at least one could be judged.
        rows: One for each output and gradient, and for each weight that differs.
        dtype: The working dtype: the coarsest that either model computes in.
        divergence: On failure, where the models first part.
        causes: On failure, the causes that were recognised, most likely first.
        warnings: Sentences on what differs, but not in these numbers, such as a dropout rate.
    """

    ok: bool
    rows: tuple[Row, ...]
    dtype: str
    divergence: Divergence | None = None
    causes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def assert_ok(self) -> None:
        """Raise `AssertionError` with the whole report, unless `ok`."""
        if not self.ok:
            raise AssertionError(f"\n{self}")

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return as_text(self.__rich__(), width=10_000)

    def __rich__(self) -> Group:
        table = self._grid().for_terminal(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        verdict, *details = map(Text, verdict_lines(self))
        verdict.stylize("bold green" if self.ok else "bold red")
        return Group(table, Text(self._legend(), style="dim"), verdict, *details)

    def _repr_html_(self) -> str:
        verdict, *details = map(escape, verdict_lines(self))
        return (
            f'<div><p><b style="color:{COLOURS["good" if self.ok else "bad"]}">{verdict}</b>'
            f"{''.join(f'<br>{detail}' for detail in details)}</p>"
            f"{self._grid().html()}<p><small>{escape(self._legend())}</small></p></div>"
        )

    def _grid(self) -> Grid:
        tones: list[Tone] = [_TONES[row.status] for row in self.rows]
        return Grid(list(map(_cells, self.rows)), _HEADINGS, numeric=(1, 2, 3), tones=tones)

    def _legend(self) -> str:
        return (
            f"Errors in {self.dtype} against PyTorch in float64, over each tensor's largest value."
        )


def verdict_lines(report: ParityReport) -> list[str]:
    """The verdict, then on failure the place and the causes, and last the warnings."""
    count = {status: sum(row.status == status for row in report.rows) for status in _TONES}
    judged = count["ok"] + count["differs"]
    if count["differs"]:
        verdict = f"Parity fails for {count['differs']} of {judged} tensors."
    elif report.ok:
        verdict = f"Parity holds for {judged} of {judged} tensors."
    elif report.causes:
        verdict = "Parity is unproven."
    else:
        verdict = "Parity is unproven: no output could be judged. Try a shorter, finite input."
    if unjudged := len(report.rows) - judged:
        verdict += f" {unjudged} more could not be compared."
    place = [f"First divergence: {report.divergence}."] if report.divergence else []
    causes = [f"Likely cause: {cause}" for cause in report.causes]
    warnings = [f"Warning: {warning}" for warning in report.warnings]
    return list(map(printable, [verdict, *place, *causes, *warnings]))


def listed(names: Sequence[str]) -> str:
    """The first few names, for a sentence."""
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def number(error: float | None) -> str:
    """An error as the tables show it."""
    return "" if error is None else "0" if error == 0 else f"{error:.1e}"


def _cells(row: Row) -> tuple[str, ...]:
    result = f"{row.status}: {row.note}" if row.note else row.status
    return row.name, number(row.error), number(row.torch_error), number(row.limit), result
