"""Docstrings whose arguments are described once, for all the public names that take them.

Each name still shows the whole text to `help`, and to `fnrnn.LSTM?` in a notebook.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import TypeVar

from fnrnn._base.signatures import constructor

_Public = TypeVar("_Public", bound=Callable[..., object])
_WIDTH = 96
_ADDED_BY_LINEN = ("parent", "name")


def with_arguments(
    meanings: Mapping[str, str], before: str = "", after: str = ""
) -> Callable[[_Public], _Public]:
    """A decorator that puts the `meanings` of the arguments in a docstring, before its example.

    It takes a function or a class. `before` and `after` are paragraphs to put around the list.
    """

    def decorate(public: _Public) -> _Public:
        names = [name for name in _signature(public).parameters if name not in _ADDED_BY_LINEN]
        entries = [
            textwrap.fill(
                f"{name}: {meanings[name]}",
                _WIDTH,
                initial_indent=4 * " ",
                subsequent_indent=8 * " ",
            )
            for name in names
        ]
        text, marker, example = inspect.cleandoc(public.__doc__ or "").partition("\n\n>>>")
        paragraphs = [
            text,
            inspect.cleandoc(before),
            "\n".join(["Args:", *entries]),
            inspect.cleandoc(after),
        ]
        public.__doc__ = "\n\n".join(filter(None, paragraphs)) + marker + example
        return public

    return decorate


def _signature(public: Callable[..., object]) -> inspect.Signature:
    return constructor(public) if isinstance(public, type) else inspect.signature(public)
