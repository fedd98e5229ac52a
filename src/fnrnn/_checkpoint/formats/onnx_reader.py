"""Turns ONNX's RNN, GRU and LSTM nodes into PyTorch's layers, or says why they are not."""

import mmap
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from fnrnn._checkpoint.contents import (
    Contents,
    LayerInfo,
    Refused,
    Stored,
    StoredLayer,
    Tensors,
    parsing,
    weight_shapes,
)
from fnrnn._checkpoint.formats.onnx_graph import STANDARD_DOMAINS, Graph, Scope
from fnrnn._checkpoint.formats.onnx_tensors import NotConstant, OnnxFile
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit

# For each of ONNX's gates (z, r, h and i, o, f, c), its place in PyTorch's order.
GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Marks a node of ours whose graph transposes around it.
BATCH_FIRST_NOTE = "fnrnn: batch_first"

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_VENDOR_OPS = ("DynamicQuantizeLSTM", "AttnLSTM", *GATE_ORDER)
_W, _R, _B, _P = 1, 2, 3, 7  # positions among a node's inputs


def matches(head: bytes) -> bool:
    """Whether a file starts with the IR version and then another field of a model."""
    return len(head) > 2 and head[0] == 0x08 and head[1] < 0x80 and head[2] in b'\x12\x1a"(2:B'


def read(data: mmap.mmap, folder: Path) -> Contents:
    """Index the initialisers and constants. `folder` is where external data lies."""
    file = OnnxFile(data, folder)
    tensors: Tensors = {}
    with parsing("the ONNX model"):
        graph = Graph(file)
        check_limit(len(graph.tensors), MAX_TENSORS, "tensors")
        for name, tensor in graph.tensors:
            try:
                entry = Stored.of(file.view(tensor))
            except NotConstant as error:
                entry = Refused(f"depends on {error}")
            tensors[_unique(name, tensors, len(tensors))] = entry
    check_claim(sum(t.nbytes for t in tensors.values() if isinstance(t, Stored)), file.size)
    return Contents(tensors, layers=lambda: _find_layers(graph))


def _unique(name: str | bytes, taken: Container[str], index: int) -> str:
    """Sibling subgraphs may reuse a name. Protobuf gives bytes for text that is not UTF-8."""
    name = name if isinstance(name, str) else name.decode(errors="replace")
    while name in taken:
        name += f"#{index}"
    return name


def _find_layers(graph: Graph) -> list[StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for node, scope in graph.nodes:
        if node.op_type not in _VENDOR_OPS:
            continue
        name = _unique(node.name or f"{node.op_type}_{len(layers)}", layers, len(layers))
        with parsing(f"the node {name!r}"):
            try:
                layers[name] = _convert(name, node, scope, graph)
            except NotConstant as error:
                layers[name] = StoredLayer(name, problem=f"its weights depend on {error}")
    return list(layers.values())


def _convert(name: str, node: Any, scope: Scope, graph: Graph) -> StoredLayer:
    kind = node.op_type
    if node.domain not in STANDARD_DOMAINS or kind not in GATE_ORDER:
        problem = f"it is {node.domain}.{kind}; export the model with standard, unquantised nodes"
        return StoredLayer(name, problem=problem)
    attributes = graph.settings(node, scope)
    names = dict(enumerate(node.input))
    inputs = {i: graph.constant(names[i], scope) for i in (_W, _R, _B, _P) if names.get(i)}
    directions = 2 if attributes.get("direction") == b"bidirectional" else 1
    input_size, hidden_size = inputs[_W].shape[-1], inputs[_R].shape[-1]
    rows = len(GATE_ORDER[kind]) * attributes.get("hidden_size", hidden_size)
    expected = {_W: (rows, input_size), _R: (rows, rows // len(GATE_ORDER[kind])), _B: (2 * rows,)}
    for position, shape in expected.items():
        if position in inputs and inputs[position].shape != (directions, *shape):
            raise ValueError(
                f"{'XWRB'[position]} has shape {inputs[position].shape}, not {(directions, *shape)}"
            )
    graph.reserve(sum(array.nbytes for array in inputs.values()), 1)

    info = LayerInfo(name, kind, input_size, hidden_size, 1, directions == 2, 0, _B in inputs)
    arrays = []
    for direction in range(directions):
        arrays += [inputs[_W][direction], inputs[_R][direction]]
        arrays += np.split(inputs[_B][direction], 2) if info.bias else []
    weights = [_in_torch_order(array, kind) for array in arrays]
    activations = [text.decode().lower() for text in attributes.get("activations", [])]
    settings: dict[str, Any] = {
        "batch_first": bool(attributes.get("layout")) or node.doc_string == BATCH_FIRST_NOTE
    }
    if kind == "RNN":
        activations = activations[:directions]  # the default lists two, even for one direction
        settings["nonlinearity"] = "relu" if activations[:1] == ["relu"] else "tanh"
    allowed = [settings["nonlinearity"]] if kind == "RNN" else _ACTIVATIONS[kind]

    unsupported = _unsupported_attributes(kind, attributes)
    if activations and activations != allowed * directions:
        unsupported.append(f"activations={activations}")
    if _P in inputs and inputs[_P].any():
        unsupported.append("peepholes (the input P)")
    problem = f"PyTorch's {kind} cannot express {' or '.join(unsupported)}" if unsupported else None
    named = dict(zip(weight_shapes(info), weights, strict=True)) if rows and input_size else {}
    return StoredLayer(name, info, named, settings, problem if named else "it has a size of 0")


def _unsupported_attributes(kind: str, attributes: dict[str, Any]) -> list[str]:
    found = []
    if kind == "GRU" and not attributes.get("linear_before_reset"):
        found.append("linear_before_reset=0, which resets the state before its product")
    if (direction := attributes.get("direction", b"forward")) not in (b"forward", b"bidirectional"):
        found.append(f"direction={direction.decode()!r}")
    if attributes.get("input_forget"):
        found.append("input_forget=1")
    if "clip" in attributes:
        found.append(f"clip={attributes['clip']:g}")
    return found


def _in_torch_order(array: np.ndarray, kind: str) -> Stored:
    def read_array() -> np.ndarray:
        gates = np.split(array, len(GATE_ORDER[kind]))
        return np.concatenate([gates[index] for index in np.argsort(GATE_ORDER[kind])])

    return Stored(array.shape, array.dtype, read_array)
