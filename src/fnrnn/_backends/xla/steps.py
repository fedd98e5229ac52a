"""Sequences as a scan meets them: time first, in the order of one direction, with their masks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.masking import restarted, where
from fnrnn._engine.problem import Inputs, Layer, Linear


class Scanned(NamedTuple):
    """What one direction reads at each step.

    Attributes:
        xs: The inputs, which are finite in padding.
        valid: False in padding. None if there is none.
        restart: True where the state is reset before the step. None if it never is.
        kept: For the backward pass: the outputs, the saved values and the outputs' gradients.
    """

    xs: Arrays
    valid: Array | None
    restart: Array | None
    kept: PyTree = None


class Unscanned(NamedTuple):
    """What else one direction reads. `d_final` is for the backward pass."""

    weights: tuple[Linear, ...]
    invariants: Arrays
    initial: Arrays
    reset_state: Arrays | None
    d_final: Arrays | None = None


def to_steps(
    layer: Layer, inputs: Inputs, direction: int, kept: PyTree = None
) -> tuple[Scanned, Unscanned]:
    """One direction's arrays. The inputs' padding is zeros."""
    valid = inputs.valid(layer.time_axis)
    xs = where(valid, inputs.xs)
    steps = Scanned(xs, valid, inputs.restarts[direction] if inputs.restarts else None, kept)
    steps = jax.tree.map(lambda a: jnp.moveaxis(a, layer.time_axis, 0), steps)
    if layer.reverse[direction]:
        steps = jax.tree.map(lambda a: lax.rev(a, (0,)), steps)
    reset = inputs.reset_states[direction] if inputs.reset_states else None
    return steps, Unscanned(
        inputs.weights[direction], inputs.invariants, inputs.states[direction], reset
    )


def from_steps(layer: Layer, direction: int, sequences: PyTree) -> PyTree:
    """Put sequences that are in one direction's order back into the layer's."""
    if layer.reverse[direction]:
        sequences = jax.tree.map(lambda a: lax.rev(a, (0,)), sequences)
    return jax.tree.map(lambda a: jnp.moveaxis(a, 0, layer.time_axis), sequences)


def pad_steps(steps: Scanned, count: int) -> Scanned:
    """Add `count` steps of padding at the end."""
    if count == 0:
        return steps
    padded = jax.tree.map(
        lambda a: lax.pad(a, jnp.zeros((), a.dtype), [(0, count, 0)] + [(0, 0, 0)] * (a.ndim - 1)),
        steps,
    )
    if steps.valid is not None:
        return padded
    valid = np.arange(len(padded.xs[0])) < len(steps.xs[0])
    return padded._replace(valid=jnp.asarray(valid.reshape(-1, *[1] * (steps.xs[0].ndim - 2))))


def states_before(steps: Scanned, fixed: Unscanned, after: Arrays, has_gaps: bool) -> Arrays:
    """The state that each step started from, given the state that each one ended with."""
    first, reset_state = jax.tree.map(lambda part: part[None], (fixed.initial, fixed.reset_state))
    before = tuple(jnp.concatenate([f, a[:-1]]) for f, a in zip(first, after, strict=True))
    if steps.valid is not None:
        continues = jnp.concatenate([steps.valid[:1], steps.valid[:-1]])
        if has_gaps:  # The state waits from one real step to the next.
            times = lax.broadcasted_iota(jnp.int32, continues.shape, 0)
            latest = lax.cummax(jnp.where(continues, times, 0))[..., None]
            before = tuple(jnp.take_along_axis(b, latest, 0, mode="clip") for b in before)
        else:  # In reverse, padding comes first, and the initial state waits for the real steps.
            before = where(continues, before, first)
        before = where(steps.valid, before)
    return restarted(steps.restart, before, reset_state)
