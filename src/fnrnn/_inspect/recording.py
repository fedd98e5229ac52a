"""Running a stack on the `reference` back end, and keeping every step and its gradients."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._backends import reference
from fnrnn._backends.problem import Inputs, Layer, Outputs
from fnrnn._backends.reference import Probes, Step
from fnrnn._cells.cell import Arrays, state_dtype
from fnrnn._ops import stack
from fnrnn._ops.stack import Config, Operands

Results = tuple[Array, Arrays]


@partial(jax.jit, static_argnums=0)
def forward(config: Config, operands: Operands) -> tuple[Results, list[Step]]:
    """The output and the final state, and the steps of each layer and direction."""
    return _run(config, operands, _zero_probes(config, operands))


@partial(jax.jit, static_argnums=0)
def backward(
    config: Config, operands: Operands, d_results: Results
) -> tuple[list[Probes], Operands]:
    """The gradients of those steps, and of the operands."""

    def run(probes: list[Probes], x: Array, hx: Any, params: Any) -> Results:
        return _run(config, operands._replace(x=x, hx=hx, params=params), probes)[0]

    x, params = operands.x, operands.params
    hx = jax.tree.map(lambda part: part.astype(d_results[1][0].dtype), operands.hx)
    _, pull_back = jax.vjp(run, _zero_probes(config, operands), x, hx, params)
    d_probes, *d_operands = pull_back(d_results)
    return d_probes, Operands(*d_operands)


def _run(config: Config, operands: Operands, probes: list[Probes]) -> tuple[Results, list[Step]]:
    steps = []

    def run_layer(layer: Layer, inputs: Inputs) -> Outputs:
        ys, states = [], []
        for direction in range(len(layer.reverse)):
            y, state, kept = reference.run_direction(layer, inputs, direction, probes[len(steps)])
            ys.append(y)
            states.append(state)
            steps.append(kept)
        return Outputs((jnp.concatenate(ys, axis=-1),), tuple(states))

    return stack.run_layers(config, operands, run_layer), steps


def _zero_probes(config: Config, operands: Operands) -> list[Probes]:
    layout = config.layout
    x = jnp.moveaxis(operands.x, config.time_axis, 0)
    dtype = state_dtype(jnp.result_type(x, *operands.params.values()))

    def zeros(width: int) -> Array:
        # Made from the input, so that they are sharded as it is.
        return jnp.repeat(jnp.zeros_like(x[..., :1], dtype), width, axis=-1)

    def probes(layer: int) -> Probes:
        gates, features = layout.layer_shapes(layer)["weight_ih"]
        after = tuple(map(zeros, layout.state_sizes))
        return Probes(zeros(features), zeros(gates), zeros(gates), after)

    return [probes(layer) for layer in range(layout.num_layers) for _ in layout.directions]
