"""bfloat16 and float16, in a program that computes in float32.

Each operation's result is rounded to its type, as XLA does on a CPU. To keep the extra bits would
be more exact, but a step may rely on losing them, as compensated summation does. Gradients stay
float32, except within a custom derivative.
"""

import numpy as np

from fnrnn._program.elementwise import ROUNDINGS
from fnrnn._program.graph import Graph
from fnrnn._tracing.equations import Equation
from fnrnn._tracing.tensors import Tensor, mapped

# These give one of their operands, or a number that every half holds.
_EXACT = frozenset(
    {
        *("neg", "abs", "sign", "max", "min", "clamp", "select_n", "stop_gradient"),
        *("floor", "ceil", "round", "reduce_max", "reduce_min"),
    }
)


def is_real(graph: Graph, dtype: np.dtype) -> bool:
    """Whether one of the graph's floats holds a number of this dtype, with no loss."""
    return dtype in (graph.dtype, bool) or (dtype in ROUNDINGS and graph.dtype == np.float32)


def rounded(graph: Graph, equation: Equation, result: Tensor) -> Tensor:
    """An equation's result, without its extra bits if it is a half."""
    op = ROUNDINGS.get(equation.outputs[0].aval.dtype)
    if op is None or equation.name in _EXACT:
        return result
    return mapped(graph, lambda view: [graph.apply(op, view)], [result])[0]
