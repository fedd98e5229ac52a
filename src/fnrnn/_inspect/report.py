"""Results that print as plain text in a terminal and as HTML in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from rich.console import Group
from rich.text import Text

from fnrnn._base.tables import Grid, as_text, printable

_WIDTH = 100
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
        table = Grid(page.rows, page.header).for_terminal(box=None, padding=(0, 0, 0, 2))
        return as_text(Group(Text(printable(page.title)), table, Text(page.note)), _WIDTH)

    def _repr_html_(self) -> str:
        page = self._page()
        note = f"<p>{escape(page.note)}</p>" if page.note else ""
        listings = "".join(
            f"<details><summary>{escape(name)} ({len(text.splitlines()):,} lines)</summary>"
            f'<pre style="{_LISTING_STYLE}">{escape(text)}</pre></details>'
            for name, text in page.listings.items()
        )
        table = Grid(page.rows, page.header).html()
        return f"<div><p><b>{escape(page.title)}</b></p>{table}{note}{listings}</div>"


def quantity(value: float, unit: str, prefixes: Sequence[str] = ("", *"kMGTP")) -> str:
    """Three figures and a prefix. Each prefix is a thousand times the one before it."""
    power = 0
    while value >= 999.5 and power < len(prefixes) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g} {prefixes[power]}{unit}"
