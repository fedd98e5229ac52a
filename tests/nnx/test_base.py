import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import fnrnn
from fnrnn import ShapeError
from tests.oracle import Case, assert_close, draw, expected

CASE = Case("gru", num_layers=2)
(X, HX, PARAMS), _, _ = draw(CASE)


def gru():
    return fnrnn.GRU(11, 19, 2, rngs=nnx.Rngs(0))


def abstract(kind, *arguments, **options):
    return nnx.eval_shape(lambda: kind(*arguments, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_loading_casts_copies_and_keeps_the_params(dtype):
    layer, theirs = gru(), torch.nn.GRU(11, 19, 2, dtype=dtype)
    param = layer.weight_hh_l1
    want = {name: value.double().numpy().copy() for name, value in theirs.state_dict().items()}
    assert layer.load_state_dict(dict(theirs.named_parameters())) == ([], [])
    theirs.reset_parameters()
    assert layer.weight_hh_l1 is param
    assert param.dtype == jnp.float32
    assert_close(layer.state_dict(), want, 1e-7)


def test_an_abstract_module_can_be_filled_from_another_modules_state():
    source, layer = gru(), abstract(fnrnn.GRU, 11, 19, 2)
    source.load_state_dict(PARAMS)
    layer.load_state_dict(nnx.state(source))
    assert_close(layer(X, HX), expected(CASE)[0])


def test_a_failed_load_lists_every_bad_key_and_changes_nothing():
    layer = gru()
    before = layer.state_dict()
    bad = PARAMS | {"weight_hh_l1": X, "bias_ih_l1": np.arange(57), "bias_hh_l1": None, 3: X}
    del bad["bias_ih_l0"]
    for strict in (True, False):
        with pytest.raises(ShapeError) as caught:
            layer.load_state_dict(bad, strict)
        message = str(caught.value)
        assert "weight_hh_l1 has shape (7, 5, 11), expected (57, 19)" in message
        assert "bias_ih_l1 must be float32" in message
        assert "bias_hh_l1 must be an array" in message
        assert ("bias_ih_l0 is missing" in message) == ("3 is unexpected" in message) == strict
        assert all(value is before[name] for name, value in layer.state_dict().items())
    with pytest.raises(TypeError, match="state_dict must be a mapping"):
        layer.load_state_dict(torch.nn.GRU(1, 1))


def test_a_lenient_load_reports_as_pytorch_does():
    layer, theirs = gru(), torch.nn.GRU(11, 19, 2)
    want = layer.state_dict() | {"bias_hh_l1": PARAMS["bias_hh_l1"]}
    some = {"bias_hh_l1": torch.tensor(PARAMS["bias_hh_l1"]), "extra": torch.ones(1)}
    report = layer.load_state_dict(some, strict=False)
    assert report._asdict() == theirs.load_state_dict(some, strict=False)._asdict()
    assert_close(layer.state_dict(), want, 0)


def test_a_plain_array_in_a_parameters_place_is_used_and_loaded():
    layer = gru()
    weight = layer.weight_hh_l0[...]
    del layer.weight_hh_l0  # An assignment alone is refused, but a stored pickle may hold one.
    layer.weight_hh_l0 = nnx.data(2 * weight)
    layer.load_state_dict(PARAMS)
    assert_close(layer(X, HX), expected(CASE)[0])


@pytest.mark.parametrize("batch", [None, 0, np.int64(2)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fnrnn.LSTM, {"num_layers": 3, "bidirectional": True, "proj_size": 2}),
        (fnrnn.RNN, {"dtype": jnp.bfloat16}),
        (fnrnn.LSTMCell, {"param_dtype": jnp.float16}),
        (fnrnn.GRUCell, {"dtype": jnp.float64}),
    ],
)
def test_the_initial_state_is_zeros_like_the_final_one(kind, options, batch):
    with jax.enable_x64(options.get("dtype") == jnp.float64):
        layer, is_cell = abstract(kind, 3, 4, **options), "Cell" in kind.__name__
        x = np.ones([*[5] * (not is_cell), *[batch] * (batch is not None), 3], np.float16)
        result = jax.eval_shape(lambda layer: layer(x), layer)
        start, final = layer.initial_state(batch), result if is_cell else result[1]
    described = jax.tree.map(lambda part: f"{part.dtype}{part.shape}", (start, final))
    assert described[0] == described[1]
    assert not any(np.asarray(part).any() for part in jax.tree.leaves(start))


def test_the_first_values_are_uniform_and_follow_the_seed():
    layer = gru()
    values = [np.asarray(value).ravel() * 19**0.5 for value in layer.state_dict().values()]
    assert all(0.8 < value.max() <= 1 and -1 <= value.min() < -0.8 for value in values)
    assert np.concatenate(values).std() == pytest.approx(3**-0.5, rel=0.03)
    assert len({value[0] for value in values}) == len(values)
    assert_close(gru().state_dict(), layer.state_dict(), 0)
    other = fnrnn.GRU(11, 19, 2, rngs=nnx.Rngs(1))
    assert not np.array_equal(other.bias_hh_l1[...], layer.bias_hh_l1[...])


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (fnrnn.RNN, "nonlinearity", "relu"),
        (fnrnn.RNNCell, "nonlinearity", "relu"),
        (fnrnn.GRU, "num_layers", 2),
        (fnrnn.GRU, "bidirectional", True),
        (fnrnn.GRU, "input_size", 5),
        (fnrnn.GRU, "param_dtype", jnp.float16),
        (fnrnn.LSTM, "proj_size", 2),
        (fnrnn.LSTMCell, "hidden_size", 5),
        (fnrnn.GRUCell, "bias", True),
        (fnrnn.GRUCell, "bias_ih", nnx.Param(np.ones(12))),
    ],
)
def test_an_assignment_that_would_have_no_effect_raises(kind, name, value):
    layer = abstract(kind, 3, 4, bias=False)
    setattr(layer, name, getattr(layer, name))
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(layer, name, value)


def test_other_attributes_take_effect():
    layer = gru()
    layer.load_state_dict(PARAMS)
    layer.batch_first = True
    y, h = layer(X.swapaxes(0, 1), HX)
    assert_close((np.swapaxes(y, 0, 1), h), expected(CASE)[0])
    layer.dtype = jnp.float16
    assert jax.eval_shape(layer, X)[0].dtype == jnp.float16
    layer.dropout = 0.5
    with pytest.raises(ValueError, match="no 'dropout' stream"):
        layer(X)
