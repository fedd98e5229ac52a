"""A layer's two passes for JAX to differentiate, as it would the step that the program came from.

They serve forward mode and higher derivatives, so the step keeps its custom derivatives. A masked
row repeats its first real step, and no gradient leaves it.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.xla import products
from fnrnn._backends.xla.passes import summed_over_directions
from fnrnn._backends.xla.schedule import CPU
from fnrnn._backends.xla.steps import Scanned, Unscanned, from_steps, to_steps
from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine import masking
from fnrnn._engine.masking import OneStep, restarted, where
from fnrnn._engine.problem import Inputs, Layer, Linear, Outputs
from fnrnn._program.evaluate import Evaluator
from fnrnn._program.program import Matrix, Program


def forward(layer: Layer, inputs: Inputs, guarded: bool = True) -> Outputs:
    """The outputs and the final states. JAX can transpose them only if they are not `guarded`."""
    states, ys = [], []
    for direction in range(len(layer.reverse)):
        steps, fixed = _prepared(layer, inputs, direction)
        stand_ins = _stand_ins(steps, fixed)
        stand_ins = lax.stop_gradient(stand_ins) if guarded else stand_ins
        step = partial(_step, layer.program, guarded, stand_ins, fixed)
        final, outputs = lax.scan(step, fixed.initial, steps)
        states.append(final)
        ys.append(from_steps(layer, direction, outputs))
    return Outputs(jax.tree.map(lambda *y: jnp.concatenate(y, axis=-1), *ys), tuple(states))


def backward(layer: Layer, inputs: Inputs, d_out: Outputs) -> Inputs:
    """The gradients of the inputs.

    This is a loop over each step's `vjp`. From the `vjp` of a loop, JAX 0.10 drops the custom
    derivatives, and a second derivative would then mix them with the true slopes.
    """
    count, dxs, gradients = len(layer.reverse), [], []
    for direction in range(count):
        dys = jax.tree.map(lambda dy, d=direction: jnp.split(dy, count, -1)[d], d_out.ys)
        steps, fixed = _prepared(layer, inputs, direction, dys)
        dx, gradient = _scan_backward(layer, steps, fixed, d_out.states[direction])
        dxs.append(from_steps(layer, direction, dx))
        gradients.append(gradient._replace(weights=_transposed(gradient.weights)))
    return summed_over_directions(inputs, dxs, gradients)


def _scan_backward(
    layer: Layer, steps: Scanned, fixed: Unscanned, d_final: Arrays
) -> tuple[Arrays, Unscanned]:
    step = partial(_step, layer.program, True, lax.stop_gradient(_stand_ins(steps, fixed)))
    live = [index for index in range(len(d_final)) if index not in layer.dead_states]

    def step_back(
        carry: tuple[Arrays, Unscanned], scanned: tuple[Arrays, Scanned]
    ) -> tuple[tuple[Arrays, Unscanned], Arrays]:
        (d_state, totals), (before, now) = carry, scanned

        def with_gradients(
            fixed: Unscanned, before: Arrays, xs: Arrays
        ) -> tuple[list[Array], list[Array]]:
            after, ys = step(fixed, before, now._replace(xs=xs))
            pairs = zip(ys, now.kept, strict=True)
            return [after[index] for index in live], [y for y, dy in pairs if dy is not None]

        pull_back = jax.vjp(with_gradients, fixed, before, now.xs)[1]
        d_fixed, d_state, dx = pull_back(([d_state[i] for i in live], jax.tree.leaves(now.kept)))
        return (d_state, jax.tree.map(jnp.add, totals, d_fixed)), dx

    _, befores = lax.scan(
        lambda state, now: (step(fixed, state, now)[0], state), fixed.initial, steps
    )
    carry = (d_final, jax.tree.map(jnp.zeros_like, fixed))
    (d_initial, totals), dxs = lax.scan(step_back, carry, (befores, steps), reverse=True)
    return dxs, totals._replace(initial=d_initial)


def _prepared(
    layer: Layer, inputs: Inputs, direction: int, kept: PyTree = None
) -> tuple[Scanned, Unscanned]:
    """One direction's arrays, with the weights transposed once, as a CPU's products read them."""
    steps, fixed = to_steps(layer, inputs, direction, kept)
    return steps, fixed._replace(weights=_transposed(fixed.weights))


def _transposed(linears: Sequence[Linear]) -> tuple[Linear, ...]:
    return tuple(Linear(weight.T, bias) for weight, bias in linears)


def _stand_ins(steps: Scanned, fixed: Unscanned) -> tuple[Arrays, Arrays] | None:
    """The states and the inputs of each row's first real step."""
    if steps.valid is None:
        return None
    time, exists = masking.first_real(None, steps.valid, reverse=False)
    restart = None if steps.restart is None else masking.at_time(steps.restart, time)
    state = restarted(restart, fixed.initial, fixed.reset_state)
    return state, tuple(masking.stand_in(x, time, exists) for x in steps.xs)


def _step(
    program: Program,
    guarded: bool,
    stand_ins: tuple[Arrays, Arrays] | None,
    fixed: Unscanned,
    state: Arrays,
    now: Scanned,
) -> tuple[Arrays, Arrays]:
    guard = now.valid if guarded else None

    def multiply(matrix: Matrix, linear: Linear, operand: Array) -> Array:
        product = products.product(matrix, linear, CPU)
        return masking.detached(guard, product(masking.finite(guard, operand)))

    def step(before: Arrays, now: OneStep) -> tuple[Arrays, Arrays]:
        before, xs = where(now.valid, (before, now.xs), stand_ins)
        invariants = masking.detached(guard, fixed.invariants)
        leaves = {"state": before, "sequence": xs, "invariant": invariants}
        linears = zip(program.matrices, _transposed(fixed.weights), strict=True)
        values = Evaluator(leaves, {}, [partial(multiply, *pair) for pair in linears])
        after, outputs = map(values.all, program.differentiable)
        return after, outputs

    return masking.masked(step, fixed.reset_state)(state, OneStep(now.xs, now.valid, now.restart))
