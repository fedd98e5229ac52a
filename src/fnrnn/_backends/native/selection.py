"""Choosing the kernel's instructions for a graph, and where each result goes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fnrnn._backends.native import spreads
from fnrnn._backends.native.code import Instruction, Kind, Operand, Table
from fnrnn._backends.native.fusions import FUSIONS, Pair
from fnrnn._backends.native.spreads import Shape
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import Node, View, order
from fnrnn._program.program import Matrix

PRODUCTS = ("product", "transposed")
KNOWN = ("constant", "integers")
# A product's instruction, from its operand, its result, and whether it adds to that.
Multiply = Callable[[Node, Operand, Operand, bool], Instruction]
_MOST_GATES = 8  # Each is padded to whole vectors.


class Selection:
    """Instructions that compute `roots`. Say where those go with `put` and `keep`, then `emit`.

    A value is computed straight into the first place that it is wanted in, and copied to the rest.
    One of width 1 is a *number*, which fills a vector, so that any operation can read it.

    Args:
        leaf: The table of a leaf.
    """

    def __init__(self, roots: Sequence[View], leaf: Callable[[Node], Table]) -> None:
        self._nodes, self._leaf = order(roots), leaf
        self._places: dict[Node, Operand] = {}
        self._copies: dict[Node, list[tuple[View, Operand]]] = defaultdict(list)
        self._numbers: dict[View, Operand] = {}
        self._kept: dict[View, Operand] = {}
        self._instructions: list[Instruction] = []
        # Who reads each node. None is whoever asked for a root.
        self._reads: dict[Node, list[tuple[Node | None, View]]] = defaultdict(list)
        for reader, views in ((None, roots), *((node, node.args) for node in self._nodes)):
            for view in views:
                self._reads[view.node].append((reader, view))
        self._fused: dict[Node, tuple[str, tuple[View, ...]] | None] = {}
        for node in reversed(self._nodes):
            if node not in self._fused:
                self._fuse(node)

    def put(self, view: View, place: Operand) -> None:
        """Have `view` written to `place`."""
        node = view.node
        if node.op == "concat":
            self._places.setdefault(node, place)
            starts = itertools.accumulate((part.width for part in node.args), initial=0)
            for part, start in zip(node.args, starts, strict=False):
                self.put(part, place.plus(start))
        elif view.is_whole and node.args and not _is_number(node) and node not in self._places:
            self._places[node] = place
        else:
            self._copies[node].append((view, place))

    def keep(self, view: View) -> Operand:
        """A place that holds `view` until the end of a block. Call this before `put`."""
        place = self._places.get(view.node)
        if place and place.table.kind is Kind.BLOCK:
            return place.plus(view.start)
        if view not in self._kept:
            self._kept[view] = Operand(Table(Kind.BLOCK, view.width))
            self.put(view, self._kept[view])
        return self._kept[view]

    def hoist(self, node: Node, matrix: Matrix) -> Operand:
        """The place of a product that is taken for a whole block. Call this before `put`."""
        self._places[node] = Operand(self._product_table(node, Kind.BLOCK, matrix))
        self._fused[node] = None
        return self._places[node]

    def emit(self, multiply: Multiply, matrices: Sequence[Matrix]) -> list[Instruction]:
        """The instructions, each after those that it reads. `multiply` makes that of a product."""
        for node in reversed(self._nodes):
            if node.op == "concat" and node not in self._places:
                self.put(node.whole, Operand(Table(Kind.TILE, node.width)))
        added = self._added_products()
        for node in self._nodes:
            if not self._fused.get(node, True) or not node.args or node.op == "concat":
                pass
            elif node.op in PRODUCTS:
                table = self._product_table(node, Kind.STEP, matrices[node.detail])
                operand, result = (
                    self._dense(node.args[0]),
                    self._places.setdefault(node, Operand(table)),
                )
                self._instructions.append(multiply(node, operand, result, node in added))
            elif node.op == "shortcut":
                self._take(node)
            else:
                self._compute(node)
            for view, place in self._copies[node]:
                self._add("copy", place, view.width, [(self.place(view), view.width)])
        return self._instructions

    def place(self, view: View) -> Operand:
        node = view.node
        if node not in self._places:
            table = _constant(node) if node.op in KNOWN else self._leaf(node)
            self._places[node] = Operand(table)
        return self._places[node].plus(view.start)

    def _fuse(self, node: Node) -> None:
        """Make one instruction of `node` and operands that nothing else reads, while one fits."""
        op, args = self._fused.get(node) or (node.op, node.args)
        for side, arg in enumerate(args):
            name = FUSIONS.get(Pair(arg.node.op, op, side))
            if name and arg.is_whole and len(self._reads[arg.node]) == 1:
                others = (*args[:side], *args[side + 1 :])
                self._fused[node], self._fused[arg.node] = (name, (*arg.node.args, *others)), None
                return self._fuse(node)

    def _added_products(self) -> set[Node]:
        """Let a product add itself to a shortcut's result, if nothing else reads either."""
        added = set()
        for node in self._nodes:
            terms = [arg.node for arg in node.args]
            ops = [node.op, *(term.op for term in terms if len(self._reads[term]) == 1)]
            if ops == ["add", "shortcut", "transposed"] and node in self._places:
                self._places |= dict.fromkeys(terms, self._places[node])
                self._fused[node] = None
                added.add(terms[1])
        return added

    def _take(self, first: Node) -> None:
        """Compute all results of the shortcut that this node is one of."""
        shortcut, units = first.detail[0], first.detail[0].units
        nodes = {node.detail[1]: node for node in self._nodes if node.op == "shortcut"}
        self._fused |= dict.fromkeys(nodes.values())
        writes = []
        for index, values in enumerate(shortcut.results):
            place = Operand(Table(Kind.TILE, len(values) * units))
            place = self._places.setdefault(nodes[index], place) if index in nodes else place
            writes.append((place, len(values) * units))
        reads = [(self.place(arg), arg.width) for arg in first.args]
        self._instructions.append(Instruction(shortcut.op, writes, reads, units))

    def _compute(self, node: Node) -> None:
        op, args = self._fused.get(node) or (node.op, node.args)
        if op == "repeat" and _is_number(node):
            self._places[node] = self._number(args[0])
            return
        result = self._places.setdefault(
            node, Operand(Table(Kind.TILE, node.width, 0 if _is_number(node) else 1))
        )
        if node.op in OPERATIONS:
            find = self._number if node.width == 1 else self.place
            self._add(op, result, node.width, [(find(arg), node.width) for arg in args])
        else:
            reads = [(self._dense(arg), arg.width) for arg in args]
            self._add_shaped(op, (result, node.width), reads, spreads.shape_of(node))

    def _add(self, op: str, result: Operand, width: int, reads: list[tuple[Operand, int]]) -> None:
        self._instructions.append(Instruction(op, [(result, width)], reads, width))

    def _add_shaped(
        self, op: str, write: tuple[Operand, int], reads: list[tuple[Operand, int]], shape: Shape
    ) -> None:
        self._instructions.append(Instruction(op, [write], reads, *shape, is_elementwise=False))

    def _number(self, view: View) -> Operand:
        place = self.place(view)
        if place.table.gates and view not in self._numbers:
            self._numbers[view] = Operand(Table(Kind.TILE, 1, 0))
            self._add_shaped("repeat", (self._numbers[view], 1), [(place, 1)], Shape(1, 1, 1))
        return self._numbers.get(view, place)

    def _dense(self, view: View) -> Operand:
        place = self.place(view)
        if place.table.gates or view.width == 1:
            return place
        filled = Operand(Table(Kind.TILE, view.width))
        self._add("copy", filled, view.width, [(place, view.width)])
        return filled

    def _product_table(self, node: Node, kind: Kind, matrix: Matrix) -> Table:
        """If it is read gate by gate, those take turns, so that a band of units lies together."""
        reads = self._reads[node]
        if (reader := reads[0][0]) and reader.op == "shortcut":
            return Table(kind, reader.detail[0].units, node.width // reader.detail[0].units)
        width = reads[0][1].width
        gates = node.width // width
        by_gate = all(
            (view.width, view.start % width, node.width % width) == (width, 0, 0)
            and (reader is None or reader.op in (*OPERATIONS, "concat"))
            for reader, view in reads
        )
        is_dense = node.op == "product" and matrix.heads == 1 and not matrix.entries
        if by_gate and is_dense and width > 1 and gates <= _MOST_GATES:
            return Table(kind, width, gates)
        return Table(kind, node.width)


def _constant(node: Node) -> Table:
    with np.errstate(over="ignore"):
        bits = np.array(node.detail, np.float32).view(np.uint32).tolist()
    if node.op == "constant":
        return Table(Kind.CONSTANT, 1, 0, bits)
    return Table(Kind.CONSTANT, node.width, constants=bits)


def _is_number(node: Node) -> bool:
    if node.op == "repeat":
        return node.args[0].width == 1
    return node.width == 1 and node.op in (*OPERATIONS, "sum", "largest", "argmax")
