"""A gradient that a custom derivative sums over the batch, as each row's share in that sum."""

from fnrnn._program.graph import Graph
from fnrnn._tracing import rowwise, structure
from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.tensors import Tensor

_LINEAR = {*structure.RULES, "add", "add_any", "sub", "neg", "reduce_sum", "convert_element_type"}


class Share(Tensor):
    """The array is the sum of these over the rows."""


def apply(graph: Graph, equation: Equation, tensors: list[Tensor]) -> list[Tensor]:
    """`rowwise.apply`, which may also sum over the rows if all that follows is linear."""
    name, is_share = equation.name, [isinstance(tensor, Share) for tensor in tensors]
    if (
        name == "reduce_sum"
        and (batch_axes := tensors[0].batch_axes)
        and {*batch_axes} <= {*equation.params["axes"]}
    ):
        tensors = [Tensor(tensors[0].places, None)]
    elif not any(is_share):
        return rowwise.apply(graph, equation, tensors)
    else:
        is_scaled = (name, *is_share) in [
            ("mul", True, False),
            ("mul", False, True),
            ("div", True, False),
        ]
        is_linear = is_scaled or (name in _LINEAR and all(is_share))
        if not is_linear or any(tensor.batch_axes for tensor in tensors):
            raise UnsupportedError(f"a custom derivative with {name} of a sum over the batch")
    return [Share(*result) for result in rowwise.apply(graph, equation, tensors)]
