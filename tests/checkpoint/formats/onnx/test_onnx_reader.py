import jax
import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_layer, run_onnx, to_bytes
from tests.checkpoint.onnx_models import OPSETS, draw_weights, model_of, recurrent
from tests.oracle import assert_close

X = np.random.default_rng(0).standard_normal((6, 4, 11), np.float32)


def assert_matches_runtime(path):
    (y,) = run_onnx(path, X=X)
    assert_close(fnrnn.load(path)(X)[0], y.transpose(0, 2, 1, 3).reshape(6, 4, -1))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["Relu", "Relu"], "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh"]}),
        ("LSTM", {"inputs": "XWR"}),
    ],
)
def test_node_matches_onnx_runtime(op, attributes, write):
    weights = draw_weights(op, 2 if "direction" in attributes else 1)
    assert_matches_runtime(
        write(model_of([recurrent(op, **attributes)], weights).SerializeToString())
    )


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_pytorchs_export_has_a_node_for_each_layer(kind, opset, fold, write):
    module = kind(11, 13, 3, bidirectional=True)
    options = {"dynamo": False, "do_constant_folding": fold, "opset_version": opset}
    path = write(to_bytes(torch.onnx.export, module, (torch.tensor(X),), **options))
    infos = fnrnn.list_layers(path)
    assert [info.input_size for info in infos] == [11, 26, 26]
    for index, info in enumerate(infos):
        part = kind(info.input_size, 13, bidirectional=True)
        own = [(k, v) for k, v in module.state_dict().items() if f"_l{index}" in k]
        part.load_state_dict({k.replace(f"_l{index}", "_l0"): v for k, v in own})
        assert_same_layer(fnrnn.load(path, info.name), part)


def test_weights_behind_constant_expressions(write):
    text = """
        half = Cast<to = 10>(W0)
        wide = CastLike(half, R0)
        norm = ReduceL2(wide, last)
        unit = Div(wide, norm)
        scale = Constant<value_float = 0.5>()
        W = Mul(unit, scale)
        a, b = Split<axis = 1>(R0, sizes)
        joined = Concat<axis = 1>(b, a)
        flipped = Slice(joined, last, before, last, last)
        turned = Transpose<perm = [0, 2, 1]>(flipped)
        shape = Shape(R0)
        reshaped = Reshape(turned, shape)
        R = Gather<axis = 1>(reshaped, order)
        ones = ConstantOfShape<value = float[1] {0.25}>(width)
        flat = Squeeze(B0)
        moved = Sub(flat, ones)
        B = Expand(moved, kept)
        Y = LSTM<hidden_size = 13>(X, W, R, B)
    """
    constants = {f"{name}0": value for name, value in draw_weights("LSTM").items()}
    constants |= {"last": [-1], "before": [-99], "sizes": [20, 32], "width": [104], "kept": [1, 1]}
    constants["order"] = np.random.default_rng(2).permutation(52)
    nodes = [onnx.parser.parse_node(line) for line in text.strip().splitlines()]
    assert_matches_runtime(write(model_of(nodes, constants).SerializeToString()))


def test_node_in_a_function(write):
    node = recurrent("GRU", "xwrb")
    node.attribute.add(name="linear_before_reset", ref_attr_name="linear", type=2)
    function = helper.make_function("local", "Gated", "xwrb", ["Y"], [node], OPSETS, ["linear"])
    call = helper.make_node("Gated", list("XWRB"), ["Y"], domain="local", linear=1)
    assert_matches_runtime(
        write(model_of([call], draw_weights("GRU"), [function]).SerializeToString())
    )


def test_sibling_subgraphs_keep_their_own_names(write):
    weights = draw_weights("RNN")
    branches = {
        name: model_of([recurrent("RNN", name="rnn")], {"W": weights["W"] * scale}).graph
        for name, scale in [("else_branch", 1), ("then_branch", 2)]
    }
    model = model_of([helper.make_node("If", ["X"], ["Y"], **branches)], weights | {"W": [0]})
    path = write(model.SerializeToString())
    for info, scale in zip(fnrnn.list_layers(path), (1, 2), strict=True):
        found = fnrnn.load(path, info.name).weight_ih_l0[...]
        np.testing.assert_array_equal(found, weights["W"][0] * scale)
    assert len(fnrnn.read_tensors(path)) == 5


def test_layout_and_half_types(write):
    weights = {k: v.astype(jax.numpy.bfloat16) for k, v in draw_weights("RNN").items()}
    layer = fnrnn.load(write(model_of([recurrent("RNN", layout=1)], weights).SerializeToString()))
    assert layer.batch_first
    np.testing.assert_array_equal(layer.weight_hh_l0[...], weights["R"][0], strict=True)


def test_tensors_in_every_encoding(write):
    values = np.arange(600.0).reshape(20, 30)
    model = model_of([], {"raw": values})
    for name in ("FLOAT", "DOUBLE", "FLOAT16", "INT64"):
        code = onnx.TensorProto.DataType.Value(name)
        model.graph.initializer.append(
            helper.make_tensor(name, code, values.shape, values.ravel().astype(int).tolist())
        )
    found = fnrnn.read_tensors(write(model.SerializeToString()))
    assert [array.dtype.str[1:] for array in found.values()] == ["f8", "f4", "f8", "f2", "i8"]
    for array in found.values():
        np.testing.assert_array_equal(array, values)


def test_external_data(tmp_path):
    path = tmp_path / "model"
    model = model_of([recurrent("LSTM")], draw_weights("LSTM"))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    assert_matches_runtime(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(CheckpointError, match=r"external file 'weights\.bin'"):
        fnrnn.load(path)
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../some.bin"))
    with pytest.raises(CheckpointError, match="outside the model's folder"):
        fnrnn.load(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([recurrent("RNN", "XXR")], "the model's input 'X'"),
        ([helper.make_node("Erf", ["W"], ["V"]), recurrent("RNN", "XVR")], "the operator 'Erf'"),
        ([recurrent("AttnLSTM", domain="com.microsoft")], "AttnLSTM"),
        ([recurrent("RNN", activations=["Swish"])], "unknown activation 'swish'"),
        ([recurrent("RNN", activations=["ScaledTanh"])], "no alpha or no beta"),
        ([recurrent("GRU")], r"W has shape \(1, 13, 11\), not \(1, 39, 11\)"),
    ],
)
def test_weights_that_cannot_be_had(nodes, message, write):
    with pytest.raises(CheckpointError, match=message):
        fnrnn.load(write(model_of(nodes, draw_weights("RNN")).SerializeToString()))
