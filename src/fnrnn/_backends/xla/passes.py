"""The core of fnrnn: a layer as a `custom_vjp` over `lax.scan`.

Left to itself, JAX would differentiate the loop one operation at a time. It would save most values
of every step, and add to each weight's gradient in every step. So both passes are written by hand.

`forward` scans the step over the inputs. Under a gradient it also stacks a few *residuals*, such as
the gates, which the program chose (`program.saved`). Where that pays, the input's product is taken
for all steps at once, before the loop.

`backward` scans the other way, and carries only the state's gradient. From that and the residuals,
each step gets the gradient of its products' results, and stacks it. The weights' gradients are then
single large products after the loop, of those stacks with what each weight multiplied. On a mesh,
that also puts their all-reduce outside the loop. docs/backward.md derives the formulas.

A step is the layer's program: for a built-in cell, its `step` and its hand-derived `derivative`
around the products. `schedule.scan` is `lax.scan`, unrolled as the platform likes. The kernels of
`native` and `cuda` compute these same two passes.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.xla import products, stacking
from fnrnn._backends.xla.schedule import Schedule, for_platform
from fnrnn._backends.xla.steps import (
    Scanned,
    Unscanned,
    from_steps,
    pad_steps,
    states_before,
    to_steps,
)
from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.masking import restarted, where
from fnrnn._engine.problem import Inputs, Layer, Outputs, Saved
from fnrnn._program.evaluate import Evaluator
from fnrnn._program.graph import Node, order
from fnrnn._program.program import Program, Views

# Going backward: the gradients of the states and of the reset states, and some invariants' so far.
_Carried = tuple[Arrays, Arrays | None, Arrays]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run(layer: Layer, inputs: Inputs) -> Outputs:
    """Run a layer. Outside a gradient, nothing is saved."""
    return forward(layer, inputs, save=False)[0]


def run_forward(layer: Layer, inputs: Inputs) -> tuple[Outputs, tuple[Inputs, Arrays, Saved]]:
    outputs, saved = forward(layer, inputs, save=True)
    return outputs, (inputs, outputs.ys, saved)


def run_backward(layer: Layer, kept: tuple[Inputs, Arrays, Saved], d_out: Outputs) -> tuple[Inputs]:
    return (backward(layer, *kept, d_out),)


run.defvjp(run_forward, run_backward)


def forward(layer: Layer, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
    """The outputs, and with `save` what `backward` needs."""
    program = layer.program
    directions = [to_steps(layer, inputs, d) for d in range(len(layer.reverse))]
    results = (program.after, program.outputs, program.saved if save else ())
    scan = partial(_scan_forward, program, results, directions[0][0].valid is not None)
    sequences, states = _together(layer, scan, directions)
    ys, saved = zip(*sequences, strict=True)
    return Outputs(jax.tree.map(lambda *y: jnp.concatenate(y, axis=-1), *ys), states), saved


def backward(layer: Layer, inputs: Inputs, ys: Arrays, saved: Saved, d_out: Outputs) -> Inputs:
    """The gradients of the inputs. The compiler drops the work for those that go unused."""
    count, directions = len(layer.reverse), []
    for d in range(count):
        direction_ys, dys = jax.tree.map(lambda y, d=d: jnp.split(y, count, -1)[d], (ys, d_out.ys))
        steps, fixed = to_steps(layer, inputs, d, (direction_ys, saved[d], dys))
        directions.append((steps, fixed._replace(d_final=d_out.states[d])))
    scan = partial(_scan_backward, layer, d_out.live, inputs.mask is not None)
    dxs, gradients = _together(layer, scan, directions)
    return summed_over_directions(inputs, dxs, gradients)


def summed_over_directions(
    inputs: Inputs, dxs: Sequence[Arrays], gradients: Sequence[Unscanned]
) -> Inputs:
    """The gradients of the inputs, from each direction's."""
    d_weights, d_invariants, d_states, d_resets, _ = zip(*gradients, strict=True)
    totals, d_invariants = (
        jax.tree.map(lambda *a: reduce(jnp.add, a), *terms) for terms in (dxs, d_invariants)
    )
    d_xs = tuple(dx.astype(x.dtype) for dx, x in zip(totals, inputs.xs, strict=True))
    return Inputs(d_xs, d_invariants, d_states, d_weights, inputs.reset_states and d_resets)


