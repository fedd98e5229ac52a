"""Running a copy of a whole model, NNX or bound Linen, while its recurrent calls are watched."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import jax
from flax import linen, nnx

from fnrnn import _linen_recurrent, _nnx, _recurrent
from fnrnn._checks import is_float
from fnrnn._nnx.base import Weighted
from fnrnn._nnx.recurrent import split_cells
from fnrnn._ops.watching import WATCHER
from fnrnn._recurrent import Cells, Variables


class Watcher(Protocol):
    def __call__(self, module: Any, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Take over the work of one of fnrnn's modules."""

    def wants(self, path: str, module: Any) -> bool:
        """Whether another module is to be taken for a cell."""
        ...

    def step(self, path: str, cell: Any, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """Take over its call, which `run` makes."""


def check(tool: str, model: Any) -> None:
    if isinstance(model, linen.Module) and model.scope is None:
        raise TypeError(f"{tool} needs a Linen module's variables: pass module.bind(variables).")
    is_cell = _recurrent.is_ours(model) or isinstance(model, nnx.RNNCellBase | linen.RNNCellBase)
    if is_cell or not isinstance(model, nnx.Module | linen.Module):
        advice = " Wrap a cell in fnrnn.Recurrent." * is_cell
        raise TypeError(
            "layer must be an NNX or bound Linen module: a recurrent layer, or a model that holds "
            f"one or a cell, but got {type(model).__module__}.{type(model).__name__}.{advice}"
        )


def parameters(model: Any) -> dict[str, Any]:
    """What a model trains, by dotted name."""
    if isinstance(model, linen.Module):
        pairs = jax.tree.leaves_with_path(model.variables.get("params", {}))
        named = {jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in pairs}
    else:
        pairs = nnx.to_flat_state(nnx.state(model, nnx.Param))
        named = {_dotted(path): variable.get_value() for path, variable in pairs}
    return {name: value for name, value in named.items() if is_float(value)}


def path_of(module: Any) -> str | None:
    """Its place in the model that is running, or None if it is no part of that."""
    if isinstance(module, linen.Module):
        return _dotted(module.path)
    return getattr(type(module), "_watched_path", None)


def split(cell: Any) -> tuple[Cells, Variables]:
    own = _linen_recurrent.split_cells if isinstance(cell, linen.Module) else split_cells
    return own([cell])


def run(
    model: Any,
    watcher: Watcher,
    args: Any,
    kwargs: Any,
    params: dict[str, Any] | None = None,
    method: Callable[..., Any] | None = None,
) -> Any:
    """Call a copy of the model or its `method`, with other values for some of its `parameters`."""
    with ExitStack() as stack:
        if isinstance(model, linen.Module):
            model = _rebound(model, params or {})
            stack.enter_context(linen.intercept_methods(_intercept))
            # Linen's `jit` would reuse a program with no watcher, and keep one that has it.
            stack.enter_context(jax.disable_jit())
        else:
            model, args, kwargs = _copy(model, args, kwargs, params or {})
            _mark(model, watcher)
        stack.enter_context(watching(watcher))
        return (method or type(model).__call__)(model, *args, **kwargs)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)


def _copy(model: Any, args: Any, kwargs: Any, params: dict[str, Any]) -> tuple[Any, Any, Any]:
    """An argument such as `rngs` must not advance either."""
    given = dict(enumerate(args)) | kwargs
    stateful = {str(key): value for key, value in given.items() if isinstance(value, nnx.Pytree)}
    model, stateful = nnx.clone((model, stateful))
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param) and _dotted(path) in params:
            variable.set_raw_value(params[_dotted(path)])
    args = [stateful.get(str(index), value) for index, value in enumerate(args)]
    return model, args, {key: stateful.get(key, value) for key, value in kwargs.items()}


def _mark(model: nnx.Module, watcher: Watcher) -> None:
    """Give each recurrent module a class of its own.

    Its path then survives Flax's transforms, and none of them reuses a compiled program.
    """
    modules = list(nnx.iter_modules(model))
    inside = [path for path, module in modules if isinstance(module, _nnx.Recurrent)]
    for path, module in modules:
        if any(path[: len(own)] == own != path for own in inside):
            continue
        members: dict[str, Any] = {"_watched_path": _dotted(path)}
        if not isinstance(module, Weighted | _nnx.Recurrent):
            if not (path and callable(module) and watcher.wants(_dotted(path), module)):
                continue
            members["__call__"] = _watched_call(type(module))
        object.__setattr__(
            module, "__class__", type(type(module).__name__, (type(module),), members)
        )


def _watched_call(original: type) -> Callable[..., Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _step(self, lambda: original.__call__(self, *args, **kwargs), args, kwargs)

    __call__.__wrapped__ = original.__call__  # pyright: ignore[reportFunctionMemberAccess]
    return __call__


def _intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, watcher = context.module, WATCHER.get()
    is_call = watcher and context.method_name == "__call__" and module.scope and module.path
    if is_call and not _recurrent.is_ours(module) and watcher.wants(path_of(module), module):  # pyright: ignore
        return _step(module, lambda: proceed(*args, **kwargs), args, kwargs)
    return proceed(*args, **kwargs)


def _step(cell: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    watcher: Any = WATCHER.get()
    return (
        run()
        if watcher is None
        else watcher.step(path_of(cell), cell, run, (*args, *kwargs.values()))
    )


def _rebound(model: linen.Module, params: dict[str, Any]) -> linen.Module:
    scope: Any = model.scope
    unbound, variables = model.unbind()

    def replaced(path: Any, value: Any) -> Any:
        return params.get(jax.tree_util.keystr(path, simple=True, separator="."), value)

    own = jax.tree.map_with_path(replaced, variables.get("params", {}))
    rngs = {name: rng.as_jax_rng() for name, rng in scope.rngs.items()}
    return unbound.bind({**variables, "params": own}, rngs=rngs, mutable=scope.mutable)


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))
