"""What a loop computes in a masked row: the first real step of that row, over again.

An input is replaced only where the flow of data shows that no real row reads it, or that it has
the batch's axes. Where that flow cannot be followed, nothing finite is replaced.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, Ref, lax

from fnrnn._backends.loop.guards import BatchPlaces, Flow, aligned, mask_for
from fnrnn._base.undocumented import varying_axes
from fnrnn._engine import masking
from fnrnn._engine.spans import ScanProblem
from fnrnn._tracing.equations import Value
from fnrnn._tracing.step import TracedStep


class StandIn(NamedTuple):
    """What takes the place of one argument's masked rows.

    Attributes:
        array: None if nothing does.
        axes: Where it has the batch's axes.
        is_lost: Whether it may have rows that the flow does not show.
    """

    array: Array | None
    axes: BatchPlaces
    is_lost: bool = False

    def __call__(self, valid: Array | None, x: Array) -> Array:
        """One step of the argument, with its masked rows replaced."""
        if valid is None:
            return x
        if self.array is not None:
            x = masking.where(mask_for(valid, self.axes, x), x, self.array)
        if self.is_lost and _is_plain(x) and jnp.issubdtype(x.dtype, jnp.inexact):
            rank = max(n for n in range(valid.ndim + 1) if x.shape[:n] == valid.shape[:n])
            if (mask := mask_for(valid, {axis: axis for axis in range(rank)}, x)) is not None:
                x = jnp.where(mask | jnp.isfinite(x), x, masking.harmless(x))
        return x


UNCHANGED = StandIn(None, {})
UNFOLLOWED = StandIn(None, {}, is_lost=True)


def for_inputs(step: TracedStep, flow: Flow, problem: ScanProblem, detach: bool) -> list[StandIn]:
    """For each input. With `detach`, a stand-in that no real row reads has no gradient."""
    reverse = problem.loop.reverse
    each_row = problem.masks.first_real(reverse)

    def stand_in(value: Value, xs: Array) -> StandIn:
        if not _is_plain(xs):
            return UNCHANGED
        axes = flow.shown(value)
        others = [axis for axis in range(len(problem.masks.batch)) if axis not in axes]
        first = masking.first_of_any(*each_row, others, reverse)
        time, exists = (aligned(array, axes, xs.ndim - 1) for array in first)
        if detach and is_unread(flow, value):
            xs = lax.stop_gradient(xs)
        return StandIn(masking.stand_in(xs, time, exists), axes, flow.is_lost(value))

    return list(map(stand_in, step.xs, problem.xs))


def for_states(step: TracedStep, flow: Flow, problem: ScanProblem, detach: bool) -> list[StandIn]:
    """For each state, what that row's first real step started from.

    A state that other rows read keeps the value that it has reached.
    """
    masks = problem.masks
    init, reset_state = problem.init, masks.reset_state
    if detach:
        init, reset_state = lax.stop_gradient((init, reset_state))
    if masks.resets is not None and not problem.loop.reverse:
        init = masking.restarted(masks.resets_at_first_real(otherwise=False), init, reset_state)
    return [
        StandIn(first, flow.separate(value)) if flow.is_separate(value) else UNCHANGED
        for value, first in zip(step.states, init, strict=True)
    ]


def agreed_between_devices(problem: ScanProblem) -> ScanProblem:
    """Inside `shard_map`, make an input that devices share finite at steps that none of them takes.

    No stand-in can replace such an input, and a gradient of 0 may be multiplied by it.
    """
    masks = problem.masks
    flags = [array for array in (masks.lengths, masks.mask) if array is not None]
    varying = frozenset().union(*map(varying_axes, flags))

    def finite(xs: Array) -> Array:
        axes = tuple(sorted(varying - varying_axes(xs), key=str)) if _is_plain(xs) else ()
        if not axes or not jnp.issubdtype(xs.dtype, jnp.inexact):
            return xs
        valid = masks.over_whole_batch().valid(problem.loop.length, 0)
        assert valid is not None
        rows = lax.psum(valid.sum(tuple(range(1, valid.ndim))), axes)
        return masking.where(rows > 0, xs, jnp.where(jnp.isfinite(xs), xs, masking.harmless(xs)))

    return problem._replace(xs=list(map(finite, problem.xs)))


def is_unread(flow: Flow, value: Value) -> bool:
    """Whether no real row reads what is replaced of an input."""
    return flow.shown(value) == flow.separate(value)


def _is_plain(array: Array) -> bool:
    """Whether it holds numbers or booleans, and is no key or reference."""
    is_numeric = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool))
    return is_numeric and not isinstance(array, Ref)
