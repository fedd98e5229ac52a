"""What a step computes for one row, as a graph of flat vectors of floats.

Booleans are 0 and 1. A node's `op` is one of these, or a name in `elementwise.OPERATIONS`:

| `op` | `args` | `detail` |
|---|---|---|
| state, sequence, invariant | | Which state before the step, input of the step, or invariant |
| d_state, d_output, output, saved | | Which. Only the backward pass reads these |
| constant | | The value of every element |
| integers | | The value of each element, in a tuple |
| product, transposed | The operand | Which matrix |
| concat | The parts | |
| sum, largest, argmax | Groups of neighbours, one for each element of the result | |
| repeat | Elements, each of which fills a group of neighbours | |
| The same with `_across` | Groups of vectors, one for each vector of the result | A `Stride` |
| tile | Vectors, each of which fills a group of vectors | A `Stride` |
| cumsum, reverse_cumsum | Groups of neighbours | A group's size |
| take | A table of equal entries, and the indices of those to take | |
| put | The entries to add to a table of zeros, and their indices | |
| custom | Its value, then what that is a function of | A `Custom` |

An index that lies outside its table is clamped.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# For one element in each group, these give their operand.
_GROUPED = ("sum", "largest", "repeat", "sum_across", "largest_across", "tile")


class Stride(NamedTuple):
    """The width of each vector in a group. A node that `is_copy` stays apart from its equal."""

    size: int
    is_copy: bool = False


@dataclass(eq=False)
class Node:
    """One operation. Its `number` is greater than those of its arguments."""

    op: str
    width: int
    args: tuple["View", ...] = field(repr=False)
    detail: Any
    number: int

    @property
    def whole(self) -> "View":
        return View(self, 0, self.width)


class View(NamedTuple):
    """Neighbouring elements of a node's result."""

    node: Node
    start: int
    width: int

    @property
    def stop(self) -> int:
        return self.start + self.width

    @property
    def is_whole(self) -> bool:
        return self.width == self.node.width

    @property
    def parts(self) -> tuple["View", ...]:
        """What lies side by side in it."""
        return self.node.args if self.node.op == "concat" and self.is_whole else (self,)

    def equals(self, value: float) -> bool:
        return self.node.op == "constant" and self.node.detail == value

    def holds(self, other: "View") -> bool:
        return self.node is other.node and self.start <= other.start and other.stop <= self.stop


class Graph:
    """Makes nodes, each only once. A cached program's graph grows in any thread that traces it."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[Node] = []
        self.lock = threading.RLock()
        self._known: dict[Hashable, Node] = {}

    def node(self, op: str, width: int, *args: View, detail: Any = None) -> View:
        if op == "concat":
            return self.concat(args)
        if op in _GROUPED and args[0].width == width:
            return args[0]
        if op in ("repeat", "tile") and args[0].node.op == "constant":
            return self.constant(args[0].node.detail, width)
        if op == "select" and args[1] == args[2]:
            return args[1]
        if neutral := _without_neutral(op, args):
            return neutral
        if op == "add" and (negated := [a for a in args if a.is_whole and a.node.op == "neg"]):
            other = args[1] if args[0] == negated[0] else args[0]
            return self.apply("sub", other, *negated[0].node.args)
        if op == "mul" and (y := _in_tanh_slope(args[1])):
            return self.apply("d_tanh", args[0], y)
        return self._find(op, width, args, detail)

    def apply(self, op: str, *args: View) -> View:
        """An elementwise operation."""
        return self.node(op, args[0].width, *args)

    def leaf(self, op: str, index: int, width: int) -> View:
        return self._find(op, width, (), index)

    def constant(self, value: float, width: int) -> View:
        return self._find("constant", width, (), float(value))

    def integers(self, values: Iterable[float]) -> View:
        """Known numbers, such as indices."""
        numbers = tuple(map(float, values))
        if len(set(numbers)) == 1:
            return self.constant(numbers[0], len(numbers))
        return self._find("integers", len(numbers), (), numbers)

    def part(self, view: View, start: int, width: int) -> View:
        """`width` elements of `view`, from its element `start` on."""
        node, start = view.node, view.start + start
        if node.op == "constant":
            return self.constant(node.detail, width)
        if node.op == "repeat" and node.args[0].width == 1:
            return self.node("repeat", width, *node.args)
        if node.op != "concat":
            return View(node, start, width)
        pieces, offset = [], 0
        for arg in node.args:
            low, high = max(start - offset, 0), min(start + width - offset, arg.width)
            if low < high:
                pieces.append(self.part(arg, low, high - low))
            offset += arg.width
        return self.concat(pieces)

    def split(self, view: View, count: int) -> tuple[View, ...]:
        width = view.width // count
        return tuple(self.part(view, index * width, width) for index in range(count))

    def concat(self, views: Iterable[View]) -> View:
        parts: list[View] = []
        for view in (part for whole in views for part in whole.parts):
            if parts and parts[-1].node is view.node and parts[-1].stop == view.start:
                parts[-1] = parts[-1]._replace(width=parts[-1].width + view.width)
            else:
                parts.append(view)
        if len(parts) == 1:
            return parts[0]
        return self._find("concat", sum(part.width for part in parts), tuple(parts), None)

    def rebuild(self, views: Sequence[View], replace: Callable[[View], View | None]) -> list[View]:
        """`views`, computed from the replacement of every view that has one."""
        made: dict[Node, View] = {}

        def find(view: View) -> View:
            return replace(view) or self.part(made[view.node], view.start, view.width)

        for node in order(views, lambda view: replace(view) is not None):
            made[node] = self.node(node.op, node.width, *map(find, node.args), detail=node.detail)
        return list(map(find, views))

    def _find(self, op: str, width: int, args: tuple[View, ...], detail: Any) -> View:
        # By its text, since -0.0 equals 0.0 and NaN equals nothing.
        key = (op, width, args, repr(detail) if op == "constant" else detail)
        with self.lock:
            if key not in self._known:
                self._known[key] = Node(op, width, args, detail, len(self.nodes))
                self.nodes.append(self._known[key])
            return View(self._known[key], 0, width)


def order(views: Iterable[View], is_given: Callable[[View], bool] = lambda _: False) -> list[Node]:
    """The nodes that `views` need, each after its arguments. A given view needs none."""
    found: set[Node] = set()
    waiting = list(views)
    while waiting:
        view = waiting.pop()
        if view.node not in found and not is_given(view):
            found.add(view.node)
            waiting += view.node.args
    return sorted(found, key=lambda node: node.number)


def _without_neutral(op: str, args: tuple[View, ...]) -> View | None:
    """The one operand that matters in `x + 0` or `x * 1`."""
    neutral = {"add": 0, "mul": 1}.get(op)
    if neutral is None:
        return None
    return args[1] if args[0].equals(neutral) else args[0] if args[1].equals(neutral) else None


def _in_tanh_slope(view: View) -> View | None:
    """The `y` of `1 - y * y`."""
    if not (view.is_whole and view.node.op == "sub" and view.node.args[0].equals(1)):
        return None
    square = view.node.args[1]
    is_square = square.is_whole and square.node.op == "mul" and len({*square.node.args}) == 1
    return square.node.args[0] if is_square else None
