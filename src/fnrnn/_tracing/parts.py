"""Taking a step apart at its cycles, so that only its recurrence must be a program.

A scan of the step equals up to four scans in a row, each of which reads what the earlier ones gave:

1. The *counters*, such as keys, in a small loop of their own.
2. The *recurrence*, as a program. It also gives whichever outputs it can.
3. The *readout*: the rest of what never feeds back, such as a loss. It has no state, so JAX computes
   it for many steps at once.
4. The *totals*, in a small loop, which adds them up in the step's own order.

A state that the step only hands on is a constant of them all. Every equation is computed from the
same numbers as before, so random draws are the same, bit for bit.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fnrnn._base.types import Shape
from fnrnn._base.undocumented import varying_axes
from fnrnn._tracing import batch_axes, causes, structure
from fnrnn._tracing.batches import Batch, Families
from fnrnn._tracing.carries import Carries, Cycles
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.equations import UnsupportedError, Value, Varies, needed
from fnrnn._tracing.step import LeafNames, TracedStep
from fnrnn._tracing.translation import Obstacles, Translation, obstacles, translate
from fnrnn._tracing.unrolling import Unroller


class MaskKinds(NamedTuple):
    """What matters here of a scan's masks."""

    batch: Shape = ()
    is_ragged: bool = False
    has_resets: bool = False


class Part(NamedTuple):
    """One of the scans.

    Attributes:
        states: The places of its states among the whole step's.
        inputs: The places of its inputs among the *sequences*, which are the whole step's inputs,
            and then the outputs of each part in turn.
    """

    step: TracedStep
    states: Sequence[int]
    inputs: Sequence[int]


class Parts(NamedTuple):
    """A step, taken apart.

    Attributes:
        translation: That of the recurrence.
        unchanged: The places of the states that each part has after the step's own constants.
        outputs: The places of the whole step's outputs among the sequences.
    """

    counters: Part | None
    recurrence: Part
    readout: Part | None
    totals: Part | None
    translation: Translation
    unchanged: Sequence[int]
    outputs: Sequence[int]

    @property
    def others(self) -> list[Part]:
        """Those that JAX computes."""
        return [part for part in (self.counters, self.readout, self.totals) if part]


def take_apart(step: TracedStep, names: LeafNames, masks: MaskKinds) -> Parts | list[Cause]:
    """The step's parts, or every reason why its recurrence is no program."""
    if reason := causes.of_whole_step(step):
        return [Cause(reason)]
    places = range(len(step.states))
    unchanged = [p for p in places if step.after[p] is step.states[p] and not masks.has_resets]
    first_causes: list[Cause] = []
    # As a state, a parameter may have a custom derivative that it may not have as a constant.
    for constants in (unchanged, []) if 0 < len(unchanged) < len(places) else ([],):
        splitter = _Splitter(step, names, masks, constants)
        for carries in splitter.sortings():
            found = splitter.best(carries)
            if isinstance(found, Parts):
                return found
            first_causes = first_causes or found
    return first_causes


class _Splitter:
    """Takes a step apart in which the states at some places are constants."""

    def __init__(
        self, whole: TracedStep, names: LeafNames, masks: MaskKinds, unchanged: list[int]
    ) -> None:
        self.masks, self.unchanged = masks, unchanged
        self.places = [place for place in range(len(whole.states)) if place not in unchanged]
        self.names = names._replace(states=tuple(names.states[place] for place in self.places))
        consts = [whole.states[place] for place in unchanged]
        self.step = whole.part(whole.carries(self.places), whole.xs, whole.ys, consts, Unroller())
        self.cycles = Cycles(self.step)

    def sortings(self) -> list[Carries]:
        guesses = self._guesses(self.step, range(len(self.places)))
        # With its fewest axes, so that a state with only the first still counts as having it.
        batch = min(guesses, key=lambda batch: (not batch.sizes, len(batch.sizes)))
        is_batched = bool(guesses[0].sizes)

        def has_batch(state: Value) -> bool:
            return not is_batched or batch.axes_of(state) is not None

        return list(dict.fromkeys(self.cycles.sort(has_batch, flag) for flag in (False, True)))

    def best(self, carries: Carries) -> Parts | list[Cause]:
        """With the first batch that works, unless a later one moves far less through memory."""
        step, places = self.step, sorted((*carries.recurrent, *carries.totals))
        counted = step.carries(carries.counters)
        # Here the counters are inputs, and what they become is among the outputs.
        xs, ys = [*step.xs, *(old for old, _ in counted)], [*step.ys, *(new for _, new in counted)]
        attempt = _Attempt(self, carries, places, step.part(step.carries(places), xs, ys))
        found: list[Parts] = []
        failures: list[list[Cause]] = []
        lean = 2 * sum(value.aval.size for value in (*step.xs, *step.ys))
        for batch in self._guesses(attempt.step, places):
            result = attempt.with_batch(batch)
            if not isinstance(result, Parts):
                failures.append(result)
            elif not found or 2 * result.translation.traffic < found[0].translation.traffic:
                found = [result]
            if found and found[0].translation.traffic <= lean:
                break
        return found[0] if found else failures[0]

    def _guesses(self, step: TracedStep, places: Sequence[int]) -> list[Batch]:
        """For a `step` whose states are those at `places`."""
        core = [step.after[places.index(place)] for place in places if place in self.cycles.core]
        anchor = step.states[places.index(self.cycles.anchor)]
        return Families(step).guesses(anchor, needed(core), self.masks.batch)


