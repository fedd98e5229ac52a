"""Sorting a step's states by the cycles that they lie on.

The *recurrence* is the states whose cycles pass through a product, and all that those read. A state
that a program could not hold well stays out of it, if it can: a key, an integer, one that lacks the
batch, or a buffer that is only written to. If it reads only its like, it is a *counter*, and is
computed before the recurrence. If the recurrence does not read it, it is a *total*, and is computed
after.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnrnn._tracing import indexing
from fnrnn._tracing.equations import Value, needed
from fnrnn._tracing.linearity import is_inexact
from fnrnn._tracing.step import TracedStep


class Carries(NamedTuple):
    """The places of a step's states, by when they are computed."""

    counters: tuple[int, ...]
    recurrent: tuple[int, ...]
    totals: tuple[int, ...]


class Cycles:
    """Which of a step's states each one depends on, over any number of steps.

    Attributes:
        main: The states on a cycle with a product. If there are none, the largest float.
        core: Those, and all that they read.
        anchor: The main state that tells the batch.
    """

    def __init__(self, step: TracedStep) -> None:
        self._step, places = step, range(len(step.states))
        read: dict[Value, frozenset[int]] = {s: frozenset([i]) for i, s in enumerate(step.states)}
        for equation in step.equations:
            states = frozenset().union(*(read.get(value, ()) for value in equation.inputs))
            read.update(dict.fromkeys(equation.outputs, states))
        self._reads = [{place, *read.get(step.after[place], ())} for place in places]
        for through in places:
            for reads in self._reads:
                reads |= self._reads[through] if through in reads else set()

        def has_product(place: int) -> bool:
            products = (e for e in needed([step.after[place]]) if e.name == "dot_general")
            return any(place in self._reads[i] for e in products for i in read[e.outputs[0]])

        def weight(place: int) -> tuple[bool, bool, int]:
            aval = step.states[place].aval
            return is_inexact(aval), not self._is_buffer(place), aval.size

        self.main = set(filter(has_product, places)) or {max(places, key=weight)}
        self.core = {state for place in self.main for state in self._reads[place]}
        self.anchor = max(sorted(self.main), key=weight)

    def sortings(self, has_batch: Callable[[Value], bool]) -> list[Carries]:
        """The usual one, and then one in which every state that reads no main one is a counter."""
        return [self._sort(has_batch, counts_all) for counts_all in (False, True)]

    def _sort(self, has_batch: Callable[[Value], bool], counts_all: bool) -> Carries:
        states, places = self._step.states, range(len(self._step.states))

        def is_awkward(place: int) -> bool:
            aval = states[place].aval
            is_number = is_inexact(aval) or aval.dtype == np.bool_
            return not is_number or not has_batch(states[place]) or self._is_buffer(place)

        awkward = {p for p in places if p not in self.main and (counts_all or is_awkward(p))}
        counters = [p for p in places if self._reads[p] <= awkward]
        late = {p for p in places if p not in (*self.core, *counters) and is_awkward(p)}
        totals = [p for p in places if p not in counters and not late.isdisjoint(self._reads[p])]
        recurrent = [p for p in places if p not in (*counters, *totals)]
        return Carries(tuple(counters), tuple(recurrent), tuple(totals))

    def _is_buffer(self, place: int) -> bool:
        """Whether the step only writes to a part of it. XLA does that in place."""
        step = self._step
        state, writer = step.states[place], step.after[place].producer
        readers = [equation for equation in step.equations if state in equation.inputs]
        return writer is not None and writer.name in indexing.WRITES and readers == [writer]
