"""The hook through which `trace` and its relatives see the recurrent calls inside a model."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Watcher = Callable[[Any, Callable[..., Any], dict[str, Any]], Any]

WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def watched(module: Any, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`function(**arguments)`, which is the work of `module`, unless a watcher takes it over."""
    watcher = WATCHER.get()
    return function(**arguments) if watcher is None else watcher(module, function, arguments)
