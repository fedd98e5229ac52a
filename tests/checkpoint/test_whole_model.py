import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils import parametrizations, prune

import fnrnn
from fnrnn import CheckpointError
from tests.oracle import assert_close

TOKENS = np.random.default_rng(0).integers(0, 11, (3, 6))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.conv = nn.Conv1d(6, 4, 3, padding=1, groups=2)
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 7, 3, batch_first=True, bidirectional=True)
        self.cells = nn.ModuleList([nn.LSTMCell(14, 5, bias=False)])
        self.head = nn.Sequential(nn.LayerNorm(5), nn.Dropout(), nn.GELU(), nn.Linear(5, 5))
        self.gain = nn.Parameter(torch.ones(3, 5))

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT)).mT
        return self.gain * self.head(self.cells[0](self.rnn(x)[0][:, -1])[0])


class Port(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 6, rngs=rngs)
        self.conv = nnx.Conv(6, 4, 3, padding=1, feature_group_count=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.rnn = fnrnn.GRU(4, 7, 3, batch_first=True, bidirectional=True, rngs=rngs)
        self.cells = nnx.List([fnrnn.LSTMCell(14, 5, bias=False, rngs=rngs)])
        norm, linear = nnx.LayerNorm(5, epsilon=1e-5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)
        self.head = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), fnrnn.GELU(), linear)
        self.gain = nnx.Param(jnp.ones((3, 5)))

    def __call__(self, tokens):
        x = self.norm(self.conv(self.embed(tokens)))
        return self.gain[...] * self.head(self.cells[0](self.rnn(x)[0][:, -1])[0])


@pytest.fixture
def original():
    torch.manual_seed(0)
    model = Original().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.5, 0.5)
    model.norm.running_var.abs_()
    return model


@pytest.fixture
def port():
    return nnx.eval_shape(lambda: Port(nnx.Rngs(0)))


def assert_same_function(port, original):
    port.eval()
    want = original.double()(torch.tensor(TOKENS)).detach().numpy()
    assert_close(nnx.jit(Port.__call__)(port, TOKENS), want)


def test_from_a_state_dict(port, original):
    fnrnn.load_into(port, original.state_dict())
    assert_same_function(port, original)


def test_from_a_training_checkpoint_with_wrappers(port, original, write):
    parametrizations.weight_norm(original.conv)
    prune.l1_unstructured(original.head[3], "weight", 0.5)
    state = {k.replace("rnn.", "gru.module."): v for k, v in original.state_dict().items()}
    value = {"net": {"_orig_mod": state}, "optimizer": {0: torch.ones(2)}, "epoch": 3}
    rename = {"net": "", "net.gru": "rnn", "optimizer": None}
    fnrnn.load_into(nnx.clone(port), value, rename)
    fnrnn.load_into(port, write(value), rename)
    assert_same_function(port, original)


def test_every_problem_is_reported_and_nothing_changes(port, original):
    fnrnn.load_into(port, original.state_dict())
    before = jax.tree.leaves(nnx.state(port))
    state = Original().state_dict()
    del state["rnn.bias_hh_l2"], state["norm.running_var"]
    state["conv.weight"] = state["conv.weight"].mT[:, :1]
    state["gain"] = state["gain"].to(torch.int8)
    state["embed.weight"] = state["embed.weight"].to_sparse()
    with pytest.raises(CheckpointError) as caught:
        fnrnn.load_into(port, state | {"old.weight": torch.ones(1)}, {"old": "extra"})
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "misshapen: conv.weight is (4, 1, 3), expected (4, 3, 3)",
        "missing: norm.running_var",
        "missing: rnn.bias_hh_l2",
        "of the wrong type: gain is int8, expected float32",
        "unreadable: embed.weight must be a dense, unquantised array, but is torch.Tensor",
        "unused: old.weight (as extra.weight)",
    ]
    assert all(a is b for a, b in zip(jax.tree.leaves(nnx.state(port)), before, strict=True))


def test_two_dimensional_convolution_and_a_rename_function():
    original, x = nn.Conv2d(3, 3, (3, 2)).double(), torch.randn(1, 3, 5, 4).double()
    port = nnx.Conv(3, 3, (3, 2), padding="VALID", rngs=nnx.Rngs(0))
    state = original.state_dict(prefix="X") | {"junk": np.ones(1)}
    fnrnn.load_into(port, state, lambda key: key[1:] if key[0] == "X" else None)
    want = original(x).detach().permute(0, 2, 3, 1).numpy()
    assert_close(port(x.permute(0, 2, 3, 1).float().numpy()), want)


def test_tied_variables():
    shared = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    model, weight = nnx.Dict(a=shared, b=shared), np.arange(4.0).reshape(2, 2)
    for scale, keys in enumerate([["b.weight"], ["a.weight", "b.weight"]], 1):
        fnrnn.load_into(model, dict.fromkeys(keys, scale * weight))
        np.testing.assert_array_equal(shared.kernel[...], scale * weight.T)
    with pytest.raises(CheckpointError, match=r"for one variable: a\.weight and b\.weight"):
        fnrnn.load_into(model, {"a.weight": weight, "b.weight": -weight})


def test_buffers_are_optional_and_names_like_wrappers_are_kept():
    ones = {name: nnx.Param(jnp.ones(2)) for name in ("w_g", "w_v", "x_orig", "x_mask")}
    model = nnx.Dict(**ones, steps=nnx.Variable(jnp.zeros((), int)), cache=nnx.Cache(0.0))
    fnrnn.load_into(model, {name: np.full(2, 2.0) for name in ones} | {"steps": np.array(7)})
    assert [model[name][...].sum() for name in ones] == [4] * 4
    assert model["steps"][...] == 7


@pytest.mark.parametrize("abstract", [False, True])
def test_dtype_and_sharding_are_the_models(abstract):
    def create():
        init = nnx.with_partitioning(nnx.initializers.zeros, (None, "model"))
        return nnx.Linear(2, 8, kernel_init=init, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))

    original = nn.Linear(2, 8)
    with jax.set_mesh(jax.make_mesh((1,), ("model",))):
        model = nnx.eval_shape(create) if abstract else create()
        fnrnn.load_into(model, original.state_dict())
    assert model.kernel[...].sharding.spec == jax.P(None, "model")
    want = original.weight.detach().numpy().T.astype(jnp.bfloat16)
    np.testing.assert_array_equal(model.kernel[...], want, strict=True)


def test_wrong_arguments(port, original):
    with pytest.raises(TypeError, match=r"model must be an nnx\.Module"):
        fnrnn.load_into(original, {})
    with pytest.raises(TypeError, match="state_dict"):
        fnrnn.load_into(port, original)
    for rename in ("rnn", lambda key: 3, {"rnn": 3}):
        with pytest.raises(TypeError, match="rename must"):
            fnrnn.load_into(port, original.state_dict(), rename)


def test_an_integer_past_32_bits_is_kept_or_refused():
    def load():
        model = nnx.Dict(seen=nnx.Variable(jnp.zeros((), int)))
        fnrnn.load_into(model, {"seen": torch.tensor(2**33 + 5)})
        return model["seen"][...]

    with pytest.raises(CheckpointError, match=r"seen holds 8589934597, .* jax_enable_x64"):
        load()
    with jax.enable_x64():
        assert load() == 2**33 + 5