def _scan_forward(
    program: Program,
    results: tuple[Views, ...],
    ragged: bool,
    schedule: Schedule,
    steps: Scanned,
    fixed: Unscanned,
) -> tuple[tuple[Arrays, Array | None], Arrays]:
    after, outputs, saved = results
    nodes = [node for node in order((*after, *outputs)) if node.op == "product"]
    sources = {n: s for n in nodes if (s := program.matrices[n.detail].source) is not None}
    in_loop = [node for node in nodes if node not in sources]
    own = {node: schedule.of_product(n, len(in_loop)) for n, node in enumerate(in_loop)}
    dtype, xs, multiply = steps.xs[0].dtype, list(steps.xs), {}
    for node in nodes:
        linear = partial(
            products.product, program.matrices[node.detail], fixed.weights[node.detail]
        )
        if node in sources and schedule.hoist:
            xs[sources[node]], multiply[node] = linear()(xs[sources[node]]), lambda a: a
        else:
            multiply[node] = linear(own.get(node, schedule))

    def step(state: Arrays, now: Scanned) -> tuple[Arrays, tuple[Arrays, Array | None]]:
        known = {node: multiply[node](now.xs[source]) for node, source in sources.items()}

        def values_from(state: Arrays) -> Evaluator:
            before = restarted(now.restart, state, fixed.reset_state)
            return Evaluator(
                {"state": before, "sequence": now.xs, "invariant": fixed.invariants}, known
            )

        for node in in_loop:
            values = values_from(state)
            parts = values.all(node.args[0].parts)
            # The operand's kernel also writes the state: the new one, if it has computed that.
            if new := [inner for inner in order(node.args) if inner.args and inner.whole in after]:
                operand, written = own[node].operand(
                    parts, dtype, values.all([n.whole for n in new])
                )
                known.update(zip(new, written, strict=True))
            else:
                operand, state = own[node].operand(parts, dtype, state)
            known[node] = multiply[node](operand)
        values = values_from(state)
        kept = jnp.concatenate(values.all(saved), axis=-1) if saved else None
        state = where(now.valid, values.all(after), state)
        ys = tuple(state[after.index(y)] if y in after else values(y) for y in outputs)
        return state, (ys, kept)

    final, sequences = schedule.scan(step, fixed.initial, steps._replace(xs=tuple(xs)))
    if ragged:  # The padding that fills the last trip is cut off instead.
        sequences = where(steps.valid, sequences)
        # Without a barrier, each reader would mask a copy of its own.
        sequences = lax.optimization_barrier(sequences) if schedule.fuse else sequences
    return sequences, final


