"""The hook through which `trace` and its relatives see the recurrent calls inside a model."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from fnrnn._base.types import PyTree

Watcher = Callable[[Any, Callable[..., Any], dict[str, Any]], Any]

WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def watched(module: object, function: Callable[..., PyTree], arguments: dict[str, Any]) -> PyTree:
    """`function(**arguments)`, which is the work of `module`, unless a watcher takes it over."""
    watcher = WATCHER.get()
    return function(**arguments) if watcher is None else watcher(module, function, arguments)
