"""The `xla` back end: a `custom_vjp` whose forward pass is a scan and whose backward is its reverse.

Only what depends on the previous step is in the loops. The weight gradients are single products
after the backward loop, which on a mesh also puts their all-reduce outside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.problem import Inputs, Layer, Outputs, saved_names, state_dtype
from fnrnn._cells.cell import Arrays
from fnrnn._layout import Weights
from fnrnn._sharding import explicit_sharding

Saved = tuple[Array | None, ...]


class Schedule(NamedTuple):
    """How a platform likes its loops. `hoist` takes the input's product out of the forward one."""

    unroll: int
    hoist: bool


CPU = Schedule(unroll=1, hoist=False)
ACCELERATOR = Schedule(unroll=8, hoist=True)


class _Steps(NamedTuple):
    """One direction's sequences, with time first and in the order that the direction visits it."""

    x: Array
    valid: Array | None
    restart: Array | None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run(layer: Layer, inputs: Inputs) -> Outputs:
    """Run a layer. Outside a gradient, nothing is saved."""
    return forward(layer, inputs, save=False)[0]


def _run_forward(layer: Layer, inputs: Inputs) -> tuple[Outputs, tuple[Inputs, Array, Saved]]:
    outputs, saved = forward(layer, inputs, save=True)
    return outputs, (inputs, outputs.y, saved)


def _run_backward(layer: Layer, kept: tuple[Inputs, Array, Saved], d_out: Outputs) -> tuple[Inputs]:
    return (backward(layer, *kept, d_out),)


run.defvjp(_run_forward, _run_backward)


