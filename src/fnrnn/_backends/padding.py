"""What a loop computes in a masked row: the first real step of that row, over again.

An input is replaced only where the flow of data shows that no real row reads it, or that it has
the batch's axes. Where that flow cannot be followed, nothing finite is replaced.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, Ref, lax

from fnrnn._backends import masks
from fnrnn._backends.guards import Axes, Flow, aligned, mask_for
from fnrnn._backends.spans import Steps, reset_at_first_step
from fnrnn._program.equations import Value
from fnrnn._program.step import Step


class StandIn(NamedTuple):
    """What takes the place of one argument's masked rows.

    Attributes:
        array: None if nothing does.
        axes: Where it has the batch's axes.
        is_lost: Whether it may have rows that the flow does not show.
    """

    array: Any
    axes: Axes
    is_lost: bool = False

    def __call__(self, valid: Array | None, x: Any) -> Any:
        """One step of the argument, with its masked rows replaced."""
        if valid is None:
            return x
        if self.array is not None:
            x = masks.where(mask_for(valid, self.axes, x), x, self.array)
        if self.is_lost and _is_plain(x) and jnp.issubdtype(x.dtype, jnp.inexact):
            rank = max(n for n in range(valid.ndim + 1) if x.shape[:n] == valid.shape[:n])
            if (mask := mask_for(valid, {axis: axis for axis in range(rank)}, x)) is not None:
                x = jnp.where(mask | jnp.isfinite(x), x, masks.harmless(x))
        return x


UNCHANGED = StandIn(None, {})
UNFOLLOWED = StandIn(None, {}, is_lost=True)


def for_inputs(step: Step, flow: Flow, steps: Steps, reverse: bool, detach: bool) -> list[StandIn]:
    """For each input. With `detach`, a stand-in that no real row reads has no gradient."""

    each_row = masks.first_real(*steps.real(), reverse)

    def stand_in(value: Value, xs: Any) -> StandIn:
        if not _is_plain(xs):
            return UNCHANGED
        axes = flow.shown(value)
        others = [axis for axis in range(len(steps.batch)) if axis not in axes]
        first = masks.first_of_any(*each_row, others, reverse)
        time, exists = (aligned(array, axes, xs.ndim - 1) for array in first)
        if detach and is_unread(flow, value):
            xs = lax.stop_gradient(xs)
        return StandIn(masks.stand_in(xs, time, exists), axes, flow.is_lost(value))

    return list(map(stand_in, step.xs, steps.xs))


def for_states(
    step: Step, flow: Flow, steps: Steps, reverse: bool, init: Sequence[Any], reset_state: Any
) -> list[StandIn]:
    """For each state, what that row's first real step started from.

    A state that other rows read keeps the value that it has reached.
    """
    if steps.resets is not None and not reverse:
        init = masks.restarted(reset_at_first_step(steps, False), init, reset_state)
    return [
        StandIn(first, flow.separate(value)) if flow.is_separate(value) else UNCHANGED
        for value, first in zip(step.states, init, strict=True)
    ]


def is_unread(flow: Flow, value: Value) -> bool:
    """Whether no real row reads what is replaced of an input."""
    return flow.shown(value) == flow.separate(value)


def _is_plain(array: Any) -> bool:
    """Whether it holds numbers or booleans, and is no key or reference."""
    is_numeric = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, bool))
    return is_numeric and not isinstance(array, Ref)
