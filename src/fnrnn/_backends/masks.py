"""What `lengths`, `mask` and `resets` mean. Masks have an array's leading axes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.sharding import explicit_sharding, shard_together


def normalise(lengths: Any, resets: Any, mask: Any, length: int) -> tuple[Any, Any, Any]:
    """A user's arrays, as int32 from 0 to `length`, and as booleans. None stays None."""
    if lengths is not None:
        # Narrow integers cannot hold T, and wide ones may not fit int32 until they are clamped.
        lengths = jnp.asarray(lengths, jnp.int32 if lengths.dtype.itemsize < 4 else None)
        lengths = jnp.clip(lengths, 0, jnp.asarray(length, lengths.dtype)).astype(jnp.int32)
    return lengths, *jax.tree.map(lambda flags: jnp.asarray(flags, bool), (resets, mask))


def where(mask: Array | None, real: Any, otherwise: Any = None) -> Any:
    """`real` where `mask` is true, and `otherwise` or zeros elsewhere. None is true everywhere."""
    if mask is None:
        return real

    def pick(a: Any, b: Any = None) -> Array:
        own = lax.expand_dims(mask, range(mask.ndim, jnp.ndim(a)))
        return jnp.where(*shard_together(own, a, jnp.zeros_like(a, shape=()) if b is None else b))

    return jax.tree.map(pick, real, *([] if otherwise is None else [otherwise]))


def restarted(restart: Array | None, state: Any, reset_state: Any) -> Any:
    """`state`, with `reset_state` or zeros in the rows that restart."""
    return state if restart is None else where(~restart, state, reset_state)


def valid_steps(lengths: Array | None, mask: Array | None, length: int, axis: int) -> Array | None:
    """A sequence that is false in padding, or None if there is none."""
    if lengths is None:
        return mask
    shape = (*lengths.shape[:axis], length, *lengths.shape[axis:])
    valid = lax.broadcasted_iota(jnp.int32, shape, axis) < jnp.expand_dims(lengths, axis)
    return valid if mask is None else valid & mask


def restarts(
    resets: Array, lengths: Array | None, mask: Array | None, axis: int, reverse: bool
) -> Array:
    """Where a direction starts afresh: on a segment's first step, or in reverse on its last."""
    valid = valid_steps(lengths, mask, resets.shape[axis], axis)
    resets = resets if valid is None else resets & valid
    if not reverse:
        return resets
    one_earlier = [(-1, 1, 0) if a == axis else (0, 0, 0) for a in range(resets.ndim)]
    if valid is None or mask is None:
        return lax.pad(resets, False, one_earlier)
    # Twice the time, and 1 for a reset. The least of these from a step on is the next true step's.
    times = 2 * lax.broadcasted_iota(jnp.int32, resets.shape, axis) + resets
    following = lax.cummin(jnp.where(valid, times, 2 * resets.shape[axis]), axis, reverse=True)
    return lax.pad(following % 2 == 1, False, one_earlier) & valid


def detached(valid: Array | None, arrays: Any) -> Any:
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
    return jnp.where(exists, time, latest).min(axes, initial=jnp.iinfo(time.dtype).max), exists.any(
        axes
    )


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
