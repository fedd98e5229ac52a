"""The public `scan`: its checks, and the tracing of its step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import mapped_aval
from jax.typing import ArrayLike

from fnrnn import _backends, _checks
from fnrnn._backends import IMPLEMENTATIONS, loop, scanning
from fnrnn._backends.loop import Loop
from fnrnn._backends.scanning import Config, Operands, Traced
from fnrnn._errors import ShapeError
from fnrnn._ops.arguments import check_checkpoint_every, check_lengths
from fnrnn._ops.watching import WATCHER

State = TypeVar("State")


def scan(
    f: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reset_state: State | None = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[State, Any]:
    """`lax.scan`, at the speed of fnrnn's kernel, with the masks of its layers.

    A step of products with fixed matrices, elementwise functions and sums over features runs in
    the kernel. Any other runs in a loop, with its input products and its weights' gradients taken
    out where that pays. Either way, values and derivatives are those of `lax.scan`.

    With `lengths`, `mask` or `resets`, every leaf of the state and of `y` must start with their
    batch axes. A leaf of `xs` that starts with (T, *batch) is taken to have a row for each of them.

    Args:
        f: `(state, x) -> (state, y)`, in ordinary JAX that closes over its parameters.
        init: The initial state, a pytree.
        xs: A pytree of arrays with time first, or None.
        length: The number of steps, if nothing else tells.
        reverse: Whether to run from the last step to the first.
        unroll: A hint, for a step that runs in a loop.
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
    return prepare(**locals()).run()


class Call(NamedTuple):
    """A checked call of `scan`.

    Attributes:
        traced: The step, or why it runs as `lax.scan` would, with nothing moved.
        consts: What the traced step closes over.
        ys: The structure of its `y`.
    """

    f: Callable[..., Any]
    config: Config
    operands: Operands
    traced: Traced | str
    consts: Sequence[Any] = ()
    ys: Any = None

    def run(self) -> tuple[Any, Any]:
        config, operands = self.config, self.operands
        if isinstance(self.traced, str):
            scanning.refuse_kernel(config.implementation, self.traced)
            if all(own is None for own in (config.checkpoint_every, *operands[3:])):
                # With `f` itself, whose compiled loop JAX keeps for the next eager call.
                return config.loop(self.f, operands.init, operands.xs)
            step = loop.masked(self._checked_step, operands.reset_state)
            return scanning.run_loop(lambda own, *arrays: own(step, *arrays), config, operands)
        init, xs, reset_state = map(jax.tree.leaves, operands[:3])
        flat = Operands(init, xs, reset_state or None, *operands[3:])
        final, ys = self.traced.run(config, list(self.consts), flat)
        return jax.tree.structure(operands.init).unflatten(final), self.ys.unflatten(ys)

    def _checked_step(self, state: Any, x: Any) -> Any:
        results = self.f(state, x)
        if not isinstance(results, tuple | list) or len(results) != 2:
            found = jax.tree.structure(results)
            raise TypeError(f"f must return a pair (state, y), but returned {found}.")
        _check_batch("y", results[1], self.config.batch)
        return results


