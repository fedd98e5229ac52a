"""What a model or a file holds is saved, loaded or reported."""

import dataclasses
import io
import zipfile

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_layer, make, quietly, to_bytes
from tests.checkpoint.onnx_models import exported
from tests.oracle import assert_close

X = np.random.default_rng(0).standard_normal((6, 4, 3), np.float32)
each_suffix = pytest.mark.parametrize("suffix", [".safetensors", ".pt"])


class Headed(fnrnn.GRU):
    def __init__(self, rngs):
        super().__init__(3, 5, rngs=rngs)
        self.gain = nnx.Param(rngs.normal((1, 1, 5)))
        self.head = nnx.Linear(5, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.gain * super().__call__(x)[0])


class Doubled(fnrnn.GRU):
    def __call__(self, x):
        return super().__call__(2 * x)


@each_suffix
def test_a_subclass_is_saved_whole(suffix, tmp_path):
    layer, other, path = Headed(nnx.Rngs(0)), Headed(nnx.Rngs(1)), tmp_path / f"layer{suffix}"
    fnrnn.save(layer, path)
    fnrnn.load_into(other, path)
    assert_close(other(X), layer(X))
    with pytest.raises(CheckpointError, match=r"also holds 'gain', 'head\.bias', 'head\.weight'"):
        fnrnn.load(path)
    assert_close(fnrnn.load(path, strict=False)(X), fnrnn.GRU.__call__(layer, X))


def test_a_subclass_keeps_its_arrays_in_its_own_state_dict():
    layer, other = Headed(nnx.Rngs(0)), Headed(nnx.Rngs(1))
    other.load_state_dict(layer.state_dict())
    assert_close(other(X), layer(X))
    with pytest.raises(fnrnn.ShapeError, match="gain is missing"):
        other.load_state_dict(nn.GRU(3, 5).state_dict())


@pytest.mark.parametrize(
    ("layer", "lost"),
    [(Headed(nnx.Rngs(0)), "the arrays gain"), (Doubled(3, 5, rngs=nnx.Rngs(0)), "own __call__")],
)
def test_a_subclass_does_not_pass_for_its_base(layer, lost, tmp_path):
    with pytest.raises(ValueError, match=lost):
        fnrnn.to_torch(layer)
    with pytest.raises(ValueError, match=lost):
        fnrnn.save(layer, tmp_path / "layer.onnx")
    fnrnn.save(layer, tmp_path / "layer.safetensors")
    with pytest.raises(CheckpointError, match="strict=False"):
        fnrnn.load(tmp_path / "layer.safetensors")


@flax.struct.dataclass
class Struct:
    first: object
    second: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


CONTAINERS = {
    "struct": Struct,
    "dataclass": Frozen,
    "FrozenDict": lambda a, b: flax.core.FrozenDict(first=a, second={"deeper": b}),
    "tuple": lambda a, b: (a, (b, "a label")),
    "dict": lambda a, b: {"first": a, "second": [b]},
    "List": lambda a, b: nnx.List([a, b]),
    "a variable of arrays": lambda a, b: nnx.Param({"first": a[...], "second": b}),
}


def holding(container, seed):
    rngs = nnx.Rngs(seed)
    return nnx.Dict(held=nnx.data(container(nnx.Param(rngs.normal((2,))), rngs.normal((3,)))))


def arrays_of(model):
    return jax.tree.leaves(nnx.state(model))


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_whatever_nnx_state_finds_is_saved_loaded_and_missed(container):
    model, other = holding(container, 0), holding(container, 1)
    fnrnn.save(model, file := io.BytesIO())
    param, array = fnrnn.read_tensors(file).items()
    fnrnn.load_into(other, file)
    assert len(arrays_of(model)) == 2
    assert_close(arrays_of(other), arrays_of(model), 0)
    with pytest.raises(CheckpointError, match=f"missing: {param[0]}"):
        fnrnn.load_into(other, dict([array]))
    if not isinstance(model["held"], nnx.Param):
        with pytest.warns(UserWarning, match=f"nothing for {array[0]}"):
            fnrnn.load_into(other, dict([param]))


