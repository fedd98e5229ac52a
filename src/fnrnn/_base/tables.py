"""Tables of plain text, for a terminal and for a notebook. No text is ever read as markup."""

from collections.abc import Sequence
from html import escape
from typing import Any, Literal, NamedTuple

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

Tone = Literal["good", "bad", "doubtful"]

_STYLES = {"good": "green", "bad": "bold red", "doubtful": "yellow", None: ""}
# Mid tones, which can be read on light and dark notebooks.
COLOURS = {"good": "#2e9e5b", "bad": "#e5484d", "doubtful": "#c78100", None: "inherit"}


class Grid(NamedTuple):
    """A table. `numeric` columns are set flush right, and `tones` colour each row's last cell."""

    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    numeric: Sequence[int] = ()
    tones: Sequence[Tone] = ()

    def for_terminal(self, **style: Any) -> Table:
        """`style` is for rich's `Table`."""
        table = Table(show_header=bool(self.header), **style)
        for index, heading in enumerate(self.header or [""] * len(self.rows[0])):
            is_numeric = index in self.numeric
            justify = "right" if is_numeric else "left"
            table.add_column(Text(heading), justify=justify, no_wrap=is_numeric, overflow="fold")
        for (*cells, last), tone in self._toned_rows():
            table.add_row(*map(Text, cells), Text(last, _STYLES[tone]))
        return table

    def html(self) -> str:
        header = self._html_row("th", self.header, None) if self.header else ""
        body = "".join(self._html_row("td", row, tone) for row, tone in self._toned_rows())
        return f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"

    def _toned_rows(self) -> list[tuple[Sequence[str], Tone | None]]:
        rows = [list(map(printable, row)) for row in self.rows]
        return list(zip(rows, self.tones or [None] * len(rows), strict=True))

    def _html_row(self, tag: str, cells: Sequence[str], tone: Tone | None) -> str:
        def element(index: int, text: str) -> str:
            side = "right" if index in self.numeric else "left"
            colour = f"; color: {COLOURS[tone]}" if tone and index == len(cells) - 1 else ""
            style = f"text-align: {side}; vertical-align: top{colour}"
            return f'<{tag} style="{style}">{escape(text)}</{tag}>'

        return f"<tr>{''.join(element(index, text) for index, text in enumerate(cells))}</tr>"


def printable(text: str) -> str:
    """Text from a file, with control characters spelled out so that a terminal ignores them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_text(content: RenderableType, width: int) -> str:
    """What a terminal of that width shows, without colours or trailing spaces."""
    segments = Console(width=width, force_jupyter=False).render(content)
    lines = "".join(segment.text for segment in segments).splitlines()
    return "\n".join(line.rstrip() for line in lines).rstrip()
