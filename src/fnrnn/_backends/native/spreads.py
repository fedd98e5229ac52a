"""The instructions of csrc/matrices.h: their shapes, and those that need not make a spread.

A *spread* is a `repeat` or a `tile`. A graph writes a row's matrix times a vector as the sum of a
product with one, and an outer product as the product of two. A spread is as wide as the matrix, so
to write it out and read it again would take longer than the arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fnrnn._program.graph import Graph, Node, View, order

# In a shorter group, a vector of the processor would be partly empty.
_LEAST_STRIDE = 8


class Shape(NamedTuple):
    """The three sizes of an instruction, as in csrc/program.h."""

    width: int
    group: int
    stride: int


def shape_of(node: Node) -> Shape:
    """That of a node which is not elementwise."""
    if isinstance(node.detail, Shape):
        return node.detail
    narrow, wide = sorted((node.width, node.args[0].width))
    if node.op in ("cumsum", "reverse_cumsum"):
        return Shape(node.width // node.detail, node.detail, 1)
    if node.op in ("take", "put"):
        values, table = (node, node.args[0]) if node.op == "take" else (node.args[0], node)
        count = node.args[1].width
        return Shape(count, table.width * count // values.width, values.width // count)
    stride = node.detail.size if node.detail else 1
    return Shape(narrow // stride, wide // narrow, stride)


def fused(graph: Graph, views: Sequence[View]) -> list[View]:
    """`views`, computed with those instructions. Each is a node whose detail is its `Shape`."""
    made: dict[Node, View] = {}

    def find(view: View) -> View:
        return graph.part(made[view.node], view.start, view.width)

    for node in order(views):
        if found := _instruction(node):
            op, shape, args = found
            made[node] = graph.node(op, node.width, *map(find, args), detail=shape)
        else:
            made[node] = graph.node(node.op, node.width, *map(find, node.args), detail=node.detail)
    return list(map(find, views))


_Found = tuple[str, Shape, Sequence[View]]


def _instruction(node: Node) -> _Found | None:
    if node.op == "mul":
        return _product(*node.args)
    if node.op == "add":
        return _addition(*node.args) or _addition(*node.args[::-1])
    if node.op in ("sum", "sum_across") and (factors := _factors(node.args[0])):
        return _contraction(node, *factors)
    return None


def _factors(view: View) -> Sequence[View]:
    return view.node.args if view.is_whole and view.node.op == "mul" else ()


def _spread(view: View, op: str) -> Shape | None:
    """Its shape as an operand, if it is a spread of this kind that is worth reading as one."""
    if not view.is_whole or view.node.op != op:
        return None
    shape = shape_of(view.node)
    if op == "repeat":  # One number costs nothing to spread.
        shape = Shape(1, shape.width, shape.group)
    return shape if shape.stride >= _LEAST_STRIDE and shape.group > 1 else None


def _product(a: View, b: View) -> _Found | None:
    for first, second in (a, b), (b, a):
        repeated, tiled = _spread(first, "repeat"), _spread(second, "tile")
        if repeated and tiled and repeated.stride == tiled.stride:
            return "outer", tiled, (*first.node.args, *second.node.args)
    return _with_spread("mul", a, b) or _with_spread("mul", b, a)


def _with_spread(op: str, spread: View, other: View) -> _Found | None:
    for kind in "repeat", "tile":
        if shape := _spread(spread, kind):
            return f"{kind}_{op}", shape, (*spread.node.args, other)
    return None


def _addition(a: View, b: View) -> _Found | None:
    if (factors := _factors(a)) and (product := _product(*factors)):
        op, shape, args = product
        return f"{op}_add", shape, (*args, b)
    return _with_spread("add", a, b)


def _contraction(node: Node, a: View, b: View) -> _Found | None:
    shape = shape_of(node)
    for matrix, spread in (a, b), (b, a):
        tiled, repeated = _spread(spread, "tile"), _spread(spread, "repeat")
        if node.op == "sum" and tiled and tiled.stride == shape.group:
            return "matrix_vector", tiled, (matrix, *spread.node.args)
        if node.op == "sum_across" and repeated and repeated.stride == shape.stride:
            return "vector_matrix", shape, (*spread.node.args, matrix)
    return ("mul_sum_across", shape, (a, b)) if node.op == "sum_across" else None