def test_an_array_of_a_subclass_of_flaxs_layer_is_saved():
    class Masked(nnx.Conv):
        def __init__(self):
            super().__init__(2, 2, 3, mask=jnp.ones((3, 2, 2)), rngs=nnx.Rngs(0))
            self.offset = jnp.ones(2)

    assert fnrnn.state_dict(Masked()).keys() == {"weight", "bias", "offset"}


def test_two_arrays_with_one_name_are_refused():
    model = nnx.Dict(held=nnx.data({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}}))
    with pytest.raises(ValueError, match=r"both named 'held\.a\.b'"):
        fnrnn.state_dict(model)


def rnn(**settings):
    return fnrnn.RNN(3, 5, 2, **settings, rngs=nnx.Rngs(0))


def lstm(**settings):
    return fnrnn.LSTM(3, 5, **settings, rngs=nnx.Rngs(0))


def recurrent(**settings):
    return fnrnn.Recurrent(fnrnn.GRUCell(3, 5, rngs=nnx.Rngs(0)), **settings)


@each_suffix
@pytest.mark.parametrize(
    ("build", "key", "stored", "own"),
    [
        (rnn, "nonlinearity", "relu", "tanh"),
        (rnn, "batch_first", True, False),
        (lstm, "cell_clip", 2.0, None),
        (lstm, "cell_clip", None, 2.0),
        (recurrent, "reverse", True, False),
        (recurrent, "keep_order", True, False),
    ],
)
def test_another_setting_is_refused(suffix, build, key, stored, own, tmp_path):
    path, model = tmp_path / f"model{suffix}", nnx.Dict(ours=build(**{key: own}))
    fnrnn.save(nnx.Dict(theirs=build(**{key: stored})), path)
    message = f"theirs has {key}={stored!r} in the file, but {key}={own!r} in the model"
    for source in [path, *([torch.load(path)] if suffix == ".pt" else [])]:
        with pytest.raises(CheckpointError, match=message):
            fnrnn.load_into(model, source, {"theirs": "ours"})
    fnrnn.load_into(model, fnrnn.read_tensors(path), {"theirs": "ours"})


def test_a_single_layers_setting_and_a_pickled_modules_are_checked_too(write):
    fnrnn.save(rnn(nonlinearity="relu"), file := io.BytesIO())
    for source in file, write(nn.RNN(3, 5, 2, "relu")):
        with pytest.raises(CheckpointError, match="the layer has nonlinearity='relu' in the file"):
            fnrnn.load_into(rnn(), source)


def test_settings_that_compute_the_same_may_differ():
    for stored, own in (rnn(dropout=0.5), rnn()), (lstm(cell_clip=2), lstm(cell_clip=(-2.0, 2.0))):
        own.weight_hh_l0[...] *= 0
        fnrnn.save(stored, file := io.BytesIO())
        fnrnn.load_into(own, file)
        assert_close(own(X), stored.eval()(X))


class NormedCell(nn.GRUCell):
    def __init__(self):
        super().__init__(3, 5)
        self.norm = nn.LayerNorm(5)

    def forward(self, x, h):
        return self.norm(super().forward(x, h))


@pytest.mark.parametrize("prefix", ["", "decoder.cell."])
def test_a_cell_with_a_norm_is_no_plain_cell(prefix, write):
    module = NormedCell()
    state = module.state_dict(prefix=prefix) | ({"head.weight": torch.ones(2)} if prefix else {})
    for path in write(state), write(safetensors.torch.save(state), "other"):
        with pytest.raises(
            CheckpointError, match=r"'\S*norm\.\w+', '\S*norm\.\w+'\. .*strict=False"
        ):
            fnrnn.load(path)
        plain = fnrnn.load(path, strict=False)
        np.testing.assert_array_equal(plain.weight_hh[...], module.weight_hh.detach())


