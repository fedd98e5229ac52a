"""A program: a step's graph, its backward pass, and what the one keeps for the other."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.lax import PrecisionLike

from fnrnn._program import reach, saving
from fnrnn._program.graph import Graph, Node, View, order
from fnrnn._program.reach import ProgramInput

Views = tuple[View, ...]


class Matrix(NamedTuple):
    """The weight of one product, `operand weightᵀ`, which has `outputs` rows.

    Attributes:
        inputs: The operand's width.
        heads: Above 1, the matrix is block-diagonal. The weight is then its blocks, one below the
            other, and `inputs / heads` wide.
        source: The sequence that is the operand, if one is. Nothing else reads that sequence, and
            the product can leave the loop.
        is_transposed: Whether the weight was made from arrays that lie as (inputs, outputs).
        entries: Above 0, the weight is a table with so many rows, and the product is a lookup. Its
            operand is indices, and its result is their rows side by side.
        is_bfloat16: Whether both factors are bfloat16 in the step as written. A kernel may then
            round them to that in both passes.
    """

    outputs: int
    inputs: int
    heads: int = 1
    precision: PrecisionLike = None
    source: int | None = None
    is_transposed: bool = False
    entries: int = 0
    is_bfloat16: bool = False

    @property
    def cost(self) -> int:
        """In multiply-adds, for one row."""
        return self.outputs * (1 if self.entries else self.inputs // self.heads)


class Backward(NamedTuple):
    """One step of the backward pass.

    Attributes:
        d_after: The new states' gradients, with those of the outputs that are these states.
        d_before: The old states' gradients.
        d_sequences: The inputs' gradients, but zeros for a matrix's `source`.
        d_invariants: This step's share in the invariants' gradients.
        d_products: The gradient of each matrix's product.
        operands: What each matrix multiplied.
    """

    d_after: Views
    d_before: Views
    d_sequences: Views
    d_invariants: Views
    d_products: Views
    operands: Views


# Given the new states' and the outputs' gradients, or None for one that is absent, it returns the
# fields of `Backward` from `d_before` on. They may read any value of the forward pass.
Derive = Callable[[Sequence[View | None], Sequence[View | None]], Sequence[Sequence[View]]]


class Program:
    """A step for one row. Sequences change from step to step, and invariants do not.

    Attributes:
        name: For jaxprs and messages.
        sequences, invariants: The width of each.
        after, outputs: The new states and the outputs.
        saved: What the forward pass keeps besides its outputs, side by side in one sequence.
        state_locations: Where each new state is kept: in an "output" leaf, or in the "saved" one.
        differentiable: `after` and `outputs` with their custom derivatives and `stop_gradient`s.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        widths: tuple[Sequence[int], Sequence[int]],
        matrices: Sequence[Matrix],
        results: tuple[Views, Views],
        derive: Derive,
    ) -> None:
        self.name, self.graph, self.matrices, self._derive = name, graph, tuple(matrices), derive
        self.sequences, self.invariants = map(tuple, widths)
        self.differentiable = results
        self.after, self.outputs = (self._bare(views) for views in results)
        self.backward = functools.cache(self._backward)
        self.operands_of = functools.cache(self._operands_of)
        self._saved: Views | None = None

    @property
    def states(self) -> tuple[int, ...]:
        return tuple(view.width for view in self.after)

    @property
    def saved(self) -> Views:
        with self.graph.lock:  # The passes of all threads must agree on it.
            if self._saved is None:
                self._saved = self._choose_saved()
            return self._saved

    @functools.cached_property
    def nonlinear_rules(self) -> list[frozenset[ProgramInput]]:
        """For each custom derivative that is not linear, the arrays that its function reads."""
        after, outputs = self.differentiable
        return [
            reach.operands_among(reach.reached(node.args, after, by_gradients=False))
            for node in order((*after, *outputs))
            if node.op == "custom" and not node.detail.equation.is_linear
        ]

    def _operands_of(self, by_gradients: bool) -> list[frozenset[ProgramInput]]:
        """For each final state and then each output, the arrays that it depends on."""
        after, outputs = self.differentiable
        # A masked step hands its state on.
        finals = [self.graph.leaf("state", index, view.width) for index, view in enumerate(after)]
        return [
            reach.operands_among(reach.reached([view], after, by_gradients))
            for view in (*finals, *outputs)
        ]

    def _choose_saved(self) -> Views:
        forward = set(order((*self.after, *self.outputs)))
        roots = [view for views in self._derived((True,) * len(self.outputs)) for view in views]
        states = [view for view in dict.fromkeys(self.after) if view not in self.outputs]
        kept = [part for view in (*self.outputs, *states) for part in (view, *view.parts)]
        return (*saving.choose(roots, forward, kept), *states)

    @property
    def saved_width(self) -> int:
        return sum(view.width for view in self.saved)

    @property
    def state_locations(self) -> Views:
        return tuple(self._kept[view] for view in self.after)

    def _backward(self, live: tuple[bool, ...], dead_states: tuple[int, ...] = ()) -> Backward:
        """`live` says which outputs have a gradient. The `dead_states` have none at any step."""

        def if_kept(view: View) -> View | None:
            for kept, leaf in self._kept.items() if view.node.args else ():
                if kept.holds(view):
                    return self.graph.part(leaf, view.start - kept.start, view.width)
            return None

        derived = self._derived(live, dead_states)
        return Backward(*(tuple(self.graph.rebuild(views, if_kept)) for views in derived))

    @functools.cached_property
    def _kept(self) -> dict[View, View]:
        """Where the backward pass finds each value that the forward pass kept."""
        kept, start = {}, 0
        for view in self.saved:
            kept[view] = View(self.graph.leaf("saved", 0, self.saved_width).node, start, view.width)
            start += view.width
        for index, view in enumerate(self.outputs):
            kept.setdefault(view, self.graph.leaf("output", index, view.width))
        for view, place in list(kept.items()):  # Such as each layer's part of a stacked state.
            start = 0
            for part in view.parts:
                kept.setdefault(part, self.graph.part(place, start, part.width))
                start += part.width
        return kept

    def _derived(self, live: tuple[bool, ...], dead_states: tuple[int, ...] = ()) -> list[Views]:
        graph, (after, outputs) = self.graph, self.differentiable
        d_after = [graph.leaf("d_state", index, view.width) for index, view in enumerate(after)]
        d_outputs: list[View | None] = []
        for index, view in enumerate(outputs):
            gradient = graph.leaf("d_output", index, view.width) if live[index] else None
            if gradient and view in after:
                state = after.index(view)
                d_after[state], gradient = graph.apply("add", d_after[state], gradient), None
            d_outputs.append(gradient)
        seeds = [
            None if view.node.op == "d_state" and index in dead_states else view
            for index, view in enumerate(d_after)
        ]
        return [self._bare(views) for views in (d_after, *self._derive(seeds, d_outputs))]

    def _bare(self, views: Sequence[View]) -> Views:
        """`views`, without the nodes that only steer derivatives."""
        made: dict[Node, View] = {}

        def find(view: View) -> View:
            return self.graph.part(made[view.node], view.start, view.width)

        for node in order(views):
            args = list(map(find, node.args))
            steers = node.op in ("custom", "stop_gradient")
            made[node] = (
                args[0]
                if steers
                else self.graph.node(node.op, node.width, *args, detail=node.detail)
            )
        return tuple(map(find, views))
