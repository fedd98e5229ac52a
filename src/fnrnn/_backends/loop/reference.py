"""The `reference` back end: the equations, one step at a time, under ordinary autodiff.

`fnrnn.trace` and its relatives run this code too, so what they show is what it computes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays, Values
from fnrnn._engine import masking
from fnrnn._engine.masking import OneStep, where
from fnrnn._engine.problem import Inputs, Layer, Linear, Outputs
from fnrnn._tracing.cells import BuiltIn


class StepRecord(NamedTuple):
    """All that one step reads and computes. `a` and `u` hold every gate, side by side."""

    x: Array
    before: Arrays
    a: Array
    u: Array
    values: Values
    after: Arrays


class Probes(NamedTuple):
    """Zeros to add to those fields of a `StepRecord`. Each has its field's gradient."""

    x: PyTree = None
    a: PyTree = None
    u: PyTree = None
    after: PyTree = None


def run(
    layer: Layer, inputs: Inputs, scan: Callable[..., tuple[PyTree, PyTree]] = lax.scan
) -> Outputs:
    """Run each direction in turn."""
    ys, states, _ = zip(
        *(run_direction(layer, inputs, d, None, scan) for d in range(len(layer.reverse))),
        strict=True,
    )
    return Outputs((jnp.concatenate(ys, axis=-1),), states)


def run_direction(
    layer: Layer,
    inputs: Inputs,
    index: int,
    probes: Probes | None = None,
    scan: Callable[..., tuple[PyTree, PyTree]] = lax.scan,
) -> tuple[Array, Arrays, StepRecord | None]:
    """One direction's output and final state. With `probes`, also its steps, time first."""
    cell = layer.built_in
    assert cell is not None
    reverse, axis = layer.reverse[index], layer.time_axis
    weights = jax.tree.map(lambda weight: weight.astype(cell.dtype), inputs.weights[index])
    reset_state = inputs.reset_states and inputs.reset_states[index]
    restart = None if inputs.restarts is None else inputs.restarts[index]
    x, valid, restart = jax.tree.map(
        lambda sequence: jnp.moveaxis(sequence, axis, 0),
        (inputs.xs[0].astype(cell.dtype), inputs.valid(axis), restart),
    )

    def step(before: Arrays, now: OneStep) -> tuple[Arrays, tuple[Array, StepRecord | None]]:
        x, probe = now.xs
        # A masked row computes on zeros: masking only its result would let NaN into gradients.
        x, before = where(now.valid, (x, before))
        record = _step(cell, weights, x, before, probe or Probes())
        return record.after, (record.after[0], None if probe is None else record)

    steps = OneStep((x, probes), valid, restart)
    with jax.named_scope("reverse" if reverse else "forward"):
        state, (ys, records) = scan(
            masking.masked(step, reset_state), inputs.states[index], steps, reverse=reverse
        )
    return jnp.moveaxis(ys, 0, axis), state, records


def _step(
    layer: BuiltIn, weights: tuple[Linear, ...], x: Array, before: Arrays, probes: Probes
) -> StepRecord:
    cell, (ih, hh, *projection) = layer.cell, weights

    def by_gate(joined: Array) -> Arrays:
        return tuple(jnp.split(joined, len(cell.gates), axis=-1))

    a = _probed(linear(_probed(x, probes.x), ih, layer.precision), probes.a)
    u = _probed(linear(before[0], hh, layer.precision), probes.u)
    values = cell.step(by_gate(a), by_gate(u), before, layer.clip)
    h, *rest = (values[name] for name in cell.states)
    if projection:
        h = linear(h, projection[0], layer.precision)
    return StepRecord(x, before, a, u, values, _probed((h, *rest), probes.after))


def linear(x: Array, weights: Linear, precision: lax.PrecisionLike) -> Array:
    y = jnp.matmul(x, weights.weight.T, precision=precision)
    return y if weights.bias is None else y + lax.expand_dims(weights.bias, range(y.ndim - 1))


def _probed(arrays: PyTree, probes: PyTree) -> PyTree:
    return arrays if probes is None else jax.tree.map(jnp.add, arrays, probes)
