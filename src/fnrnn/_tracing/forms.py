"""The forms that one jaxpr of a step is needed in, each made once."""

import weakref

from fnrnn._base.types import Shape
from fnrnn._base.undocumented import Jaxpr
from fnrnn._tracing.equations import UnsupportedError
from fnrnn._tracing.primitives import CALLS, CHECKPOINTS, KERNELS
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.translation import Translation, translate


class StepForms:
    """It does not keep the jaxpr alive, so it can be cached for as long as that lives.

    Args:
        jaxpr: Its arguments are the states and then the inputs.
        states: How many of them are states.
    """

    def __init__(self, jaxpr: Jaxpr, states: int) -> None:
        self.has_effects = bool(jaxpr.effects)
        self._jaxpr, self._states = weakref.ref(jaxpr), states
        self._steps: dict[frozenset[str], TracedStep] = {}
        self._translations: dict[Shape, Translation | str] = {}

    def step(self, calls: frozenset[str] = frozenset()) -> TracedStep:
        """The step, with the `calls` of these primitives replaced by their bodies."""
        if calls not in self._steps:
            jaxpr = self._jaxpr()
            assert jaxpr is not None
            self._steps[calls] = TracedStep(jaxpr, self._states, calls)
        return self._steps[calls]

    def translation(self, batch: Shape) -> Translation | str:
        """The step as a program whose rows include `batch`, or why it is none."""
        if batch not in self._translations:
            try:
                found = translate(self.step(CALLS | CHECKPOINTS | KERNELS), batch)
            except UnsupportedError as error:
                found = str(error)
            self._translations[batch] = found
        return self._translations[batch]
