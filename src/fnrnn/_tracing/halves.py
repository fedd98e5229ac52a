"""bfloat16 and float16, in a program that computes in float32.

A half keeps its extra bits through elementwise arithmetic, as it does within one of XLA's fusions.
It is rounded where the step casts it, multiplies it by a matrix, compares it, or returns it.
Gradients stay float32 throughout.
"""

import numpy as np

from fnrnn._program.elementwise import ROUNDINGS
from fnrnn._program.graph import Graph, View
from fnrnn._tracing.tensors import Tensor, mapped

_MOVING = ("concat", "repeat", "tile", "stop_gradient")


def is_real(graph: Graph, dtype: np.dtype) -> bool:
    """Whether one of the graph's floats holds a number of this dtype, with no loss."""
    return dtype in (graph.dtype, bool) or (dtype in ROUNDINGS and graph.dtype == np.float32)


def rounded(graph: Graph, view: View, dtype: np.dtype) -> View:
    """A value of `dtype`, without its extra bits if that is a half."""
    if dtype not in ROUNDINGS:
        return view
    op = ROUNDINGS[dtype]
    return graph.concat(p if _is_rounded(p, op) else graph.apply(op, p) for p in view.parts)


def rounded_tensor(graph: Graph, tensor: Tensor, dtype: np.dtype) -> Tensor:
    if dtype not in ROUNDINGS:
        return tensor
    return mapped(graph, lambda view: [rounded(graph, view, dtype)], [tensor])[0]


def _is_rounded(view: View, op: str) -> bool:
    """A leaf is, since only a cast could have made a half of a wider one."""
    node = view.node
    if node.op in _MOVING:
        return all(_is_rounded(arg, op) for arg in node.args)
    return node.op == op or not node.args
