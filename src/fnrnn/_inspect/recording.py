"""Running a stack on the `reference` back end, and keeping every step and its gradients."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._backends.loop import reference
from fnrnn._backends.loop.reference import Probes, StepRecord
from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays, state_dtype
from fnrnn._engine.problem import Inputs, Layer, Outputs
from fnrnn._ops import stack
from fnrnn._ops.stack import StackArrays, StackConfig

Results = tuple[Array, Arrays]


@partial(jax.jit, static_argnums=0)
def forward(config: StackConfig, operands: StackArrays) -> tuple[Results, list[StepRecord]]:
    """The output and the final state, and the steps of each layer and direction."""
    return _run(config, operands, _zero_probes(config, operands))


@partial(jax.jit, static_argnums=0)
def backward(
    config: StackConfig, operands: StackArrays, d_results: Results
) -> tuple[list[Probes], StackArrays]:
    """The gradients of those steps, and of the operands."""

    def run(probes: list[Probes], x: Array, hx: PyTree, params: PyTree) -> Results:
        return _run(config, operands._replace(x=x, hx=hx, params=params), probes)[0]

    x, params = operands.x, operands.params
    hx = jax.tree.map(lambda part: part.astype(d_results[1][0].dtype), operands.hx)
    _, pull_back = jax.vjp(run, _zero_probes(config, operands), x, hx, params)
    d_probes, *d_operands = pull_back(d_results)
    return d_probes, StackArrays(*d_operands)


def _run(
    config: StackConfig, operands: StackArrays, probes: list[Probes]
) -> tuple[Results, list[StepRecord]]:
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


def _zero_probes(config: StackConfig, operands: StackArrays) -> list[Probes]:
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