def test_nor_is_its_export():
    file = exported(NormedCell(), torch.ones(2, 3), torch.ones(2, 5), dynamo=False)
    with pytest.raises(CheckpointError, match=r"also holds 'norm\.bias', 'norm\.weight'"):
        fnrnn.load(file)


class Clamped(nn.GRUCell):
    def forward(self, x):
        return torch.gru_cell(x, x.new_zeros(2, 5), self.weight_ih, self.weight_hh).clamp(max=0.1)


def look_on(module, inputs, output):
    return None


def test_a_pickled_subclass_or_hook_is_no_plain_cell(write):
    hooked = nn.GRUCell(3, 5)
    hooked.register_forward_hook(look_on)
    with quietly():
        traced = to_bytes(torch.jit.save, torch.jit.trace(Clamped(3, 5), torch.ones(2, 3)))
    for value, cause in (Clamped(3, 5), "Clamped"), (traced, "Clamped"), (hooked, "has hooks"):
        with pytest.raises(CheckpointError, match=f"{cause}.*strict=False"):
            fnrnn.load(write(value))
        assert type(fnrnn.load(write(value), strict=False)) is fnrnn.GRUCell


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_of_stable_baselines3(compression):
    module, file = make("lstm"), io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr("data", "{}")
        archive.writestr("pytorch_variables.pth", to_bytes(torch.save, {}))
        archive.writestr(
            "policy.pth", to_bytes(torch.save, module.state_dict(prefix="lstm_actor."))
        )
        moments = {"state": {0: {"exp_avg": torch.ones(2)}}}
        archive.writestr("policy.optimizer.pth", to_bytes(torch.save, moments))
        archive.writestr("_stable_baselines3_version", "2.7.0")
    assert_same_layer(fnrnn.load(file, "lstm_actor", batch_first=False), module)
    assert "policy_optimizer.state.0.exp_avg" in fnrnn.read_tensors(file)


def test_a_weight_too_large_for_its_dtype_is_refused(write):
    module = make("gru_cell")
    module.weight_hh.data[0, 0] = 1e5
    state, message = module.state_dict(), "weight_hh holds 100000, which does not fit float16"
    half = fnrnn.GRUCell(5, 7, False, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    with pytest.raises(CheckpointError, match=message):
        fnrnn.load(write(state), param_dtype=jnp.float16)
    with pytest.raises(CheckpointError, match=message):
        fnrnn.load_into(half, state)
    with pytest.raises(fnrnn.ShapeError, match=message):
        half.load_state_dict(state)
    assert np.isfinite(half.weight_hh[...]).all()
    assert fnrnn.load(write(state), param_dtype=jnp.bfloat16).weight_hh[0, 0] == 99840


def test_an_array_cannot_take_a_weights_place():
    layer = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    mask = np.random.default_rng(0).random((15, 5), np.float32) < 0.5
    with pytest.raises(TypeError, match=r"weight_hh_l0\[\.\.\.\] = value.*weight drop.*nnx\.clone"):
        layer.weight_hh_l0 = layer.weight_hh_l0[...] * mask
    layer.weight_hh_l0 = nnx.Param(layer.weight_hh_l0[...] * 2)

    def loss(layer):
        dropped = nnx.clone(layer)
        dropped.weight_hh_l0[...] *= mask
        return dropped(X)[0].sum()

    module = fnrnn.to_torch(layer)
    weights = {"weight_hh_l0": module.weight_hh_l0 * torch.tensor(mask)}
    raw = module.weight_hh_l0
    torch.func.functional_call(module, weights, torch.tensor(X))[0].sum().backward()
    assert_close(nnx.jit(nnx.grad(loss))(layer).weight_hh_l0[...], raw.grad.numpy())
