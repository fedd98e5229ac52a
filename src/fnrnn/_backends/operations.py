"""A kernel's passes as operations, each with its twin from `xla`, and their derivatives.

The JVP of a layer runs the forward pass that saves, and leaves the tangents to a linear operation.
Forward mode lowers that to the plain JVP. Reverse mode transposes it, into the backward pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._backends import dependence, xla
from fnrnn._backends.loop import reference
from fnrnn._backends.xla.schedule import scan_once
from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.kernel import Kernel
from fnrnn._engine.primitive import LeadingAxes, Member, Operation, Pruned, Result, Role, varying
from fnrnn._engine.problem import Inputs, Layer, Outputs, Saved
from fnrnn._tracing.assembly import with_outputs, with_row_matrices

Kernels = tuple[Kernel, ...]
# Some leaves of an `Inputs`, or their tangents or gradients, by their flat index.
Leaves = dict[int, Any]


def run(kernels: Kernels, required: bool, layer: Layer, inputs: Inputs) -> Outputs:
    """Run a layer on the platform's kernel. Unless one is `required`, `xla` may serve."""
    is_one_step = inputs.leading_shape[layer.time_axis] == 1
    inference = _forward(kernels, required, layer, False, _roles(inputs), is_one_step)
    with jax.named_scope(layer.scope):
        return inference(LeadingAxes(len(inputs.leading_shape), layer.time_axis), inputs)[0]


def _forward(
    kernels: Kernels,
    required: bool,
    layer: Layer,
    save: bool,
    roles: Inputs,
    is_one_step: bool = False,
) -> Operation:
    program, count = layer.program, len(layer.reverse)
    width = program.saved_width if save else 0
    saved = Result(Role.SEQUENCE, (width,), program.graph.dtype) if width else None

    def portable(member: Member, inputs: Inputs) -> tuple[Outputs, Saved]:
        return xla.forward(_for(layer, member), inputs.promoted(), save)

    def call(kernel: Kernel, member: Member, inputs: Inputs) -> tuple[Outputs, Saved]:
        results = (*program.after, *program.outputs, *(program.saved if save else ()))
        if not required and kernel.is_slower(_for(layer, member), inputs, results, False):
            return portable(member, inputs)
        return kernel.forward(_for(layer, member), inputs, save)

    def plain(member: Member, inputs: Inputs, guarded: bool = True) -> Outputs:
        return xla.plain.forward(_for(layer, member), inputs.promoted(), guarded)

    def unrolled(member: Member, inputs: Inputs) -> Outputs:
        return reference.run(_for(layer, member), inputs, scan_once)

    def jvp(axes: LeadingAxes, inputs: Inputs, tangents: Leaves) -> tuple[PyTree, PyTree]:
        inputs = inputs.promoted()
        tangents = jax.tree.map(lambda d, a: d.astype(a.dtype), tangents, _pick(inputs, tangents))
        outputs, kept = _forward(kernels, required, layer, True, roles)(axes, inputs)
        operands = (inputs, outputs.ys, kept, tangents)
        operand_roles = (roles, *_all(Role.SEQUENCE, (outputs.ys, kept)), _pick(roles, tangents))
        linear = _tangents(kernels, required, layer, operand_roles, used=_all(True, outputs))
        d_outputs = linear(axes, operands)
        # Higher derivatives go through the inputs alone, so what was saved needs none.
        kept = kept if save else ()
        return (outputs, kept), (d_outputs, _all(None, kept))

    return Operation(
        f"{program.name}_{'forward' if save else 'inference'}",
        {kernel.target: partial(call, kernel) for kernel in kernels},
        portable=portable,
        roles=roles,
        results=(_output_types(layer), (saved,) * count),
        required=required,
        plain=plain,
        transposable=partial(plain, guarded=False),
        jvp=jvp,
        unrolled=unrolled if is_one_step and layer.built_in and not save else None,
        reads=partial(dependence.of_forward_pass, layer, roles, count if saved else 0),
        prune=partial(_pruned, kernels, required, layer, roles),
        for_mapping=None if save else partial(_with_own_matrices, kernels, required, layer, roles),
    )


def _with_own_matrices(
    kernels: Kernels,
    required: bool,
    layer: Layer,
    roles: Inputs,
    axes: LeadingAxes,
    mapped: set[int],
) -> Callable[[Inputs], tuple[Outputs, Saved]] | None:
    """A step for one row, of whose matrices `vmap` maps a few, such as attention's memory.

    As an ensemble, each row would have a copy of all the others, and of their gradients.
    """
    matrices, structure = layer.program.matrices, jax.tree.structure(roles)
    if layer.built_in or axes.rank > 1 or any(kernel.target.name != "native" for kernel in kernels):
        return None
    (numbers,) = structure.unflatten(range(structure.num_leaves)).weights
    moved = tuple(index for index, linear in enumerate(numbers) if linear.weight in mapped)
    own = [matrices[index] for index in moved]
    is_small = 0 < 2 * sum(matrix.cost for matrix in own) < sum(matrix.cost for matrix in matrices)
    if not is_small or any(matrix.heads > 1 or matrix.entries for matrix in own):
        return None

    def equal(inputs: Inputs) -> tuple[Outputs, Saved]:
        (linears,) = inputs.weights
        weights = [
            linears[i].weight.T if matrices[i].is_transposed else linears[i].weight for i in moved
        ]
        inputs = inputs._replace(
            invariants=(*inputs.invariants, *(weight.ravel() for weight in weights)),
            weights=(tuple(linear for index, linear in enumerate(linears) if index not in moved),),
        )
        step = with_row_matrices(layer.program, moved)
        return run(kernels, required, replace(layer, step=step), inputs), (None,)

    return equal


