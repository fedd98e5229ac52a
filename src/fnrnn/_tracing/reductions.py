"""Sums, extremes and running sums along any axes of a row."""

import itertools
import math

import numpy as np

from fnrnn._program.graph import Graph, Stride, View
from fnrnn._tracing import structure
from fnrnn._tracing.equations import Equation
from fnrnn._tracing.tensors import Tensor, check_size, dense, gather, mapped, memory_order

# What each primitive is, of its operand or of the negative of that.
_OPERATIONS = {
    "reduce_sum": "sum",
    **dict.fromkeys(("reduce_max", "reduce_or", "reduce_min", "reduce_and"), "largest"),
    **dict.fromkeys(("argmax", "argmin"), "argmax"),
    "cumsum": "cumsum",
}
_NEGATED = ("reduce_min", "reduce_and", "argmin")
NAMES = frozenset(_OPERATIONS)


def axes_of(equation: Equation) -> tuple[int, ...]:
    """Those that a primitive in `NAMES` works along."""
    params = equation.params
    return (params["axis"],) if equation.name == "cumsum" else tuple(params["axes"])


def apply(graph: Graph, equation: Equation, tensor: Tensor) -> Tensor:
    """The result of a primitive in `NAMES`."""
    op, axes, negates = _OPERATIONS[equation.name], axes_of(equation), equation.name in _NEGATED
    structure.refuse_across_batch(equation, tensor.batch_axes, axes)
    if op == "cumsum":
        places = np.moveaxis(tensor.places, axes[0], -1)
        op = "reverse_cumsum" if equation.params["reverse"] else op
        sums = graph.node(op, places.size, gather(graph, places), detail=places.shape[-1])
        places = np.moveaxis(dense(sums, places.shape, None).places, -1, axes[0])
        return Tensor(places, tensor.batch_axes)
    if op == "argmax":
        check_size(size := tensor.places.shape[axes[0]])
        if size == 1:
            (tensor,) = mapped(graph, lambda view: [graph.constant(0, view.width)], [tensor])
            negates = False
    return reduce(graph, op, tensor, axes, negates)


def reduce(
    graph: Graph, op: str, tensor: Tensor, axes: tuple[int, ...], negates: bool = False
) -> Tensor:
    """The "sum", the "largest" or the "argmax" along `axes`, each taken where it lies in memory."""
    shape, lying = tensor.places.shape, memory_order([tensor.places])
    view, stride = _signed(graph, gather(graph, tensor.places.transpose(lying)), negates), 1
    long_axes = (axis for axis in reversed(lying) if shape[axis] > 1)
    for is_reduced, neighbours in itertools.groupby(long_axes, lambda axis: axis in axes):
        size = math.prod(shape[axis] for axis in neighbours)
        if not is_reduced:
            stride *= size
        elif stride == 1:
            view = graph.node(op, view.width // size, view)
        else:
            view = graph.node(f"{op}_across", view.width // size, view, detail=Stride(stride))
    kept = [axis for axis in lying if axis not in axes]
    view = _signed(graph, view, negates and op != "argmax")
    places = dense(view, [shape[axis] for axis in kept], None).places
    return Tensor(places.transpose(np.argsort(kept)), structure.without(tensor.batch_axes, axes))


def _signed(graph: Graph, view: View, negates: bool) -> View:
    return graph.apply("neg", view) if negates else view
