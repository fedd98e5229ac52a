"""The parts of the built-in programs that csrc/cells.h has as single instructions."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fnrnn._cells.cell import Cell, Clip
from fnrnn._engine.problem import Layer
from fnrnn._program.graph import Graph, View, order
from fnrnn._tracing.rowwise import inline


class _Instructions(NamedTuple):
    """A cell's opcodes, and the values that it saves, in the order that its program saves them."""

    step: str
    step_saving: str
    derivative: str
    saved: tuple[str, ...]


_CELLS = {
    "gru": _Instructions("gru_step", "gru_step_saving", "gru_derivative", ("u_n", "r", "n", "z")),
    "lstm": _Instructions("lstm_step", "lstm_step_saving", "lstm_derivative", ("f", "i", "g", "o")),
}


class Shortcut(NamedTuple):
    """An instruction, each of whose `results` is several values of `units` side by side.

    In a graph, a result is a node named "shortcut", whose detail is this and its index.
    """

    op: str
    units: int
    results: tuple[tuple[View, ...], ...]
    args: tuple[View, ...]

    def apply(self, graph: Graph, views: Sequence[View]) -> list[View]:
        """`views`, computed with this instruction."""
        replaced: dict[View, View] = {}
        for index, values in enumerate(self.results):
            node = graph.node(
                "shortcut", len(values) * self.units, *self.args, detail=(self, index)
            )
            replaced |= dict(zip(values, graph.split(node, len(values)), strict=True))
            replaced[graph.concat(values)] = node
        return graph.rebuild(views, replaced.get)


def forward(layer: Layer, save: bool) -> Shortcut | None:
    """From both products and the last state, to the states and what is saved."""
    if not (cell := _cell(layer)):
        return None
    values, args = _step(layer, cell)
    results: list[tuple[View, ...]] = [(values[name],) for name in cell.states]
    instructions = _CELLS[cell.name]
    if not save:
        return _shortcut(layer, instructions.step, results, args)
    results.append(tuple(values[name] for name in instructions.saved))
    return _shortcut(layer, instructions.step_saving, results, args)


def backward(layer: Layer, live: tuple[bool, ...]) -> Shortcut | None:
    """To the products' gradients, and the last state's besides what reaches it through those."""
    if not (cell := _cell(layer)):
        return None
    program, graph = layer.program, layer.program.graph
    (values, (*_, before)), gradients = (
        _step(layer, cell),
        program.backward(live, layer.dead_states),
    )
    assert program.saved == tuple(
        values[n] for n in itertools.chain(_CELLS[cell.name].saved, cell.states[1:])
    )
    dh, *d_rest = gradients.d_after
    if len(program.matrices) > 2:  # Through the projection.
        dh = graph.node("transposed", before.width, dh, detail=2)
    terms = dh.node.args if dh.node.op == "add" else (dh, graph.constant(0, dh.width))
    da, du = (view.parts for view in gradients.d_products[:2])
    d_last = gradients.d_before[-1]
    results = [da, (d_last,)] if da == du else [da, du, d_last.node.args[:1]]
    args = (*terms, *d_rest, before, graph.leaf("saved", 0, program.saved_width))
    return _shortcut(layer, _CELLS[cell.name].derivative, results, args)


def _cell(layer: Layer) -> Cell | None:
    built_in = layer.built_in
    return (
        built_in.cell
        if built_in and built_in.cell.name in _CELLS and built_in.states[-1] > 1
        else None
    )


def _clip(layer: Layer) -> Clip:
    return layer.built_in.clip if layer.built_in else None


def _step(layer: Layer, cell: Cell) -> tuple[dict[str, View], tuple[View, ...]]:
    """A graph makes each node only once, so applying the cell again finds the program's own."""
    program, graph = layer.program, layer.program.graph
    products = [node.whole for node in order(program.after) if node.op == "product"][:2]
    a, u = (graph.split(view, len(cell.gates)) for view in products)
    last = graph.leaf("state", len(cell.states) - 1, program.states[-1])
    values = inline(
        graph,
        lambda a, u, state: cell.step(a, u, state, _clip(layer)),
        a,
        u,
        (last,) * len(cell.states),
    )
    return values, (*products, last)


def _shortcut(
    layer: Layer, op: str, results: list[tuple[View, ...]], args: tuple[View, ...]
) -> Shortcut:
    graph, units = layer.program.graph, layer.program.states[-1]
    bounds = _clip(layer) or (-math.inf, math.inf) if op.startswith("lstm") else ()
    return Shortcut(op, units, tuple(results), (*args, *(graph.constant(b, units) for b in bounds)))