class _Attempt:
    """Takes a step apart whose states are sorted.

    Args:
        places: Those of its states among the splitter's.
        step: Its last inputs are the counters, and its last outputs are what those become.
    """

    def __init__(
        self, splitter: _Splitter, carries: Carries, places: list[int], step: TracedStep
    ) -> None:
        self.splitter, self.carries, self.places, self.step = splitter, carries, places, step
        xs, ys = len(splitter.step.xs), len(splitter.step.ys)
        self.xs, self.ys = step.xs[:xs], step.ys[:ys]
        self.counted = list(zip(step.xs[xs:], step.ys[ys:], strict=True))
        self.core = [i for i, place in enumerate(places) if place in splitter.cycles.core]
        anchor = step.states[places.index(splitter.cycles.anchor)].aval.dtype
        is_double = jnp.issubdtype(anchor, jnp.inexact) and jnp.finfo(anchor).bits == 64
        self.dtype = np.dtype(np.float64 if is_double else np.float32)

    def with_batch(self, batch: Batch) -> Parts | list[Cause]:
        step = self.step
        recurrent = [i for i, place in enumerate(self.places) if place in self.carries.recurrent]
        if len(recurrent) == len(self.places):
            try:
                return self._parts(batch, recurrent, self.ys)
            except UnsupportedError:
                pass  # Perhaps only the outputs are at fault.
        whole = step.part(step.carries(range(len(self.places))), step.xs, self.ys)
        found = obstacles(whole, batch, self.dtype)
        blocked, recurrent = self._blocked(found, recurrent)
        names = [self.splitter.names.states[place] for place in self.places]
        if not set(self.core) <= set(recurrent):
            return causes.of_recurrence(step, names, self.core, batch, self.dtype, found)
        totals = [after for i, after in enumerate(step.after) if i not in recurrent]
        given = [y for y in self.ys if y not in blocked and found.can_give(y, None)]
        rest = [*(y for y in self.ys if y not in given), *totals]
        try:
            return self._parts(batch, recurrent, [*given, *_frontier(rest, blocked, found)])
        except UnsupportedError as error:
            return [*map(causes.of_error, found.errors)] or [causes.of_error(error)]

    def _blocked(self, found: Obstacles, recurrent: list[int]) -> tuple[set[Value], list[int]]:
        """The values that the program cannot compute, and the states that are left to it."""
        step, failed = self.step, {error.equation for error in found.errors}
        recurrent = [i for i in recurrent if found.can_give(step.after[i], step.states[i])]
        while True:
            blocked = {state for i, state in enumerate(step.states) if i not in recurrent}
            for equation in step.equations:
                if equation in failed or not blocked.isdisjoint(equation.inputs):
                    blocked.update(equation.outputs)
            if all(step.after[i] not in blocked for i in recurrent):
                return blocked, recurrent
            recurrent = [i for i in recurrent if step.after[i] not in blocked]

    def _parts(self, batch: Batch, recurrent: list[int], given: Sequence[Value]) -> Parts:
        """Those where the program has the `recurrent` states, and these outputs."""
        step, splitter = self.step, self.splitter
        totals = [i for i in range(len(self.places)) if i not in recurrent]
        rest = [y for y in dict.fromkeys(self.ys) if y not in given]
        if is_whole := not (self.counted or totals or rest):
            sequences = [*self.xs, *given]
        else:
            given = list(dict.fromkeys(given))
            sequences = [*step.xs, *given]
            self._check(recurrent, given, [*rest, *(step.after[i] for i in totals)])

        def places(indices: Sequence[int]) -> list[int]:
            return [splitter.places[self.places[index]] for index in indices]

        counters = None
        if self.counted:
            own = step.part(self.counted, self.xs, [old for old, _ in self.counted])
            counters = _part(own, [splitter.places[place] for place in self.carries.counters])
        own = step.part(step.carries(recurrent), step.xs, given)
        translation = translate(own, batch, self.dtype)
        recurrence = Part(own, places(recurrent), range(len(step.xs)))
        first = len(step.xs)
        if is_whole:
            outputs = range(first, first + len(given))
            return Parts(None, recurrence, None, None, translation, splitter.unchanged, outputs)
        slots = {value: slot for slot, value in enumerate(sequences) if slot >= first}
        readout = in_loop = None
        if totals or rest:
            read = [value for value in given if value.varies is Varies.WITH_STATE]
            inputs = [*range(first), *map(slots.__getitem__, read)]
            later = step.part(step.carries(totals), [*step.xs, *read], rest)
            readout, in_loop, found = _after(later, places(totals), inputs, len(sequences))
            slots |= dict(zip(rest, found, strict=True))
        outputs = [slots[y] for y in self.ys]
        return Parts(
            counters, recurrence, readout, in_loop, translation, splitter.unchanged, outputs
        )

    def _check(self, recurrent: list[int], given: list[Value], later: list[Value]) -> None:
        """Refuse to cut where the parts would not compute what the step does."""
        step, masks = self.step, self.splitter.masks
        handed = [value for value in given if value.varies is Varies.WITH_STATE]
        after = needed(later, handed)
        counting = needed(new for _, new in self.counted)
        program = needed([*(step.after[i] for i in recurrent), *given])
        for first, second in itertools.combinations((counting, program, after), 2):
            # Each copy of such a rule would get a part of the gradient.
            if not all(equation.is_linear for equation in set(first) & set(second)):
                raise UnsupportedError("a custom derivative that two parts of the step share")
        values = (*(step.states[i] for i in recurrent), *handed)
        everything = frozenset().union(
            *(varying_axes(v.aval) for v in (*step.consts, *step.xs, *values))
        )
        if any(varying_axes(value.aval) != everything for value in values):
            raise UnsupportedError("a state that does not vary over the mesh as its inputs do")
        for axis in (
            axis for axis, size in enumerate(masks.batch) if size != 1 and masks.is_ragged
        ):
            # A masked row of these holds zeros, where in one loop it would hold its state.
            uses = batch_axes.follow(after, [(value, axis) for value in later])
            counted = batch_axes.follow(
                step.equations, [(v, axis) for v in (*step.after, *step.ys)]
            )
            found = [uses[value] for value in handed] + [counted[old] for old, _ in self.counted]
            if not set().union(*found) <= {axis}:
                raise UnsupportedError("masks on a step that mixes the rows of the batch")


