"""A program as one thread sees it: a graph of single floats, for one hidden unit.

A value of k·H features becomes k floats, one from each *block* of H units. A value of one feature
is the same for all units. Its gradient is left as a share for each unit, and XLA adds those.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from fnrnn._program.elementwise import OPERATIONS, PRIMITIVES, ROUNDINGS
from fnrnn._program.graph import Graph, Node, View, order
from fnrnn._program.program import Views
from fnrnn._tracing import rowwise

_ACROSS_UNITS = {
    **dict.fromkeys(("repeat", "tile"), "repeats features"),
    **dict.fromkeys(("take", "put", "integers"), "picks features by their index"),
    **dict.fromkeys(("cumsum", "reverse_cumsum"), "has a running sum over features"),
}


class DeclinedError(Exception):
    """Why the kernel cannot take a program."""


class UnitTranslator:
    """Translates a program's views, once `give` has been told of its leaves and its products.

    Attributes:
        sizes: How many floats there are in each of the kernel's arrays.
    """

    def __init__(self, hidden: int, is_backward: bool) -> None:
        self.hidden, self.graph = hidden, Graph(np.dtype(np.float32))
        self.sizes: dict[str, int] = {}
        self._is_backward = is_backward
        self._given: dict[tuple[str, int], Views] = {}
        self._values: dict[Node, Views] = {}
        self._shares: set[Node] = set()

    def take(self, array: str, width: int) -> Views:
        """The next floats of one of the kernel's arrays, for a value of `width` features."""
        start = self.sizes.get(array, 0)
        self.sizes[array] = start + self._count(width)
        return tuple(self.graph.leaf(array, index, 1) for index in range(start, self.sizes[array]))

    def give(self, op: str, index: int, floats: Iterable[View]) -> None:
        self._given[op, index] = tuple(floats)

    def blocks(self, views: Sequence[View]) -> Views:
        """The floats of values that are whole blocks, side by side."""
        self._visit(views)
        return tuple(one for view in views for one in self._whole_blocks(view))

    def gradient(self, view: View) -> Views:
        """The floats of a leaf's gradient, which for a single feature is a share."""
        self._visit([view])
        if view.width % self.hidden and not self._is_share(view):
            raise self._declined("has a gradient that is not a sum over them")
        return self._floats(view)

    def _visit(self, views: Sequence[View]) -> None:
        for node in order(views, lambda view: (view.node.op, view.node.detail) in self._given):
            if node not in self._values:
                self._values[node] = self._translate(node)

    def _count(self, width: int) -> int:
        if width % self.hidden and width != 1:
            raise self._declined(f"has a value of {width} features")
        return -(-width // self.hidden)

    def _floats(self, view: View) -> Views:
        node = view.node
        floats = self._given.get((node.op, node.detail)) or self._values[node]
        if view.is_whole:
            return floats
        if view.start % self.hidden or view.width % self.hidden:
            raise self._declined("moves values from one unit to another")
        return floats[view.start // self.hidden : view.stop // self.hidden]

    def _whole_blocks(self, view: View) -> Views:
        if view.width % self.hidden:
            raise self._declined(f"has a value of {view.width} features")
        return self._floats(view)

    def _translate(self, node: Node) -> Views:
        graph, op, args = self.graph, node.op, node.args
        if op == "constant":
            return (graph.constant(node.detail, 1),) * self._count(node.width)
        if op == "concat":
            return tuple(one for arg in args for one in self._whole_blocks(arg))
        if op == "sum" and node.width == 1 and self._is_backward:
            self._shares.update([node] if self.hidden > 1 else [])
            total, *others = self._whole_blocks(args[0])
            for other in others:
                total = graph.apply("add", total, other)
            return (total,)
        if op == "repeat" and args[0].width == 1 and args[0].node not in self._shares:
            return self._floats(args[0]) * self._count(node.width)
        if op not in OPERATIONS:
            raise self._declined(_ACROSS_UNITS.get(op, "reduces over features"))
        if any(arg.node in self._shares for arg in args):
            if not self._is_linear(node):
                raise self._declined("has a gradient that is not a sum over them")
            self._shares.add(node)
        return tuple(
            self._apply(op, operands) for operands in zip(*map(self._floats, args), strict=True)
        )

    def _apply(self, op: str, floats: Views) -> View:
        if op in PRIMITIVES or op in ("select", "rint", *ROUNDINGS.values()):
            return self.graph.apply(op, *floats)
        return rowwise.inline(self.graph, OPERATIONS[op], *floats)

    def _is_share(self, view: View) -> bool:
        return view.node in self._shares or view.equals(0)

    def _is_linear(self, node: Node) -> bool:
        """Whether an operation on shares gives shares of its result."""
        shares = [arg.node in self._shares for arg in node.args]
        if node.op in ("add", "sub", "neg"):
            return all(map(self._is_share, node.args))
        if node.op == "select":
            return not shares[0] and all(map(self._is_share, node.args[1:]))
        scales = node.op == "mul" or (shares[0] and node.op.startswith(("div", "d_")))
        return scales and sum(shares) == 1

    def _declined(self, fault: str) -> DeclinedError:
        return DeclinedError(
            f"the kernel computes each of {self.hidden} units by itself, but the step {fault}"
        )
