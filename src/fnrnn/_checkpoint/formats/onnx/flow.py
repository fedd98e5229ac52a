"""What lies upstream of a value in an ONNX graph: the model's inputs, and swaps of axes."""

from collections.abc import Iterator
from typing import Any

from fnrnn._checkpoint.formats.onnx.graph import OnnxGraph, Scope

# These take their numbers from so many of their inputs. The others only give a shape.
_DATA_INPUTS = {
    **dict.fromkeys(("Shape", "Size", "ConstantOfShape"), 0),
    **dict.fromkeys(("Expand", "Tile", "Reshape", "CastLike"), 1),
}


def reads_an_input(graph: OnnxGraph, name: str, scope: Scope) -> bool:
    """Whether a value depends on the numbers of an input of the model, and not just its size."""
    return any(
        source is None or any(a.HasField("g") for a in getattr(source, "attribute", ()))
        for source, _ in _upstream(graph, name, scope)
    )


def follows_a_swap(graph: OnnxGraph, name: str, scope: Scope) -> bool:
    """Whether a sequence's first axis was another one earlier on.

    ONNX's nodes run with time first, so an exporter puts such a swap before a batch-first layer.
    But a model may also swap the axes itself, for a layer that has time first.
    """
    for source, source_scope in _upstream(graph, name, scope):
        if getattr(source, "op_type", "") == "Transpose":
            order = graph.settings(source, source_scope).get("perm", [2, 1, 0])
            if len(order) > 2 and order[0] != 0:
                return True
    return False


def _upstream(graph: OnnxGraph, name: str, scope: Scope) -> Iterator[tuple[Any, Scope]]:
    """The nodes and tensors whose numbers reach a value. None is one of the model's inputs."""
    seen, waiting = set(), [(name, scope)]
    while waiting:
        name, scope = waiting.pop()
        name, scope, source = scope.follow(name, ())
        graph.count_revisits(1)
        if name and (name, scope) not in seen:
            seen.add((name, scope))
            yield source, scope
            if hasattr(source, "op_type"):
                waiting += [(i, scope) for i in source.input[: _DATA_INPUTS.get(source.op_type)]]