def _frontier(results: Sequence[Value], blocked: set[Value], found: Obstacles) -> Iterator[Value]:
    """The last values on the way to `results` that the program can give."""
    waiting, seen = list(reversed(results)), set()
    while waiting:
        value = waiting.pop()
        if value in seen or value.varies is not Varies.WITH_STATE:
            continue
        seen.add(value)
        equation = value.producer
        # JAX can as well do the moving, and what it moves may be far smaller.
        is_moved = equation is not None and equation.name in structure.RULES
        is_moved = (
            is_moved and equation is not None and equation.inputs[0].aval.size <= value.aval.size
        )
        if value not in blocked and not is_moved and found.can_give(value, None):
            yield value
        elif equation is not None:
            waiting += reversed(equation.inputs)
        elif value not in blocked:
            raise UnsupportedError(f"a state of shape {value.aval.shape}")


def _part(step: TracedStep, states: Sequence[int], inputs: Sequence[int] | None = None) -> Part:
    """With only the inputs that it reads."""
    read = {*step.after, *step.ys, *(v for equation in step.equations for v in equation.inputs)}
    pairs = zip(step.xs, inputs or range(len(step.xs)), strict=True)
    kept = {x: slot for x, slot in pairs if x in read}
    carries = step.carries(range(len(step.states)))
    return Part(step.part(carries, list(kept), step.ys), states, list(kept.values()))


def _after(
    step: TracedStep, states: Sequence[int], inputs: list[int], first: int
) -> tuple[Part | None, Part | None, list[int]]:
    """The readout and the totals, and where their outputs are if they are the `first` and on."""
    staying = [e for e in step.equations if e.varies is Varies.WITH_STATE]
    looped = [y for y in step.ys if y.varies is Varies.WITH_STATE]
    read = [*(v for equation in staying for v in equation.inputs), *step.after]
    ready = [v for v in read if v.varies is Varies.WITH_INPUT and v.producer]
    ready = list(dict.fromkeys([*(y for y in step.ys if y not in looped), *ready]))
    slots = {value: first + number for number, value in enumerate((*ready, *looped))}
    readout = _part(step.part([], step.xs, ready), [], inputs) if ready else None
    totals = None
    if states or looped:
        ready = [value for value in ready if value.varies and value.producer]
        own = step.part(step.carries(range(len(states))), [*step.xs, *ready], looped)
        totals = _part(own, states, [*inputs, *map(slots.__getitem__, ready)])
    return readout, totals, [slots[y] for y in step.ys]
