"""Checkpoints that other projects publish, against PyTorch and ONNX Runtime."""

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import fnrnn
from examples.published import fetch
from tests.checkpoint import models
from tests.checkpoint.models import assert_same_layer, assert_same_numbers, assert_same_tensors
from tests.oracle import assert_close


def holding(module, state, prefix):
    module.load_state_dict({name: state[prefix + name] for name in module.state_dict()})
    return module


def check(layer, module):
    assert_same_layer(layer, module)
    assert_same_numbers(layer, module)


def test_resemblyzer_legacy_file_from_a_gpu():
    path = fetch("Resemblyzer==0.1.4", "pretrained.pt")
    saved = torch.load(path, map_location="cpu")
    assert fnrnn.list_layers(path) == [fnrnn.LayerInfo("model_state.lstm", "LSTM", 40, 256, 3)]
    module = holding(nn.LSTM(40, 256, 3, batch_first=True), saved["model_state"], "lstm.")
    check(fnrnn.load(path, batch_first=True), module)
    want = {f"model_state.{name}": value for name, value in saved["model_state"].items()}
    for key, moments in saved["optimizer_state"]["state"].items():
        want |= {f"optimizer_state.state.{key}.{n}": moments[n] for n in ("exp_avg", "exp_avg_sq")}
    assert_same_tensors(fnrnn.read_tensors(path), want)


def test_silero_has_one_lstm_in_three_formats():
    def file(name):
        return fetch("silero-vad==6.3", name)

    state = safetensors.torch.load_file(file("silero_vad_16k.safetensors"))
    module = holding(nn.LSTMCell(128, 128), state, "lstm_cell.")
    check(fnrnn.load(file("silero_vad_16k.safetensors")), module)
    check(fnrnn.load(file("silero_vad.jit"), "_model.decoder.rnn"), module)
    with models.quietly():
        scripted = torch.jit.load(file("silero_vad.jit")).state_dict()
    assert_same_tensors(fnrnn.read_tensors(file("silero_vad.jit")), scripted)
    narrowband = holding(nn.LSTMCell(128, 128), scripted, "_model_8k.decoder.rnn.")
    check(fnrnn.load(file("silero_vad.jit"), "_model_8k.decoder.rnn"), narrowband)
    state = {f"{name}_l0": value for name, value in module.state_dict().items()}
    check(fnrnn.load(file("silero_vad_16k_sequence.onnx")), holding(nn.LSTM(128, 128), state, ""))

    assert fnrnn.list_layers(file("silero_vad.onnx")) == []
    with pytest.raises(fnrnn.CheckpointError, match="no recurrent layer"):
        fnrnn.load(file("silero_vad.onnx"))


def isolate_lstms(graph, opsets, outer_nodes=(), outer_tensors=()):
    """Each LSTM node's name, and a model of only that node and what makes its weights."""
    nodes, tensors = [*outer_nodes, *graph.node], [*outer_tensors, *graph.initializer]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from isolate_lstms(attribute.g, opsets, nodes, tensors)
        if node.op_type == "LSTM":
            inputs = ["x", *node.input[1:4], "", "h", "c"]
            kept = [onnx.helper.make_node("LSTM", inputs, ["y", "h_n", "c_n"])]
            kept[0].attribute.extend(node.attribute)
            for other in reversed(nodes):
                if any(name in later.input for later in kept for name in other.output if name):
                    kept.insert(0, other)
            ends = [
                [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in names]
                for names in ("xhc", kept[-1].output)
            ]
            alone = onnx.helper.make_graph(kept, "alone", *ends, tensors)
            yield node.name, onnx.helper.make_model(alone, opset_imports=opsets, ir_version=8)


@pytest.mark.parametrize(
    ("version", "name", "count"),
    [
        ("6.2.0", "silero_vad.onnx", 4),
        ("6.2.0", "silero_vad_16k_op15.onnx", 2),
        ("6.3", "silero_vad_16k_sequence.onnx", 1),
    ],
)
def test_silero_nodes_match_onnx_runtime(version, name, count):
    path = fetch(f"silero-vad=={version}", name)
    model = onnx.load(path)
    isolated = dict(isolate_lstms(model.graph, model.opset_import))
    assert [info.name for info in fnrnn.list_layers(path)] == list(isolated)
    assert len(isolated) == count
    for node, alone in isolated.items():
        layer = fnrnn.load(path, node)
        x, (h, c) = models.draw_inputs(layer)
        y, *state = models.run_onnx(alone.SerializeToString(), x=x, h=h, c=c)
        assert_close(layer(x, (h, c)), (y[:, 0], tuple(state)))


def test_g2p_cells_under_short_names():
    path = fetch("g2p_en==2.1.0", "checkpoint20.npz")
    assert fnrnn.list_layers(path) == [
        fnrnn.LayerInfo(n, "GRUCell", 256, 256) for n in ("enc", "dec")
    ]
    with np.load(path) as arrays:
        state = {
            key.replace("_w_", ".weight_").replace("_b_", ".bias_"): torch.tensor(array)
            for key, array in arrays.items()
        }
    for name in ("enc", "dec"):
        check(fnrnn.load(path, name), holding(nn.GRUCell(256, 256), state, f"{name}."))
