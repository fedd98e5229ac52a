"""ONNX's nodes that PyTorch's layers cannot express, and layers that exporters write otherwise."""

import io

import jax
import numpy as np
import onnx
import pytest
import torch
from flax import nnx
from onnx import helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_layer, make, quietly, run_onnx
from tests.checkpoint.onnx_models import declare, draw_weights, exported, model_of, recurrent
from tests.oracle import assert_close

RNG = np.random.default_rng(0)
X = 2 * RNG.standard_normal((6, 4, 11), np.float32)
BOTH, PEEPHOLES = {"direction": "bidirectional"}, {"inputs": [*"XWRBLHC", "P"]}
VARIANTS = {
    "resets_first": ("GRU", BOTH),
    "peepholes": ("LSTM", BOTH | PEEPHOLES),
    "reverse": ("LSTM", {"direction": "reverse"}),
    "coupled": ("LSTM", {"input_forget": 1}),
    "clipped_lstm": ("LSTM", {"clip": 0.4} | PEEPHOLES),
    "clipped_gru": ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
    "clipped_rnn": ("RNN", {"clip": 0.4}),
    "defaults": ("LSTM", {"activations": ["HardSigmoid", "Elu", "LeakyRelu"]}),
    "parameters": (
        "LSTM",
        BOTH
        | {
            "activations": ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Affine", "Elu"],
            "activation_alpha": [0.3, 0.7, 0.2, 0.9],
            "activation_beta": [0.4, 1.5, 0.1],
        },
    ),
    "threshold": (
        "GRU",
        {"activations": ["Sigmoid", "ThresholdedRelu"], "activation_alpha": [0.2]},
    ),
    "by_direction": (
        "RNN",
        BOTH | {"activations": ["Softplus", "LeakyRelu"], "activation_alpha": [0.3]},
    ),
}


def variant(name):
    """A model whose lengths and initial states are inputs, and values for those."""
    op, attributes = VARIANTS[name]
    directions, parts = 1 + ("bidirectional" in attributes.values()), "HC"[: 1 + (op == "LSTM")]
    node = recurrent(op, **({"inputs": "XWRBL" + parts} | attributes))
    node.output.extend(f"{part}_n" for part in parts)
    peepholes = RNG.uniform(-1, 1, (directions, 39)).astype("f")
    model = model_of([node], draw_weights(op, directions) | {"P": peepholes})
    lengths = helper.make_tensor_value_info("L", onnx.TensorProto.INT32, None)
    model.graph.input.extend([lengths, *map(declare, parts)])
    model.graph.output.extend(map(declare, node.output[1:]))
    inputs = {part: RNG.standard_normal((directions, 4, 13), np.float32) for part in parts}
    return model.SerializeToString(), inputs


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_runs_in_the_kernel_and_matches_onnx_runtime(name):
    (data, state), lengths = variant(name), np.int32([6, 1, 4, 3])
    layer = fnrnn.load(io.BytesIO(data), implementation="native")
    assert type(layer) is fnrnn.Recurrent
    y, *final = run_onnx(data, X=X, L=lengths, **state)
    output, ours = layer(X, tuple(state.values()) if "C" in state else state["H"], lengths=lengths)
    assert_close([output, *jax.tree.leaves(ours)], [y.swapaxes(1, 2).reshape(6, 4, -1), *final])


def test_a_variant_is_saved_whole_or_refused(tmp_path):
    layer = fnrnn.load(io.BytesIO(variant("peepholes")[0]), batch_first=True)
    fnrnn.save(nnx.Dict(rnn=layer), tmp_path / "model.safetensors")
    fnrnn.save(layer, tmp_path / "layer.safetensors")
    for again in (fnrnn.load(tmp_path / f"{name}.safetensors") for name in ("model", "layer")):
        assert jax.tree.all(jax.tree.map(np.array_equal, again, layer))
    for suffix in ("pt", "onnx"):
        with pytest.raises(ValueError, match="an LSTM with peepholes"):
            fnrnn.save(layer, tmp_path / f"layer.{suffix}")
    with pytest.raises(ValueError, match="an LSTM with peepholes"):
        fnrnn.to_torch(layer)
    with pytest.raises(CheckpointError, match="takes no cell_clip"):
        fnrnn.load(tmp_path / "layer.safetensors", cell_clip=1)
    with pytest.raises(fnrnn.ShapeError, match="11 features"):
        layer(X[..., :3])


