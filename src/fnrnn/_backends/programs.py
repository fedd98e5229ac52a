"""Running a step that is a program: the work that JAX does first, and then a back end.

JAX computes what depends on no state. It does so for a span of steps at a time, a chunk under
`checkpoint_every` or a block in inference, so that what it holds does not grow with the sequence.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn import _backends, _undocumented
from fnrnn._backends import padding, spans
from fnrnn._backends.guards import Flow, Guards
from fnrnn._backends.loop import Problem
from fnrnn._backends.problem import Inputs, Layer, Linear
from fnrnn._backends.sharding import broadcast_like, shard_like, vary_together
from fnrnn._backends.spans import Loop, Span
from fnrnn._program import structure
from fnrnn._program.custom import to_rows
from fnrnn._program.equations import Value, needed, size_in_bytes
from fnrnn._program.products import join
from fnrnn._program.translation import Source, Translation

# In training, the program's sequences are kept anyway. What JAX makes on the way to them is held
# for a block at a time if it is so many times larger.
_LARGEST_DETOUR = 16


def computes_on_inputs(translation: Translation) -> bool:
    """Whether JAX does arithmetic on the inputs before the program gets them."""
    equations = needed(source.value for source in translation.sequences)
    return any(e.varies and e.name not in structure.RULES for e in equations)


def block_size(translation: Translation, implementation: str, problem: Problem) -> int | None:
    """How many steps inference takes at a time. None is all, if that copies little or nothing."""
    step, program = translation.step, translation.program
    row_bytes = math.prod(translation.front) * program.graph.dtype.itemsize
    copied = _hoisted_bytes(translation) + row_bytes * sum(
        source.features.stop - source.features.start
        for source in translation.sequences
        if not _is_read_in_place(translation, source)
    )
    copied += sum(4 * y.aval.size for y in step.ys if y.aval.dtype != program.graph.dtype)
    copied += spans.flag_bytes(problem.steps)
    if not translation.sequences:  # A sequence of zeros tells the number of steps.
        copied += row_bytes
    widths = sum(program.sequences) + sum(view.width for view in program.outputs)
    if not _runs_natively(translation, implementation):
        # The others reverse, mask and multiply whole sequences.
        products = (matrix.outputs for matrix in program.matrices if matrix.source is not None)
        copied += row_bytes * (widths + sum(products))
    if spans.block_size(copied, problem.loop) is None:
        return None
    return spans.block_size(copied + row_bytes * widths, problem.loop)


def run(
    translation: Translation,
    flow: Flow | None,
    implementation: str,
    consts: Sequence[Any],
    problem: Problem,
    for_gradient: bool,
) -> tuple[list[Array], list[Array]]:
    """The final states and the outputs. `flow` is for ragged steps."""
    step, program, front = translation.step, translation.program, translation.front
    dtype, loop = program.graph.dtype, problem.loop

    def as_rows(leaves: Any) -> Any:
        return jax.tree.map(
            lambda a: a.reshape(*front, a.size // math.prod(front)).astype(dtype), leaves
        )

    # Only the batch is sharded, as the first state has it.
    state, axes = as_rows(problem.init), range(len(front))
    model, of_sequence, of_row = state[0], {a + 1: a for a in axes}, {a: a for a in axes}
    reset_state = None if problem.steps.resets is None else as_rows(problem.reset_state)
    state, reset_state = shard_like((state, reset_state), model, of_row)

    guards = flow and Guards.of_steps(flow, problem.steps, loop.reverse)
    values = [source.value for source in translation.rows]
    values += [piece.value for pieces in translation.weights for piece in pieces]
    arrays = step.invariants(values, consts, guards and guards.instead())
    fixed = dict(zip(values, arrays, strict=True))
    rows = [_laid_out(translation, source, fixed[source.value]) for source in translation.rows]
    rows = [broadcast_like(row, front, model, of_row) for row in rows]
    weights = shard_like([join(pieces, fixed) for pieces in translation.weights], model, {})
    of_inputs = _input_work(translation, guards, consts, problem, for_gradient)

    if implementation == "xla":  # Through the primitive, for its forward mode.
        backend = _backends.on_kernels(required=False)
    else:
        backend = _backends.choose(implementation, dtype, program)

    def run_span(short: Loop, state: list[Array], span: Span) -> tuple[list[Array], list[Array]]:
        shape = (short.length, *front)
        sequences = of_inputs(short, span) or [jnp.zeros((*shape, 1), dtype)]
        lengths = _over_batch(translation, span.lengths)
        mask, restart = (
            _over_batch(translation, a, short.length) for a in (span.mask, span.restart)
        )
        inputs = Inputs(
            xs=tuple(broadcast_like(x, shape, model, of_sequence) for x in sequences),
            rows=tuple(rows),
            states=(tuple(state),),
            weights=(tuple(map(Linear, weights)),),
            reset_states=None if reset_state is None else (tuple(reset_state),),
            restarts=None if restart is None else (shard_like(restart, model, of_sequence),),
            lengths=shard_like(lengths, model, of_row),
            mask=shard_like(mask, model, of_sequence),
        )
        repeats = -(-loop.length // short.length) if isinstance(loop.length, int) else 1
        layer = Layer(program, (loop.reverse,), time_axis=0, repeats=repeats)
        ys, (final,) = backend.run(layer, vary_together(inputs))
        return list(final), [
            _as_typed(y, v, short.length) for y, v in zip(ys, step.ys, strict=True)
        ]

    # Inside `shard_map`, a loop's state must vary from the start as it will in the end.
    state = vary_together((state, consts, problem.steps))[0]
    if for_gradient:
        final, ys = spans.checkpointed(
            run_span, problem.checkpoint_every, loop, state, problem.steps
        )
    else:
        size = block_size(translation, implementation, problem)
        final, ys = spans.in_blocks(run_span, size, loop, state, problem.steps)
    return [_as_typed(a, v) for a, v in zip(final, step.after, strict=True)], ys


def _input_work(
    translation: Translation,
    guards: Guards | None,
    consts: Sequence[Any],
    problem: Problem,
    for_gradient: bool,
) -> Any:
    """A function from a span's `Loop` and `Span` to the program's sequences."""
    step, sources = translation.step, translation.sequences
    values, stand_ins = [source.value for source in sources], [padding.UNCHANGED] * len(step.xs)
    computes = computes_on_inputs(translation)
    if guards and (computes or any(map(guards.flow.is_lost, step.xs))):
        reverse = problem.loop.reverse
        stand_ins = padding.for_inputs(step, guards.flow, problem.steps, reverse, for_gradient)
        unread = frozenset(x for x in step.xs if padding.is_unread(guards.flow, x))
        guards = guards._replace(replaced=unread)

    def at_one_step(now: tuple[list[Any], Array | None]) -> list[Any]:
        xs, valid = now
        xs = [fill(valid, x) for fill, x in zip(stand_ins, xs, strict=True)]
        instead = None
        if guards and computes and for_gradient:
            instead = guards._replace(now=valid).instead()
        return step.of_inputs(values, consts, xs, instead)

    def sequences(short: Loop, span: Span) -> list[Array]:
        if not values:
            return []
        held, size = _hoisted_bytes(translation), None
        if for_gradient and held > _LARGEST_DETOUR * size_in_bytes(values):
            size = spans.block_size(held, short)
        mapped = (
            jax.vmap(at_one_step)
            if size is None
            else partial(lax.map, at_one_step, batch_size=size)
        )
        arrays = mapped((span.xs, span.valid(short.length)))
        return [
            _laid_out(translation, s, a, short.length) for s, a in zip(sources, arrays, strict=True)
        ]

    return sequences


def _hoisted_bytes(translation: Translation) -> int:
    """At most what JAX holds for one step, on the way to the program's sequences."""
    equations = needed(source.value for source in translation.sequences)
    return size_in_bytes([value for e in equations if e.varies for value in e.outputs])


