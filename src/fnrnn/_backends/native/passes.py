"""A program's two passes as the kernel's code, for one direction.

A buffer's name ends in its direction, if it has one, and then in its index.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from fnrnn._backends.native import shortcuts, spreads, staging
from fnrnn._backends.native.code import (
    NOWHERE,
    Buffers,
    Code,
    Instruction,
    Kind,
    Operand,
    Product,
    Stage,
    State,
    Table,
)
from fnrnn._backends.native.selection import KNOWN, Selection
from fnrnn._backends.native.shortcuts import Shortcut
from fnrnn._engine.problem import Layer
from fnrnn._program.graph import Graph, Node, View, order
from fnrnn._program.program import Views


@functools.lru_cache(maxsize=256)
def forward(layer: Layer, direction: int, save: bool) -> Code:
    program, builder = layer.program, _Pass(layer, direction, is_backward=False)
    groups = (program.after, program.outputs, program.saved if save else ())
    after, outputs, saved = builder.shortened(shortcuts.forward(layer, save), *groups)
    sinks = [(y, Operand(builder.table("output", index))) for index, y in enumerate(outputs)]
    places, start = dict(sinks), 0
    for view in saved:
        places.setdefault(view, Operand(builder.table("saved", 0), start))
        start += view.width
    sinks += [(program.graph.concat(saved), Operand(builder.table("saved", 0)))] if saved else []
    homes = [places.get(view, NOWHERE) for view in after]
    for index, view in enumerate(after):
        if view not in places:
            sinks.append((view, Operand(builder.table("passed", index))))
    selection = builder.select([view for view, _ in sinks])
    hoisted = []
    for node in order(view for view, _ in sinks):
        if node.op == "product" and program.matrices[node.detail].source is not None:
            result = selection.hoist(node, program.matrices[node.detail])
            hoisted += builder.products(node.detail, selection.place(node.args[0]), result, NOWHERE)

    def multiply(node: Node, x: Operand, y: Operand) -> list[Product]:
        return builder.products(node.detail, x, y, NOWHERE)

    return Code(builder.states(homes), hoisted, builder.stages(selection, sinks, multiply))


@functools.lru_cache(maxsize=256)
def backward(layer: Layer, direction: int, live: tuple[bool, ...], buffers: Buffers) -> Code:
    """It computes only the gradients that have a buffer."""
    program, graph = layer.program, layer.program.graph
    builder = _Pass(layer, direction, is_backward=True)
    shortcut, groups = (
        shortcuts.backward(layer, live),
        program.backward(live, layer.dead_states)[1:],
    )
    d_before, d_sequences, d_invariants, d_products, operands = groups
    totals = [_added_to_totals(graph, *pair) for pair in enumerate(d_invariants)]
    d_before, d_sequences, d_products, operands, *totals = builder.shortened(
        shortcut, d_before, d_sequences, d_products, operands, *totals
    )
    sources = {matrix.source for matrix in program.matrices}

    def is_wanted(name: str, index: int | None) -> bool:
        return index is not None and buffers.has(f"{name}_{direction}_{index}")

    sinks = [(view, Operand(builder.table("passed", index))) for index, view in enumerate(d_before)]
    for index, view in enumerate(d_sequences):
        if is_wanted("d_sequence", index) and index not in sources:
            sinks.append((view, Operand(builder.table("d_sequence", index))))
    for index, parts in enumerate(totals):
        start = 0
        for part in parts if is_wanted("d_invariant", index) else ():
            sinks.append((part, Operand(builder.table("d_invariant", index), start)))
            start += part.width
    in_blocks = [
        index
        for index, matrix in enumerate(program.matrices)
        if is_wanted("d_weight", index)
        or is_wanted("d_bias", index)
        or is_wanted("d_sequence", matrix.source)
    ]
    roots = [*(view for view, _ in sinks), *(d_products[index] for index in in_blocks)]
    in_steps = [node.detail for node in order(roots) if node.op == "transposed"]
    multiplied = {index: operands[index] for index in in_blocks if is_wanted("d_weight", index)}
    selection = builder.select([*roots, *multiplied.values()])
    ys = {index: selection.keep(d_products[index]) for index in (*in_steps, *in_blocks)}
    xs = {
        index: selection.keep(x) if x.node.args or x.node.op in KNOWN else selection.place(x)
        for index, x in multiplied.items()
    }

    def products(index: int, dx: Operand) -> list[Product]:
        return builder.products(index, xs.get(index, NOWHERE), ys[index], dx)

    hoisted = []
    for index in (index for index in in_blocks if index not in in_steps):
        source = program.matrices[index].source
        has_dx = source is not None and is_wanted("d_sequence", source)
        hoisted += products(
            index, Operand(builder.table("d_sequence", source)) if has_dx else NOWHERE
        )
    stages = builder.stages(selection, sinks, lambda node, _, dx: products(node.detail, dx))
    homes = list(map(selection.place, program.state_locations))
    read = [place for stage in stages for step in stage.instructions for place, _ in step.reads]
    written = {place.table for _, place in sinks}
    for table, _ in (*homes, *read, *xs.values()):
        table.is_fetched = table.kind is Kind.SEQUENCE and table not in written
    return Code(builder.states(homes), hoisted, stages)


def _added_to_totals(graph: Graph, index: int, gradient: View) -> Views:
    """Each part of an invariant's gradient, plus what the later steps have summed there."""

    def added(term: View, total: View) -> View:
        node = term.node
        if term.is_whole and node.op == "add" and node.args[1].node.op == "mul":
            # One product after another, each joins its addition in one instruction.
            return added(node.args[1], added(node.args[0], total))
        return graph.apply("add", term, total)

    totals = graph.leaf("d_invariant", index, gradient.width)
    starts = itertools.accumulate((part.width for part in gradient.parts), initial=0)
    return tuple(
        added(part, graph.part(totals, start, part.width))
        for part, start in zip(gradient.parts, starts, strict=False)
    )


