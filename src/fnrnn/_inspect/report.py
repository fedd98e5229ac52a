"""Results that print as plain text in a terminal and as HTML in a notebook."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH = 100
_CELL_STYLE = "text-align: left; vertical-align: top"
_LISTING_STYLE = "max-height: 30em; overflow: auto; white-space: pre; font-size: 85%"


class Page(NamedTuple):
    """What a result shows, all of it plain text. Only HTML has the listings, folded."""

    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    note: str = ""
    listings: Mapping[str, str] = {}


class Report(ABC):
    """A result that describes itself with a `Page`."""

    @abstractmethod
    def _page(self) -> Page: ...

    def __repr__(self) -> str:
        page = self._page()
        table = Table(box=None, show_header=bool(page.header), padding=(0, 0, 0, 2))
        for heading in page.header or [""] * len(page.rows[0]):
            table.add_column(Text(heading), overflow="fold")
        for row in page.rows:
            table.add_row(*map(Text, row))
        text = io.StringIO()
        console = Console(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
        console.print(Text(page.title), table, Text(page.note))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()

    def _repr_html_(self) -> str:
        page = self._page()
        header = _html_row("th", page.header) if page.header else ""
        body = "".join(_html_row("td", row) for row in page.rows)
        note = f"<p>{escape(page.note)}</p>" if page.note else ""
        listings = "".join(
            f"<details><summary>{escape(name)} ({len(text.splitlines()):,} lines)</summary>"
            f'<pre style="{_LISTING_STYLE}">{escape(text)}</pre></details>'
            for name, text in page.listings.items()
        )
        table = f"<table><thead>{header}</thead><tbody>{body}</tbody></table>"
        return f"<div><p><b>{escape(page.title)}</b></p>{table}{note}{listings}</div>"


def quantity(value: float, unit: str, prefixes: Sequence[str] = ("", *"kMGTP")) -> str:
    """Three figures and a prefix. Each prefix is a thousand times the one before it."""
    power = 0
    while value >= 999.5 and power < len(prefixes) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g} {prefixes[power]}{unit}"


def _html_row(tag: str, cells: Sequence[Any]) -> str:
    inner = "".join(f'<{tag} style="{_CELL_STYLE}">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"
