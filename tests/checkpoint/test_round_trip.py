"""Whole models go to JAX and come back."""

import io
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.torch
import torch
from flax import nnx
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_tensors
from tests.checkpoint.ports import PORTS, ported, randomised
from tests.oracle import assert_close

RNGS = nnx.Rngs(0)


def in_torch(model, *inputs):
    tensors = [torch.tensor(x.astype(float) if x.dtype.kind == "f" else x) for x in inputs]
    result = model.double().eval()(*tensors)
    return jax.tree.leaves(result)[0].detach().numpy()


@pytest.mark.parametrize("name", PORTS)
def test_fine_tuned_model_goes_back(name, tmp_path):
    original, port, x = ported(name)
    make, _, _, rename = PORTS[name]
    report = fnrnn.check_parity(original, x, against=port, rename=rename)
    assert {row.status for row in report.rows} == {"ok"}
    assert report.warnings == ()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    before, optimizer = (
        fnrnn.state_dict(port, rename),
        nnx.Optimizer(port, optax.adam(0.03), wrt=nnx.Param),
    )
    for _ in range(3):
        step(port, optimizer)
    state = fnrnn.state_dict(port, rename)
    assert all((state[key] != before[key]).any() for key, _ in original.named_parameters())
    fnrnn.save(port, tmp_path / "model.pth", rename)
    fnrnn.save(port, tmp_path / "model.safetensors", rename=rename)
    port.eval()
    y = nnx.jit(type(port).__call__)(port, x)
    for tensors in (
        {key: torch.from_numpy(array) for key, array in state.items()},
        torch.load(tmp_path / "model.pth"),
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
    ):
        assert tensors.keys() == original.state_dict().keys()
        (back := make()).load_state_dict(tensors, strict=True)
        assert_close(y, in_torch(back, x))


def attention(**options):
    return nnx.MultiHeadAttention(2, 6, decode=False, rngs=RNGS, **options)


def transposed(flag):
    return nnx.ConvTranspose(
        3, 3, (3, 3), (2, 1), padding="VALID", transpose_kernel=flag, rngs=RNGS
    )


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("rename", [None, {"weight": "kernel"}])
def test_transposed_convolution_whose_sizes_are_all_equal(flag, rename):
    original, port = randomised(nn.ConvTranspose2d(3, 3, 3, (2, 1))), transposed(flag)
    fnrnn.load_into(port, original.state_dict(), rename)
    state = fnrnn.state_dict(port, rename)
    assert_same_tensors({key: state[key] for key in ("weight", "bias")}, original.state_dict())
    x = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    assert_close(port(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2), in_torch(original, x))


@pytest.mark.parametrize("rename", [None, {"weight": "kernel"}])
def test_square_linear_general(rename):
    original, port = randomised(nn.Linear(3, 3)), nnx.LinearGeneral(3, 3, rngs=RNGS)
    fnrnn.load_into(port, original.state_dict(), rename)
    assert_close(port(x := np.eye(3, dtype="f")), in_torch(original, x))


@pytest.mark.parametrize(("key", "rename"), [("kernel", None), ("W", {"W": "kernel"})])
def test_keys_without_pytorchs_name_keep_flaxs_layout(key, rename):
    port, kernel = transposed(False), np.arange(81, dtype="f").reshape(3, 3, 3, 3)
    fnrnn.load_into(port, {key: kernel, "bias": np.ones(3)}, rename)
    np.testing.assert_array_equal(port.kernel[...], kernel)
    if rename:
        np.testing.assert_array_equal(fnrnn.state_dict(port, rename)["W"], kernel)


def test_attention_to_another_width_and_with_no_bias():
    original = randomised(nn.MultiheadAttention(6, 2, bias=False, kdim=5, vdim=5, batch_first=True))
    port, rng = attention(in_kv_features=5, use_bias=False), np.random.default_rng(0)
    fnrnn.load_into(port, original.state_dict())
    assert fnrnn.state_dict(port).keys() == original.state_dict().keys()
    x, memory = (rng.standard_normal(shape, np.float32) for shape in [(2, 3, 6), (2, 4, 5)])
    assert_close(port(x, memory), in_torch(original, x, memory, memory))


def test_attention_from_separate_linear_layers():
    rename = {"q": "query", "k": "key", "v": "value", "o": "out"}
    state = randomised(nn.ModuleDict({name: nn.Linear(6, 6) for name in rename})).state_dict()
    fnrnn.load_into(port := attention(), state, rename)
    assert_close(
        port.key(np.eye(6, dtype="f")).reshape(6, 6), state["k.weight"].T + state["k.bias"]
    )
    back = fnrnn.state_dict(port, rename)
    assert back.keys() == state.keys()
    assert_same_tensors({key: back[key] for key in state}, state)


def test_layer_with_no_rule_is_named():
    model = nnx.Dict(cell=nnx.GRUCell(3, 3, rngs=RNGS))
    with pytest.raises(CheckpointError, match=r"no rule: cell is an nnx\.GRUCell"):
        fnrnn.load_into(model, nn.GRUCell(3, 3).state_dict(prefix="cell."))
    with pytest.raises(ValueError, match=r"cell is an nnx\.GRUCell"):
        fnrnn.state_dict(model)
    square, oblong = (nnx.Einsum("bi,oi->bo", (n, 3), rngs=RNGS) for n in (3, 2))
    with pytest.raises(
        CheckpointError, match=r"more than one way, and the model is an nnx\.Einsum"
    ):
        fnrnn.load_into(square, {"weight": np.ones((3, 3))}, {"weight": "kernel"})
    fnrnn.load_into(oblong, {"weight": np.ones((2, 3))}, {"weight": "kernel"})
    assert fnrnn.state_dict(oblong, {"weight": "kernel"})["weight"].sum() == 6


