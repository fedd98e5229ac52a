"""Whether `auto` should leave a step in XLA's loop, though the kernel could take it.

A program may do far more work than the step that it came from. It runs each instruction on one row,
however narrow. It computes every branch of a `cond`, copies a whole state to change one entry, and
multiplies two matrices of a row without the help of registers. So the work of both is estimated, in
the time of one operation on a vector of eight floats. The constants are from AVX2 cores.
"""

import math
from collections.abc import Iterable

from fnrnn._backends.native import spreads
from fnrnn._base import undocumented
from fnrnn._base.undocumented import JaxprEqn, aval_of, jaxprs_in
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import Node, order
from fnrnn._program.program import Program
from fnrnn._tracing import indexing, reductions, structure
from fnrnn._tracing.equations import Varies, size_in_bytes
from fnrnn._tracing.parts import Parts
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.translation import Translation

_LANES = 8
_SMALL_COUNTERS = 256  # In bytes: a few keys.
# With narrower states and products, the kernel's vectors are mostly empty.
_LEAST_WIDTH = 4
# With no product and less work than this in a step, XLA's loop is as fast as the kernel's.
_LEAST_WORK = 300
# The multiply-adds of a product that take as long as one operation, in the kernel and in XLA.
_KERNEL_RATE, _XLA_RATE = 24, 16
# What it takes the kernel to start an instruction on a row, and XLA a product or a reduction.
_INSTRUCTION, _XLA_PRODUCT, _XLA_REDUCTION = 3, 3000, 300
# XLA's operations take longer than the kernel's, mostly since they run on one core.
_XLA_OPERATION = 2
# The estimates are rough, and XLA's loop is what the user had.
_MARGIN = 1.15
# Of a plain cell, the kernel joins many operations into one instruction, and so beats its estimate.
_FOR_CELLS = 0.6
# With fewer rows, a product takes as long as its weights take to arrive.
_LEAST_ROWS = 4


def why_xla_is_faster(step: TracedStep, parts: Parts) -> str | None:
    """It completes "the kernel cannot run". `step` is the whole, as it was written."""
    translation = parts.translation
    program, states = translation.program, translation.step.states
    for state, batch_axes in zip(states, translation.state_axes, strict=True):
        if any(
            spec for axis, spec in enumerate(state.aval.sharding.spec) if axis not in batch_axes
        ):
            return "a state that is sharded by its features, which each device would have to gather"
    counters = parts.counters.step.states if parts.counters else []
    if size_in_bytes(counters) > size_in_bytes(states) + _SMALL_COUNTERS:
        return "counters that would take more memory for all steps than the states do"
    widths = [max(matrix.inputs, matrix.outputs // 4) for matrix in program.matrices]
    if widths and max(*widths, *program.states) < _LEAST_WIDTH:
        return "a step with so little in its products that XLA's own loop is faster"
    written = _in_xla(equation.original for equation in step.equations if equation.varies)
    if not widths and written < _XLA_OPERATION * _LEAST_WORK:
        return "a step with no product and so little work that XLA's own loop is as fast"
    beside = (e.original for part in parts.others for e in part.step.equations if e.varies)
    ours = _in_kernel(translation) + _in_xla(beside) / _XLA_OPERATION
    if ours * (_FOR_CELLS if _is_plain_cell(step, program) else _MARGIN) > written:
        return "a step that would be more work for it than for XLA's own loop"
    return None


def _is_plain_cell(step: TracedStep, program: Program) -> bool:
    """Whether it has products, and no work that the step as written would skip or do in place."""
    ops = {node.op for node in order((*program.after, *program.outputs))}
    names = {equation.name for equation in step.equations if equation.varies is Varies.WITH_STATE}
    is_skipping = not names.isdisjoint(("cond", "scan", *indexing.WRITES))
    return "product" in ops and ops.isdisjoint(("tile", "take")) and not is_skipping


def _in_kernel(translation: Translation) -> float:
    program, rows = translation.program, math.prod(translation.batch)
    nodes = order(spreads.fused(program.graph, (*program.after, *program.outputs)))
    work = rows * sum(_of_node(node) for node in nodes if node.args and node.op != "product")
    for matrix, pieces in zip(program.matrices, translation.weights, strict=True):
        # XLA reads a weight once for all of a row's vectors, and the kernel once for each.
        passes = max(rows, _LEAST_ROWS) if pieces[0].copies > 1 else rows
        work += passes * (matrix.cost / _KERNEL_RATE + matrix.heads)
    return work


def _of_node(node: Node) -> float:
    if node.op == "concat":  # What is computed for it is written straight into it.
        return sum(_INSTRUCTION + _vectors(arg.width) for arg in node.args if not arg.node.args)
    if node.op in OPERATIONS:
        return _INSTRUCTION + _vectors(node.width)
    width, group, stride = spreads.shape_of(node)
    if node.op in ("take", "put"):
        return _INSTRUCTION + width * _vectors(stride)
    if node.op == "repeat" and width == 1:  # Its readers take the number itself.
        return 0
    return _INSTRUCTION + width * (group * _vectors(stride) if stride > 1 else 1 + _vectors(group))


def _vectors(width: int) -> int:
    return -(-width // _LANES)


def _in_xla(equations: Iterable[JaxprEqn]) -> float:
    return sum(map(_of_equation, equations))


def _of_equation(equation: JaxprEqn) -> float:
    name, bodies = equation.primitive.name, [_in_xla(j.eqns) for j in jaxprs_in(equation.params)]
    operands, results = (
        [getattr(aval_of(atom), "size", 0) for atom in atoms]
        for atoms in (equation.invars, equation.outvars)
    )
    if name == "cond":  # The dearer branch may hardly ever be taken.
        return min(bodies)
    if name == "scan":
        return undocumented.scan_settings(equation)[0] * sum(bodies)
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(aval_of(equation.invars[0]).shape[axis] for axis in summed)
        reading = _XLA_OPERATION * max(*operands, *results) / _LANES
        return _XLA_PRODUCT + max(results[0] * depth / _XLA_RATE, reading)
    if name in reductions.NAMES:
        return _XLA_REDUCTION + _XLA_OPERATION * operands[0] / _LANES
    if name in indexing.WRITES:  # In place.
        return _XLA_OPERATION * max(operands[1:]) / _LANES
    if name in structure.RULES or bodies:
        return sum(bodies)
    return _XLA_OPERATION * max(results, default=0) / _LANES
