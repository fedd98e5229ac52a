"""The `reference` back end: the equations, one step at a time, under ordinary autodiff.

`fnrnn.trace` and its relatives run this code too, so what they show is what it computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.masks import restarted, valid_steps, where
from fnrnn._backends.problem import Inputs, Layer, Linear, Outputs
from fnrnn._cells.cell import Arrays, Values
from fnrnn._program.cells import BuiltIn


class Step(NamedTuple):
    """All that one step reads and computes. `a` and `u` hold every gate, side by side."""

    x: Array
    before: Arrays
    a: Array
    u: Array
    values: Values
    after: Arrays


class Probes(NamedTuple):
    """Zeros to add to those fields of a `Step`. A probe's gradient is its field's gradient."""

    x: Any = None
    a: Any = None
    u: Any = None
    after: Any = None


def run(layer: Layer, inputs: Inputs, scan: Callable[..., Any] = lax.scan) -> Outputs:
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
    scan: Callable[..., Any] = lax.scan,
) -> tuple[Array, Arrays, Step | None]:
    """One direction's output and final state. With `probes`, also its steps, time first."""
    own = layer.built_in
    assert own is not None
    reverse, dtype, axis = layer.reverse[index], own.dtype, layer.time_axis
    weights = jax.tree.map(lambda weight: weight.astype(dtype), inputs.weights[index])
    reset_state = inputs.reset_states and inputs.reset_states[index]
    sequences = (
        inputs.xs[0].astype(dtype),
        valid_steps(inputs.lengths, inputs.mask, inputs.front[axis], axis),
        inputs.restarts and inputs.restarts[index],
    )
    sequences = jax.tree.map(lambda sequence: jnp.moveaxis(sequence, axis, 0), sequences)

    def advance(state: Arrays, now: Any) -> tuple[Arrays, tuple[Array, Step | None]]:
        x, valid, restart, probe = now
        before = restarted(restart, state, reset_state)
        # Padding is zeroed on the way in too: masking only the result lets NaN into gradients.
        step = _step(own, weights, where(valid, x), where(valid, before), probe or Probes())
        return where(valid, step.after, state), (where(valid, step.after[0]), probe and step)

    with jax.named_scope("reverse" if reverse else "forward"):
        state, (ys, steps) = scan(
            advance, inputs.states[index], (*sequences, probes), reverse=reverse
        )
    return jnp.moveaxis(ys, 0, axis), state, steps


def _step(
    layer: BuiltIn, weights: tuple[Linear, ...], x: Array, before: Arrays, probes: Probes
) -> Step:
    cell, (ih, hh, *projection) = layer.cell, weights

    def by_gate(joined: Array) -> Arrays:
        return tuple(jnp.split(joined, len(cell.gates), axis=-1))

    a = _probed(linear(_probed(x, probes.x), ih, layer.precision), probes.a)
    u = _probed(linear(before[0], hh, layer.precision), probes.u)
    values = cell.step(by_gate(a), by_gate(u), before, layer.clip)
    h, *rest = (values[name] for name in cell.states)
    if projection:
        h = linear(h, projection[0], layer.precision)
    return Step(x, before, a, u, values, _probed((h, *rest), probes.after))


def linear(x: Array, weights: Linear, precision: lax.PrecisionLike) -> Array:
    y = jnp.matmul(x, weights.weight.T, precision=precision)
    return y if weights.bias is None else y + lax.expand_dims(weights.bias, range(y.ndim - 1))


def _probed(arrays: Any, probes: Any) -> Any:
    return arrays if probes is None else jax.tree.map(jnp.add, arrays, probes)
