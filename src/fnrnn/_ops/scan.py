"""The public `scan`: its checks, and the tracing of its step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._backends.loop import running
from fnrnn._base import checks, undocumented
from fnrnn._base.pytrees import named_leaves
from fnrnn._base.types import AnyArray, PyTree, PyTreeDef
from fnrnn._base.undocumented import ClosedJaxpr
from fnrnn._engine.masks import Masks
from fnrnn._engine.spans import Loop, StepFunction
from fnrnn._errors import ShapeError
from fnrnn._ops import linen_variables, route, scanning
from fnrnn._ops.arguments import check_checkpoint_every, check_lengths
from fnrnn._ops.route import Route
from fnrnn._ops.scanning import ScanArrays, ScanConfig, TracedScan

State = TypeVar("State")
# The scope, in profiles and jaxprs, of a step that is handed to `lax.scan` as it is.
AS_WRITTEN = "fnrnn_reference"


def scan(
    f: Callable[[State, PyTree], tuple[State, PyTree]],
    init: State,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: State | None = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[State, PyTree]:
    """`lax.scan`, at the speed of fnrnn's kernel, with the masks of its layers.

    The step's recurrence runs in the kernel, with any attention, sampling and inner loops. JAX
    computes its keys and counters before that, and its losses after. A recurrence that the kernel
    cannot take runs in a loop, with its input products and its weights' gradients taken out where
    that pays. Either way, values and derivatives are those of `lax.scan`.

    With `lengths`, `mask` or `resets`, every leaf of the state and of `y` must start with their
    batch axes. Whether a leaf of `xs` has them follows from how the step uses it, not its shape.

    Args:
        f: `(state, x) -> (state, y)`, in ordinary JAX that closes over its parameters.
        init: The initial state, a pytree.
        xs: A pytree of arrays with time first, or None.
        length: The number of steps, if nothing else tells.
        reverse: Whether to run from the last step to the first.
        unroll: A hint, for a step that runs in a loop.
        _split_transpose: Taken as `lax.scan` takes it. It changes no result, and is not read.
        lengths: (*batch,) integers from 0 to T. Later steps are masked.
        mask: (T, *batch). False or 0 means that the step does not exist: the state passes through,
            `y` is 0, and its input reaches nothing. A shape of (T,) applies to the whole state.
        resets: Shaped like `mask`. True or nonzero begins a new sequence at that step. In
            reverse, the step before it restarts instead.
        reset_state: What a reset restarts from, shaped like `init`. None is zeros.
        checkpoint_every: Keep only every k-th state for the backward pass, and recompute the rest.
        implementation: `"auto"`, `"native"`, `"cuda"`, `"xla"`, or `"reference"` for `lax.scan`.

    Returns:
        The final state, and each step's `y`, stacked.

    Raises:
        ShapeError: If a mask does not fit the state or `y`.
        ValueError: If a kernel that was named cannot run the step. It names the operation.

    >>> w = jnp.full((3, 3), 0.1)
    >>> def step(h, x):
    ...     h = jnp.tanh(x + h @ w)
    ...     return h, h
    >>> h, ys = fnrnn.scan(step, jnp.zeros((4, 3)), jnp.ones((7, 4, 3)), lengths=[7, 2, 0, 5])
    >>> h.shape, ys.shape
    ((4, 3), (7, 4, 3))
    """
    with linen_variables.unchanged():
        return prepare(
            f,
            init,
            xs,
            length,
            reverse,
            unroll,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
            checkpoint_every=checkpoint_every,
            implementation=implementation,
        ).run()


class _Trace(NamedTuple):
    """A traced step: its jaxpr with what that closes over, and the structure of its `y`."""

    scans: TracedScan
    jaxpr: ClosedJaxpr
    ys: PyTreeDef


class ScanCall(NamedTuple):
    """A checked call of `scan`.

    Attributes:
        step: The traced step, or the route of one that is not traced.
    """

    f: StepFunction
    config: ScanConfig
    arrays: ScanArrays
    step: _Trace | Route

    @property
    def route(self) -> Route:
        if isinstance(self.step, Route):
            return self.step
        return self.step.scans.route(self.config, self.arrays.masks)

    def run(self) -> tuple[PyTree, PyTree]:
        config, arrays = self.config, self.arrays
        states = jax.tree.structure(arrays.init)
        if isinstance(self.step, _Trace):
            final, ys = self.step.scans.run(config, self.step.jaxpr.consts, arrays.flat())
            return states.unflatten(final), self.step.ys.unflatten(ys)
        self.step.check()
        if _is_plain(config, arrays.masks):
            # With `f` itself, whose compiled loop JAX keeps for the next eager call.
            with jax.named_scope(AS_WRITTEN):
                return config.loop(self.f, arrays.init, arrays.xs)
        final, ys = running.run_untraced(self._flat_step, arrays.flat().problem(config))
        return states.unflatten(final), ys

    def _flat_step(self, state: list[Array], x: list[Array]) -> tuple[list[Array], PyTree]:
        states, xs = map(jax.tree.structure, (self.arrays.init, self.arrays.xs))
        results = self.f(states.unflatten(state), xs.unflatten(x))
        if not isinstance(results, tuple | list) or len(results) != 2:
            found = jax.tree.structure(results)
            raise TypeError(f"f must return a pair (state, y), but returned {found}.")
        if (found := jax.tree.structure(results[0])) != states:
            raise TypeError(f"f must return a state like init, {states}, but returned {found}.")
        _check_batch("y", results[1], self.config.batch)
        return jax.tree.leaves(results[0]), results[1]


def _is_plain(config: ScanConfig, masks: Masks) -> bool:
    """Whether the call asks for nothing that `lax.scan` lacks."""
    return config.checkpoint_every is None and not masks.given


def prepare(
    f: StepFunction,
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    lengths: object = None,
    mask: object = None,
    resets: object = None,
    reset_state: PyTree = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> ScanCall:
    """Check every argument of `scan`, and trace its step."""
    if not callable(f):
        raise TypeError(f"f must be a function of (state, x), but got {checks.describe(f)}.")
    implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
    given = {"mask": mask, "resets": resets}
    flags = {name: checks.flags(name, value) for name, value in given.items() if value is not None}
    steps = _length(length, xs, flags)
    lengths = None if lengths is None else check_lengths(checks.integers("lengths", lengths), steps)
    masks = Masks(lengths, flags.get("mask"), flags.get("resets"))
    batch = _batch(lengths, flags)
    _check_batch("init", init, batch)
    unroll = unroll if isinstance(unroll, bool) else checks.integer("unroll", unroll, minimum=0)
    loop = Loop(steps, bool(reverse), unroll)
    config = ScanConfig(loop, batch, check_checkpoint_every(checkpoint_every), implementation)

    def arrays(init: PyTree) -> ScanArrays:
        return ScanArrays(init, xs, masks._replace(reset_state=_reset_state(reset_state, init)))

    if untraced := route.before_tracing(implementation, _is_plain(config, masks)):
        return ScanCall(f, config, arrays(init), untraced)
    x = jax.tree.map(lambda leaf: undocumented.one_step_of(leaf, steps), xs)
    jaxpr, results = jax.make_jaxpr(f, return_shape=True)(init, x)
    if not _is_fixed_point(init, results, jaxpr):
        # `lax.scan` promotes a Python number to the type that it becomes, and refuses the rest.
        final = jax.eval_shape(lambda init, xs: loop(f, init, xs)[0], init, xs)
        init = jax.tree.map(lambda leaf, like: _cast(leaf, like.dtype), init, final)
        jaxpr, results = jax.make_jaxpr(f, return_shape=True)(init, x)
    _check_batch("y", results[1], batch)
    if jaxpr.effects:  # Recomputing would repeat them.
        config = config._replace(checkpoint_every=None)
    scans = scanning.traced(jaxpr, init, results[1])
    trace = _Trace(scans, jaxpr, jax.tree.structure(results[1]))
    return ScanCall(f, config, arrays(init), trace)


def _length(length: int | None, xs: PyTree, flags: dict[str, AnyArray]) -> int:
    """The number of steps, on which everything that tells it must agree."""
    found = {}
    if length is not None:
        is_symbolic = jax.export.is_symbolic_dim(length)
        found["length"] = length if is_symbolic else checks.integer("length", length, minimum=0)
    for name, leaf in (*named_leaves("xs", xs), *flags.items()):
        if not jnp.ndim(leaf):
            raise ShapeError(f"{name} must have time as its first axis, but is a scalar.")
        found[name] = jnp.shape(leaf)[0]
    if not found:
        raise ValueError("length is required when xs holds no array, but got None.")
    (first, steps), *others = found.items()
    for name, count in others:
        if count != steps:
            raise ShapeError(f"{name} must have {steps} steps, as {first} has, but has {count}.")
    return steps


def _batch(lengths: AnyArray | None, flags: dict[str, AnyArray]) -> tuple[int, ...]:
    """The longest batch of any mask. The others may lack its last axes."""
    batches = {name: array.shape[1:] for name, array in flags.items()}
    batches |= {} if lengths is None else {"lengths": lengths.shape}
    longest = max(batches, key=lambda name: len(batches[name]), default=None)
    batch = batches[longest] if longest else ()
    for name, shape in batches.items():
        if shape != batch[: len(shape)]:
            raise ShapeError(
                f"{name} must have the batch {batch}, as {longest} has, but has {shape}."
            )
    return batch


def _check_batch(label: str, tree: PyTree, batch: tuple[int, ...]) -> None:
    for name, leaf in named_leaves(label, tree):
        if jnp.shape(leaf)[: len(batch)] != batch:
            raise ShapeError(
                f"{name} must start with the masks' batch axes, {batch}, "
                f"but has shape {jnp.shape(leaf)}."
            )


def _reset_state(reset_state: PyTree, init: PyTree) -> PyTree:
    if reset_state is None:
        return None
    expected, found = jax.tree.structure(init), jax.tree.structure(reset_state)
    if found != expected:
        raise ShapeError(f"reset_state must be shaped like init, {expected}, but is {found}.")
    for (name, leaf), like in zip(
        named_leaves("reset_state", reset_state), jax.tree.leaves(init), strict=True
    ):
        if jnp.shape(leaf) != jnp.shape(like):
            raise ShapeError(
                f"{name} must have shape {jnp.shape(like)}, as in init, "
                f"but has shape {jnp.shape(leaf)}."
            )
    return jax.tree.map(lambda leaf, like: _cast(leaf, jax.typeof(like).dtype), reset_state, init)


def _is_fixed_point(init: PyTree, results: PyTree, jaxpr: ClosedJaxpr) -> bool:
    """Whether the step returns a state of the type that it was given, and a `y`."""
    if not isinstance(results, tuple | list) or len(results) != 2:
        return False
    pairs = list(zip(jaxpr.in_avals, jaxpr.out_avals, strict=False))[: len(jax.tree.leaves(init))]
    return jax.tree.structure(results[0]) == jax.tree.structure(init) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs
    )


def _cast(leaf: Array, dtype: DTypeLike) -> Array:
    return leaf if jax.typeof(leaf).dtype == dtype else lax.convert_element_type(leaf, dtype)
