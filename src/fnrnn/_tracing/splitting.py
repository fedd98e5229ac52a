"""Searching for a way to take a step apart.

Three things are open: which unchanged states are constants, which states are counters, and which
axes are the batch. The likeliest answers come first, and nearly always work. `cutting` tries each.
"""

from collections.abc import Callable, Iterator

from fnrnn._tracing import causes
from fnrnn._tracing.batches import Batch, Families
from fnrnn._tracing.carries import Carries, Cycles
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.cutting import Cutter, SortedStep
from fnrnn._tracing.equations import Value, needed
from fnrnn._tracing.parts import MaskKinds, Parts
from fnrnn._tracing.step import LeafNames, TracedStep
from fnrnn._tracing.unrolling import Unroller


def take_apart(whole: TracedStep, names: LeafNames, masks: MaskKinds) -> Parts | list[Cause]:
    """The step's parts, or every reason why its recurrence is no program."""
    if reason := causes.of_whole_step(whole):
        return [Cause(reason)]
    failures = []
    for sorted_step, guesses in _sortings(whole, masks):
        found = _best(Cutter(sorted_step, names, masks), guesses)
        if isinstance(found, Parts):
            return found
        failures.append(found)
    return failures[0]


def _sortings(whole: TracedStep, masks: MaskKinds) -> Iterator[tuple[SortedStep, list[Batch]]]:
    """Each way to sort the states, with the guesses of the batch."""
    everywhere = range(len(whole.states))
    handed_on = [
        p for p in everywhere if whole.after[p] is whole.states[p] and not masks.has_resets
    ]
    # As a state, a parameter may have a custom derivative that it may not have as a constant.
    for unchanged in (handed_on, []) if 0 < len(handed_on) < len(everywhere) else ([],):
        places = [place for place in everywhere if place not in unchanged]
        consts = [whole.states[place] for place in unchanged]
        step = whole.part(whole.carries(places), whole.xs, whole.ys, consts, Unroller())
        cycles = Cycles(step)
        guesses = _guesses(step, sorted(cycles.core), cycles.anchor, masks)
        for carries in dict.fromkeys(cycles.sortings(_batch_test(guesses))):
            found = _sorted(step, cycles, carries, places, unchanged)
            is_same = found.step.equations == step.equations
            yield (
                found,
                guesses if is_same else _guesses(found.step, found.core, found.anchor, masks),
            )


def _guesses(step: TracedStep, core: list[int], anchor: int, masks: MaskKinds) -> list[Batch]:
    recurrence = needed(step.after[index] for index in core)
    return Families(step).guesses(step.states[anchor], recurrence, masks.batch)


def _batch_test(guesses: list[Batch]) -> Callable[[Value], bool]:
    """Whether a state has the batch, or at least its first axis."""
    if not guesses[0].sizes:
        return lambda _: True
    shortest = min((batch for batch in guesses if batch.sizes), key=lambda batch: len(batch.sizes))
    return lambda state: shortest.axes_of(state) is not None


def _sorted(
    step: TracedStep, cycles: Cycles, carries: Carries, places: list[int], unchanged: list[int]
) -> SortedStep:
    """`places` has that of each of the step's states among the whole step's."""
    kept, counted = sorted((*carries.recurrent, *carries.totals)), step.carries(carries.counters)
    xs, ys = [*step.xs, *(old for old, _ in counted)], [*step.ys, *(new for _, new in counted)]
    return SortedStep(
        step.part(step.carries(kept), xs, ys),
        places=[places[index] for index in kept],
        counters=[places[index] for index in carries.counters],
        unchanged=unchanged,
        recurrent=[kept.index(index) for index in carries.recurrent],
        core=[kept.index(index) for index in kept if index in cycles.core],
        anchor=kept.index(cycles.anchor),
    )


def _best(cutter: Cutter, guesses: list[Batch]) -> Parts | list[Cause]:
    """With the first batch that works, unless a later one is far better."""
    best, failures = None, []
    # What any program would read and write, with room for some work on the inputs.
    lean = 2 * sum(value.aval.size for value in (*cutter.xs, *cutter.ys))
    for batch in guesses:
        if best and not batch.sizes:  # One row cannot be divided among threads.
            continue
        if best and best.translation.traffic <= lean and not (best.readout or best.totals):
            break
        found = cutter.cut(batch)
        if not isinstance(found, Parts):
            failures.append(found)
        elif best is None or _is_better(found, best):
            best = found
    return best or failures[0]


def _is_better(new: Parts, old: Parts) -> bool:
    ratio = new.translation.traffic / old.translation.traffic
    return ratio < 1 / 2 or (len(new.others) < len(old.others) and ratio < 2)
