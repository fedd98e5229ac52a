"""The `reference` back end: the equations, one step at a time, under ordinary autodiff."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.problem import Inputs, Layer, Outputs, state_dtype
from fnrnn._cells.cell import Arrays


def run(layer: Layer, inputs: Inputs) -> Outputs:
    """Run each direction in turn."""
    ys, states = zip(
        *(_direction(layer, inputs, d) for d in range(len(layer.reverse))), strict=True
    )
    return Outputs(jnp.concatenate(ys, axis=-1), states)


def _direction(layer: Layer, inputs: Inputs, index: int) -> tuple[Array, Arrays]:
    cell, reverse = layer.cell, layer.reverse[index]
    dtype = state_dtype(inputs.x.dtype)
    w = jax.tree.map(lambda weight: weight.astype(dtype), inputs.weights[index])
    xs = jnp.moveaxis(inputs.x.astype(dtype), layer.time_axis, 0)
    restarts = inputs.restarts and jnp.moveaxis(inputs.restarts[index], layer.time_axis, 0)

    def linear(x: Array, weight: Array, bias: Array | None) -> Array:
        y = jnp.matmul(x, weight.T, precision=layer.precision)
        return y if bias is None else y + lax.expand_dims(bias, range(y.ndim - 1))

    def step(state: Arrays, now: tuple[Array, Array, Array | None]) -> tuple[Arrays, Array]:
        t, x, restart = now
        before = state
        if restart is not None:
            before = tuple(jnp.where(restart[..., None], 0, part) for part in before)
        if inputs.lengths is not None:
            # Padding is zeroed on the way in too: masking only the result lets NaN into gradients.
            valid = (t < inputs.lengths)[..., None]
            x, before = jax.tree.map(lambda part: jnp.where(valid, part, 0), (x, before))
        else:
            valid = None
        a = jnp.split(linear(x, w.weight_ih, w.bias_ih), len(cell.gates), axis=-1)
        u = jnp.split(linear(before[0], w.weight_hh, w.bias_hh), len(cell.gates), axis=-1)
        values = cell.step(tuple(a), tuple(u), before, layer.clip)
        h, *rest = (values[name] for name in cell.states)
        if w.weight_hr is not None:
            h = linear(h, w.weight_hr, None)
        if valid is None:
            return (h, *rest), h
        frozen = jax.tree.map(lambda new, old: jnp.where(valid, new, old), (h, *rest), state)
        return frozen, jnp.where(valid, h, 0)

    steps = (jnp.arange(xs.shape[0], dtype=jnp.int32), xs, restarts)
    with jax.named_scope("reverse" if reverse else "forward"):
        state, ys = lax.scan(step, inputs.states[index], steps, reverse=reverse)
    return jnp.moveaxis(ys, 0, layer.time_axis), state
