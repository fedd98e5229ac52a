"""Running a user's step: as a program where it is one, and in a loop where it is not."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnrnn import _backends
from fnrnn._backends import hoisting, loop, masks, programs
from fnrnn._backends.guards import Flow
from fnrnn._backends.loop import Problem
from fnrnn._backends.spans import Loop, Steps
from fnrnn._backends.tangents import differentiated_as
from fnrnn._program.equations import UnsupportedError
from fnrnn._program.primitives import CALLS, CHECKPOINTS, KERNELS
from fnrnn._program.step import Step
from fnrnn._program.translation import Translation, translate

_LEAST_WIDTH = 4


class Config(NamedTuple):
    """The static arguments of a scan. `batch` is that of its masks."""

    loop: Loop
    batch: tuple[int, ...]
    checkpoint_every: int | None
    implementation: str


class Operands(NamedTuple):
    """The arrays of a scan, already checked. The masks may lack the last axes of the batch."""

    init: Any
    xs: Any
    reset_state: Any
    lengths: Any
    mask: Any
    resets: Any

    @property
    def is_ragged(self) -> bool:
        return self.lengths is not None or self.mask is not None

    def flat(self) -> "Operands":
        init, xs, reset_state = map(jax.tree.leaves, (self.init, self.xs, self.reset_state))
        return self._replace(init=init, xs=xs, reset_state=reset_state or None)


class Traced:
    """One jaxpr of a step, and what was made of it.

    Attributes:
        step: Gives the step, with the calls of the given primitives replaced by their bodies.
    """

    def __init__(self, jaxpr: Any, states: int) -> None:
        body = weakref.ref(jaxpr)  # This object lives as long as the jaxpr does.
        self.has_effects = bool(jaxpr.effects)
        self.step = functools.cache(lambda calls=frozenset(): Step(body(), states, calls))
        self.flow = functools.cache(Flow.of_step)
        self._translation = functools.cache(self._translate)
        self._compiled = jax.jit(lambda *arguments: self._run(*arguments), static_argnums=0)

    def route(self, config: Config) -> Translation | str:
        """The program that runs, or why a loop does."""
        if self.has_effects:
            return "a step with effects"
        if config.implementation == "reference":
            return "a step that was given to the reference"
        if config.loop.length == 0:
            return "a sequence with no steps"
        translation = self._translation(config.batch)
        if isinstance(translation, str):
            return translation
        if not isinstance(config.loop.length, int) and programs.computes_on_inputs(translation):
            return "work on the inputs of a sequence of symbolic length"
        if config.implementation == "auto":
            return _why_xla_is_faster(translation) or translation
        return translation

    def hoists(self, config: Config) -> bool:
        """Whether products may leave the loop of a step that is no program."""
        return not self.has_effects and config.implementation != "reference"

    def run(self, config: Config, consts: Sequence[Any], operands: Operands) -> Any:
        """The final states and the outputs, from flat operands.

        As in `lax.scan`, what the step only hands on is returned as it came.
        """
        step = self.step()
        final, ys = self._compiled(config, list(consts), operands)
        for index, state in enumerate(step.states):
            if step.after[index] is state and operands.resets is None:
                final[index] = jnp.asarray(operands.init[index])
        for index, y in enumerate(step.ys):
            if y in step.xs and not operands.is_ragged:
                ys[index] = jnp.asarray(operands.xs[step.xs.index(y)])
        return final, ys

    def _translate(self, batch: tuple[int, ...]) -> Translation | str:
        try:
            return translate(self.step(CALLS | CHECKPOINTS | KERNELS), batch)
        except UnsupportedError as error:
            return str(error)

    def _run(self, config: Config, consts: list[Any], operands: Operands) -> Any:
        route, problem = self.route(config), problem_of(config, operands)
        if isinstance(route, str):
            refuse_kernel(config.implementation, route)
            step = self._step_for_loop(config, operands)
        else:
            step = route.step
        flow = self.flow(step, config.batch) if operands.is_ragged else None

        def run(for_gradient: bool, arrays: Any) -> Any:
            consts, init, reset_state, steps = arrays
            given = problem._replace(init=init, reset_state=reset_state, steps=steps)
            if isinstance(route, Translation):
                return programs.run(route, flow, config.implementation, consts, given, for_gradient)
            if for_gradient:
                return loop.run(step, flow, consts, given, self.hoists(config))
            return loop.infer(step, flow, consts, given)

        # Inference needs no guards and no chunks, and holds its temporaries for a block only.
        is_guarded = operands.is_ragged
        differs = config.checkpoint_every is not None
        if isinstance(route, Translation):
            is_guarded = is_guarded and programs.computes_on_inputs(route)
            differs |= programs.block_size(route, config.implementation, problem) is not None
        else:
            differs |= loop.block_size(step, problem) is not None
        arrays = (consts, problem.init, problem.reset_state, problem.steps)
        if self.has_effects or not (differs or is_guarded):
            return run(True, arrays)
        return differentiated_as(
            functools.partial(run, False), functools.partial(run, True), arrays
        )

    def _step_for_loop(self, config: Config, operands: Operands) -> Step:
        """It keeps the user's `jax.checkpoint`, and is as written unless something must look in."""
        if operands.is_ragged:
            return self.step(CALLS | KERNELS)
        if self.hoists(config) and any(hoisting.moved(self.step(CALLS), config.loop.length)):
            return self.step(CALLS)
        return self.step()


_traced: weakref.WeakKeyDictionary[Any, Traced] = weakref.WeakKeyDictionary()


def traced(jaxpr: Any, states: int) -> Traced:
    """JAX reuses a function's jaxpr, and so eager calls reuse one compiled program.

    The caller keeps `jaxpr` alive while it uses the result.
    """
    if jaxpr.jaxpr not in _traced:
        _traced[jaxpr.jaxpr] = Traced(jaxpr.jaxpr, states)
    return _traced[jaxpr.jaxpr]


def refuse_kernel(implementation: str, reason: str) -> None:
    """Raise if a kernel was named for a step that is no program."""
    if implementation != "auto" and _backends.BACKENDS[implementation].kernel:
        raise ValueError(f'implementation="{implementation}" cannot run {reason}. Use "auto".')


def problem_of(config: Config, operands: Operands) -> Problem:
    """Flat operands, with the masks as `Steps` has them."""
    lengths, *_ = masks.normalise(operands.lengths, None, None, config.loop.length)
    mask, resets = jax.tree.map(jnp.asarray, (operands.mask, operands.resets))
    steps = Steps(operands.xs, lengths, mask, resets)
    return Problem(config.loop, config.checkpoint_every, operands.init, operands.reset_state, steps)


def _why_xla_is_faster(translation: Translation) -> str | None:
    program, rank = translation.program, len(translation.batch)
    # A step with no product, or one that leaves the kernel's vectors empty.
    widths = [max(matrix.inputs, matrix.outputs // 4) for matrix in program.matrices]
    if not widths or max(*widths, *program.states) < _LEAST_WIDTH:
        return "a step with so little in its products that XLA's own loop is faster"
    if any(any(state.aval.sharding.spec[rank:]) for state in translation.step.states):
        return "a state that is sharded by its features, which each device would have to gather"
    return None
