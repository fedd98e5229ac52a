"""The forms that one jaxpr of a step is needed in, each made once."""

import weakref

from fnrnn._base.undocumented import Jaxpr
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.parts import MaskKinds, Parts
from fnrnn._tracing.splitting import take_apart
from fnrnn._tracing.step import LeafNames, TracedStep
from fnrnn._tracing.unrolling import INLINED


class StepForms:
    """It does not keep the jaxpr alive, so it can be cached for as long as that lives.

    Args:
        jaxpr: Its arguments are the states and then the inputs.
        names: Those of the states and the outputs.
    """

    def __init__(self, jaxpr: Jaxpr, names: LeafNames) -> None:
        self.names = names
        self.has_effects = bool(jaxpr.effects)
        self._jaxpr, self._states = weakref.ref(jaxpr), len(names.states)
        self._steps: dict[frozenset[str], TracedStep] = {}
        self._parts: dict[MaskKinds, Parts | list[Cause]] = {}

    def step(self, calls: frozenset[str] = frozenset()) -> TracedStep:
        """The step, with the `calls` of these primitives replaced by their bodies."""
        if calls not in self._steps:
            jaxpr = self._jaxpr()
            assert jaxpr is not None
            self._steps[calls] = TracedStep(jaxpr, self._states, calls)
        return self._steps[calls]

    def parts(self, masks: MaskKinds) -> Parts | list[Cause]:
        """The step's parts under such masks, or why its recurrence is no program."""
        if masks not in self._parts:
            self._parts[masks] = take_apart(self.step(INLINED), self.names, masks)
        return self._parts[masks]