def _is_read_in_place(translation: Translation, source: Source) -> bool:
    """Whether a sequence of the program is an input as it lies in memory."""
    aval, width = source.value.aval, source.features.stop - source.features.start
    leading = tuple(axis for axis, size in enumerate(translation.batch) if size != 1)
    return (
        source.value.producer is None
        and (source.rows or ()) == leading
        and aval.size == math.prod(translation.front) * width
        and aval.dtype == translation.program.graph.dtype
    )


def _runs_natively(translation: Translation, implementation: str) -> bool:
    """On this process's default platform. Only the memory that inference takes depends on it."""
    if implementation == "auto":
        program = translation.program
        implementation = _backends.automatic(jax.default_backend(), program.graph.dtype, program)
    return implementation == "native"


def _laid_out(translation: Translation, source: Source, array: Any, *steps: int) -> Array:
    """A sequence or an invariant. What all rows share has a size of 1 on each batch axis."""
    dtype, front = translation.program.graph.dtype, translation.front
    if source.rows:
        rows = (*range(len(steps)), *(row + len(steps) for row in source.rows))
        return to_rows(array, rows, (*steps, *front), dtype)[..., source.features]
    shape = (*steps, *[1] * len(front), source.value.aval.size)
    return jnp.reshape(array, shape).astype(dtype)[..., source.features]


def _over_batch(translation: Translation, mask: Array | None, *steps: int) -> Array | None:
    """A mask, with all the batch axes of the program's arrays."""
    if mask is None:
        return None
    shape = (*steps, *translation.batch)
    mask = jnp.broadcast_to(lax.expand_dims(mask, range(mask.ndim, len(shape))), shape)
    return mask.reshape((*steps, *translation.front))


def _as_typed(array: Array, value: Value, *steps: int) -> Array:
    """A result, in the shape, dtype and sharding that the step gave it."""
    aval = value.aval
    array = array.reshape((*steps, *aval.shape)).astype(aval.dtype)
    array = _undocumented.weakly_typed(array) if aval.weak_type else array
    if not aval.sharding.mesh.explicit_axes:
        return array
    spec = jax.sharding.PartitionSpec(*[None] * len(steps), *aval.sharding.spec)
    return jax.sharding.reshard(array, jax.sharding.NamedSharding(aval.sharding.mesh, spec))
