"""A user's step, traced."""

from collections.abc import Sequence
from typing import Any

from fnrnn._program.equations import Equation, Instead, Value, Varies, compute, flatten, needed


class Step:
    """`(consts, states, xs) -> (after, ys)`, all flat. `consts` is what the step closes over.

    It holds none of their arrays, so it serves every call that traces to the same jaxpr.

    Args:
        jaxpr: Its arguments are the states and then the inputs.
        calls: The primitives to replace by their bodies.

    Attributes:
        equations: Those that the results need. With effects, all of them, in their order.
    """

    def __init__(self, jaxpr: Any, states: int, calls: frozenset[str]) -> None:
        types = [variable.aval for variable in jaxpr.invars]
        self.consts = [Value(variable.aval) for variable in jaxpr.constvars]
        self.states = [Value(aval, Varies.WITH_STATE) for aval in types[:states]]
        self.xs = [Value(aval, Varies.WITH_INPUT) for aval in types[states:]]
        found: list[Equation] = []
        results = flatten(jaxpr, [*self.states, *self.xs], calls, self.consts, found)
        self.after, self.ys = results[:states], results[states:]
        self.equations = found if jaxpr.effects else needed(results)

    def invariants(
        self, values: Sequence[Value], consts: Sequence[Any], instead: Instead | None = None
    ) -> list[Any]:
        """Values that are the same at every step."""
        return compute(values, dict(zip(self.consts, consts, strict=True)), instead)

    def of_inputs(
        self,
        values: Sequence[Value],
        consts: Sequence[Any],
        xs: Sequence[Any],
        instead: Instead | None = None,
    ) -> list[Any]:
        """Values that depend on no state, at one step."""
        given = dict(zip((*self.consts, *self.xs), (*consts, *xs), strict=True))
        return compute(values, given, instead)

    def __call__(
        self,
        consts: Sequence[Any],
        states: Sequence[Any],
        xs: Sequence[Any],
        instead: Instead | None = None,
    ) -> tuple[list[Any], list[Any]]:
        """Run it once. Some equations may have a function to call `instead`."""
        given = dict(
            zip((*self.consts, *self.states, *self.xs), (*consts, *states, *xs), strict=True)
        )
        results = compute([*self.after, *self.ys], given, instead, self.equations)
        return results[: len(states)], results[len(states) :]
