"""Running a step that was taken apart: each of its parts in turn, a span of steps at a time.

So what one part hands to the next is held for a block in inference, and for a chunk under
`checkpoint_every`, and does not grow with the sequence.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from fnrnn._backends.loop import running
from fnrnn._backends.loop.guards import Flow
from fnrnn._engine import spans
from fnrnn._engine.spans import Results, ScanProblem, Span
from fnrnn._ops import scan_program
from fnrnn._ops.route import Route
from fnrnn._tracing.equations import size_in_bytes
from fnrnn._tracing.parts import Part, Parts
from fnrnn._tracing.step import TracedStep

# Gives a step's flow, or None if no step is masked.
FlowOf = Callable[[TracedStep], Flow | None]


def block_size(route: Route, problem: ScanProblem) -> int | None:
    """How many steps inference takes at a time. None is all."""
    return _own_block_size(_parts_of(route), problem) or scan_program.block_size(route, problem)


def has_guards(route: Route, problem: ScanProblem) -> bool:
    """Whether a gradient needs more than inference does, to keep masked rows out of it."""
    parts = _parts_of(route)
    return problem.masks.is_ragged and bool(parts.others or parts.translation.computes_on_inputs())


def run(
    route: Route, flow_of: FlowOf, consts: Sequence[Array], problem: ScanProblem, for_gradient: bool
) -> Results:
    """The final states and the outputs."""
    parts, resets = _parts_of(route), problem.masks.reset_state
    consts = [*consts, *(problem.init[place] for place in parts.unchanged)]

    def run_part(part: Part, own: ScanProblem) -> Results:
        flow = flow_of(part.step)
        if part is parts.recurrence:
            return scan_program.run(route, flow, consts, own, for_gradient)
        if part is parts.readout:
            return running.at_once(part.step, flow, consts, own, for_gradient)
        if for_gradient:
            return running.run(part.step, flow, consts, own, hoists=False)
        return running.infer(part.step, flow, consts, own)

    def run_parts(whole: ScanProblem) -> Results:
        state, sequences = list(whole.init), list(whole.xs)
        for part in filter(None, (parts.counters, parts.recurrence, parts.readout, parts.totals)):
            reset_state = resets and [resets[place] for place in part.states]
            own = whole._replace(
                init=[state[place] for place in part.states],
                xs=[sequences[slot] for slot in part.inputs],
                masks=whole.masks._replace(reset_state=reset_state or None),
            )
            final, ys = run_part(part, own)
            for place, array in zip(part.states, final, strict=True):
                state[place] = array
            sequences += ys
        return state, [sequences[slot] for slot in parts.outputs]

    def run_span(state: list[Array], span: Span) -> Results:
        return run_parts(span.problem(state))

    if not parts.others:  # The program has spans of its own, and prepares its weights only once.
        final, ys = run_parts(problem)
    elif for_gradient:
        final, ys = spans.checkpointed(run_span, problem)
    else:
        final, ys = spans.in_blocks(run_span, _own_block_size(parts, problem), problem)
    return list(map(jnp.asarray, final)), ys


def _parts_of(route: Route) -> Parts:
    assert isinstance(route.step, Parts)
    return route.step


def _own_block_size(parts: Parts, problem: ScanProblem) -> int | None:
    if not parts.others:
        return None
    steps = [part.step for part in (parts.recurrence, *parts.others)]
    given = [y for step in steps for y in step.ys]
    readout = parts.readout.step.equations if parts.readout else []
    made = [value for equation in readout if equation.varies for value in equation.outputs]
    held = size_in_bytes([*given, *made]) + spans.flag_bytes(problem.masks)
    return spans.block_size(held + size_in_bytes(parts.recurrence.step.xs), problem.loop)