class _Pass:
    def __init__(self, layer: Layer, direction: int, is_backward: bool) -> None:
        self.program, self.direction, self.directions = layer.program, direction, len(layer.reverse)
        self.is_backward = is_backward
        self.table = functools.cache(self._table)

    def shortened(self, shortcut: Shortcut | None, *groups: Views) -> list[Sequence[View]]:
        """The same values, by the instructions that do the work of several nodes."""
        apply = shortcut.apply if shortcut else spreads.fused
        return [apply(self.program.graph, views) for views in groups]

    def select(self, roots: Sequence[View]) -> Selection:
        return Selection(roots, lambda node: self.table(node.op, node.detail))

    def stages(
        self,
        selection: Selection,
        sinks: list[tuple[View, Operand]],
        multiply: Callable[[Node, Operand, Operand], list[Product]],
    ) -> list[Stage]:
        def instruction(node: Node, operand: Operand, result: Operand, adds: bool) -> Instruction:
            products = [head._replace(adds=adds) for head in multiply(node, operand, result)]
            writes = [(result, node.width)]
            reads = [(products[0].y if self.is_backward else operand, node.args[0].width)]
            if adds:
                reads += writes
            units = node.width // result.table.gates
            by_units = not products[0].entries
            return Instruction(
                node.op, writes, reads, units, is_elementwise=by_units, products=products
            )

        for sink in sinks:
            selection.put(*sink)
        instructions = selection.emit(instruction, self.program.matrices)
        has_products = any(each.products for each in instructions)
        return staging.stages(instructions, has_products and not self.is_backward)

    def products(self, index: int, x: Operand, y: Operand, dx: Operand) -> list[Product]:
        """One for each of a matrix's heads."""
        matrix = self.program.matrices[index]
        outputs, inputs = matrix.outputs // matrix.heads, matrix.inputs // matrix.heads
        weight, bias = self._names(index, "weight", "bias")
        d_weight, d_bias = self._gradient_names(index, "d_weight", "d_bias")

        def part(operand: Operand, start: int) -> Operand:
            return operand if operand is NOWHERE else operand.plus(start)

        whole = Product(
            outputs=outputs,
            inputs=inputs,
            gates=y.table.gates,
            entries=matrix.entries,
            is_transposed=matrix.is_transposed,
            is_bfloat16=matrix.is_bfloat16,
            adds=False,
            weight=weight,
            first=0,
            bias=bias,
            d_weight=d_weight,
            d_bias=d_bias,
            x=x,
            y=y,
            dx=dx,
        )
        return [
            whole._replace(
                first=head * outputs * inputs,
                x=part(x, head * inputs),
                y=part(y, head * outputs),
                dx=part(dx, head * inputs),
            )
            for head in range(matrix.heads)
        ]

    def states(self, homes: Sequence[Operand]) -> list[State]:
        def state(index: int, width: int) -> State:
            initial, reset, last = self._names(index, "state", "reset", "last")
            d_final, d_reset = self._gradient_names(index, "d_final", "d_reset")
            return State(width, initial, reset, homes[index], d_final, last, d_reset)

        return [state(*pair) for pair in enumerate(self.program.states)]

    def _names(self, index: int, *kinds: str) -> list[str]:
        return [f"{kind}_{self.direction}_{index}" for kind in kinds]

    def _gradient_names(self, index: int, *kinds: str) -> Sequence[str | None]:
        return self._names(index, *kinds) if self.is_backward else [None] * len(kinds)

    def _table(self, kind: str, index: int) -> Table:
        """That of a kind of leaf, or of result."""
        program = self.program
        by_state = {"state": Kind.BEFORE, "d_state": Kind.CARRIED, "passed": Kind.PASSED}
        if kind in by_state:
            return Table(by_state[kind], program.states[index], 1, index)
        if kind in ("output", "d_output"):  # The directions lie side by side.
            width = program.outputs[index].width
            stride, offset = self.directions * width, self.direction * width
            return Table(Kind.SEQUENCE, width, 1, f"{kind}_{index}", stride, offset)
        name = (
            f"{kind}_{index}" if kind in ("sequence", "invariant") else self._names(index, kind)[0]
        )
        if kind in ("invariant", "d_invariant"):
            return Table(Kind.ROW, program.invariants[index], 1, name)
        width = program.saved_width if kind == "saved" else program.sequences[index]
        return Table(Kind.SEQUENCE, width, 1, name, width)
