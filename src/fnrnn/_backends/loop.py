"""Any step under `lax.scan`, with masks and chunks. It is also `reference` for a user's step."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends import chunks
from fnrnn._backends.masks import restarted, where, with_stand_ins

Function = Callable[[Any, Any], tuple[Any, Any]]

# While a step is traced, which of its rows are real and which restart, for `fnrnn.trace`.
MASKS: ContextVar[tuple[Any, Any]] = ContextVar("masks", default=(None, None))


class Loop(NamedTuple):
    """`lax.scan`'s static arguments."""

    length: Any  # An int, or symbolic.
    reverse: bool
    unroll: int | bool

    def __call__(self, f: Function, state: Any, xs: Any) -> tuple[Any, Any]:
        if isinstance(self.length, int):
            return lax.scan(f, state, xs, *self)
        xs = (xs, jnp.zeros((self.length, 0)))  # Only an array can tell it a symbolic length.
        return lax.scan(lambda state, x: f(state, x[0]), state, xs, None, *self[1:])


class Steps(NamedTuple):
    """The inputs and their masks, time first. `restart` is for the loop's direction."""

    xs: Any
    valid: Array | None
    restart: Array | None


def masked(f: Function, reset_state: Any) -> Function:
    """`f`, as a function of one entry of `Steps`."""

    def step(state: Any, now: Steps) -> tuple[Any, Any]:
        before = restarted(now.restart, state, reset_state)
        token = MASKS.set((now.valid, now.restart))
        try:
            # What a masked step computes is dropped, and its slope must not reach the state either.
            after, y = f(where(now.valid, before, lax.stop_gradient(before)), now.xs)
        finally:
            MASKS.reset(token)
        return where(now.valid, after, state), where(now.valid, y)

    return step


def without_padding(xs: Any, valid: Array | None) -> Any:
    """`xs`, with a real step in each masked one. Rows share an input that lacks their axes."""
    if valid is None:
        return xs

    def replaced(x: Array) -> Array:
        rank = max(n for n in range(1, valid.ndim + 1) if x.shape[:n] == valid.shape[:n])
        return with_stand_ins(valid.any(tuple(range(rank, valid.ndim))), x)

    return jax.tree.map(replaced, xs)


def run(
    run_steps: Callable[[Loop, Any, Steps], tuple[Any, Any]],
    loop: Loop,
    checkpoint_every: int | None,
    state: Any,
    steps: Steps,
) -> tuple[Any, Any]:
    """Call `run_steps` on the whole sequence, or on each chunk of it."""
    if loop.length == 0:
        return run_steps(loop, state, steps)
    steps = steps._replace(xs=without_padding(steps.xs, steps.valid))
    if checkpoint_every is None:
        return run_steps(loop, state, steps)
    if steps.valid is None and not isinstance(loop.length, int):
        steps = steps._replace(valid=jnp.ones(loop.length, bool))

    def chunk(state: Any, _: Array, sequences: tuple[Array, Steps]) -> tuple[Any, Any]:
        return run_steps(loop._replace(length=len(sequences[0])), state, sequences[1])

    sequences = (jnp.zeros((loop.length, 0)), steps)  # The first tells a chunk's length.
    return chunks.scan(chunk, state, sequences, checkpoint_every, loop.length, 0, loop.reverse)
