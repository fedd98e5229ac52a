"""Finds the tensors and the recurrent layers of an ONNX model."""

from __future__ import annotations

import mmap
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fnrnn._checkpoint.contents import (
    FLOATS,
    Contents,
    Refused,
    Stored,
    StoredLayer,
    Tensors,
    direction_count,
    parsing,
    unique,
)
from fnrnn._checkpoint.formats.onnx.constants import Constants
from fnrnn._checkpoint.formats.onnx.graph import OnnxGraph
from fnrnn._checkpoint.formats.onnx.nodes import GATE_ORDER, LENGTHS, RecurrentNode
from fnrnn._checkpoint.formats.onnx.tensors import NotConstant, OnnxFile
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit
from fnrnn._checkpoint.stacking import stacked

if TYPE_CHECKING:
    from onnx import NodeProto

_RECURRENT_OPS = ("DynamicQuantizeLSTM", "AttnLSTM", *GATE_ORDER)
_UNNAMED = re.compile(r"val_\d+")  # As PyTorch's dynamo exporter calls a constant.


def matches(head: bytes) -> bool:
    """Whether a file starts with the IR version and then another field of a model."""
    return len(head) > 2 and head[0] == 0x08 and head[1] < 0x80 and head[2] in b'\x12\x1a"(2:B'


def read(data: mmap.mmap, folder: Path | None) -> Contents:
    """Index the initialisers and constants. `folder` is where external data lies."""
    file = OnnxFile(data, folder)
    tensors: Tensors = {}
    with parsing("the ONNX model"):
        graph = OnnxGraph(file)
        check_limit(len(graph.tensors), MAX_TENSORS, "tensors")
        for name, tensor in graph.tensors:
            try:
                entry = Stored.of(file.view(tensor))
            except NotConstant as error:
                entry = Refused(f"depends on {error}")
            tensors[unique(name, tensors)] = entry
        nodes, loops = _recurrent_nodes(graph), tuple(_loops(graph))
        constants = _graph_constants(graph, tensors)
        unrolled = None if loops else _unrolled(graph)
    check_claim(sum(t.nbytes for t in tensors.values() if isinstance(t, Stored)), file.size)
    if not nodes:  # A cell is exported as plain products, whose weights keep PyTorch's names.
        return Contents(tensors, remarks=loops, if_empty=unrolled, constants=constants)
    layers = cache(lambda: [node.to_layer() for node in nodes])
    return Contents(
        tensors, layers=layers, stack=lambda: _stack(graph, nodes, layers()), remarks=loops
    )


def _recurrent_nodes(graph: OnnxGraph) -> list[RecurrentNode]:
    shapes, values = Constants(graph, shapes_only=True), Constants(graph, shapes_only=False)
    nodes: dict[str, RecurrentNode] = {}
    for node, scope in graph.nodes:
        if node.op_type in _RECURRENT_OPS:
            name = unique(node.name or f"{node.op_type}_{len(nodes)}", nodes)
            nodes[name] = RecurrentNode(
                name, graph, node, scope, graph.settings(node, scope), shapes, values
            )
    return list(nodes.values())


def _is_product(node: NodeProto) -> bool:
    return any(word in str(node.op_type) for word in ("MatMul", "Gemm"))


def _loops(graph: OnnxGraph) -> Iterator[str]:
    names = []
    for node, scope in graph.nodes:
        if node.op_type in ("Loop", "Scan") and (body := scope.attributes(node).get("body")):
            is_recurrent = any(inner.op_type in _RECURRENT_OPS for inner in body.g.node)
            if any(map(_is_product, body.g.node)) and not is_recurrent:
                names.append(node.name)
    if names:
        yield (
            f"It has {len(names)} Loop or Scan nodes with products inside, such as {names[0]!r}. "
            "tf2onnx writes a recurrent layer so when ONNX's own nodes cannot hold it, and fnrnn "
            "does not read those. Load the Keras or PyTorch file instead."
        )


def _unrolled(graph: OnnxGraph) -> str | None:
    """A remark on products that may be the steps of a layer, or one step."""
    uses = Counter(name for node, _ in graph.nodes if _is_product(node) for name in node.input[1:2])
    if max(uses.values(), default=0) > 1:
        return (
            "It multiplies by one matrix many times, so it may hold a recurrent layer that is "
            "unrolled into MatMul nodes, as PyTorch's dynamo exporter writes a plain RNN. fnrnn "
            "does not read those. Load the state dict instead, or export with dynamo=False."
        )
    if uses and any(node.op_type in ("Tanh", "Sigmoid", "Relu") for node, _ in graph.nodes):
        return (
            "It is an ONNX model with no RNN, GRU or LSTM node. It may hold one step of a cell "
            "that is unrolled into MatMul nodes, which fnrnn reads only if the weights keep "
            "PyTorch's names. Load the state dict or the Keras file instead."
        )
    return None


def _graph_constants(graph: OnnxGraph, tensors: Tensors) -> set[str]:
    """The shapes, indices and numbers of a graph's code."""
    names = {node.output[0] for node, _ in graph.nodes if node.op_type == "Constant"}
    for name, tensor in tensors.items():
        if isinstance(tensor, Stored) and (tensor.dtype not in FLOATS or _UNNAMED.fullmatch(name)):
            names.add(name)
    return names


def _stack(
    graph: OnnxGraph, nodes: list[RecurrentNode], layers: list[StoredLayer]
) -> StoredLayer | None:
    """All nodes as one layer, if they are alike and each takes just the output of the last."""
    stack = stacked("", layers)
    if stack is None or stack.info is None:
        return None
    for below, above in pairwise(nodes):
        with parsing(f"the node {above.name!r}"):
            if not _feeds(
                graph,
                below,
                above,
                direction_count(stack.info.bidirectional),
                stack.info.hidden_size,
            ):
                return None
    return stack


def _feeds(
    graph: OnnxGraph, below: RecurrentNode, above: RecurrentNode, directions: int, hidden_size: int
) -> bool:
    """Try what lies between two nodes on an output whose elements all differ."""
    if below.input(LENGTHS) != above.input(LENGTHS) or below.attributes.get("layout"):
        return False
    declared = (
        value for value in graph.file.model.graph.value_info if value.name in below.proto.output[:1]
    )
    dims = [dim.dim_value for value in declared for dim in value.type.tensor_type.shape.dim]
    steps, _, batch, _ = dims if len(dims) == 4 else (0, 0, 0, 0)
    shape = (steps or 3, directions, batch or 2, hidden_size)
    check_claim(8 * int(np.prod(shape, dtype=object)), graph.file.size)
    y = np.arange(np.prod(shape), dtype=np.float64).reshape(shape) - 0.5
    constants = Constants(graph, shapes_only=False)
    constants.suppose(below.proto.output[0], below.scope, y)
    try:
        x = constants.get(above.input(0), above.scope)
    except (NotConstant, ValueError):
        return False
    return np.array_equal(x, y.swapaxes(1, 2).reshape(shape[0], shape[2], -1))
