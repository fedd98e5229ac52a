"""Turns ONNX's RNN, GRU and LSTM nodes into PyTorch's layers, or says why they are not."""

import mmap
from collections.abc import Container
from dataclasses import dataclass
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
from fnrnn._checkpoint.formats.onnx_constants import Constants
from fnrnn._checkpoint.formats.onnx_graph import STANDARD_DOMAINS, Graph, Scope
from fnrnn._checkpoint.formats.onnx_tensors import NotConstant, OnnxFile
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit

# For each of ONNX's gates (z, r, h and i, o, f, c), its place in PyTorch's order.
GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Marks a node of ours whose graph transposes around it.
BATCH_FIRST_NOTE = "fnrnn: batch_first"

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_RECURRENT_OPS = ("DynamicQuantizeLSTM", "AttnLSTM", *GATE_ORDER)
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
    shapes, values = Constants(graph, shapes_only=True), Constants(graph, shapes_only=False)
    layers: dict[str, StoredLayer] = {}
    for node, scope in graph.nodes:
        if node.op_type not in _RECURRENT_OPS:
            continue
        name = _unique(node.name or f"{node.op_type}_{len(layers)}", layers, len(layers))
        with parsing(f"the node {name!r}"):
            try:
                attributes = graph.settings(node, scope)
                layers[name] = _Node(name, node, scope, attributes, shapes, values).to_layer()
            except NotConstant as error:
                layers[name] = StoredLayer(name, problem=f"its weights depend on {error}")
    return list(layers.values())


@dataclass(frozen=True)
class _Node:
    """A recurrent node."""

    name: str
    proto: Any
    scope: Scope
    attributes: dict[str, Any]
    shapes: Constants
    values: Constants

    def to_layer(self) -> StoredLayer:
        kind = self.proto.op_type
        if self.proto.domain not in STANDARD_DOMAINS or kind not in GATE_ORDER:
            op = f"{self.proto.domain}.{kind}"
            return StoredLayer(self.name, problem=f"it is {op!r}; export standard, float nodes")
        info = self._info(kind)
        if not (info.input_size and info.hidden_size):
            return StoredLayer(self.name, problem="it has a size of 0")
        parts = [(_W, 0, 1), (_R, 0, 1), *[(_B, 0, 2), (_B, 1, 2)] * info.bias]
        weights = [self._weight(d, *part) for d in range(1 + info.bidirectional) for part in parts]
        named = dict(zip(weight_shapes(info), weights, strict=True))

        is_ours = self.proto.doc_string == BATCH_FIRST_NOTE
        settings: dict[str, Any] = {"batch_first": is_ours or bool(self.attributes.get("layout"))}
        activations = [text.decode().lower() for text in self.attributes.get("activations", [])]
        allowed = _ACTIVATIONS[kind]
        if kind == "RNN":
            del activations[1 + info.bidirectional :]  # the default has two, even for one direction
            allowed = ["relu"] if activations[:1] == ["relu"] else allowed
            settings["nonlinearity"] = allowed[0]
        unsupported = _unsupported_attributes(kind, self.attributes)
        if activations and activations != allowed * (1 + info.bidirectional):
            unsupported.append(f"activations={activations}")
        if self._has(_P) and self._input(_P, self.values).any():
            unsupported.append("peepholes (the input P)")
        problem = f"PyTorch's {kind} cannot express {' or '.join(unsupported)}"
        return StoredLayer(self.name, info, named, settings, problem if unsupported else None)

    def _info(self, kind: str) -> LayerInfo:
        shapes = {i: self._input(i, self.shapes).shape for i in (_W, _R, _B) if self._has(i)}
        both = self.attributes.get("direction") == b"bidirectional"
        input_size, hidden_size = shapes[_W][-1], shapes[_R][-1]
        if self.attributes.get("hidden_size", hidden_size) != hidden_size:
            raise ValueError(f"R has shape {shapes[_R]}, which contradicts hidden_size")
        rows = len(GATE_ORDER[kind]) * hidden_size
        expected = {_W: (rows, input_size), _R: (rows, hidden_size), _B: (2 * rows,)}
        for position, shape in shapes.items():
            if shape != (want := (1 + both, *expected[position])):
                raise ValueError(f"{'XWRB'[position]} has shape {shape}, not {want}")
        return LayerInfo(self.name, kind, input_size, hidden_size, 1, both, 0, _B in shapes)

    def _weight(self, direction: int, position: int, part: int, parts: int) -> Stored:
        """One direction of an input, or one half of that for a bias, in PyTorch's gate order."""
        order = GATE_ORDER[self.proto.op_type]
        outline = np.split(self._input(position, self.shapes)[direction], parts)[part]

        def read_array() -> np.ndarray:
            with parsing(f"the node {self.name!r}"):
                array = np.split(self._input(position, self.values)[direction], parts)[part]
                gates = np.split(array.reshape(outline.shape), len(order))
                return np.concatenate([gates[index] for index in np.argsort(order)])

        return Stored(outline.shape, outline.dtype, read_array)

    def _has(self, position: int) -> bool:
        return position < len(self.proto.input) and bool(self.proto.input[position])

    def _input(self, position: int, constants: Constants) -> np.ndarray:
        return constants.get(self.proto.input[position], self.scope)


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