def _pruned(
    kernels: Kernels, required: bool, layer: Layer, roles: Inputs, used: tuple[PyTree, Saved]
) -> Pruned | None:
    """A forward pass without the outputs and saved values that nothing reads."""
    outputs, saved = used[0], jax.tree.leaves(used[1])
    drops_outputs = not layer.built_in and not all(outputs.ys)
    if any(saved) or not (saved or drops_outputs):
        return None
    operands, results = _all(True, roles), _all(True, outputs)
    if drops_outputs:
        program, sequences, invariants, matrices = with_outputs(layer.program, outputs.ys)
        sequences, (weights,) = sequences or [0], roles.weights

        def flags(arrays: PyTree, kept: list[int]) -> list[PyTree]:
            return [_all(index in kept, array) for index, array in enumerate(arrays)]

        operands = operands._replace(
            xs=flags(roles.xs, sequences),
            invariants=flags(roles.invariants, invariants),
            weights=flags(weights, matrices),
        )
        roles = roles._replace(
            xs=roles.xs[: len(sequences)],
            invariants=roles.invariants[: len(invariants)],
            weights=(tuple(weights[index] for index in matrices),),
        )
        layer, results = replace(layer, step=program), results._replace(ys=outputs.ys)
    op = _forward(kernels, required, layer, False, roles)
    return Pruned(op, jax.tree.leaves(operands), [*jax.tree.leaves(results), *saved])


def _tangents(
    kernels: Kernels, required: bool, layer: Layer, roles: tuple[PyTree, ...], used: Outputs
) -> Operation:
    """From the inputs, the outputs, what was saved and some tangents, to the outputs' tangents.

    It gives None for a result that is not `used`, or that no tangent reaches.
    """
    reads, perturbed = dependence.of_results(layer, roles[0], by_gradients=True), roles[-1].keys()
    present = jax.tree.map(lambda read, flag: bool(flag and read & perturbed), reads, used)

    def only_present(results: Outputs) -> Outputs:
        return jax.tree.map(lambda flag, result: result if flag else None, present, results)

    def reached_from(results: Outputs) -> set[int]:
        """The inputs that those results read which are not None."""
        read = jax.tree.map(lambda read, r: None if r is None else read, reads, results)
        return set().union(*jax.tree.leaves(read))

    def push_forward(member: Member, operands: PyTree) -> Outputs:
        inputs, _, _, tangents = operands
        plain = varying(partial(xla.plain.forward, _for(layer, member)), inputs)
        return only_present(jax.jvp(plain, [_pick(inputs, tangents)], [tangents])[1])

    def prune(used: Outputs) -> Pruned | None:
        """An enclosing loop would otherwise give a dead state a gradient of zeros."""
        reached = reached_from(jax.tree.map(lambda flag: flag or None, used))
        if all(jax.tree.leaves(used)) and reached >= perturbed:
            return None
        *primal, tangents = roles
        kept = (*primal, {index: role for index, role in tangents.items() if index in reached})
        operands = (*_all(True, primal), {index: index in reached for index in tangents})
        op = _tangents(kernels, required, layer, kept, used)
        return Pruned(op, jax.tree.leaves(operands), jax.tree.leaves(used))

    def transpose(axes: LeadingAxes, operands: PyTree, d_out: Outputs) -> list[Array | None]:
        inputs, ys, saved, tangents = operands
        linear = [index for index, tangent in tangents.items() if tangent is None]
        # An absent gradient stays absent. As zeros, it could be multiplied by NaN.
        reached = reached_from(d_out)
        if not (wanted := [index for index in linear if index in reached]):
            return [None] * len(linear)
        pruned = replace(layer, dead_states=dependence.dead_states(layer, d_out))
        d_states = jax.tree.map(
            lambda state, d: jnp.zeros_like(state) if d is None else d, inputs.states, d_out.states
        )
        operands = (inputs, ys, saved, d_out._replace(states=d_states))
        gradients = backward(kernels, required, pruned, axes, wanted, *operands)(axes, operands)
        return [gradients.get(index) for index in linear]

    return Operation(
        f"{layer.program.name}_tangents",
        {},
        portable=push_forward,
        roles=roles,
        results=only_present(_output_types(layer)),
        required=False,
        transpose=transpose,
        prune=prune,
    )


