"""The kernel's passes as operations, each with its twin from `xla`, and their `custom_vjp`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from fnrnn import _gelu
from fnrnn._backends import xla
from fnrnn._backends.native import call
from fnrnn._backends.problem import Inputs, Layer, Outputs
from fnrnn._primitive import Axes, Operation, Result, Role

_FLOAT32 = np.dtype(np.float32)


def run(layer: Layer, inputs: Inputs, required: bool) -> Outputs:
    """Run a layer on the kernel. Unless it is `required`, `xla` serves where the kernel cannot."""
    inference = _forward(layer, inputs, required, save=False)
    inference = replace(inference, derivative=partial(differentiable, layer, required))
    with jax.named_scope(layer.scope):
        return inference(Axes(inputs.x.ndim - 1, layer.time_axis), inputs)[0]


def differentiable(layer: Layer, required: bool, axes: Axes, wanted: Inputs, inputs: Inputs) -> Any:
    """A layer as a `custom_vjp`.

    It is built when the layer is differentiated, so after any `vmap` inside the gradient has been
    folded into the batch, and anew for each set of `wanted` gradients. One shared `custom_vjp` that
    recorded the set in its residuals would get a stale one from `jit`'s cache.
    """

    @jax.custom_vjp
    def function(inputs: Inputs) -> Outputs:
        return _forward(layer, inputs, required, save=False)(axes, inputs)[0]

    def forward(inputs: Inputs) -> tuple[Outputs, Any]:
        outputs, saved = _forward(layer, inputs, required, save=True)(axes, inputs)
        return outputs, (inputs, outputs.y, saved)

    def backward(kept: Any, d_out: Outputs) -> tuple[Inputs]:
        operands = (*kept, d_out)
        return (_backward(layer, wanted, axes, operands, required)(axes, operands),)

    function.defvjp(forward, backward)
    return function(inputs)


def _forward(layer: Layer, inputs: Inputs, required: bool, save: bool) -> Operation:
    y_width, saved_width = call.output_widths(layer, inputs, save)
    y: Any = Result(Role.SEQUENCE, (y_width,), _FLOAT32)
    saved = Result(Role.SEQUENCE, (saved_width,), _FLOAT32) if saved_width else None
    states = jax.tree.map(lambda part: Result(Role.ROW, part.shape[-1:], _FLOAT32), inputs.states)
    return Operation(
        f"{layer.cell.name}_{'forward' if save else 'inference'}",
        kernel=lambda time, inputs: call.forward(_at(layer, time), inputs, save),
        portable=lambda time, inputs: xla.forward(_at(layer, time), inputs, save),
        roles=_roles(inputs),
        results=(Outputs(y, states), (saved,) * len(layer.reverse)),
        required=required,
    )


def _backward(layer: Layer, wanted: Inputs, axes: Axes, operands: Any, required: bool) -> Operation:
    inputs, _, saved, d_out = operands
    # The state's gradient is the backward loop's carry, so it costs nothing.
    wanted = wanted._replace(states=_all(True, inputs.states))

    def only_wanted(tree: Inputs) -> Inputs:
        floats = (wanted[:3], tree[:3])
        return Inputs(*jax.tree.map(lambda flag, leaf: leaf if flag else None, *floats))

    def gradient_type(role: Role, array: Array) -> Result:
        return Result(role, array.shape[len(axes.of(role)) :], array.dtype)

    sequences = _all(Role.SEQUENCE, (d_out.y, saved))
    return Operation(
        f"{layer.cell.name}_backward",
        kernel=lambda time, operands: call.backward(_at(layer, time), wanted, *operands),
        portable=lambda time, operands: only_wanted(xla.backward(_at(layer, time), *operands)),
        roles=(_roles(inputs), *sequences, Outputs(sequences[0], _all(Role.ROW, d_out.states))),
        results=only_wanted(jax.tree.map(gradient_type, _roles(inputs), inputs)),
        required=required,
    )


def gelu(x: Array, dy: Array | None, tanh: bool, required: bool) -> Array:
    """GELU of `x`, or with `dy` its gradient."""
    operands = (x,) if dy is None else (x, dy)
    formula: Any = _gelu.value if dy is None else _gelu.gradient
    operation = Operation(
        "gelu" if dy is None else "gelu_backward",
        kernel=lambda _, operands: call.gelu(tanh, *operands),
        portable=lambda _, operands: formula(*operands, tanh),
        roles=_all(Role.SEQUENCE, operands),
        results=Result(Role.SEQUENCE, (), x.dtype),
        required=required,
    )
    return operation(Axes(x.ndim, time=None), operands)


def _roles(inputs: Inputs) -> Inputs:
    roles = (Role.SEQUENCE, Role.ROW, Role.SHARED, Role.ROW, Role.SEQUENCE)
    return Inputs(*map(_all, roles, inputs))


def _all(leaf: Any, tree: Any) -> Any:
    return jax.tree.map(lambda _: leaf, tree)


def _at(layer: Layer, time_axis: Any) -> Layer:
    return replace(layer, time_axis=time_axis)
