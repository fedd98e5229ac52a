"""Which of a layer's arrays each of its results depends on, by their flat indices."""

from collections.abc import Sequence
from typing import Any

import jax

from fnrnn._base.types import PyTree
from fnrnn._engine.primitive import Reads
from fnrnn._engine.problem import Inputs, Layer, Outputs
from fnrnn._program.reach import ProgramInput

_MASK = ProgramInput("mask", 0)


def of_results(layer: Layer, inputs: Inputs, by_gradients: bool) -> Outputs:
    """A set of indices for each output and final state. Only the structure of `inputs` is read."""
    count = len(layer.program.states)
    found = [_indices(inputs, each) for each in layer.program.operands_of(by_gradients)]
    sets: Any = (tuple(found[count:]), (tuple(found[:count]),) * len(layer.reverse))
    return Outputs(*sets)


def of_forward_pass(layer: Layer, inputs: Inputs, saved: int) -> Reads:
    """For a pass that also gives so many `saved` sequences."""
    results = jax.tree.leaves(of_results(layer, inputs, by_gradients=False))
    everything = frozenset(range(len(jax.tree.leaves(inputs))))
    rules = [_indices(inputs, operands) for operands in layer.program.nonlinear_rules]
    return Reads([*results, *[everything] * saved], rules)


def dead_states(layer: Layer, d_out: Outputs) -> tuple[int, ...]:
    """The states that no gradient reaches, where those that are None in `d_out` are absent."""
    finals = [any(d is not None for d in each) for each in zip(*d_out.states, strict=True)]
    results = zip(layer.program.operands_of(True), (*finals, *d_out.live), strict=True)
    reached = {operand for operands, is_live in results if is_live for operand in operands}
    return tuple(
        index for index in range(len(finals)) if ProgramInput("state", index) not in reached
    )


def _indices(inputs: Inputs, operands: frozenset[ProgramInput]) -> frozenset[int]:
    """Where the arrays of a program's `operands` are, and the masks, which everything reads."""

    def named(kind: str, arrays: Sequence[PyTree]) -> list[PyTree]:
        return [jax.tree.map(lambda _, i=i: ProgramInput(kind, i), a) for i, a in enumerate(arrays)]

    names = [
        named("sequence", inputs.xs),
        named("invariant", inputs.invariants),
        [named("state", states) for states in inputs.states],
        [named("product", linears) for linears in inputs.weights],
        [named("state", states) for states in inputs.reset_states or ()],
        jax.tree.map(lambda _: _MASK, (inputs.restarts, inputs.lengths, inputs.mask)),
    ]
    leaves = enumerate(jax.tree.leaves(names))
    return frozenset(index for index, name in leaves if name in operands or name == _MASK)
