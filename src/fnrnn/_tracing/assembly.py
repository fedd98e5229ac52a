"""A program from the results of a graph, with a backward pass by reverse mode."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fnrnn._program.graph import Graph, Node, Stride, View, order
from fnrnn._program.narrowing import narrowed
from fnrnn._program.program import Matrix, Program
from fnrnn._tracing.derivative import gradients

_NUMBERED = ("sequence", "invariant", "product")


class Assembled(NamedTuple):
    """A program, and the old number of each of its sequences, invariants and matrices."""

    program: Program
    sequences: list[int]
    invariants: list[int]
    matrices: list[int]


def assemble(
    old: Graph,
    after: Sequence[View],
    outputs: Sequence[View],
    matrices: Sequence[Matrix],
    unread_width: int = 1,
) -> Assembled:
    """Number what the results need, and leave the rest behind.

    Every program has a sequence, which tells the number of steps. If the results read none, it
    gets one of `unread_width`.
    """
    nodes, graph = order((*after, *outputs)), Graph(old.dtype)
    nodes.sort(key=lambda node: node.detail if node.op in _NUMBERED else 0)
    kinds = [[node for node in nodes if node.op == op] for op in _NUMBERED]
    numbers = {node: number for kind in kinds for number, node in enumerate(kind)}
    sequences, invariants, products = kinds
    kept = [matrices[node.detail] for node in products]
    for index, node in enumerate(products):
        if kept[index].source is not None:
            kept[index] = kept[index]._replace(source=numbers[node.args[0].node])
    results = narrowed(graph, (*after, *outputs), numbers)
    widths = (
        [node.width for node in sequences] or [unread_width],
        [node.width for node in invariants],
    )
    states = [view.width for view in after]

    def derive(
        d_after: Sequence[View | None], d_outputs: Sequence[View | None]
    ) -> list[list[View]]:
        seeds = list(zip(results, (*d_after, *d_outputs), strict=True))
        return _backward(graph, seeds, (states, *widths), kept)

    split = tuple(results[: len(after)]), tuple(results[len(after) :])
    program = Program("scan", graph, widths, kept, split, derive)
    return Assembled(program, *([node.detail for node in kind] for kind in kinds))


@lru_cache(maxsize=256)
def with_outputs(program: Program, used: tuple[bool, ...]) -> Assembled:
    """An assembled program, with only the outputs that are `used`."""
    after, outputs = program.differentiable
    outputs = [view for view, is_used in zip(outputs, used, strict=True) if is_used]
    return assemble(program.graph, after, outputs, program.matrices, program.sequences[0])


@lru_cache(maxsize=256)
def with_row_matrices(program: Program, moved: tuple[int, ...]) -> Program:
    """An assembled program in which each row has its own copy of some matrices.

    Each of those becomes a last invariant, which holds it as it lay: transposed, if it was.
    """
    graph, made = program.graph, dict[Node, View]()

    def find(view: View) -> View:
        return graph.part(made[view.node], view.start, view.width)

    def by_row(index: int, x: View) -> View:
        matrix, number = program.matrices[index], len(program.invariants) + moved.index(index)
        weight = graph.leaf("invariant", number, size := matrix.outputs * matrix.inputs)
        if matrix.is_transposed:
            terms = graph.apply("mul", graph.node("repeat", size, x), weight)
            return graph.node("sum_across", matrix.outputs, terms, detail=Stride(matrix.outputs))
        terms = graph.apply("mul", graph.node("tile", size, x, detail=Stride(x.width)), weight)
        return graph.node("sum", matrix.outputs, terms)

    after, outputs = program.differentiable
    for node in order((*after, *outputs)):
        args = list(map(find, node.args))
        if node.op == "product" and node.detail in moved:
            made[node] = by_row(node.detail, *args)
        else:
            made[node] = graph.node(node.op, node.width, *args, detail=node.detail)
    after, outputs = list(map(find, after)), list(map(find, outputs))
    return assemble(graph, after, outputs, program.matrices, program.sequences[0]).program


def _backward(
    graph: Graph,
    seeds: list[tuple[View, View | None]],
    widths: tuple[list[int], list[int], list[int]],
    matrices: list[Matrix],
) -> list[list[View]]:
    totals = gradients(graph, seeds)
    sources = [matrix.source for matrix in matrices]

    def of_leaf(op: str, index: int, width: int) -> View:
        leaf, zeros = graph.leaf(op, index, width).node, graph.constant(0, width)
        return zeros if op == "sequence" and index in sources else totals.get(leaf, zeros)

    leaves = [
        [of_leaf(op, *pair) for pair in enumerate(of_kind)]
        for op, of_kind in zip(("state", "sequence", "invariant"), widths, strict=True)
    ]
    d_products = [graph.constant(0, matrix.outputs) for matrix in matrices]
    operands = [
        graph.constant(0, m.inputs)
        if m.source is None
        else graph.leaf("sequence", m.source, m.inputs)
        for m in matrices
    ]
    for node in totals:
        if node.op == "product":
            d_products[node.detail], operands[node.detail] = totals[node], node.args[0]
    return [*leaves, d_products, operands]
