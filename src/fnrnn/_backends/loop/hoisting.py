"""A step that is no program, with its input products and its weights' gradients out of the loop.

Only a gradient gains by it: what costs is adding to a weight's gradient in every step.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._base import undocumented
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import Jaxpr, jaxprs_in
from fnrnn._engine.primitive import varying
from fnrnn._engine.spans import Loop, StepFunction
from fnrnn._engine.tangents import Watch, differentiated_by
from fnrnn._tracing.equations import Equation, Value, Varies, compute, needed
from fnrnn._tracing.primitives import CALLS, CUSTOM_CALLS
from fnrnn._tracing.products import is_with_matrix, operand_index
from fnrnn._tracing.step import TracedStep

# A smaller matrix stays in the cache, and XLA fuses its product with what lies around it.
_LEAST_WEIGHTS = 4096
# With a larger result beside its weight, keeping that for all steps costs more than is saved.
_LEAST_WEIGHTS_PER_RESULT = 16


def moved(step: TracedStep, length: int) -> tuple[list[Equation], list[Equation]]:
    """The products that leave the loop, and those of which only the weight's gradient does."""
    products = [e for e in step.equations if is_with_matrix(e) and _pays(e, length)]
    return (
        [e for e in products if e.varies is Varies.WITH_INPUT and _has_no_rule(e.inputs)],
        [e for e in products if e.varies is Varies.WITH_STATE and _has_no_rule([_weight(e)])],
    )


def run(
    body: StepFunction, loop: Loop, state: list[Array], xs: PyTree
) -> tuple[list[Array], list[Array]]:
    """`loop(body, state, xs)`, for flat lists of states and outputs."""
    types = jax.tree.map(lambda x: undocumented.one_step_of(x, loop.length), xs)
    jaxpr = jax.make_jaxpr(body)(state, types)
    step = TracedStep(jaxpr.jaxpr, len(state), CALLS)
    early, late = moved(step, loop.length)

    def scan(
        ready: list[Value], weights: list[Array], probes: dict[int, Array], arrays: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Computes `ready` first. Also returns the operand of each product that has a probe."""
        consts, state, xs = arrays
        if ready:
            xs = [*xs, *jax.vmap(partial(step.of_inputs, ready, consts))(xs)]

        def body(state: list[Array], now: PyTree) -> tuple[PyTree, PyTree]:
            (xs, probes), operands = now, {}

            def multiply(index: int, *inputs: Array) -> list[Array]:
                operand = inputs[operand_index(late[index])]
                result = _multiply(late[index], weights[index], operand)
                if index in probes:
                    operands[index], result = operand, _probed(result, probes[index])
                return [result]

            values = (*step.consts, *step.states, *step.xs, *ready)
            given = dict(zip(values, (*consts, *state, *xs), strict=True))
            replacements = {equation: partial(multiply, i) for i, equation in enumerate(late)}
            results = compute([*step.after, *step.ys], given, replacements)
            return results[: len(state)], (results[len(state) :], operands)

        state, (ys, operands) = loop(body, state, (xs, probes))
        return (state, ys), operands

    def function(operands: tuple[list[Array], PyTree]) -> PyTree:
        return scan([], operands[0], {}, operands[1])[0]

    def rule(
        primals: tuple[list[Array], PyTree], tangents: dict[int, Array]
    ) -> tuple[PyTree, list[Array | None]]:
        """A weight's tangent enters at every step as `operand · tangent`: one product for all."""
        weights, arrays = primals
        d_weights = {i: d for i, d in tangents.items() if i < len(weights)}
        d_arrays = {i - len(weights): d for i, d in tangents.items() if i >= len(weights)}
        leaves, types = jax.tree.leaves(arrays), {i: late[i].outputs[0].aval for i in d_weights}
        probes = {i: jnp.zeros((loop.length, *t.shape), t.dtype) for i, t in types.items()}
        ready, watch = [equation.outputs[0] for equation in early], Watch()

        def probed(probes: dict[int, Array], perturbed: dict[int, Array]) -> tuple[PyTree, PyTree]:
            results, operands = varying(partial(scan, ready, weights, probes), arrays)(perturbed)
            return watch(results), operands

        results, push_forward, operands = jax.linearize(
            probed, probes, {index: leaves[index] for index in d_arrays}, has_aux=True
        )
        d_probes = {
            i: jax.vmap(partial(_multiply, late[i], d))(operands[i]) for i, d in d_weights.items()
        }
        return results, watch.present(push_forward(d_probes, d_arrays))

    weights = step.invariants([_weight(equation) for equation in late], jaxpr.consts)
    operands = (weights, (jaxpr.consts, state, jax.tree.leaves(xs)))
    return differentiated_by(function, rule, operands, maps=_maps_once_linearised(jaxpr.jaxpr))


def _maps_once_linearised(jaxpr: Jaxpr) -> bool:
    """`vmap` refuses a linearised `custom_vjp`, and leaves a `cond` that cannot be transposed."""
    return all(
        e.primitive.name not in ("custom_vjp_call", "cond")
        and all(map(_maps_once_linearised, jaxprs_in(e.params)))
        for e in jaxpr.eqns
    )


def _has_no_rule(values: list[Value]) -> bool:
    """Whether no custom derivative would leave the loop with them.

    The loop may need the same call for something else, and each copy would then get a part of the
    gradient. And in a second derivative, JAX 0.10 drops the rules in a loop but keeps the others.
    """
    return all(e.name not in CUSTOM_CALLS and e.is_linear for e in needed(values))


def _pays(equation: Equation, length: int) -> bool:
    """Whether adding to its gradient in every step costs more than keeping each step's result."""
    weight, result = _weight(equation).aval, equation.outputs[0].aval
    sizes, mesh = (length, *weight.shape, *result.shape), result.sharding.mesh
    if any(map(jax.export.is_symbolic_dim, sizes)) or mesh.explicit_axes or mesh.manual_axes:
        return False
    is_float = jnp.issubdtype(result.dtype, jnp.floating)
    return (
        is_float
        and length > 1
        and weight.size >= max(_LEAST_WEIGHTS, _LEAST_WEIGHTS_PER_RESULT * result.size)
    )


def _weight(equation: Equation) -> Value:
    return equation.inputs[1 - operand_index(equation)]


def _multiply(equation: Equation, weight: Array, operand: Array) -> Array:
    return equation(*((weight, operand) if operand_index(equation) else (operand, weight)))[0]


@jax.custom_jvp
def _probed(result: Array, probe: Array) -> Array:
    """`result + probe` for a probe of zeros, which therefore need not exist."""
    return result


_probed.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