def forward(layer: Layer, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
    """The outputs, and with `save` what `backward` needs."""
    directions = [
        (_steps(layer, inputs, d), inputs.states[d], inputs.weights[d])
        for d in range(len(layer.reverse))
    ]
    results = _together(layer, partial(_scan_forward, layer, save), directions)
    ys, states, saved = zip(*results, strict=True)
    y = jnp.concatenate([_from_steps(layer, d, y) for d, y in enumerate(ys)], axis=-1)
    return Outputs(y, states), tuple(_from_steps(layer, d, s) for d, s in enumerate(saved))


def backward(layer: Layer, inputs: Inputs, y: Array, saved: Saved, d_out: Outputs) -> Inputs:
    """The gradients of the inputs. The compiler drops the products of those that go unused."""
    count = len(layer.reverse)
    ys, dys = jnp.split(y, count, axis=-1), jnp.split(d_out.y, count, axis=-1)
    directions = [
        (
            _steps(layer, inputs, d),
            inputs.states[d],
            inputs.weights[d],
            _to_steps(layer, d, (ys[d], saved[d], dys[d])),
            d_out.states[d],
        )
        for d in range(count)
    ]
    results = _together(layer, partial(_scan_backward, layer), directions)
    dxs, d_states, d_weights = zip(*results, strict=True)
    first, *others = (_from_steps(layer, d, dx) for d, dx in enumerate(dxs))
    return Inputs(sum(others, first).astype(inputs.x.dtype), d_states, d_weights)


def _scan_forward(
    layer: Layer, save: bool, schedule: Schedule, steps: _Steps, initial: Arrays, w: Weights
) -> tuple[Array, Arrays, Array | None]:
    cell, linear = layer.cell, partial(_linear, layer)
    names = saved_names(cell, w) if save else ()

    def step(state: Arrays, now: _Steps) -> tuple[Arrays, tuple[Array, Array | None]]:
        before = _select(now.restart, _zeros(state), state)
        a = now.x if schedule.hoist else linear(now.x, w.weight_ih, w.bias_ih)
        u = linear(before[0], w.weight_hh, w.bias_hh)
        values = cell.step(_split(a, cell.gates), _split(u, cell.gates), before, layer.clip)
        h, *rest = (values[name] for name in cell.states)
        if w.weight_hr is not None:
            h = linear(h, w.weight_hr)
        saved = jnp.concatenate([values[name] for name in names], axis=-1) if names else None
        return _if_valid(now.valid, (h, *rest), state), _if_valid(now.valid, (h, saved))

    if schedule.hoist:
        steps = steps._replace(x=linear(steps.x, w.weight_ih, w.bias_ih))
    final, (y, saved) = lax.scan(step, initial, steps, unroll=schedule.unroll)
    return y, final, saved


def _scan_backward(
    layer: Layer,
    schedule: Schedule,
    steps: _Steps,
    initial: Arrays,
    w: Weights,
    sequences: tuple[Array, Array | None, Array],
    d_final: Arrays,
) -> tuple[Array, Arrays, Weights]:
    cell, linear, outer = layer.cell, partial(_linear, layer), partial(_outer, layer)
    y, saved, dy = sequences
    names = saved_names(cell, w)
    values = {"h": y} | dict(zip(names, _split(saved, names) if names else (), strict=True))
    after = (y, *(values[name] for name in cell.states[1:]))
    before = _states_before(steps, initial, after)

    def step(d_state: Arrays, now: Any) -> tuple[Arrays, tuple[Array, Array | None, Array | None]]:
        valid, restart, values, before, dy = now
        dh = d_state[0] + dy
        d_after = (dh if w.weight_hr is None else linear(dh, w.weight_hr.T), *d_state[1:])
        das, dus, (dh_direct, *d_rest) = cell.derivative(values, before, d_after, layer.clip)
        da, du = jnp.concatenate(das, axis=-1), jnp.concatenate(dus, axis=-1)
        d_before = (dh_direct + linear(du, w.weight_hh.T), *d_rest)
        d_before = _select(restart, _zeros(d_before), d_before)
        stacked = (da, None if dus is das else du, None if w.weight_hr is None else dh)
        return _if_valid(valid, d_before, d_state), _if_valid(valid, stacked)

    scanned = (steps.valid, steps.restart, values, before, dy)
    d_initial, (da, du, dh) = lax.scan(step, d_final, scanned, reverse=True, unroll=schedule.unroll)
    du = da if du is None else du
    d_weights = Weights(
        outer(da, steps.x, w.weight_ih),
        outer(du, before[0], w.weight_hh),
        _total(da, w.bias_ih),
        _total(du, w.bias_hh),
        None if w.weight_hr is None else outer(dh, values["h"], w.weight_hr),
    )
    return linear(da, w.weight_ih.T), d_initial, d_weights


def _states_before(steps: _Steps, initial: Arrays, after: Arrays) -> Arrays:
    """The state that each step started from, given the state that each one ended with."""
    first = tuple(part[None] for part in initial)
    before = tuple(jnp.concatenate([f, a[:-1]]) for f, a in zip(first, after, strict=True))
    if steps.valid is not None:
        # In reverse, padding comes first, and the initial state waits for the first real step.
        continues = jnp.concatenate([steps.valid[:1], steps.valid[:-1]])
        before = _if_valid(steps.valid, _select(continues, first, before, invert=True))
    return _select(steps.restart, _zeros(before), before)


def _together(layer: Layer, scan: Callable[..., Any], directions: list[Any]) -> list[Any]:
    """Run `scan` on each direction's arguments. Two directions share one loop."""

    def scheduled(*arguments: Any) -> Any:
        on_cpu, elsewhere = partial(scan, CPU), partial(scan, ACCELERATOR)
        return lax.platform_dependent(*arguments, cpu=on_cpu, default=elsewhere)

    with jax.named_scope("+".join("reverse" if r else "forward" for r in layer.reverse)):
        if len(directions) == 1:
            return [scheduled(*directions[0])]
        results = jax.vmap(scheduled)(*jax.tree.map(lambda *a: jnp.stack(a), *directions))
    return [jax.tree.map(lambda a, d=d: a[d], results) for d in range(len(directions))]


def _steps(layer: Layer, inputs: Inputs, direction: int) -> _Steps:
    valid = None
    if inputs.lengths is not None:
        lengths = jnp.expand_dims(inputs.lengths, layer.time_axis)
        time = lax.broadcasted_iota(jnp.int32, inputs.x.shape[:-1], layer.time_axis)
        valid = time < lengths
    restart = None if inputs.restarts is None else inputs.restarts[direction]
    return _to_steps(layer, direction, _Steps(_if_valid(valid, inputs.x), valid, restart))


def _to_steps(layer: Layer, direction: int, sequences: Any) -> Any:
    moved = jax.tree.map(lambda a: jnp.moveaxis(a, layer.time_axis, 0), sequences)
    return jax.tree.map(lambda a: jnp.flip(a, 0), moved) if layer.reverse[direction] else moved


def _from_steps(layer: Layer, direction: int, sequence: Any) -> Any:
    if sequence is None:
        return None
    ordered = jnp.flip(sequence, 0) if layer.reverse[direction] else sequence
    return jnp.moveaxis(ordered, 0, layer.time_axis)


def _linear(layer: Layer, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x weightᵀ + bias`. Half types stay half in the product, which accumulates in float32."""
    wide = state_dtype(weight.dtype)
    contract = (((x.ndim - 1,), (1,)), ((), ()))
    y = lax.dot_general(x.astype(weight.dtype), weight, contract, layer.precision, wide)
    return y if bias is None else y + lax.expand_dims(bias.astype(wide), range(y.ndim - 1))


def _outer(layer: Layer, dy: Array, x: Array, weight: Array) -> Array:
    """The gradient of `weight` in `y = x weightᵀ`, summed over time and the batch."""
    axes = tuple(range(x.ndim - 1))
    return lax.dot_general(
        dy.astype(weight.dtype),
        x.astype(weight.dtype),
        ((axes, axes), ((), ())),
        layer.precision,
        state_dtype(weight.dtype),
        out_sharding=explicit_sharding(weight),
    ).astype(weight.dtype)


def _total(dy: Array, bias: Array | None) -> Array | None:
    return None if bias is None else dy.sum(tuple(range(dy.ndim - 1))).astype(bias.dtype)


def _split(joined: Any, names: tuple[str, ...]) -> Arrays:
    return tuple(jnp.split(joined, len(names), axis=-1))


def _zeros(arrays: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, arrays)


def _select(mask: Array | None, chosen: Any, otherwise: Any, invert: bool = False) -> Any:
    """`where` over the feature axis of each array. No mask is false everywhere."""
    if mask is None:
        return otherwise
    mask = (~mask if invert else mask)[..., None]
    return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, otherwise)


def _if_valid(valid: Array | None, real: Any, padding: Any = None) -> Any:
    """`real` in real steps and `padding` (zeros by default) in padded ones."""
    if valid is None:
        return real
    return _select(valid, real, _zeros(real) if padding is None else padding)
