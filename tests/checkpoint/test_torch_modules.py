import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils import parametrizations, prune

import fnrnn
from tests.checkpoint import models
from tests.checkpoint.models import MODULES, assert_same_layer, assert_same_tensors, make, quietly
from tests.oracle import assert_close


@pytest.mark.parametrize("name", MODULES)
def test_both_directions_keep_the_layer(name):
    module = make(name).eval()
    layer = fnrnn.from_torch(module)
    assert_same_layer(layer, module)
    models.assert_same_numbers(layer, module)
    back = fnrnn.to_torch(layer)
    assert_same_layer(layer, back)
    models.assert_same_numbers(layer, back)
    assert all(p.requires_grad for p in back.parameters())


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(approximate):
    layer = fnrnn.from_torch(nn.GELU(approximate))
    assert isinstance(layer, fnrnn.GELU)
    assert layer.approximate == fnrnn.to_torch(layer).approximate == approximate


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtype_is_kept(dtype):
    module = make("lstm_cell").to(dtype)
    with jax.enable_x64(True):
        layer = fnrnn.from_torch(module)
        assert_same_layer(layer, module)
        assert_same_layer(layer, fnrnn.to_torch(layer))


def test_float64_is_not_rounded_silently():
    with pytest.warns(UserWarning, match="jax_enable_x64") as caught:
        layer = fnrnn.from_torch(make("gru_cell").double())
    assert layer.weight_hh.dtype == np.float32
    assert caught[0].filename == __file__


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["gru", "lstm_cell"])
def test_mode_is_kept(name, training):
    layer = fnrnn.from_torch(make(name).train(training))
    assert layer.deterministic is not training
    assert fnrnn.to_torch(layer).training is training


def test_rngs_seed_dropout():
    module = make("gru")
    x, _ = models.draw_inputs(module)
    streams = [None, nnx.Rngs(0), nnx.Rngs(dropout=1)]
    default, zero, one = (fnrnn.from_torch(module, rngs)(x)[0] for rngs in streams)
    np.testing.assert_array_equal(default, zero)
    assert not np.allclose(zero, one)


