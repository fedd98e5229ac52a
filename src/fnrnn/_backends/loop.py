"""Any step under `lax.scan`, with masks. It is also `reference` for a user's step."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends import hoisting, masks, padding, spans
from fnrnn._backends.guards import Flow, Guards
from fnrnn._backends.padding import StandIn
from fnrnn._backends.spans import Function, Loop, Span, Steps
from fnrnn._program.equations import size_in_bytes
from fnrnn._program.step import Step

# While a step is traced, which of its rows are real and which restart, for `fnrnn.trace`.
MASKS: ContextVar[tuple[Any, Any]] = ContextVar("masks", default=(None, None))


class Now(NamedTuple):
    """One step's inputs and masks."""

    xs: Sequence[Any]
    valid: Array | None
    restart: Array | None


class Masking(NamedTuple):
    """What masked steps need, for flat states and inputs."""

    reset_state: Any
    states: Sequence[StandIn]
    xs: Sequence[StandIn]

    def around(self, f: Callable[[Any, Any, Array | None], Any]) -> Function:
        """`f(state, xs, valid)`, as a function of the state and a `Now`."""

        def step(state: Any, now: Now) -> tuple[Any, Any]:
            before = masks.restarted(now.restart, state, self.reset_state)
            before = [fill(now.valid, a) for fill, a in zip(self.states, before, strict=True)]
            xs = [fill(now.valid, x) for fill, x in zip(self.xs, now.xs, strict=True)]
            token = MASKS.set((now.valid, now.restart))
            try:
                after, y = f(before, xs, now.valid)
            finally:
                MASKS.reset(token)
            return masks.where(now.valid, after, state), masks.where(now.valid, y)

        return step


class Problem(NamedTuple):
    """A scan over flat lists of states and inputs."""

    loop: Loop
    checkpoint_every: int | None
    init: list[Any]
    reset_state: list[Any] | None
    steps: Steps

    def masking(self, step: Step | None, flow: Flow | None, detach: bool) -> Masking:
        """The stand-ins, which with `detach` have no gradient.

        With no `flow`, no finite input is replaced.
        """
        steps, reverse = self.steps, self.loop.reverse
        states, xs = [padding.UNCHANGED] * len(self.init), [padding.UNFOLLOWED] * len(steps.xs)
        if step and flow and steps.is_ragged and self.loop.length != 0:
            firsts = (self.init, self.reset_state)
            firsts = lax.stop_gradient(firsts) if detach else firsts
            states = padding.for_states(step, flow, steps, reverse, *firsts)
            xs = padding.for_inputs(step, flow, steps, reverse, detach)
        return Masking(self.reset_state, states, xs)


def run_untraced(f: Function, problem: Problem, step: Step | None, flow: Flow | None) -> Any:
    """Call `f` itself in the loop, so that it sees the masks, or without `jit` sees numbers."""

    def detaching(state: Any, xs: Any, valid: Array | None) -> Any:
        return f(masks.detached(valid, state), xs)

    body = problem.masking(step, flow, detach=True).around(detaching)
    run = partial(_scan, body)
    return spans.checkpointed(
        run, problem.checkpoint_every, problem.loop, problem.init, problem.steps
    )


def infer(step: Step, flow: Flow | None, consts: Sequence[Any], problem: Problem) -> Any:
    """The final states and the outputs, where no derivative is taken."""
    body = problem.masking(step, flow, detach=False).around(lambda s, xs, _: step(consts, s, xs))
    size = block_size(step, problem)
    return spans.in_blocks(partial(_scan, body), size, problem.loop, problem.init, problem.steps)


def block_size(step: Step, problem: Problem) -> int | None:
    """How many steps inference takes at a time. Only the masks make it hold more for more steps."""
    flags = spans.flag_bytes(problem.steps)
    if spans.block_size(flags, problem.loop) is None:
        return None
    return spans.block_size(flags + size_in_bytes((*step.xs, *step.ys)), problem.loop)


def run(
    step: Step, flow: Flow | None, consts: Sequence[Any], problem: Problem, hoists: bool
) -> Any:
    """The same, for JAX to differentiate. If it `hoists`, products may leave the loop."""
    masking = problem.masking(step, flow, detach=True)
    guards = None
    if flow is not None:
        replaced = [v for v in step.states if flow.is_separate(v)]
        replaced += [v for v in step.xs if padding.is_unread(flow, v)]
        is_real = all(map(flow.is_separate, (*step.states, *step.xs)))
        guards = Guards.of_steps(flow, problem.steps, problem.loop.reverse)
        guards = guards._replace(replaced=frozenset(replaced), repeats_real_steps=is_real)

    def guarded(state: Any, xs: Any, valid: Array | None) -> Any:
        return step(consts, state, xs, guards and guards._replace(now=valid).instead())

    body = masking.around(guarded)

    def run_span(loop: Loop, state: Any, span: Span) -> Any:
        if hoists and any(hoisting.moved(step, loop.length)):
            now = Now(span.xs, span.valid(loop.length), span.restart)
            return hoisting.run(body, loop, state, now)
        return _scan(body, loop, state, span)

    return spans.checkpointed(
        run_span, problem.checkpoint_every, problem.loop, problem.init, problem.steps
    )


def _scan(body: Function, loop: Loop, state: Any, span: Span) -> tuple[Any, Any]:
    lengths, now = span.lengths, Now(span.xs, span.mask, span.restart)
    if lengths is None:
        return loop(body, state, now)

    # Flags for all steps would take memory that grows with their number.
    def counting(carry: tuple[Any, Array], now: Now) -> tuple[Any, Any]:
        state, time = carry
        state, y = body(state, now._replace(valid=time < lengths))
        return (state, time - 1 if loop.reverse else time + 1), y

    start = jnp.asarray(loop.length - 1 if loop.reverse else 0, jnp.int32)
    (state, _), ys = loop(counting, (state, start), now)
    return state, ys
