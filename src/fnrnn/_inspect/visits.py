"""Every recurrent call that one run of a model makes, and on request its gradient."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fnrnn import _ops
from fnrnn._backends.loop import running
from fnrnn._base.types import PyTree
from fnrnn._inspect import models, taps
from fnrnn._inspect.call import StackCall
from fnrnn._inspect.cell_calls import RecurrentCall, StepArrays, StepCall
from fnrnn._inspect.models import FlaxModule
from fnrnn._inspect.observed import Observed, check_concrete
from fnrnn._linen.layers import LinenStack
from fnrnn._linen.recurrent import Recurrent as LinenRecurrent
from fnrnn._modules import recurrent
from fnrnn._modules.any_cell import AnyCell, feature_axes
from fnrnn._nnx import Recurrent
from fnrnn._nnx.layers import Stack

Loss = Callable[..., Any]
_Tool = TypeVar("_Tool", bound=Callable[..., Any])
_OF_THE_TOOL = ("at", "loss", "platform", "seconds")
_CALLS = {
    _ops.apply: StackCall.of_layer,
    _ops.apply_cell: StackCall.of_cell,
    recurrent.call: RecurrentCall.of,
}


class Given(NamedTuple):
    """A module, and just those arguments that a tool's caller gave for it."""

    tool: str
    model: Any
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]

    @property
    def is_layer(self) -> bool:
        return isinstance(self.model, Stack | Recurrent | LinenStack | LinenRecurrent)


def gathers_arguments(tool: _Tool) -> _Tool:
    """Call `tool` with a `Given` as its `layer`. A default could not tell None from nothing."""
    signature = inspect.signature(tool)

    @wraps(tool)
    def call(*args: Sequence[PyTree], **kwargs: Any) -> PyTree:
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{tool.__name__}() {error}") from None
        of_tool = {key: kwargs.pop(key) for key in _OF_THE_TOOL if key in bound}
        kwargs.pop("layer", None)
        args = args[1:] or (kwargs.pop("input"),)
        return tool(Given(tool.__name__, bound["layer"], args, kwargs), None, **of_tool)

    return call  # pyright: ignore[reportReturnType]


@dataclass
class Visit:
    """One call, with an entry for each member of the `vmap`s around it."""

    path: str
    calls: list[Any]
    d_results: list[PyTree] = field(default_factory=list)


class ModelRun(NamedTuple):
    """The visits in their order, and the model's output. With a loss, also its gradients."""

    visits: list[Visit]
    output: PyTree = None
    loss: Any = None
    gradients: dict[str, Array] | None = None


def run(given: Given, at: str | None = None, loss: Loss | None = None) -> ModelRun:
    """Run a copy of the model. `at` names a module to take for a cell, whatever its class."""
    if at is not None and not isinstance(at, str):
        raise TypeError(f"at must be a dotted path such as 'blocks.1', but got {at!r}.")
    models.check(given.tool, given.model)
    check_concrete(given.tool, models.parameters(given.model), given.args, given.kwargs)
    with jax.debug_nans(False), jax.debug_infs(False):
        return _run_layer(given, loss) if given.is_layer else _run_model(given, at, loss)


class _Stop(Exception):
    """Carries a layer's call out, before it runs."""


