"""What a program reads of the values that JAX computes for it: its sequences and its invariants."""

from typing import NamedTuple

from fnrnn._program.elementwise import ROUNDINGS
from fnrnn._program.graph import Graph, View
from fnrnn._tracing import batch_axes, components, folding, integers, rowwise, rules
from fnrnn._tracing.components import Components, is_complex, is_integer
from fnrnn._tracing.equations import Equation, UnsupportedError, Value
from fnrnn._tracing.tensors import BatchAxes, Tensor, dense, row_width

# These only change how a value is held, so the kernel can as well read their operand.
_TRANSPARENT = ("broadcast_in_dim", "convert_element_type", "pvary")


class Feed(NamedTuple):
    """A sequence or an invariant: these `features` of a `component` of a value."""

    value: Value
    component: int | None
    batch_axes: BatchAxes
    features: slice


class Feeds:
    """Reads the values that depend on no state.

    Args:
        batch_shape: The sizes of the batch's axes.
        known: The values that the program computes. The caller adds to them.

    Attributes:
        all: Each has a leaf in the graph, whose detail is its index here.
    """

    def __init__(
        self, graph: Graph, batch_shape: tuple[int, ...], known: dict[Value, Components]
    ) -> None:
        self.all: list[Feed] = []
        self._graph, self._batch_shape, self._known = graph, batch_shape, known
        self._read: dict[tuple[Value, BatchAxes, bool], Components] = {}

    def fitting(self, value: Value, batch_axes: BatchAxes) -> BatchAxes:
        """`batch_axes`, if the value has the batch's sizes there."""
        shape = value.aval.shape
        sizes = tuple(shape[axis] if axis < len(shape) else None for axis in batch_axes or ())
        return batch_axes if sizes == self._batch_shape else None

    def read(self, value: Value, batch_axes: BatchAxes, looks_into: bool) -> Components:
        """A value beside others whose batch axes are `batch_axes`.

        With `looks_into`, the program also takes the elementwise operations on inputs that made
        it, and their outer products. The result of those can be far larger than they are, and would
        be held for all steps.
        """
        if value in self._known:
            return self._known[value]
        key = (value, self.fitting(value, batch_axes), looks_into)
        if key not in self._read:
            try:
                found = self._from_producer(*key)
            except UnsupportedError:
                found = None
            self._read[key] = found or self._leaves(value, key[1])
        return self._read[key]

    def operands(self, equation: Equation, batch_axes: tuple[int, ...]) -> list[Components]:
        """Those of an equation that moves axes about, whose result has these `batch_axes`."""
        found = []
        for value, axes in zip(
            equation.inputs, axes_of_operands(equation, batch_axes), strict=True
        ):
            operand = self.read(value, axes, looks_into=True)
            is_shared = axes is None and self._batch_shape
            if (
                is_shared
                and value.varies
                and equation.name == "dot_general"
                and value.aval.ndim > 1
            ):
                raise UnsupportedError("a product with a shared matrix that changes at each step")
            found.append(operand._replace(tensors=[t.along(axes) for t in operand.tensors]))
        return found

    def private_sequence(self, view: View) -> View:
        """A part of a sequence as a new one, which only a product will read."""
        source = self.all[view.node.detail]
        self.all.append(source._replace(features=slice(view.start, view.stop)))
        return self._graph.leaf("sequence", len(self.all) - 1, view.width)

    def _from_producer(
        self, value: Value, batch_axes: BatchAxes, looks_into: bool
    ) -> Components | None:
        graph, equation, dtype = self._graph, value.producer, value.aval.dtype
        if is_integer(dtype) and (numbers := folding.folded(value)) is not None:
            found = integers.known(graph, numbers)
        elif value.constant is not None and not value.aval.shape and not is_complex(dtype):
            found = Components([rowwise.constant(graph, value)])
        elif equation is None:
            return None
        elif looks_into and value.varies and batch_axes is not None and _is_outer_product(equation):
            found = rules.contract(graph, equation, self.operands(equation, batch_axes), batch_axes)
        elif _is_transparent(equation) or (looks_into and value.varies and _is_pointwise(equation)):
            inner = batch_axes
            if equation.name == "broadcast_in_dim" and batch_axes:
                axes = equation.params["broadcast_dimensions"]
                inner = tuple(map(axes.index, batch_axes)) if {*batch_axes} <= {*axes} else None
            operands = [self.read(operand, inner, looks_into) for operand in equation.inputs]
            (found,) = rules.apply(graph, equation, operands)
        else:
            return None
        return found._replace(tensors=[tensor.along(batch_axes) for tensor in found.tensors])

    def _leaves(self, value: Value, batch_axes: BatchAxes) -> Components:
        dtype = value.aval.dtype
        if not components.can_hold(self._graph, dtype):
            rowwise.check_real(value)
        tensors = [self._leaf(value, index, batch_axes) for index in components.indices(dtype)]
        return Components(tensors, components.range_of(dtype))

    def _leaf(self, value: Value, component: int | None, batch_axes: BatchAxes) -> Tensor:
        feed = Feed(value, component, batch_axes, slice(0, row_width(value.aval.shape, batch_axes)))
        if feed not in self.all:
            self.all.append(feed)
        kind = "sequence" if value.varies else "invariant"
        leaf = self._graph.leaf(kind, self.all.index(feed), feed.features.stop)
        return dense(leaf, value.aval.shape, batch_axes)


def axes_of_operands(equation: Equation, of_result: tuple[int, ...]) -> list[BatchAxes]:
    """Each operand's batch axes, for a result that has these."""
    uses = [batch_axes.of_axis(equation, equation.outputs[0], axis) for axis in of_result]
    found: list[BatchAxes] = []
    for index in range(len(equation.inputs)):
        each = [use for of_axis in uses for use in of_axis[index]]
        axes = tuple(use for use in each if isinstance(use, int))
        if len(axes) < len(each) and {*each} != {batch_axes.SHARED}:
            raise UnsupportedError(f"{equation.name} across the rows of the batch")
        found.append(axes if len(axes) == len(each) else None)
    return found


def _is_transparent(equation: Equation) -> bool:
    """A cast that rounds is not, or else its product could not be taken for a block of steps."""
    dtype = equation.outputs[0].aval.dtype
    rounds = equation.name == "convert_element_type" and (dtype in ROUNDINGS or is_integer(dtype))
    return equation.name in _TRANSPARENT and not rounds


def _is_pointwise(equation: Equation) -> bool:
    """JAX is left the arithmetic of integers, which is slow in floats."""
    has_integers = any(is_integer(v.aval.dtype) for v in (*equation.inputs, *equation.outputs))
    return rules.is_elementwise(equation) and not has_integers


def _is_outer_product(equation: Equation) -> bool:
    return equation.name == "dot_general" and not equation.params["dimension_numbers"][0][0]
