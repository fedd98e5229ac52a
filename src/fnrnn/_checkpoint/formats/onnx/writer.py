"""Writes a layer as an ONNX graph with one RNN, GRU or LSTM node for each of its layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from fnrnn._base.optional import require
from fnrnn._checkpoint.contents import Record
from fnrnn._checkpoint.formats.onnx.nodes import BATCH_FIRST_NOTE, GATE_ORDER

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

_OPSET, _IR_VERSION = 17, 8
_MAX_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the graph


def write(file: IO[bytes], weights: Mapping[str, np.ndarray], config: Record) -> None:
    """Write one layer or cell. `weights` are in PyTorch's flat order."""
    for setting, feature in (("proj_size", "projection"), ("cell_clip", "clip for the cell state")):
        if config.get(setting):
            raise ValueError(
                f"ONNX's LSTM has no {feature}, so it cannot express "
                f"{setting}={config[setting]}. Save this layer as .safetensors."
            )
    # Half types widen exactly. The state is float32 for them anyway, and bfloat16 runs nowhere.
    wide = any(array.dtype == np.float64 for array in weights.values())
    arrays = [array.astype(np.float64 if wide else np.float32) for array in weights.values()]
    if (size := sum(array.nbytes for array in arrays)) > _MAX_BYTES:
        raise ValueError(f"An ONNX file holds at most 2 GB, but the weights take {size:,} bytes.")
    graph = _GraphBuilder(config, arrays[0].dtype)
    if config["kind"].endswith("Cell"):
        graph.add_cell(arrays)
    else:
        graph.add_stack(arrays)
    file.write(graph.model().SerializeToString())


class _GraphBuilder:
    def __init__(self, config: Record, dtype: np.dtype) -> None:
        self._onnx = require("onnx", "Writing an ONNX file")
        self._config = config
        self._dtype = dtype
        self._op = config["kind"].removesuffix("Cell")
        self._states = ("h", "c") if self._op == "LSTM" else ("h",)
        self._directions = 2 if config.get("bidirectional") else 1
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def add_cell(self, arrays: Sequence[np.ndarray]) -> None:
        """One step: (input, h_0, c_0) to (h_n, c_n), each with the batch first."""
        shape = ["B", self._config["hidden_size"]]
        first = self._constant(np.array([0]))
        x = self._node("Unsqueeze", self._input("input", ["B", self._config["input_size"]]), first)
        initial = [
            self._node("Unsqueeze", self._input(f"{s}_0", shape), first) for s in self._states
        ]
        _, *final = self._recurrent("l0", x, arrays, "", initial)
        for state, value in zip(self._states, final, strict=True):
            self._output(f"{state}_n", self._node("Squeeze", value, first), shape)

    def add_stack(self, arrays: Sequence[np.ndarray]) -> None:
        """A whole sequence: (input, lengths, h_0, c_0) to (output, h_n, c_n)."""
        config, directions = self._config, self._directions
        layers, width = config["num_layers"], directions * config["hidden_size"]
        axes = ["B", "T"] if config["batch_first"] else ["T", "B"]
        state_shape = [layers * directions, "B", config["hidden_size"]]
        x = self._input("input", [*axes, config["input_size"]])
        lengths = self._input("lengths", ["B"], np.dtype(np.int32))
        initial = [self._input(f"{state}_0", state_shape) for state in self._states]

        # ONNX Runtime does not implement the nodes' own batch-first layout.
        x = self._node("Transpose", x, perm=[1, 0, 2]) if config["batch_first"] else x
        finals = []
        each = len(arrays) // layers
        for layer in range(layers):
            rows = self._constant(np.arange(directions) + layer * directions)
            start = [self._node("Gather", state, rows) for state in initial]
            weights_of_layer = arrays[layer * each : (layer + 1) * each]
            y, *final = self._recurrent(f"l{layer}", x, weights_of_layer, lengths, start)
            finals.append(final)
            y = self._node("Transpose", y, perm=[0, 2, 1, 3])
            x = self._node("Reshape", y, self._constant(np.array([0, 0, width])))
        x = self._node("Transpose", x, perm=[1, 0, 2]) if config["batch_first"] else x
        self._output("output", x, [*axes, width])

        # For a row of length 0, ONNX Runtime gives a zero state and fnrnn the initial one.
        ran = self._node("Greater", lengths, self._constant(np.array(0, np.int32)))
        ran = self._node("Unsqueeze", ran, self._constant(np.array([1])))
        for state, start, *parts in zip(self._states, initial, *finals, strict=True):
            final = self._node("Where", ran, self._node("Concat", *parts, axis=0), start)
            self._output(f"{state}_n", final, state_shape)

    def model(self) -> ModelProto:
        helper = self._onnx.helper
        graph = helper.make_graph(
            self._nodes, self._config["kind"], self._inputs, self._outputs, self._constants
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, producer_name="fnrnn", opset_imports=opsets, ir_version=_IR_VERSION
        )

    def _recurrent(
        self, name: str, x: str, arrays: Sequence[np.ndarray], lengths: str, initial: list[str]
    ) -> list[str]:
        order, directions = GATE_ORDER[self._op], self._directions
        gates = [np.split(array, len(order)) for array in arrays]
        reordered = [np.concatenate([parts[index] for index in order]) for parts in gates]
        each = len(arrays) // directions
        w, r, *biases = (np.stack(reordered[index::each]) for index in range(each))
        b = self._constant(np.concatenate(biases, axis=1), f"{name}.B") if biases else ""
        inputs = [x, self._constant(w, f"{name}.W"), self._constant(r, f"{name}.R"), b, lengths]
        attributes = {
            "hidden_size": self._config["hidden_size"],
            "direction": "bidirectional" if directions == 2 else "forward",
        }
        if self._op == "GRU":
            attributes["linear_before_reset"] = 1
        if self._op == "RNN":
            attributes["activations"] = [self._config["nonlinearity"].title()] * directions
        outputs = [f"{name}.{value}" for value in ("y", *self._states)]
        note = BATCH_FIRST_NOTE if self._config.get("batch_first") else None
        make_node = self._onnx.helper.make_node
        self._nodes.append(make_node(self._op, inputs + initial, outputs, name, note, **attributes))
        return outputs

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(op, inputs, [output], **attributes))
        return output

    def _constant(self, array: np.ndarray, name: str | None = None) -> str:
        name = name or f"constant_{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def _input(self, name: str, shape: Sequence[int | str], dtype: np.dtype | None = None) -> str:
        self._inputs.append(self._declare(name, shape, self._dtype if dtype is None else dtype))
        return name

    def _output(self, name: str, value: str, shape: Sequence[int | str]) -> None:
        self._nodes.append(self._onnx.helper.make_node("Identity", [value], [name]))
        self._outputs.append(self._declare(name, shape, self._dtype))

    def _declare(self, name: str, shape: Sequence[int | str], dtype: np.dtype) -> ValueInfoProto:
        helper = self._onnx.helper
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