def _scan_backward(
    layer: Layer,
    live: tuple[bool, ...],
    has_gaps: bool,
    schedule: Schedule,
    steps: Scanned,
    fixed: Unscanned,
) -> tuple[Arrays, Unscanned]:
    program = layer.program
    d_after, d_before, d_sequences, d_invariants, d_products, operands = program.backward(
        live, layer.dead_states
    )
    running = stacking.too_wide(program, d_invariants)
    wanted = (*d_products, *d_sequences, *(view for view in d_invariants if view not in running))
    nodes = [node for node in order((*d_before, *wanted, *running)) if node.op == "transposed"]
    linears = list(zip(program.matrices, fixed.weights, strict=True))
    transposed = [partial(products.product, *pair, transposed=True) for pair in linears]
    multiply = {node: transposed[node.detail](schedule) for node in nodes}
    in_products = [node.args[0] for node in nodes]
    others, dtype = stacking.others(wanted, in_products), steps.xs[0].dtype

    def leaves(
        now: Scanned, before: Arrays, invariants: Arrays
    ) -> dict[str, Sequence[Array | None]]:
        ys, saved, _ = now.kept
        return {
            "state": before,
            "output": ys,
            "saved": [saved],
            "sequence": now.xs,
            "invariant": invariants,
        }

    def step(carry: _Carried, scanned: tuple[Scanned, Arrays]) -> tuple[_Carried, list[Array]]:
        (d_state, d_reset, sums), (now, before) = carry, scanned
        given = leaves(now, before, fixed.invariants) | {"d_output": where(now.valid, now.kept[2])}
        d_state = Evaluator(given | {"d_state": d_state}, {}).all(d_after)
        known: dict[Node, Array] = {}

        def values_from(d_state: Arrays) -> Evaluator:
            return Evaluator(
                given, known | dict(zip((v.node for v in d_after), d_state, strict=True))
            )

        stacked = []
        for node in nodes:
            parts = where(now.valid, values_from(d_state).all(node.args[0].parts))
            operand, d_state = schedule.operand(parts, dtype, d_state)
            known[node] = multiply[node](operand)
            stacked.append(lax.slice_in_dim(operand, 0, node.args[0].width, axis=-1))
        values = values_from(d_state)
        stacked += where(now.valid, [values(view).astype(dtype) for view in others])
        passed = values.all(d_before)
        if d_reset is not None:
            d_reset = jax.tree.map(jnp.add, d_reset, where(now.restart, passed))
        sums = tuple(map(jnp.add, sums, where(now.valid, values.all(list(running)))))
        d_state = where(now.valid, restarted(now.restart, passed, None), d_state)
        return (d_state, d_reset, sums), stacked

    after = Evaluator(leaves(steps, fixed.initial, ()), {}).all(program.state_locations)
    before = states_before(steps, fixed, after, has_gaps)
    zeros = (fixed.reset_state, tuple(fixed.invariants[index] for index in running.values()))
    carry = (fixed.d_final, *jax.tree.map(jnp.zeros_like, zeros))
    (d_initial, d_reset, sums), stacked = schedule.scan(step, carry, (steps, before), reverse=True)

    stacks = dict(zip((*in_products, *others), stacked, strict=True))
    total = partial(stacking.assemble, stacks=stacks, zeros=jnp.zeros_like(steps.xs[0][..., :1]))
    invariants = tuple(lax.broadcast(row, before[0].shape[:1]) for row in fixed.invariants)
    values, dxs, d_weights = (
        Evaluator(leaves(steps, before, invariants), {}),
        list(map(total, d_sequences)),
        [],
    )
    for (matrix, linear), d_product, operand in zip(linears, d_products, operands, strict=True):
        dy, x = total(d_product), values(operand)
        x = where(steps.valid, x) if operand.node.args or operand.node.op == "invariant" else x
        d_weights.append(products.gradient(matrix, linear, dy, x))
        if matrix.source is not None:
            dxs[matrix.source] = products.product(matrix, linear, transposed=True)(dy)
    in_loop = dict(zip(running, sums, strict=True))
    summed = tuple(
        in_loop[view] if view in running else total(view).sum(0) for view in d_invariants
    )
    return tuple(dxs), Unscanned(tuple(d_weights), summed, d_initial, d_reset)


def _together(
    layer: Layer,
    scan: Callable[[Schedule, Scanned, Unscanned], tuple[PyTree, PyTree]],
    directions: list[tuple[Scanned, Unscanned]],
) -> tuple[tuple[PyTree, ...], tuple[PyTree, ...]]:
    """Run `scan` on each direction, on the platform's schedule. Two share one loop.

    `scan` returns sequences and other results, and so does this, with one of each per direction.
    """

    def scheduled(schedule: Schedule, steps: Scanned, fixed: Unscanned) -> tuple[PyTree, PyTree]:
        length = steps.xs[0].shape[0]
        in_loop = sum(matrix.source is None for matrix in layer.program.matrices)
        schedule = schedule.for_products(in_loop).fitted(length)
        sequences, rest = scan(schedule, pad_steps(steps, -length % schedule.unroll), fixed)
        return jax.tree.map(lambda a: lax.slice_in_dim(a, 0, length), sequences), rest

    with jax.named_scope(layer.scope):
        if len(directions) == 1:
            results = [for_platform(scheduled, *directions[0])]
        else:
            # Sequences keep time first, as the scan wants it.
            steps, fixed = zip(*directions, strict=True)
            sequences, rest = jax.vmap(partial(for_platform, scheduled), (1, 0), (1, 0))(
                jax.tree.map(lambda *a: jnp.stack(a, 1), *steps),
                jax.tree.map(lambda *a: jnp.stack(a), *fixed),
            )
            results = [(_take(sequences, d, 1), _take(rest, d, 0)) for d in range(len(directions))]
    sequences, rest = zip(*results, strict=True)
    return tuple(from_steps(layer, d, arrays) for d, arrays in enumerate(sequences)), rest


def _take(arrays: PyTree, index: int, axis: int) -> PyTree:
    return jax.tree.map(lambda a: lax.index_in_dim(a, index, axis, keepdims=False), arrays)