@pytest.fixture(params=["live", "torch.save", "save_model"])
def tied(request, tmp_path):
    """A checkpoint in which `b.weight` is `a.weight`."""
    model = randomised(nn.ModuleDict({"a": nn.Embedding(5, 3), "b": nn.Linear(3, 5, bias=False)}))
    model.b.weight = model.a.weight
    if request.param == "torch.save":
        torch.save(model.state_dict(), tmp_path / "tied")
    elif request.param == "save_model":
        safetensors.torch.save_model(model, tmp_path / "tied")
    source = model.state_dict() if request.param == "live" else tmp_path / "tied"
    return source, model.a.weight.detach().numpy()


@pytest.mark.parametrize("name", ["a", "b"])
def test_one_name_of_a_tie_is_enough(tied, name):
    fnrnn.load_into(model := nnx.Dict({name: nnx.Embed(5, 3, rngs=RNGS)}), tied[0])
    np.testing.assert_array_equal(model[name].embedding[...], tied[1])


def test_a_tie_that_the_model_lacks_is_a_warning(tied):
    model = nnx.Dict(a=nnx.Embed(5, 3, rngs=RNGS), b=nnx.Linear(3, 5, use_bias=False, rngs=RNGS))
    with pytest.warns(UserWarning, match=r"ties a\.weight and b\.weight"):
        fnrnn.load_into(model, tied[0])
    np.testing.assert_array_equal(model["b"].kernel[...], tied[1].T)


def test_the_error_suggests_a_rename_that_works(write):
    original, port, _ = ported("crnn")
    state = original.state_dict(prefix="model.") | {"loss.weight": torch.ones(2)}
    path = write({"state_dict": state, "optimizer_states": [{"step": torch.ones(())}]})
    rename = {"state_dict.model": "", "state_dict": None, "optimizer_states": None}
    with pytest.raises(CheckpointError) as caught:
        fnrnn.load_into(port, path)
    assert f"rename={rename}" in str(caught.value)
    fnrnn.load_into(port, path, rename)


def test_names_in_errors_stay_text():
    with pytest.raises(CheckpointError, match=r"unused: a\\x1b\[31m\\nb$"):
        fnrnn.load_into(nnx.Dict(), {"a\x1b[31m\nb": np.ones(1)})


@pytest.mark.parametrize(
    ("rename", "error", "message"),
    [
        (str.lower, TypeError, "a function cannot be inverted"),
        ({"x": "a", "y": "a"}, ValueError, "both 'x' and 'y' to 'a'"),
        ({"b": "a"}, ValueError, "the model's 'b.weight' would be 'b.weight'"),
    ],
)
def test_rename_that_cannot_be_inverted(rename, error, message):
    model = nnx.Dict(a=nnx.Linear(2, 2, rngs=RNGS), b=nnx.Linear(2, 2, rngs=RNGS))
    with pytest.raises(error, match=message):
        fnrnn.state_dict(model, rename)


def test_what_a_state_dict_holds():
    model = nnx.Dict(
        fc=nnx.Linear(2, 3, use_bias=False, rngs=RNGS),
        drop=nnx.Dropout(0.5, rngs=RNGS),
        seen=nnx.Variable(jnp.int32(7)),
        cache=nnx.Cache(jnp.ones(2)),
    )
    state = fnrnn.state_dict(model, {"net": "", "net.head": "fc", "extra": None})
    assert {key: a.shape for key, a in state.items()} == {"net.head.weight": (3, 2), "net.seen": ()}
    with pytest.raises(ValueError, match="only a shape for weight"):
        fnrnn.state_dict(nnx.eval_shape(lambda: nnx.Embed(2, 3, rngs=nnx.Rngs(0))))


def test_a_saved_model_keeps_its_layers_configuration(tmp_path):
    _, port, _ = ported("tagger")
    fnrnn.save(port, file := io.BytesIO(), {"encoder.lstm": "rnn"})
    layer = fnrnn.load(file, "encoder.lstm")
    assert (layer.batch_first, layer.dropout, layer.num_layers) == (True, 0.25, 3)
    for model, version in [(port, "2"), (layer, "1")]:
        fnrnn.save(model, path := tmp_path / "file.safetensors")
        with safetensors.safe_open(path, "np") as opened:
            assert opened.metadata()["fnrnn.format_version"] == version
    with pytest.raises(ValueError, match=r"An \.onnx file holds one"):
        fnrnn.save(port, tmp_path / "model.onnx")


def test_format_version_2_still_opens():
    path = Path(__file__).parent / "formats" / "version_2.safetensors"
    recorded = json.loads(path.with_suffix(".json").read_text())
    for name, kind in [("gru", fnrnn.GRU), ("variant", fnrnn.Recurrent)]:
        layer = fnrnn.load(path, name)
        assert type(layer) is kind
        assert_close(layer(np.float32(recorded["x"]))[0], np.array(recorded[name]))
