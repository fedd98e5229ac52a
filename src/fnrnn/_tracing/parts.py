"""A step taken apart at its cycles, so that only its recurrence must be a program.

A scan of the step equals up to four scans in a row, each of which reads what the earlier ones gave:

1. The *counters*, such as keys, in a small loop of their own.
2. The *recurrence*, as a program. It also gives whichever outputs it can.
3. The *readout*: the rest of what never feeds back, such as a loss. It has no state, so JAX
   computes it for many steps at once.
4. The *totals*, in a small loop, which adds them up in the step's own order.

A state that the step only hands on is a constant of them all. Every equation is computed from the
same numbers as before, so random draws are the same, bit for bit. `splitting` finds the parts.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fnrnn._base.types import Shape
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.translation import Translation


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
