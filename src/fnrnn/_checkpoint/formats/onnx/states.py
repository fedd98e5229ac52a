"""The initial state that an ONNX graph fixes for a node, such as a learned one."""

import numpy as np

from fnrnn._checkpoint.formats.onnx.constants import MOVES, Constants
from fnrnn._checkpoint.formats.onnx.flow import reads_an_input
from fnrnn._checkpoint.formats.onnx.graph import OnnxGraph, Scope
from fnrnn._checkpoint.formats.onnx.tensors import NotConstant


def constant_state(
    graph: OnnxGraph, name: str, scope: Scope, directions: int, hidden_size: int, batch_first: bool
) -> np.ndarray | None:
    """(directions, B or 1, hidden_size). None if it is zeros, or the model's inputs decide it.

    Exporters spread a state over the batch, whose size they read from an input. So it is evaluated
    as if every unknown size were 1, and then as if it were 2, which must change none of its rows.

    Raises:
        NotConstant: If it cannot be evaluated so.
    """
    if not name or reads_an_input(graph, name, scope) or _is_zeros(graph, name, scope):
        return None
    try:
        small, large = (Constants(graph, False, unknown_size=n).get(name, scope) for n in (1, 2))
        if batch_first:
            small, large = small.swapaxes(-3, -2), large.swapaxes(-3, -2)
        state = np.broadcast_to(small, (directions, *(small.shape[-2:-1] or (1,)), hidden_size))
        if (state != large).any():
            raise ValueError
    except (ValueError, IndexError):
        raise NotConstant("the sizes of the model's inputs") from None
    return state[:, :1] if (state == state[:, :1]).all() else state


def _is_zeros(graph: OnnxGraph, name: str, scope: Scope) -> bool:
    """Whether a value only repeats or rearranges zeros."""
    name, scope, source = scope.follow(name, MOVES)
    constants = Constants(graph, shapes_only=False)
    if getattr(source, "op_type", "") == "ConstantOfShape":
        return not constants.fill(source, scope).any()
    try:
        return not constants.get(name, scope).any()
    except NotConstant:
        return False