def prepare(
    f: Callable[..., Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reset_state: Any = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> Call:
    """Check every argument of `scan`, and trace its step."""
    if not callable(f):
        raise TypeError(f"f must be a function of (state, x), but got {_checks.describe(f)}.")
    implementation = _checks.choice("implementation", implementation, IMPLEMENTATIONS)
    if WATCHER.get():  # Its callbacks are effects, which a kernel that was named would refuse.
        implementation = "reference"
    flags = {
        n: _checks.flags(n, a) for n, a in (("mask", mask), ("resets", resets)) if a is not None
    }
    steps = _length(length, xs, flags)
    if lengths is not None:
        lengths = check_lengths(_checks.integers("lengths", lengths), steps)
    batch = _batch(lengths, flags)
    _check_batch("init", init, batch)
    unroll = unroll if isinstance(unroll, bool) else _checks.integer("unroll", unroll, minimum=0)
    own = Loop(steps, bool(reverse), unroll)
    config = Config(own, batch, check_checkpoint_every(checkpoint_every), implementation)

    def operands() -> Operands:
        restart = _reset_state(reset_state, init)
        return Operands(init, xs, restart, lengths, flags.get("mask"), flags.get("resets"))

    if jax.config.values["jax_disable_jit"] and implementation in ("auto", "reference"):
        return Call(f, config, operands(), "a step while jit is disabled")
    x = jax.tree.map(lambda leaf: mapped_aval(steps, 0, jax.typeof(leaf)), xs)
    jaxpr, results = jax.make_jaxpr(f, return_shape=True)(init, x)
    if not _is_fixed_point(init, results, jaxpr):
        # `lax.scan` promotes a Python number to the type that it becomes, and refuses the rest.
        final = jax.eval_shape(lambda init, xs: own(f, init, xs)[0], init, xs)
        init = jax.tree.map(lambda leaf, like: _cast(leaf, like.dtype), init, final)
        jaxpr, results = jax.make_jaxpr(f, return_shape=True)(init, x)
    _check_batch("y", results[1], batch)
    if jaxpr.effects:  # Recomputing would repeat them.
        return Call(f, config._replace(checkpoint_every=None), operands(), "a step with effects")
    if implementation == "reference" or _backends.unsupported_jax():
        return Call(f, config, operands(), "a step on this version of JAX")
    traced = scanning.traced(jaxpr, len(jax.tree.leaves(init)))
    return Call(f, config, operands(), traced, jaxpr.consts, jax.tree.structure(results[1]))


def _length(length: Any, xs: Any, flags: dict[str, Any]) -> Any:
    """The number of steps, on which everything that tells it must agree."""
    found = {}
    if length is not None:
        is_symbolic = jax.export.is_symbolic_dim(length)
        found["length"] = length if is_symbolic else _checks.integer("length", length, minimum=0)
    for name, leaf in (*_named("xs", xs), *flags.items()):
        if not jnp.ndim(leaf):
            raise ShapeError(f"{name} must have time as its first axis, but is a scalar.")
        found[name] = jnp.shape(leaf)[0]
    if not found:
        raise ValueError("length is required when xs holds no array, but got None.")
    (first, steps), *others = found.items()
    for name, own in others:
        if own != steps:
            raise ShapeError(f"{name} must have {steps} steps, as {first} has, but has {own}.")
    return steps


def _batch(lengths: Any, flags: dict[str, Any]) -> tuple[int, ...]:
    """The longest batch of any mask. The others may lack its last axes."""
    batches = {name: array.shape[1:] for name, array in flags.items()}
    batches |= {} if lengths is None else {"lengths": lengths.shape}
    longest = max(batches, key=lambda name: len(batches[name]), default=None)
    batch = batches[longest] if longest else ()
    for name, own in batches.items():
        if own != batch[: len(own)]:
            raise ShapeError(
                f"{name} must have the batch {batch}, as {longest} has, but has {own}."
            )
    return batch


def _check_batch(label: str, tree: Any, batch: tuple[int, ...]) -> None:
    for name, leaf in _named(label, tree):
        if jnp.shape(leaf)[: len(batch)] != batch:
            raise ShapeError(
                f"{name} must start with the masks' batch axes, {batch}, "
                f"but has shape {jnp.shape(leaf)}."
            )


def _reset_state(reset_state: Any, init: Any) -> Any:
    if reset_state is None:
        return None
    expected, found = jax.tree.structure(init), jax.tree.structure(reset_state)
    if found != expected:
        raise ShapeError(f"reset_state must be shaped like init, {expected}, but is {found}.")
    for (name, leaf), like in zip(
        _named("reset_state", reset_state), jax.tree.leaves(init), strict=True
    ):
        if jnp.shape(leaf) != jnp.shape(like):
            raise ShapeError(
                f"{name} must have shape {jnp.shape(like)}, as in init, "
                f"but has shape {jnp.shape(leaf)}."
            )
    return jax.tree.map(lambda leaf, like: _cast(leaf, jax.typeof(like).dtype), reset_state, init)


def _is_fixed_point(init: Any, results: Any, jaxpr: Any) -> bool:
    """Whether the step returns a state of the type that it was given, and a `y`."""
    if not isinstance(results, tuple | list) or len(results) != 2:
        return False
    pairs = list(zip(jaxpr.in_avals, jaxpr.out_avals, strict=False))[: len(jax.tree.leaves(init))]
    return jax.tree.structure(results[0]) == jax.tree.structure(init) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs
    )


def _cast(leaf: Any, dtype: Any) -> Any:
    return leaf if jax.typeof(leaf).dtype == dtype else lax.convert_element_type(leaf, dtype)


def _named(label: str, tree: Any) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(tree)
    return [(label + jax.tree_util.keystr(path), leaf) for path, leaf in leaves]
