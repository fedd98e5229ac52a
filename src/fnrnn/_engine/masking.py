"""Applying masks to arrays. A mask has the leading axes of the arrays that it applies to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._engine.sharding import explicit_sharding, shard_together


def where(mask: Array | None, real: PyTree, otherwise: PyTree = None) -> PyTree:
    """`real` where `mask` is true, and `otherwise` or zeros elsewhere. None is true everywhere."""
    if mask is None:
        return real

    def pick(a: Array, b: Array | None = None) -> Array:
        flags = lax.expand_dims(mask, range(mask.ndim, jnp.ndim(a)))
        return jnp.where(*shard_together(flags, a, jnp.zeros_like(a, shape=()) if b is None else b))

    return jax.tree.map(pick, real) if otherwise is None else jax.tree.map(pick, real, otherwise)


def restarted(restart: Array | None, state: PyTree, reset_state: PyTree) -> PyTree:
    """`state`, with `reset_state` or zeros in the rows that restart."""
    return state if restart is None else where(~restart, state, reset_state)


class OneStep(NamedTuple):
    """One step's inputs, which of its rows are real, and which of them restart before it."""

    xs: PyTree
    valid: Array | None
    restart: Array | None


# From a state and one step's inputs and masks, to the new state and the step's outputs.
MaskedStep = Callable[[PyTree, OneStep], tuple[PyTree, PyTree]]


def masked(step: MaskedStep, reset_state: PyTree) -> MaskedStep:
    """`step`, with the meaning of the masks around it.

    A row that restarts takes the step from `reset_state`. A masked row keeps its state, and its
    outputs are zeros. `step` still computes something in that row, and chooses what.
    """

    def masked_step(state: PyTree, now: OneStep) -> tuple[PyTree, PyTree]:
        after, ys = step(restarted(now.restart, state, reset_state), now)
        return where(now.valid, after, state), where(now.valid, ys)

    return masked_step


def detached(valid: Array | None, arrays: PyTree) -> PyTree:
    """`arrays`, with no gradient through what is masked. Unlike a factor of 0, this stops NaN."""
    return arrays if valid is None else where(valid, arrays, lax.stop_gradient(arrays))


def finite(valid: Array | None, array: Array) -> Array:
    """`detached`, and finite in what is masked, so that a gradient of 0 may be multiplied by it."""
    if valid is None:
        return array
    return where(valid, array, lax.stop_gradient(jnp.where(jnp.isfinite(array), array, 0)))


def first_real(lengths: Array | None, mask: Array | None, reverse: bool) -> tuple[Array, Array]:
    """The time of the first real step that each row takes, and whether it has one.

    It takes one of the two masks, with time first.
    """
    if mask is None:
        assert lengths is not None
        return jnp.maximum(lengths - 1, 0) if reverse else jnp.zeros_like(lengths), lengths > 0
    # For `max` or `any`, XLA would first write out the whole mask.
    turn = lax.argmax(lax.rev(mask, (0,)) if reverse else mask, 0, jnp.int32)
    if reverse:
        return mask.shape[0] - 1 - turn, (turn > 0) | mask[-1]
    return turn, (turn > 0) | mask[0]


def first_of_any(
    time: Array, exists: Array, axes: Sequence[int], reverse: bool
) -> tuple[Array, Array]:
    """What `first_real` gives, for the rows along `axes` taken together."""
    axes = tuple(axes)
    if reverse:
        return jnp.where(exists, time, 0).max(axes, initial=0), exists.any(axes)
    latest = time.max(axes, initial=0, keepdims=True)
    earliest = jnp.where(exists, time, latest).min(axes, initial=jnp.iinfo(time.dtype).max)
    return earliest, exists.any(axes)


def at_time(sequence: Array, time: Array) -> Array:
    """One step of a sequence. `time` has that step's leading axes, or 1 in place of any."""
    time = lax.expand_dims(time[None], range(1 + time.ndim, sequence.ndim))
    if explicit_sharding(sequence) or explicit_sharding(time):
        # A gather would have to be told its sharding, which `vmap` may hide.
        is_then = lax.expand_dims(jnp.arange(len(sequence)), range(1, sequence.ndim)) == time
        return where(is_then, sequence).sum(0).astype(sequence.dtype)
    return jnp.take_along_axis(sequence, time, 0, mode="promise_in_bounds")[0]


def stand_in(sequence: Array, time: Array, exists: Array) -> Array:
    """The input that masked steps repeat, from what `first_real` gives."""
    first = at_time(sequence, time)
    return where(exists, first, harmless(first))


def harmless(like: Array) -> Array:
    """For want of a real step: unequal numbers between 0 and 1, on which few functions fail."""
    if not (like.ndim and jnp.issubdtype(like.dtype, jnp.floating)):
        return jnp.asarray(0.5).astype(like.dtype)
    features = (jnp.arange(like.shape[-1]) + 1) / (like.shape[-1] + 1)
    return lax.expand_dims(features.astype(like.dtype), range(like.ndim - 1))
