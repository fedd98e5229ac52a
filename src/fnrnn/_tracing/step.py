"""A user's step, traced."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import Array

from fnrnn._base.pytrees import named_leaves
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import Jaxpr, aval_of
from fnrnn._tracing.equations import (
    Equation,
    Replacements,
    Rewrite,
    Value,
    Varies,
    compute,
    flatten,
    needed,
    rebuilt,
)


class LeafNames(NamedTuple):
    """What the user would call each leaf of a step's state and of its `y`, such as `state[0]`."""

    states: tuple[str, ...]
    ys: tuple[str, ...]

    @classmethod
    def of(cls, state: PyTree, y: PyTree) -> "LeafNames":
        def names(label: str, tree: PyTree) -> tuple[str, ...]:
            return tuple(name for name, _ in named_leaves(label, tree))

        return cls(names("state", state), names("output", y))


class TracedStep:
    """`(consts, states, xs) -> (after, ys)`, all flat. `consts` is what the step closes over.

    It holds none of their arrays, so it serves every call that traces to the same jaxpr.

    Args:
        jaxpr: Its arguments are the states and then the inputs.
        calls: The primitives to replace by their bodies.

    Attributes:
        equations: Those that the results need. With effects, all of them, in their order.
        written: All of them.
    """

    def __init__(self, jaxpr: Jaxpr, states: int, calls: frozenset[str]) -> None:
        types = [aval_of(variable) for variable in jaxpr.invars]
        self.consts = [Value(aval_of(variable)) for variable in jaxpr.constvars]
        self.states = [Value(aval, Varies.WITH_STATE) for aval in types[:states]]
        self.xs = [Value(aval, Varies.WITH_INPUT) for aval in types[states:]]
        self.written: list[Equation] = []
        results = flatten(jaxpr, [*self.states, *self.xs], calls, self.consts, self.written)
        self.after, self.ys = results[:states], results[states:]
        self.equations = self.written if jaxpr.effects else needed(results)

    def part(
        self,
        carries: Sequence[tuple[Value, Value]],
        xs: Sequence[Value],
        ys: Sequence[Value],
        consts: Sequence[Value] = (),
        apply: Rewrite = Equation.on,
    ) -> "TracedStep":
        """The step that computes some of this one's values from others.

        Args:
            carries: Each of its states, with what that becomes.
            xs, ys: Its inputs and its outputs.
            consts: Those that it has after this one's.
            apply: May rewrite each equation.
        """

        def as_argument(value: Value, varies: Varies) -> Value:
            if value.producer is None and value.varies is varies:
                return value
            return Value(value.aval, varies, is_constant=value.is_constant)

        states, part = [state for state, _ in carries], copy.copy(self)
        part.consts = [*self.consts, *(as_argument(value, Varies.NEVER) for value in consts)]
        part.states = [as_argument(value, Varies.WITH_STATE) for value in states]
        part.xs = [as_argument(value, Varies.WITH_INPUT) for value in xs]
        old, new = (*self.consts, *consts, *states, *xs), (*part.consts, *part.states, *part.xs)
        results = [*(after for _, after in carries), *ys]
        results = rebuilt(results, dict(zip(old, new, strict=True)), apply)
        part.after, part.ys = results[: len(states)], results[len(states) :]
        part.equations = part.written = needed(results)
        return part

    def carries(self, places: Iterable[int]) -> list[tuple[Value, Value]]:
        """Some of its states, each with what it becomes."""
        return [(self.states[place], self.after[place]) for place in places]

    def invariants(
        self,
        values: Sequence[Value],
        consts: Sequence[Array],
        replacements: Replacements | None = None,
    ) -> list[Array]:
        """Values that are the same at every step."""
        return compute(values, dict(zip(self.consts, consts, strict=True)), replacements)

    def of_inputs(
        self,
        values: Sequence[Value],
        consts: Sequence[Array],
        xs: Sequence[Array],
        replacements: Replacements | None = None,
    ) -> list[Array]:
        """Values that depend on no state, at one step."""
        given = dict(zip((*self.consts, *self.xs), (*consts, *xs), strict=True))
        return compute(values, given, replacements)

    def __call__(
        self,
        consts: Sequence[Array],
        states: Sequence[Array],
        xs: Sequence[Array],
        replacements: Replacements | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """Run it once. Some equations may have a function to call in their place."""
        given = dict(
            zip((*self.consts, *self.states, *self.xs), (*consts, *states, *xs), strict=True)
        )
        results = compute([*self.after, *self.ys], given, replacements, self.equations)
        return results[: len(states)], results[len(states) :]