@pytest.mark.parametrize(("per_channel", "kind"), [(False, "QUInt8"), (True, "QInt8")])
def test_quantised_lstm(per_channel, kind, tmp_path):
    module, x = nn.LSTM(11, 13, bidirectional=True), torch.tensor(X)
    with quietly():
        torch.onnx.export(module, (x,), tmp_path / "float", dynamo=False, input_names=["X"])
        options = {"per_channel": per_channel, "weight_type": QuantType[kind]}
        quantize_dynamic(tmp_path / "float", tmp_path / "small", **options)
    with pytest.warns(UserWarning, match="quantised weights, which are loaded as floats"):
        layer = fnrnn.load(tmp_path / "small")
    for name, weight in module.state_dict().items():  # To half a step of 8 bits.
        assert np.abs(layer.state_dict()[name] - weight.numpy()).max() <= 13**-0.5 / 250


def test_dequantised_weights():
    weights = draw_weights("RNN")
    constants = {"Q": np.int8(100 * weights.pop("W")), "S": np.linspace(0.001, 0.01, 13, dtype="f")}
    constants["Z"] = np.arange(13, dtype=np.int8)
    nodes = [helper.make_node("DequantizeLinear", list("QSZ"), ["W"]), recurrent("RNN")]
    data = model_of(nodes, weights | constants).SerializeToString()
    with pytest.warns(UserWarning, match="quantised"):
        assert_close(fnrnn.load(io.BytesIO(data))(X)[0], run_onnx(data, X=X)[0][:, 0])


def test_constant_lengths_are_an_argument_of_the_call():
    model = model_of([recurrent("RNN", "XWRBL")], draw_weights("RNN") | {"L": np.int32([3, 2])})
    with pytest.warns(UserWarning, match=r"constant sequence_lens.*\['L'\].*as lengths="):
        fnrnn.load(io.BytesIO(model.SerializeToString()))


@pytest.mark.parametrize("name", ["rnn_relu", "gru", "lstm"])
def test_our_stack_comes_back_whole(name, tmp_path):
    module = make(name)
    module.dropout = 0.0
    fnrnn.save(fnrnn.from_torch(module), tmp_path / "stack.onnx")
    assert [info.name for info in fnrnn.list_layers(tmp_path / "stack.onnx")] == ["l0", "l1", "l2"]
    assert_same_layer(fnrnn.load(tmp_path / "stack.onnx"), module)


@pytest.mark.xdist_group("dynamo")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("kind", "both"), [(nn.GRU, False), (nn.LSTM, True)])
def test_pytorchs_stack_comes_back_whole(kind, both, dynamo):
    module = kind(11, 13, 3, bidirectional=both)
    assert_same_layer(fnrnn.load(exported(module, torch.tensor(X), dynamo=dynamo)), module)


@pytest.mark.parametrize("between", [torch.relu, lambda y: y.transpose(0, 1), lambda y: 2 * y])
def test_layers_with_something_between_are_no_stack(between):
    class Two(nn.ModuleList):
        def forward(self, x):
            return self[1](between(self[0](x)[0]))

    file = exported(Two([nn.GRU(11, 11), nn.GRU(11, 11)]), torch.tensor(X[:4]), dynamo=False)
    with pytest.raises(CheckpointError, match="2 layers, so give the name"):
        fnrnn.load(file)


@pytest.mark.xdist_group("dynamo")
@pytest.mark.parametrize("dynamo", [False, True])
def test_exported_cell(dynamo):
    cell = nn.GRUCell(11, 13)
    file = exported(cell, torch.tensor(X[0]), torch.ones(4, 13), dynamo=dynamo)
    assert_same_layer(fnrnn.load(file), cell)


@pytest.mark.xdist_group("dynamo")
def test_unrolled_rnn_is_named():
    file = exported(nn.RNN(11, 13), torch.tensor(X[:3]), torch.ones(1, 4, 13))
    with pytest.raises(CheckpointError, match="unrolled into MatMul nodes"):
        fnrnn.load(file)
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        assert fnrnn.list_layers(file) == []
    assert "unrolled into MatMul nodes" in str(caught[-1].message)


def test_one_unrolled_step_is_named():
    steps = ["a = MatMul(X, W)", "b = MatMul(H, R)", "c = Add(a, b)", "Y = Tanh(c)"]
    weights = {"W": np.ones((11, 13), "f"), "R": np.ones((13, 13), "f")}
    model = model_of(list(map(onnx.parser.parse_node, steps)), weights)
    with pytest.raises(
        CheckpointError, match=r"ONNX model.*one step of a cell.*Load the state dict"
    ):
        fnrnn.load(io.BytesIO(model.SerializeToString()))
