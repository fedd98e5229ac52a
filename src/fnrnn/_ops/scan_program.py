"""Running a step that is a program: the work that JAX does first, and then a back end.

JAX computes what depends on no state. It does so for a span of steps at a time, a chunk under
`checkpoint_every` or a block in inference, so that what it holds does not grow with the sequence.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.loop import padding
from fnrnn._backends.loop.guards import Flow, Guards
from fnrnn._base.types import PyTree
from fnrnn._engine import spans
from fnrnn._engine.problem import Inputs, Layer, Linear
from fnrnn._engine.sharding import broadcast_like, shard_like, vary_together
from fnrnn._engine.spans import Results, ScanProblem, Span
from fnrnn._ops import scan_rows
from fnrnn._ops.route import Route
from fnrnn._tracing import components
from fnrnn._tracing.equations import needed, size_in_bytes
from fnrnn._tracing.parts import Parts
from fnrnn._tracing.products import join
from fnrnn._tracing.translation import Translation

# In training, the program's sequences are kept anyway. What JAX makes on the way to them is held
# for a block at a time if it is so many times larger.
_LARGEST_DETOUR = 16


def block_size(route: Route, problem: ScanProblem) -> int | None:
    """How many steps inference takes at a time. None is all, if that copies little or nothing."""
    translation = _translation_of(route)
    step, program = translation.step, translation.program
    row_bytes = math.prod(translation.batch_shape) * program.graph.dtype.itemsize
    copied = _hoisted_bytes(translation) + row_bytes * sum(
        feed.features.stop - feed.features.start
        for feed in translation.sequences
        if not scan_rows.is_read_in_place(translation, feed)
    )
    copied += sum(
        y.aval.size * components.count(y.aval.dtype) * program.graph.dtype.itemsize
        for y, axes in zip(step.ys, translation.output_axes, strict=True)
        if not scan_rows.lies_as_rows(translation, y, axes)
    )
    copied += spans.flag_bytes(problem.masks)
    if not translation.sequences:  # A sequence of zeros tells the number of steps.
        copied += row_bytes
    widths = sum(program.sequences) + sum(view.width for view in program.outputs)
    # Only the memory that inference takes depends on this guess of the platform.
    if route.implementation(jax.default_backend()) != "native":
        # The others reverse, mask and multiply whole sequences.
        products = (matrix.outputs for matrix in program.matrices if matrix.source is not None)
        copied += row_bytes * (widths + sum(products))
    if spans.block_size(copied, problem.loop) is None:
        return None
    return spans.block_size(copied + row_bytes * widths, problem.loop)


def run(
    route: Route,
    flow: Flow | None,
    consts: Sequence[Array],
    problem: ScanProblem,
    for_gradient: bool,
) -> Results:
    """The final states and the outputs. `flow` is for ragged steps."""
    translation = _translation_of(route)
    step, program, batch_shape = translation.step, translation.program, translation.batch_shape
    dtype, loop = program.graph.dtype, problem.loop

    def as_rows(states: list[Array] | None) -> PyTree:
        return states and scan_rows.states_as_rows(translation, states)

    # Only the batch is sharded, as the first state has it.
    state, axes = as_rows(problem.init), range(len(batch_shape))
    model, of_sequence, of_row = state[0], {a + 1: a for a in axes}, {a: a for a in axes}
    reset_state = None if problem.masks.resets is None else as_rows(problem.masks.reset_state)
    state, reset_state = shard_like((state, reset_state), model, of_row)

    guards = flow and Guards.of_steps(flow, problem.masks, loop.reverse)
    values = [feed.value for feed in translation.invariants]
    values += [piece.value for pieces in translation.weights for piece in pieces]
    arrays = step.invariants(values, consts, guards and guards.replacements())
    fixed = dict(zip(values, arrays, strict=True))
    invariants = [
        scan_rows.laid_out(translation, feed, fixed[feed.value]) for feed in translation.invariants
    ]
    invariants = [broadcast_like(array, batch_shape, model, of_row) for array in invariants]
    weights = shard_like([join(pieces, fixed, dtype) for pieces in translation.weights], model, {})
    of_inputs = _input_work(translation, guards, consts, problem, for_gradient)

    backend = route.backend()

    def run_span(state: list[Array], span: Span) -> Results:
        short = span.loop
        shape = (short.length, *batch_shape)
        sequences = of_inputs(span) or [jnp.zeros((*shape, 1), dtype)]
        lengths = scan_rows.over_batch(translation, span.masks.lengths)
        mask, restart = (
            scan_rows.over_batch(translation, a, short.length)
            for a in (span.masks.mask, span.restart)
        )
        inputs = Inputs(
            xs=tuple(broadcast_like(x, shape, model, of_sequence) for x in sequences),
            invariants=tuple(invariants),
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
        return list(final), scan_rows.results_of_step(ys, step.ys, translation.output_axes)

    # Inside `shard_map`, a loop's state must vary from the start as it will in the end.
    spanned = problem._replace(init=vary_together((state, consts, problem.xs, problem.masks))[0])
    if for_gradient:
        final, ys = spans.checkpointed(run_span, spanned)
    else:
        final, ys = spans.in_blocks(run_span, block_size(route, problem), spanned)
    return scan_rows.results_of_step(final, step.after, translation.state_axes), ys


def _translation_of(route: Route) -> Translation:
    assert isinstance(route.step, Parts)
    return route.step.translation


def _input_work(
    translation: Translation,
    guards: Guards | None,
    consts: Sequence[Array],
    problem: ScanProblem,
    for_gradient: bool,
) -> Callable[[Span], list[Array]]:
    """A function from a span to the program's sequences."""
    step, feeds = translation.step, translation.sequences
    values, stand_ins = [feed.value for feed in feeds], [padding.UNCHANGED] * len(step.xs)
    computes = translation.computes_on_inputs()
    if guards and (computes or any(map(guards.flow.is_lost, step.xs))):
        stand_ins = padding.for_inputs(step, guards.flow, problem, for_gradient)
        unread = frozenset(x for x in step.xs if padding.is_unread(guards.flow, x))
        guards = guards._replace(replaced=unread)

    def at_one_step(now: tuple[list[Array], Array | None]) -> list[Array]:
        xs, valid = now
        xs = [fill(valid, x) for fill, x in zip(stand_ins, xs, strict=True)]
        replacements = None
        if guards and computes and for_gradient:
            replacements = guards._replace(now=valid).replacements()
        return step.of_inputs(values, consts, xs, replacements)

    def sequences(span: Span) -> list[Array]:
        short = span.loop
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
        arrays = mapped((span.xs, span.valid))
        return [
            scan_rows.laid_out(translation, s, a, short.length)
            for s, a in zip(feeds, arrays, strict=True)
        ]

    return sequences


def _hoisted_bytes(translation: Translation) -> int:
    """At most what JAX holds for one step, on the way to the program's sequences."""
    equations = needed(feed.value for feed in translation.sequences)
    return size_in_bytes([value for e in equations if e.varies for value in e.outputs])