def backward(
    kernels: Kernels,
    required: bool,
    layer: Layer,
    axes: LeadingAxes,
    wanted: list[int],
    inputs: Inputs,
    ys: Arrays,
    saved: Saved,
    d_out: Outputs,
) -> Operation:
    """The backward pass, which gives the gradients of the `wanted` leaves of the inputs."""
    roles, structure = _roles(inputs), jax.tree.structure(inputs)
    flags = structure.unflatten([index in wanted for index in range(structure.num_leaves)])

    def only_wanted(gradients: Inputs) -> Leaves:
        # A gradient that is None, such as a mask's, must still take its place in the order.
        leaves = [
            leaf
            for field, like in zip(gradients, flags, strict=True)
            for leaf in jax.tree.structure(like).flatten_up_to(field or like)
        ]
        return {index: leaves[index] for index in wanted}

    def portable(member: Member, operands: PyTree) -> Leaves:
        return only_wanted(xla.backward(_for(layer, member), *operands))

    def call(kernel: Kernel, member: Member, operands: PyTree) -> Leaves:
        learns = any(jax.tree.leaves(flags.weights))
        step = layer.program.backward(operands[-1].live, layer.dead_states)
        results = (*step.d_before, *step.d_sequences, *step.d_invariants, *step.d_products)
        if not required and kernel.is_slower(_for(layer, member), operands[0], results, learns):
            return portable(member, operands)
        return only_wanted(kernel.backward(_for(layer, member), flags, *operands))

    def plain(member: Member, operands: PyTree) -> Leaves:
        inputs, _, _, d_out = operands
        return only_wanted(xla.plain.backward(_for(layer, member), inputs, d_out))

    def gradient_type(role: Role, array: Array) -> Result:
        return Result(role, array.shape[len(axes.of(role)) :], array.dtype)

    d_roles = Outputs(_all(Role.SEQUENCE, d_out.ys), _all(Role.ROW, d_out.states))
    return Operation(
        f"{layer.program.name}_backward",
        {kernel.target: partial(call, kernel) for kernel in kernels},
        portable=portable,
        roles=(roles, *_all(Role.SEQUENCE, (ys, saved)), d_roles),
        results=_pick(jax.tree.map(gradient_type, roles, inputs), wanted),
        required=required,
        plain=plain,
    )


def gelu(kernels: Kernels, required: bool, x: Array, tanh: bool) -> Array:
    """GELU of `x`, on the platform's kernel if that has one."""
    result = Result(Role.SEQUENCE, (), x.dtype)

    def call(gelu_pass: Callable[..., Array], _: Member, operands: Arrays) -> Array:
        return gelu_pass(tanh, *operands)

    def operation(name: str, count: int, **rules: Any) -> Operation:
        return Operation(
            name,
            {kernel.target: partial(call, kernel.gelu) for kernel in kernels if kernel.gelu},
            portable=partial(call, xla.gelu_pass),
            roles=(Role.SEQUENCE,) * count,
            results=result,
            required=required,
            **rules,
        )

    # A product with the slope is its own transpose.
    slope = operation("gelu_backward", 2, transpose=lambda axes, x, dy: [slope(axes, (x[0], dy))])
    value = operation(
        "gelu",
        1,
        jvp=lambda axes, x, dx: (value(axes, x), slope(axes, (x[0], dx[0]))),
        elementwise="gelu_tanh" if tanh else "gelu",
    )
    return value(LeadingAxes(x.ndim, time=None), (x,))


def _output_types(layer: Layer) -> Outputs:
    program, count, dtype = layer.program, len(layer.reverse), layer.program.graph.dtype
    ys: Any = tuple(Result(Role.SEQUENCE, (count * y.width,), dtype) for y in program.outputs)
    state: Any = tuple(Result(Role.ROW, (width,), dtype) for width in program.states)
    return Outputs(ys, (state,) * count)


def _roles(inputs: Inputs) -> Inputs:
    return Inputs(
        xs=_all(Role.SEQUENCE, inputs.xs),
        invariants=_all(Role.ROW, inputs.invariants),
        states=_all(Role.ROW, inputs.states),
        weights=_all(Role.SHARED, inputs.weights),
        reset_states=_all(Role.ROW, inputs.reset_states),
        restarts=_all(Role.SEQUENCE, inputs.restarts),
        lengths=_all(Role.ROW, inputs.lengths),
        mask=_all(Role.SEQUENCE, inputs.mask),
    )


def _pick(tree: Inputs, indices: Iterable[int]) -> Leaves:
    leaves = jax.tree.leaves(tree)
    return {index: leaves[index] for index in indices}


def _all(leaf: object, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda _: leaf, tree)


def _for(layer: Layer, member: Member) -> Layer:
    return replace(layer, time_axis=member.time, members=member.total, shares_weights=member.shares)
