"""Cutting a step into its parts, once its states are sorted and its batch is guessed.

The program takes all that it can. Whatever it cannot compute goes after it, with everything that
follows from that. The cut fails if that includes a state of the recurrence.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fnrnn._base.undocumented import varying_axes
from fnrnn._tracing import batch_axes, causes, structure
from fnrnn._tracing.batches import Batch
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.equations import Equation, UnsupportedError, Value, Varies, needed
from fnrnn._tracing.parts import MaskKinds, Part, Parts
from fnrnn._tracing.step import LeafNames, TracedStep
from fnrnn._tracing.translation import Obstacles, obstacles, translate


class SortedStep(NamedTuple):
    """A step whose counters have become inputs.

    Attributes:
        step: Its last inputs are the counters, and its last outputs are what those become.
        places, counters, unchanged: Where the whole step has this one's states, the counters, and
            the states that are now constants.
        recurrent: The indices of those of its states that the program should take.
        core: Those that the program must take.
        anchor: That of the main state.
    """

    step: TracedStep
    places: list[int]
    counters: list[int]
    unchanged: list[int]
    recurrent: list[int]
    core: list[int]
    anchor: int


class Cutter:
    """Cuts one sorted step.

    Attributes:
        xs, ys: The whole step's inputs and outputs.
    """

    def __init__(self, sorted_step: SortedStep, names: LeafNames, masks: MaskKinds) -> None:
        self._sorted, self._step, self._masks = sorted_step, sorted_step.step, masks
        self._names = [names.states[place] for place in sorted_step.places]
        step, count = self._step, len(sorted_step.counters)
        xs, ys = len(step.xs) - count, len(step.ys) - count
        self.xs, self.ys = step.xs[:xs], step.ys[:ys]
        self._counted = list(zip(step.xs[xs:], step.ys[ys:], strict=True))
        main = step.states[sorted_step.anchor].aval.dtype
        is_double = jnp.issubdtype(main, jnp.inexact) and jnp.finfo(main).bits == 64
        self._dtype = np.dtype(np.float64 if is_double else np.float32)

    def cut(self, batch: Batch) -> Parts | list[Cause]:
        """The parts for this batch, or why there are none."""
        step, recurrent, core = self._step, self._sorted.recurrent, self._sorted.core
        if len(recurrent) == len(step.states):
            with contextlib.suppress(UnsupportedError):  # Perhaps only an output is at fault.
                return self._parts(batch, recurrent, self.ys)
        without_counters = step.part(step.carries(range(len(step.states))), step.xs, self.ys)
        found = obstacles(without_counters, batch, self._dtype)
        blocked, recurrent = _blocked(step, found, recurrent)
        if not set(core) <= set(recurrent):
            return causes.of_recurrence(step, self._names, core, batch, self._dtype, found)
        given = [y for y in self.ys if y not in blocked and found.can_give(y, None)]
        later = [y for y in self.ys if y not in given]
        later += [after for index, after in enumerate(step.after) if index not in recurrent]
        try:
            return self._parts(batch, recurrent, [*given, *_frontier(later, blocked, found)])
        except UnsupportedError as error:
            return [*map(causes.of_error, found.errors or [error])]

    def _parts(self, batch: Batch, recurrent: list[int], given: Sequence[Value]) -> Parts:
        """Those whose program has the `recurrent` states, and gives these values."""
        step, places, given = self._step, self._sorted.places, list(dict.fromkeys(given))
        totals = [index for index in range(len(step.states)) if index not in recurrent]
        rest = [y for y in dict.fromkeys(self.ys) if y not in given]
        handed = [value for value in given if value.varies is Varies.WITH_STATE]
        own = step.part(step.carries(recurrent), step.xs, given)
        if self._counted or totals or rest:
            self._check(own, handed, [*rest, *(step.after[i] for i in totals)])
        translation = translate(own, batch, self._dtype)
        counters = readout = in_loop = None
        if self._counted:
            counting = step.part(self._counted, self.xs, [old for old, _ in self._counted])
            counters = _part(counting, self._sorted.counters, range(len(self.xs)))
        slots = {value: len(step.xs) + number for number, value in enumerate(given)}
        if totals or rest:
            later = step.part(step.carries(totals), [*step.xs, *handed], rest)
            inputs = [*range(len(step.xs)), *(slots[value] for value in handed)]
            first = len(step.xs) + len(given)
            readout, in_loop, found = _after(
                later, [places[i] for i in totals], inputs, first, self._masks
            )
            slots |= dict(zip(rest, found, strict=True))
        return Parts(
            counters=counters,
            recurrence=Part(own, [places[index] for index in recurrent], range(len(step.xs))),
            readout=readout,
            totals=in_loop,
            translation=translation,
            unchanged=self._sorted.unchanged,
            outputs=[slots[y] for y in self.ys],
        )

    def _check(self, recurrence: TracedStep, handed: list[Value], later: list[Value]) -> None:
        """Refuse a cut where the parts would not compute what the step does.

        `later` is what must be computed after the recurrence, from the values that it has `handed`.
        """
        step, after = self._step, needed(later, handed)
        counting = needed(new for _, new in self._counted)
        for first, second in itertools.combinations((counting, recurrence.equations, after), 2):
            # Each copy of such a rule would get a part of the gradient.
            if not all(equation.is_linear for equation in set(first) & set(second)):
                raise UnsupportedError("a custom derivative that two parts of the step share")
        # Inside `shard_map`, a program's results vary over all that any of its arrays does.
        varying = [varying_axes(value.aval) for value in (*recurrence.states, *handed)]
        everything = set().union(
            *varying, *(varying_axes(v.aval) for v in (*step.consts, *step.xs))
        )
        if any(axes != everything for axes in varying):
            raise UnsupportedError("a state that does not vary over the mesh as its inputs do")
        # A masked row of what one part hands to another is zeros, so no other row may read it.
        mixes, counters = partial(_mixes_rows, self._masks), step.xs[len(self.xs) :]
        if mixes(after, later, handed) or mixes(step.equations, [*step.after, *step.ys], counters):
            raise UnsupportedError("masks on a step that mixes the rows of the batch")


def _mixes_rows(
    masks: MaskKinds,
    equations: Sequence[Equation],
    results: Sequence[Value],
    operands: Sequence[Value],
) -> bool:
    """Whether a real row of the `results` could read a part of an operand that masks would zero."""
    if not masks.is_ragged:
        return False
    if any(value.aval.shape[: len(masks.batch)] != masks.batch for value in operands):
        return True
    for axis in (axis for axis, size in enumerate(masks.batch) if size != 1):
        uses = batch_axes.follow(equations, [(value, axis) for value in results])
        if any(uses[value] - {axis} for value in operands):
            return True
    return False


def _blocked(
    step: TracedStep, found: Obstacles, recurrent: list[int]
) -> tuple[set[Value], list[int]]:
    """The values that the program cannot compute, and the states that are left to it."""
    failed = {error.equation for error in found.errors}
    recurrent = [i for i in recurrent if found.can_give(step.after[i], step.states[i])]
    while True:
        blocked = {state for i, state in enumerate(step.states) if i not in recurrent}
        for equation in step.equations:
            if equation in failed or not blocked.isdisjoint(equation.inputs):
                blocked.update(equation.outputs)
        if all(step.after[i] not in blocked for i in recurrent):
            return blocked, recurrent
        recurrent = [i for i in recurrent if step.after[i] not in blocked]


def _frontier(results: Sequence[Value], blocked: set[Value], found: Obstacles) -> Iterator[Value]:
    """The last values on the way to `results` that the program can give."""
    waiting, seen = list(reversed(results)), set()
    while waiting:
        value = waiting.pop()
        if value in seen or value.varies is not Varies.WITH_STATE:
            continue
        seen.add(value)
        equation = value.producer
        if value not in blocked and not _is_only_moved(value) and found.can_give(value, None):
            yield value
        elif equation is not None:
            waiting += reversed(equation.inputs)
        elif value not in blocked:
            raise UnsupportedError(f"a state of shape {value.aval.shape}")


def _is_only_moved(value: Value) -> bool:
    """JAX can as well do the moving, and what it moves may be far smaller."""
    equation = value.producer
    if equation is None or equation.name not in structure.RULES:
        return False
    return equation.inputs[0].aval.size <= value.aval.size


def _part(step: TracedStep, states: Sequence[int], inputs: Sequence[int]) -> Part:
    """With only the inputs that it reads."""
    read = {*step.after, *step.ys, *(v for equation in step.equations for v in equation.inputs)}
    pairs = zip(step.xs, inputs, strict=True)
    kept = {x: slot for x, slot in pairs if x in read}
    carries = step.carries(range(len(step.states)))
    return Part(step.part(carries, list(kept), step.ys), states, list(kept.values()))


def _after(
    step: TracedStep, states: Sequence[int], inputs: list[int], first: int, masks: MaskKinds
) -> tuple[Part | None, Part | None, list[int]]:
    """The readout and the totals, and where their outputs are if they are the `first` and on."""
    staying = [e for e in step.equations if e.varies is Varies.WITH_STATE]
    looped = [y for y in step.ys if y.varies is Varies.WITH_STATE]
    read = [*(v for equation in staying for v in equation.inputs), *step.after]
    ready = [v for v in read if v.varies is Varies.WITH_INPUT and v.producer]
    ready = list(dict.fromkeys([*(y for y in step.ys if y not in looped), *ready]))
    # Masks apply to an output's first axes, and what the loop reads may have no batch there.
    if _mixes_rows(masks, step.equations, [*step.after, *step.ys], ready):
        ready, looped = [], list(dict.fromkeys(step.ys))
    slots = {value: first + number for number, value in enumerate((*ready, *looped))}
    readout = _part(step.part([], step.xs, ready), [], inputs) if ready else None
    totals = None
    if states or looped:
        ready = [value for value in ready if value.varies and value.producer]
        own = step.part(step.carries(range(len(states))), [*step.xs, *ready], looped)
        totals = _part(own, states, [*inputs, *map(slots.__getitem__, ready)])
    return readout, totals, [slots[y] for y in step.ys]
