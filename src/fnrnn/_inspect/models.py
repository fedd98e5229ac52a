"""Running a copy of a whole model, NNX or bound Linen, while its recurrent calls are watched."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import jax
from flax import linen, nnx
from jax import Array
from jax.tree_util import KeyPath

from fnrnn import _nnx
from fnrnn._base.checks import is_float
from fnrnn._base.types import PyTree
from fnrnn._linen.recurrent import split_cells as split_linen_cells
from fnrnn._models.interception import intercept
from fnrnn._modules.any_cell import AnyCell, Cells, Variables, is_ours
from fnrnn._nnx.base import Weighted
from fnrnn._nnx.recurrent import split_cells
from fnrnn._ops.watching import WATCHER

FlaxModule = nnx.Module | linen.Module


class Watcher(Protocol):
    def __call__(
        self, module: FlaxModule, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> PyTree:
        """Take over the work of one of fnrnn's modules."""

    def wants(self, path: str, module: FlaxModule) -> bool:
        """Whether another module is to be taken for a cell."""
        ...

    def step(
        self, path: str, cell: AnyCell, run: Callable[[], PyTree], args: tuple[PyTree, ...]
    ) -> PyTree:
        """Take over its call, which `run` makes."""


def check(tool: str, model: object) -> None:
    if isinstance(model, linen.Module) and model.scope is None:
        raise TypeError(f"{tool} needs a Linen module's variables: pass module.bind(variables).")
    is_cell = is_ours(model) or isinstance(model, nnx.RNNCellBase | linen.RNNCellBase)
    if is_cell or not isinstance(model, nnx.Module | linen.Module):
        advice = " Wrap a cell in fnrnn.Recurrent." if is_cell else ""
        raise TypeError(
            "layer must be an NNX or bound Linen module: a recurrent layer, or a model that holds "
            f"one or a cell, but got {type(model).__module__}.{type(model).__name__}.{advice}"
        )


def parameters(model: FlaxModule) -> dict[str, Array]:
    """What a model trains, by dotted name."""
    if isinstance(model, linen.Module):
        pairs = jax.tree.leaves_with_path(model.variables.get("params", {}))
        named = {jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in pairs}
    else:
        pairs = nnx.to_flat_state(nnx.state(model, nnx.Param))
        named = {_dotted(path): variable.get_value() for path, variable in pairs}
    return {name: value for name, value in named.items() if is_float(value)}


def path_of(module: FlaxModule) -> str | None:
    """Its place in the model that is running, or None if it is no part of that."""
    if isinstance(module, linen.Module):
        return _dotted(module.path)
    return getattr(type(module), "_watched_path", None)


def split(cell: AnyCell) -> tuple[Cells, Variables]:
    split_of_library = split_linen_cells if isinstance(cell, linen.Module) else split_cells
    return split_of_library([cell])


def run(
    model: FlaxModule,
    watcher: Watcher,
    args: Sequence[PyTree],
    kwargs: dict[str, PyTree],
    params: dict[str, Array] | None = None,
    method: Callable[..., PyTree] | None = None,
) -> PyTree:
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
        call: Callable[..., PyTree] = method or type(model).__call__
        return call(model, *args, **kwargs)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)


def _copy(
    model: nnx.Module, args: Sequence[PyTree], kwargs: dict[str, PyTree], params: dict[str, Array]
) -> tuple[nnx.Module, list[PyTree], dict[str, PyTree]]:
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
    """Tell each recurrent module its path, and take over the calls of a user's cells."""
    modules = list(nnx.iter_modules(model))
    inside = [path for path, module in modules if isinstance(module, _nnx.Recurrent)]
    for path, module in modules:
        if any(path[: len(outer)] == outer != path for outer in inside):
            continue
        if isinstance(module, Weighted | _nnx.Recurrent):
            intercept(module, None, _watched_path=_dotted(path))
        elif path and callable(module) and watcher.wants(_dotted(path), module):
            intercept(module, _step, _watched_path=_dotted(path))


def _intercept(
    proceed: Callable[..., Any],
    args: tuple[PyTree, ...],
    kwargs: dict[str, PyTree],
    context: linen.module.InterceptorContext,
) -> PyTree:
    module, watcher = context.module, WATCHER.get()
    is_call = watcher and context.method_name == "__call__" and module.scope and module.path
    if is_call and not is_ours(module) and watcher.wants(path_of(module), module):  # pyright: ignore
        return _step(module, proceed, args, kwargs)
    return proceed(*args, **kwargs)


def _step(
    cell: AnyCell, proceed: Callable[..., PyTree], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> PyTree:
    watcher: Any = WATCHER.get()
    run = partial(proceed, *args, **kwargs)
    if watcher is None:
        return run()
    return watcher.step(path_of(cell), cell, run, (*args, *kwargs.values()))


def _rebound(model: linen.Module, params: dict[str, Array]) -> linen.Module:
    scope: Any = model.scope
    unbound, variables = model.unbind()

    def replaced(path: KeyPath, value: PyTree) -> PyTree:
        return params.get(jax.tree_util.keystr(path, simple=True, separator="."), value)

    updated = jax.tree.map_with_path(replaced, variables.get("params", {}))
    rngs = {name: rng.as_jax_rng() for name, rng in scope.rngs.items()}
    return unbound.bind({**variables, "params": updated}, rngs=rngs, mutable=scope.mutable)


def _dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))
