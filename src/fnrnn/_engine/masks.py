"""What `lengths`, `mask`, `resets` and `reset_state` mean, for every function and every tool."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import AnyArray, PyTree, Shape
from fnrnn._engine import masking


class Masks(NamedTuple):
    """Which steps of a call exist, and where new sequences begin.

    The flags stay as the user gave them, numbers or booleans, until they are `prepared`. So a long
    sequence can prepare them a piece at a time. Those of `scan` may lack the batch's last axes.

    Attributes:
        lengths: For each row, its number of real steps.
        mask: A flag for each step of each row. False means that the step does not exist.
        resets: A flag for each step of each row. True begins a new sequence.
        reset_state: What a new sequence starts from. None is zeros.
    """

    lengths: AnyArray | None = None
    mask: AnyArray | None = None
    resets: AnyArray | None = None
    reset_state: PyTree = None

    @classmethod
    def unchecked(
        cls, lengths: object, mask: object, resets: object, reset_state: object
    ) -> "Masks":
        """A user's arguments as they came, on their way to be checked."""
        return cls._make((lengths, mask, resets, reset_state))

    @property
    def given(self) -> list[str]:
        """The names of those among `lengths`, `mask` and `resets` that are not None."""
        return [name for name in ("lengths", "mask", "resets") if getattr(self, name) is not None]

    @property
    def is_ragged(self) -> bool:
        """Whether some steps may not exist."""
        return self.lengths is not None or self.mask is not None

    def normalised(self, length: int) -> "Masks":
        """With JAX's arrays, and `lengths` as int32 from 0 to `length`."""
        lengths = self.lengths
        if lengths is not None:
            # Narrow integers cannot hold T, and wide ones may not fit int32 until they are clamped.
            lengths = jnp.asarray(lengths, jnp.int32 if lengths.dtype.itemsize < 4 else None)
            lengths = jnp.clip(lengths, 0, jnp.asarray(length, lengths.dtype)).astype(jnp.int32)
        return self._with_flags(jnp.asarray)._replace(lengths=lengths)

    def time_first(self, time_axis: int) -> "Masks":
        return self._with_flags(lambda flags: jnp.moveaxis(flags, time_axis, 0))

    def prepared(self, time_axis: int, directions: Sequence[bool]) -> "Prepared":
        """As back ends take them. `directions` says for each whether it runs in reverse."""
        lengths = None if self.lengths is None else jnp.asarray(self.lengths)
        mask, resets = (
            None if flags is None else jnp.asarray(flags, bool)
            for flags in (self.mask, self.resets)
        )
        if mask is not None:
            lengths, mask = None, valid_steps(lengths, mask, mask.shape[time_axis], time_axis)
        if resets is None or not directions:
            return Prepared(lengths, mask, None)
        each = tuple(restarts(resets, lengths, mask, time_axis, reverse) for reverse in directions)
        return Prepared(lengths, mask, each)

    def valid(self, length: int, time_axis: int) -> Array | None:
        """A flag for each step of each row, false where it does not exist. None is all true."""
        return self.prepared(time_axis, ()).valid(length, time_axis)

    # The following take time to be the first axis.

    @property
    def batch(self) -> Shape:
        """The longest batch that any of them has."""
        shapes = [flags.shape[1:] for flags in (self.mask, self.resets) if flags is not None]
        return max([*shapes, () if self.lengths is None else self.lengths.shape], key=len)

    def over_whole_batch(self) -> "Masks":
        """With booleans for flags, and each repeated along the batch's axes that it lacks."""
        batch = self.batch
        lengths = None if self.lengths is None else _spread(self.lengths, batch)
        spread = self._with_flags(
            lambda flags: _spread(flags.astype(bool), (flags.shape[0], *batch))
        )
        return spread._replace(lengths=lengths)

    def first_real(self, reverse: bool) -> tuple[Array, Array]:
        """The time of the first real step that each row takes, and whether it has one."""
        lengths, mask, _ = self.over_whole_batch().prepared(0, ())
        return masking.first_real(lengths, mask, reverse)

    def resets_at_first_real(self, otherwise: Array | bool) -> Array:
        """Whether each row's earliest real step has a reset. With no such step, `otherwise`."""
        resets = self.over_whole_batch().resets
        assert resets is not None
        if not self.is_ragged:
            return jnp.asarray(resets)[0]
        time, exists = self.first_real(reverse=False)
        return jnp.where(exists, masking.at_time(jnp.asarray(resets), time), otherwise)

    def _with_flags(self, function: Callable[[AnyArray], Array]) -> "Masks":
        mask, resets = jax.tree.map(function, (self.mask, self.resets))
        return self._replace(mask=mask, resets=resets)


class Prepared(NamedTuple):
    """Masks in the form that back ends take.

    Attributes:
        lengths: int32 from 0 to the number of steps. It is never given with `mask`.
        mask: False where a step does not exist.
        restarts: For each direction, true where the state is reset just before that direction
            takes the step. They are false where the step does not exist.
    """

    lengths: Array | None
    mask: Array | None
    restarts: tuple[Array, ...] | None

    def valid(self, length: int, time_axis: int) -> Array | None:
        return valid_steps(self.lengths, self.mask, length, time_axis)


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


def _spread(array: AnyArray, shape: Shape) -> Array:
    return jnp.broadcast_to(lax.expand_dims(array, range(array.ndim, len(shape))), shape)
