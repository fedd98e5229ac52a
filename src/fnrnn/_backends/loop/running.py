"""A user's step under `lax.scan`, with masks. It is also the `reference` for such a step."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._backends.loop import hoisting, padding
from fnrnn._backends.loop.guards import Flow, Guards
from fnrnn._base.types import PyTree
from fnrnn._engine import masking, spans
from fnrnn._engine.masking import MaskedStep, OneStep
from fnrnn._engine.spans import Results, ScanProblem, Span, StepFunction
from fnrnn._tracing.equations import size_in_bytes
from fnrnn._tracing.step import TracedStep


def run_untraced(f: StepFunction, problem: ScanProblem) -> Results:
    """Call `f` itself in the loop, so that without `jit` it sees numbers."""

    def detaching(state: list[Array], now: OneStep) -> Results:
        return f(masking.detached(now.valid, state), now.xs)

    body = _with_stand_ins(detaching, problem, None, None, detach=True)
    return spans.checkpointed(partial(_scan, body), problem)


def infer(
    step: TracedStep, flow: Flow | None, consts: Sequence[Array], problem: ScanProblem
) -> Results:
    """The final states and the outputs, where no derivative is taken."""
    body = _unguarded(step, flow, consts, problem)
    return spans.in_blocks(partial(_scan, body), block_size(step, problem), problem)


def block_size(step: TracedStep, problem: ScanProblem) -> int | None:
    """How many steps inference takes at a time. Only the masks make it hold more for more steps."""
    flags = spans.flag_bytes(problem.masks)
    if spans.block_size(flags, problem.loop) is None:
        return None
    return spans.block_size(flags + size_in_bytes((*step.xs, *step.ys)), problem.loop)


def run(
    step: TracedStep, flow: Flow | None, consts: Sequence[Array], problem: ScanProblem, hoists: bool
) -> Results:
    """The same, for JAX to differentiate. If it `hoists`, products may leave the loop."""
    body = _guarded(step, flow, consts, problem)

    def run_span(state: list[Array], span: Span) -> Results:
        if hoists and any(hoisting.moved(step, span.loop.length)):
            return hoisting.run(body, span.loop, state, OneStep(span.xs, span.valid, span.restart))
        return _scan(body, state, span)

    return spans.checkpointed(run_span, problem)


def at_once(
    step: TracedStep,
    flow: Flow | None,
    consts: Sequence[Array],
    problem: ScanProblem,
    for_gradient: bool,
) -> Results:
    """A step that has no state, and nothing that must stay in a loop, for all steps at once."""
    problem = problem._replace(masks=problem.masks.over_whole_batch()._replace(resets=None))
    body = (_guarded if for_gradient else _unguarded)(step, flow, consts, problem)

    def run_span(state: list[Array], span: Span) -> Results:
        steps = OneStep(span.xs, span.valid, None)
        return jax.vmap(partial(body, state), axis_size=span.loop.length)(steps)

    return spans.checkpointed(run_span, problem)


def _unguarded(
    step: TracedStep, flow: Flow | None, consts: Sequence[Array], problem: ScanProblem
) -> MaskedStep:
    def unguarded(state: list[Array], now: OneStep) -> Results:
        return step(consts, state, now.xs)

    return _with_stand_ins(unguarded, problem, step, flow, detach=False)


def _guarded(
    step: TracedStep, flow: Flow | None, consts: Sequence[Array], problem: ScanProblem
) -> MaskedStep:
    guards = None
    if flow is not None:
        replaced = [v for v in step.states if flow.is_separate(v)]
        replaced += [v for v in step.xs if padding.is_unread(flow, v)]
        is_real = all(map(flow.is_separate, (*step.states, *step.xs)))
        guards = Guards.of_steps(flow, problem.masks, problem.loop.reverse)
        guards = guards._replace(replaced=frozenset(replaced), repeats_real_steps=is_real)

    def guarded(state: list[Array], now: OneStep) -> Results:
        replacements = None if guards is None else guards._replace(now=now.valid).replacements()
        return step(consts, state, now.xs, replacements)

    return _with_stand_ins(guarded, problem, step, flow, detach=True)


def _with_stand_ins(
    f: MaskedStep, problem: ScanProblem, step: TracedStep | None, flow: Flow | None, detach: bool
) -> MaskedStep:
    """`f` as a masked step, whose masked rows compute on the stand-ins that `padding` chooses.

    With `detach`, those have no gradient. With no `flow`, no finite input is replaced.
    """
    for_states = [padding.UNCHANGED] * len(problem.init)
    for_inputs = [padding.UNFOLLOWED] * len(problem.xs)
    if step and flow and problem.masks.is_ragged and problem.loop.length != 0:
        for_states = padding.for_states(step, flow, problem, detach)
        for_inputs = padding.for_inputs(step, flow, problem, detach)

    def filled(state: list[Array], now: OneStep) -> Results:
        state = [fill(now.valid, part) for fill, part in zip(for_states, state, strict=True)]
        xs = [fill(now.valid, x) for fill, x in zip(for_inputs, now.xs, strict=True)]
        return f(state, now._replace(xs=xs))

    return masking.masked(filled, problem.masks.reset_state)


def _scan(body: MaskedStep, state: list[Array], span: Span) -> Results:
    loop, lengths = span.loop, span.masks.lengths
    steps = OneStep(span.xs, span.masks.mask, span.restart)
    if lengths is None:
        return loop(body, state, steps)

    # Flags for all steps would take memory that grows with their number.
    def counting(carry: tuple[list[Array], Array], now: OneStep) -> tuple[PyTree, PyTree]:
        state, time = carry
        state, y = body(state, now._replace(valid=time < lengths))
        return (state, time - 1 if loop.reverse else time + 1), y

    start = jnp.asarray(loop.length - 1 if loop.reverse else 0, jnp.int32)
    (state, _), ys = loop(counting, (state, start), steps)
    return state, ys