def test_copies_share_nothing_and_draw_nothing():
    module = make("gru_cell")
    layer = fnrnn.from_torch(module)
    random_state = torch.get_rng_state()
    back = fnrnn.to_torch(layer)
    assert torch.equal(torch.get_rng_state(), random_state)
    for other in (module, back):
        nn.init.zeros_(other.weight_hh)
    assert_same_layer(layer, make("gru_cell"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: nn.utils.weight_norm(m, "weight_hh"),
        lambda m: parametrizations.weight_norm(m, "weight_hh", dim=1),
        lambda m: prune.l1_unstructured(m, "weight_hh", 0.5),
        lambda m: parametrizations.orthogonal(m, "weight_hh"),
        lambda m: parametrizations.spectral_norm(m, "weight_hh"),
    ],
)
def test_wrapped_weight_has_its_value_after_an_update(wrap):
    with quietly():
        module = wrap(make("lstm_cell"))
    x = torch.randn(4, 5)
    module(x, module(x))[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    before = {name: value.numpy().copy() for name, value in module.state_dict().items()}
    layer = fnrnn.from_torch(module)
    assert_same_tensors(before, module.state_dict())
    module.eval()(x)  # refreshes the attribute
    assert_close(layer.weight_hh[...], module.weight_hh.detach().numpy(), 1e-6)


def test_tied_weights_and_data_parallel():
    module = make("lstm_cell")
    module.bias_hh = module.bias_ih
    assert_same_layer(fnrnn.from_torch(nn.DataParallel(module)), module)


def test_what_cannot_be_converted():
    with pytest.raises(TypeError, match=r"torch\.nn\.modules\.linear\.Linear.*load_into"):
        fnrnn.from_torch(nn.Linear(2, 3))
    with pytest.raises(TypeError, match=r"fnrnn's NNX modules.*torch\.nn\.modules\.rnn\.GRU"):
        fnrnn.to_torch(make("gru"))
    with pytest.raises(TypeError, match=r"rngs must be an nnx\.Rngs"):
        fnrnn.from_torch(make("gru"), rngs=0)
    with pytest.raises(fnrnn.CheckpointError, match="meta device"):
        fnrnn.from_torch(nn.GRU(2, 3, device="meta"))
    with pytest.raises(fnrnn.CheckpointError, match="remove_spectral_norm"):
        fnrnn.from_torch(nn.utils.spectral_norm(make("gru_cell"), "weight_hh"))
    module = make("lstm_cell")
    module.bias_hh = nn.Parameter(torch.ones(1))
    with pytest.raises(fnrnn.ShapeError, match=r"bias_hh has shape \(1,\)"):
        fnrnn.from_torch(module)
    layer = fnrnn.from_torch(make("lstm_cell"))
    layer.cell_clip = 3.0
    with pytest.raises(ValueError, match="cell_clip=3"):
        fnrnn.to_torch(layer)


def subclass(forward):
    return type("Mine", (nn.LSTM,), {"forward": forward})(5, 7, 2, dropout=0.3)


def hooked(register, hook):
    getattr(module := make("lstm"), register)(hook)
    return module


def base(module, x, hx):
    return nn.LSTM.forward(module, x, hx)


def clipping(module, x, hx=None):
    y, state = base(module, x, hx)
    y.register_hook(lambda gradient: gradient.clamp(-10, 10))
    return y, state


def with_gain():
    (module := make("lstm")).gain = nn.Parameter(torch.ones(7))
    return module


def with_instance_forward():
    (module := nn.GELU()).forward = torch.relu
    return module


OTHER_MATHS = {
    "scaled": lambda: subclass(lambda m, x, hx=None: base(m, 2 * x, hx)),
    "clamped far out": lambda: subclass(lambda m, x, hx=None: base(m, x.clamp(max=99), hx)),
    "output alone": lambda: subclass(lambda m, x, hx=None: base(m, x, hx)[0]),
    "no state": lambda: subclass(lambda m, x, hx=None: base(m, x, None)),
    "more arguments": lambda: subclass(lambda m, x, lengths: base(m, x, None)),
    "drops in training": lambda: subclass(
        lambda m, x, hx=None: base(m, nn.functional.dropout(x, 0.01, m.training), hx)
    ),
    "clips gradients": lambda: subclass(clipping),
    "pre-hook": lambda: hooked("register_forward_pre_hook", lambda m, a: (-a[0], *a[1:])),
    "hook": lambda: hooked("register_forward_hook", lambda m, a, y: (y[0].relu(), y[1])),
    "a parameter": with_gain,
    "patched": with_instance_forward,
}


@pytest.mark.parametrize("name", OTHER_MATHS)
def test_a_module_that_computes_more_is_refused(name):
    with pytest.raises(TypeError, match=r"must be a plain torch\.nn.*load_into"):
        fnrnn.from_torch(OTHER_MATHS[name]())


def flattening(module, x, hx=None):
    module.flatten_parameters()
    return base(module, x, hx)


@pytest.mark.parametrize(
    "build",
    [
        lambda: type("Sized", (nn.LSTM,), {})(5, 7),
        lambda: subclass(flattening),
        lambda: subclass(flattening).bfloat16(),
        lambda: parametrizations.weight_norm(subclass(flattening), "weight_hh_l0"),
        lambda: hooked("register_forward_hook", lambda m, a, y: print(y[0].norm().item())),
    ],
)
def test_a_module_that_computes_what_its_base_does_is_copied(build):
    module, random_state = build(), torch.get_rng_state()
    layer = fnrnn.from_torch(module)
    assert module.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert_close(layer.weight_hh_l0[...], module.weight_hh_l0.detach().float().numpy(), 1e-6)
