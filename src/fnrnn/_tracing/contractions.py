"""A product of two arrays of one row, such as attention's memory and its query.

Both factors are spread over all the axes of either, multiplied, and summed. Spreading only moves
places, and the CPU's kernel reads a spread factor without making it.
"""

import math

import numpy as np

from fnrnn._program.graph import Graph
from fnrnn._tracing import reductions
from fnrnn._tracing.equations import Equation
from fnrnn._tracing.products import axes_of
from fnrnn._tracing.tensors import Tensor, check_size, mapped


def contract(
    graph: Graph, equation: Equation, factors: tuple[Tensor, Tensor], batch_axes: tuple[int, ...]
) -> Tensor:
    """The result of a `dot_general`, which has these batch axes."""
    left, right = (factor.places for factor in factors)
    summed, matched, free = axes_of(equation, 0)
    right_summed, right_matched, right_free = axes_of(equation, 1)
    # The axes are the matched ones, the left's own, the summed ones, and the right's own.
    start, stop = len(matched) + len(free), left.ndim
    left = np.expand_dims(
        left.transpose((*matched, *free, *summed)), tuple(range(stop, stop + len(right_free)))
    )
    right = np.expand_dims(
        right.transpose((*right_matched, *right_summed, *right_free)),
        tuple(range(len(matched), start)),
    )
    check_size(math.prod(np.broadcast_shapes(left.shape, right.shape)))
    joint_axes = tuple(axis if axis < start else axis + len(summed) for axis in batch_axes)
    spread = [Tensor(places, joint_axes) for places in (left, right)]
    (terms,) = mapped(graph, lambda a, b: [graph.apply("mul", a, b)], spread)
    return reductions.reduce(graph, "sum", terms, tuple(range(start, stop)))
