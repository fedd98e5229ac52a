"""Checkpoints that other projects publish, against PyTorch and ONNX Runtime."""

import io
import json
import pickle

import h5py
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from torch import nn

import fnrnn
from examples.published import fetch
from tests.checkpoint import models
from tests.checkpoint.keras_models import keras, quiet_keras
from tests.checkpoint.models import assert_same_layer, assert_same_numbers, assert_same_tensors
from tests.checkpoint.onnx_models import declare
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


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
    check(fnrnn.load(file("silero_vad.onnx"), "16k/decoder.rnn"), module)
    check(fnrnn.load(file("silero_vad.onnx"), "8k/decoder.rnn"), narrowband)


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


@pytest.mark.xdist_group("keras")
@pytest.mark.parametrize(
    ("name", "gates"), [("census2010_ln", "sigmoid"), ("nc_voter_name_race", "hard_sigmoid")]
)
def test_ethnicolr_matches_keras(name, gates):
    path = fetch("ethnicolr==0.9.6", f"{name}_lstm.h5")
    with h5py.File(path) as file:
        layers = json.loads(file.attrs["model_config"])["config"]["layers"]
        (config,) = (layer["config"] for layer in layers if layer["class_name"] == "LSTM")
        group = file["model_weights"][config["name"]]
        weights = [group[key][()] for key in group.attrs["weight_names"]]
    assert config["recurrent_activation"] == gates
    gates = gates if gates == "sigmoid" else lambda x: (0.2 * x + 0.5).clip(0, 1)
    x = np.random.default_rng(0).standard_normal((3, 6, len(weights[0])), np.float32) / 10
    with quiet_keras():
        theirs = keras.layers.LSTM(config["units"], "tanh", gates, return_sequences=True)
        theirs.build(x.shape)
        theirs.set_weights(weights)
        want = np.asarray(theirs(x))
    assert_close(fnrnn.load(path)(x)[0], want)


def test_ddddocr_quantised_lstm():
    path = fetch("ddddocr==1.6.1", "common_old.onnx")
    with pytest.warns(UserWarning, match="quantised"):
        layer = fnrnn.load(path, batch_first=False)
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM")
    node.input[0], node.input[5], node.input[6] = "X", "", ""
    node.output[0] = "Y"
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    graph = onnx.helper.make_graph([node], "alone", [declare("X")], [declare("Y")], tensors)
    alone = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)
    # ONNX Runtime rounds these inputs exactly, and the first step has no state to round.
    x = np.random.default_rng(0).integers(0, 2, (1, 3, 512)).astype("f") / 4
    x[..., ::2] = 0  # Without VNNI, the sum of two neighbours' products can saturate.
    (y,) = models.run_onnx(alone.SerializeToString(), X=x)
    assert_close(layer(x)[0], y.swapaxes(1, 2).reshape(1, 3, -1))


class Arrays(pickle.Unpickler):
    def find_class(self, module, name):
        assert name in ("_reconstruct", "ndarray", "dtype", "OrderedDict", "encode")
        return super().find_class(module, name)


def test_g2pm_plain_pickle():
    path = fetch("g2pM==0.1.2.5", "np_ckpt.pkl")
    with models.quietly():
        arrays = Arrays(io.BytesIO(path.read_bytes())).load()
    state = {name: torch.tensor(array) for name, array in arrays.items()}
    check(
        fnrnn.load(path, batch_first=False),
        holding(nn.LSTM(64, 32, bidirectional=True), state, "lstm."),
    )


def test_files_that_get_a_reason():
    path = fetch("nakdimon==0.2.1", "Nakdimon.onnx")
    with pytest.warns(UserWarning, match="4 Loop or Scan nodes"):
        assert fnrnn.list_layers(path) == []
    with pytest.raises(fnrnn.CheckpointError, match="tf2onnx"):
        fnrnn.load(path)
    with pytest.raises(fnrnn.CheckpointError, match="a Core ML model"):
        fnrnn.load(fetch("kraken==7.1.1", "blla.mlmodel"))