class _Stopper:
    """A `models.Watcher` for a lone layer."""

    def __call__(
        self, module: FlaxModule, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> PyTree:
        with jax.disable_jit(False):
            raise _Stop(_CALLS[function](module, **arguments))

    def wants(self, path: str, module: FlaxModule) -> bool:
        return False

    def step(
        self, path: str, cell: AnyCell, run: Callable[[], PyTree], args: Sequence[PyTree]
    ) -> PyTree:
        return run()


def _run_layer(given: Given, loss: Loss | None) -> ModelRun:
    kind, kwargs = type(given.model), {k: v for k, v in given.kwargs.items() if v is not None}
    # A subclass may also be given the arguments of the layer that it is built on.
    methods = [vars(cls)["__call__"] for cls in kind.__mro__ if "__call__" in vars(cls)]
    fitting = (method for method in methods if _takes(method, given.args, kwargs))
    if (method := next(fitting, None)) is None:
        unknown = (key for key in kwargs if not _takes(methods[-1], given.args, {key: None}))
        what = next(unknown, "so many arguments")
        raise TypeError(f"{given.tool} cannot take {what} with a {kind.__name__}.")
    try:
        models.run(given.model, _Stopper(), given.args, kwargs, method=method)
        raise TypeError(f"layer must run as fnrnn's layers do, but this {kind.__name__} does not.")
    except _Stop as stop:
        (call,) = stop.args
    if loss is None:
        return ModelRun([Visit("", [call])])
    # The loss stays outside `jit`, so that a new one does not compile the layer again.
    value, d_results = jax.value_and_grad(
        lambda results: _scalar(loss(*call.result(*results))), allow_int=True
    )(call.recorded[0])
    return ModelRun([Visit("", [call], [d_results])], None, value, {})


def _takes(method: Callable[..., Any], args: Sequence[PyTree], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(method).bind(None, *args, **kwargs)
    except TypeError:
        return False
    return True


def _run_model(given: Given, at: str | None, loss: Loss | None) -> ModelRun:
    watcher = _Watcher(at)
    if loss is None:
        output = models.run(given.model, watcher, given.args, given.kwargs)
        jax.effects_barrier()
        return ModelRun(watcher.visits, output)

    def scalar(params: dict[str, Array], probe: Array | float) -> PyTree:
        watcher.probe = probe
        output = models.run(given.model, watcher, given.args, given.kwargs, params)
        arrays = [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]
        return _scalar(loss(output)), arrays

    value, pull_back, output = jax.vjp(scalar, models.parameters(given.model), 0.0, has_aux=True)
    jax.effects_barrier()
    watcher.is_listening = False  # `jax.checkpoint` runs the calls again.
    gradients, _ = pull_back(jnp.ones_like(value))
    jax.effects_barrier()
    return ModelRun(watcher.visits, output, value, gradients)


def _scalar(value: ArrayLike) -> jax.Array:
    value = jnp.asarray(value)
    if value.shape != () or not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"loss must return one float, but returned {value.dtype}{list(value.shape)}."
        )
    return value


def check_loss(given: Given, loss: Loss | None, of_layer: Loss, of_model: Loss) -> Loss:
    """`loss`, if it can take what the module returns, or one of the defaults."""
    names = ("output", "state") if given.is_layer else ("output",)
    if loss is None:
        return of_layer if given.is_layer else of_model
    try:
        inspect.signature(loss).bind(*names)
    except TypeError as error:
        raise TypeError(
            f"loss must be a function of ({', '.join(names)}), but got {loss!r}: {error}."
        ) from None
    return loss


class _Watcher:
    """A `models.Watcher` that lets every call run, and keeps it."""

    def __init__(self, at: str | None) -> None:
        self.visits: list[Visit] = []
        self.probe: Array | float | None = None
        self.is_listening = True
        self._at = at
        self._places = Counter[str]()

    def __call__(
        self, module: FlaxModule, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> PyTree:
        path = models.path_of(module)
        with models.watching(None), jax.disable_jit(False):
            if path is None:
                return function(**arguments)
            call = _CALLS[function](module, **arguments)
            if isinstance(call, StackCall):
                return call.result(*self._keep(path, call, call.run()))
            *results, changed = function(**arguments | {"input": None})
            return *call.result(*self._keep(path, call, tuple(results))), changed

    def wants(self, path: str, module: FlaxModule) -> bool:
        return hasattr(module, "initialize_carry") or same_path(self._at, path)

    def step(
        self, path: str, cell: AnyCell, run: Callable[[], PyTree], args: Sequence[PyTree]
    ) -> PyTree:
        places, results = self._places[path], run()
        is_pair = len(args) > 1 and isinstance(results, tuple | list) and len(results) == 2
        # A call that made one of its own at this path is `nn.scan` around the cell.
        if not is_pair or self._places[path] > places or not _is_alike(args[0], results[0]):
            return results
        shape, features = jnp.shape(jax.tree.leaves(args[0])[0]), feature_axes(cell)
        with models.watching(None):
            cells, variables = models.split(cell)
        operands = StepArrays(args[1], args[0], results[0], results[1], variables)
        call = StepCall(
            type(cell).__name__, operands, cells, shape[: max(len(shape) - features, 0)]
        )
        return self._keep(path, call, results)

    def _keep(self, path: str, call: Observed, results: PyTree) -> PyTree:
        """Visit this place whenever it runs. The backward pass meets its visits in reverse."""
        self._places[path] += 1
        waiting, zeros = list[Visit](), taps.no_gradient(results)
        is_step = isinstance(call, StepCall) or getattr(call, "front", None) is not None
        around = running.MASKS.get() if is_step else (None, None)

        def forward(members: list[PyTree]) -> None:
            if self.is_listening:
                calls = [
                    replace(call, operands=operands_of_member, around=masks)
                    for operands_of_member, masks in members
                ]
                waiting.append(Visit(path, calls, [zeros] * len(calls)))
                self.visits.append(waiting[-1])

        def backward(members: list[PyTree]) -> None:
            waiting.pop().d_results = members

        taps.send(forward, (call.operands, around), along=results)
        return results if self.probe is None else taps.tap(backward, self.probe, results)


def same_path(at: str | None, path: str) -> bool:
    """Linen calls the second of its `blocks` blocks_1."""
    return at is not None and at.replace("/", ".").replace("_", ".") == path.replace("_", ".")


def _is_alike(before: PyTree, after: PyTree) -> bool:
    shapes = [list(map(jnp.shape, jax.tree.leaves(state))) for state in (before, after)]
    return bool(shapes[0]) and shapes[0] == shapes[1]
