"""When a pass is too little work for the kernel, so that `auto` leaves it to `xla`."""

import math

import numpy as np

from fnrnn._engine.problem import Inputs, Layer
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import order
from fnrnn._program.program import Views

# With one row, the kernel gains only on weights that outgrow one core's L2 cache.
_CACHED_WEIGHTS = 256 << 10
# To check a program and set it up takes about as long as XLA takes for so many multiply-adds.
_CALL_COST = 16 << 10
# XLA compiles a loop into one function if a step reads and writes less than 1 KB. That is up to
# three times as fast as the kernel, and a slightly larger loop is several times as slow.
_TINY_FLOATS = 264
# Such a loop hardly uses vectors, so from this many weights on the kernel is faster even so.
_TINY_WEIGHTS = 100
# For several rows, XLA calls a library if a product has an axis this long. Its loop is then slow.
_LIBRARY_AXIS = 8
# With fewer steps, either loop takes less time than the call, and the kernel compiles sooner.
_LEAST_STEPS = 64


def is_slower(layer: Layer, inputs: Inputs, results: Views, learns: bool) -> bool:
    """The `Kernel`'s field of that name."""
    weights = [linear.weight for linears in inputs.weights for linear in linears]
    if any(weight.dtype != np.float32 for weight in weights):  # XLA would copy them.
        return False
    steps = inputs.leading_shape[layer.time_axis]
    rows = math.prod(inputs.leading_shape) // steps
    if steps == 1:
        return _is_small_step(layer, rows, sum(weight.size for weight in weights), learns)
    return steps >= _LEAST_STEPS and _is_tiny_loop(layer, inputs, rows, results)


def _is_small_step(layer: Layer, rows: int, weights: int, learns: bool) -> bool:
    """Whether a single step is too little work for a call.

    XLA multiplies one row as fast as the kernel does, and in a user's loop it adds that row's outer
    product straight into the weights' gradient. For more rows, it copies a weight.
    """
    size = layer.members * weights
    if rows > 1:
        return rows * size < _CALL_COST
    return size < _CACHED_WEIGHTS or (learns and layer.members == 1)


def _is_tiny_loop(layer: Layer, inputs: Inputs, rows: int, results: Views) -> bool:
    """Whether XLA makes one quick function of a loop whose steps compute `results`."""
    program, nodes = layer.program, order(results)
    matrices = [program.matrices[n.detail] for n in nodes if n.op in ("product", "transposed")]
    if rows > 1 and any(max(rows, m.inputs, m.outputs) >= _LIBRARY_AXIS for m in matrices):
        return False
    in_row = 2 * sum(view.width for view in results)
    if any(mask is not None for mask in (inputs.lengths, inputs.mask, inputs.restarts)):
        in_row += 3 * sum(program.states)
    for node in nodes:
        is_fused = node.op in OPERATIONS
        in_row += node.width + (0 if is_fused else sum(arg.width for arg in node.args))
        if node.op == "product" and inputs.weights[0][node.detail].bias is not None:
            in_row += 2 * node.width
    weights = sum(matrix.cost for matrix in matrices)
    floats = layer.members * len(layer.reverse) * (weights + rows * in_row)
    return floats < _TINY_FLOATS and weights < _TINY_WEIGHTS
