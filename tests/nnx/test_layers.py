import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import fnrnn
from tests.oracle import Case, assert_close, draw, expected

CASE = Case("gru", num_layers=2)
(X, HX, PARAMS), _, (DY, DH) = draw(CASE)


def gru(**options):
    layer = fnrnn.GRU(11, 19, 2, **{"rngs": nnx.Rngs(0)} | options)
    layer.load_state_dict(PARAMS)
    return layer


def same(a, b):
    return np.array_equal(a, b)


class Model(nnx.Module):
    def __init__(self, **options):
        self.gru, self.gelu = gru(**options), fnrnn.GELU()

    def __call__(self, x):
        return self.gelu(self.gru(x)[0])


def test_a_jitted_optimiser_step_follows_pytorchs_gradients():
    layer = gru()
    optimizer = nnx.Optimizer(layer, optax.sgd(1.0), wrt=nnx.Param)

    def loss(layer):
        y, h = layer(X, HX)
        return jnp.vdot(y, DY) + jnp.vdot(h, DH), (y, h)

    @nnx.jit
    def step(layer, optimizer):
        gradients, outputs = nnx.grad(loss, has_aux=True)(layer)
        optimizer.update(layer, gradients)
        return outputs

    outputs, (_, _, gradients) = expected(CASE)
    assert_close(step(layer, optimizer), outputs)
    assert_close(layer.state_dict(), jax.tree.map(np.subtract, PARAMS, gradients))


def test_every_option_reaches_the_function():
    options = {"bidirectional": True, "batch_first": True, "proj_size": 3, "cell_clip": (-0.2, 0.4)}
    case = Case("lstm", 4, 2, biases=(), lengths=True, resets=True, seed=3, **options)
    (x, hx, params), given, _ = draw(case)
    layer = nnx.eval_shape(
        lambda: fnrnn.LSTM(11, 19, bias=False, checkpoint_every=2, rngs=nnx.Rngs(0), **options)
    )
    layer.load_state_dict(params)
    assert_close(layer(x, hx, lengths=given["lengths"], resets=given["resets"]), expected(case)[0])
    layer.implementation, layer.precision = "reference", "high"
    program = str(jax.make_jaxpr(layer)(x))
    assert "fnrnn_kernel" not in program
    assert "custom_vjp" not in program
    assert "Precision.HIGH," in program
    assert "remat" in program or "checkpoint" in program


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RNN", (3, 4, 2, "relu", False, True, 0.5, True)),
        ("GRU", (3, 4, 2, True, False, 0.5, True)),
        ("LSTM", (3, 4, 2, False, True, 0.5, False, 2)),
        ("RNNCell", (3, 4, False, "relu")),
        ("GRUCell", (3, 4, True)),
        ("LSTMCell", (3, 4, False)),
    ],
)
def test_positional_arguments_attributes_and_parameters_are_pytorchs(kind, arguments):
    theirs = getattr(torch.nn, kind)(*arguments)
    ours = nnx.eval_shape(lambda: getattr(fnrnn, kind)(*arguments, rngs=nnx.Rngs(0)))
    for name in {*theirs.__constants__, "nonlinearity"} - {"mode"}:
        assert getattr(ours, name, None) == getattr(theirs, name, None), name
    want = [(name, value.shape) for name, value in theirs.state_dict().items()]
    assert [(name, value.shape) for name, value in ours.state_dict().items()] == want
    assert set(nnx.state(ours, nnx.Param)) == set(theirs.state_dict())


def test_train_eval_and_the_calls_own_flag():
    layer, (want, _) = gru(dropout=0.5), expected(CASE)[0]
    assert not same(layer(X, HX)[0], layer(X, HX)[0])
    assert_close(layer(X, HX, deterministic=True)[0], want)
    layer.eval()
    count = int(layer.rngs.count[...])
    assert_close(layer(X, HX)[0], want)
    assert layer.rngs.count[...] == count
    assert not same(layer(X, HX, deterministic=False)[0], layer(X, HX)[0])
    layer.train()
    call = nnx.jit(lambda layer: layer(X, HX)[0])
    assert not same(call(layer), call(layer))
    with pytest.raises(TypeError, match="deterministic must be a bool"):
        layer(X, deterministic="no")


def test_dropout_takes_a_key_a_stream_or_rngs():
    layer, key = gru(dropout=0.5, rngs=nnx.Rngs(params=0)), nnx.Rngs(dropout=7).dropout()
    want = fnrnn.gru(X, HX, PARAMS, dropout=0.5, train=True, key=key)
    for rngs in (key, nnx.Rngs(dropout=7), nnx.Rngs(dropout=7).dropout):
        assert_close(layer(X, HX, rngs=rngs), want, 0)
    for rngs in (None, nnx.Rngs(params=0)):
        with pytest.raises(ValueError, match="no 'dropout' stream"):
            layer(X, HX, rngs=rngs)


def test_without_dropout_the_state_is_the_parameters_alone():
    assert set(nnx.state(gru())) == set(PARAMS)


def test_dropout_on_one_layer_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="does nothing with num_layers=1") as caught:
        fnrnn.GRU(11, 19, dropout=0.5, rngs=nnx.Rngs(0))
    assert caught[0].filename == __file__


def test_a_view_switches_a_whole_model_and_shares_its_parameters():
    model = Model(dropout=0.5)
    view = nnx.view(model, deterministic=True, implementation="reference")
    assert (view.gru.deterministic, model.gru.deterministic) == (True, False)
    assert view.gru.weight_hh_l1 is model.gru.weight_hh_l1
    assert "fnrnn_kernel" in str(jax.make_jaxpr(nnx.view(model, deterministic=True))(X))
    assert "fnrnn_kernel" not in str(jax.make_jaxpr(view)(X))
    assert "custom_vjp" not in str(jax.make_jaxpr(view)(X))
    assert "If True, dropout is off" in nnx.view_info(model)
    assert '"reference"' in nnx.view_info(model.gelu)
    for module in (model.gru, model.gelu):
        with pytest.raises(ValueError, match="implementation must be"):
            nnx.view(module, implementation="cudnn")


def test_tabulate_lists_each_module_once_with_its_parameters():
    table = nnx.tabulate(Model(), X, console_kwargs={"width": 200, "force_terminal": False})
    assert table.count("GRU") == 1
    assert f"Total Parameters: {sum(p.size for p in PARAMS.values()):,}" in table


def test_nnx_scan_runs_stacked_layers():
    def layer(key):
        return fnrnn.GRU(11, 11, bias=False, rngs=nnx.Rngs(key))

    stacked = nnx.eval_shape(lambda: nnx.vmap(layer)(jax.random.split(jax.random.key(0), 3)))
    rng = np.random.default_rng(0)
    stacked = jax.tree.map(lambda a: rng.uniform(-0.3, 0.3, a.shape).astype(a.dtype), stacked)
    y, h = nnx.scan(lambda x, layer: layer(x))(X, stacked)
    theirs = torch.nn.GRU(11, 11, 3, bias=False).double().requires_grad_(False)
    for name, value in stacked.state_dict().items():
        for index, part in enumerate(np.array(value)):
            getattr(theirs, f"{name[:-1]}{index}").copy_(torch.tensor(part))
    assert_close((y, np.asarray(h)[:, 0]), theirs(torch.tensor(X).double()))


def test_copies_compute_the_same():
    layer = gru()
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), nnx.clone(layer)]
    for other in [*copies, nnx.merge(*nnx.split(layer)), jax.tree.map(np.asarray, layer)]:
        assert_close(other(X, HX), expected(CASE)[0])


def test_dtype_computes_and_param_dtype_stores():
    layer = gru(dtype=jnp.bfloat16)
    y, h = layer(X, HX)
    rounded = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (X, PARAMS))
    assert (y.dtype, h.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close((y, h), fnrnn.gru(rounded[0], HX, rounded[1]), 0)
    gradients = jax.eval_shape(jax.grad(lambda layer: layer(X)[1].sum()), layer)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((layer, gradients))} == {"float32"}
    with pytest.raises(TypeError, match="input must be float32"):
        layer(X.astype(int))

    stored = gru(param_dtype=jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(stored)} == {"bfloat16"}
    assert jax.eval_shape(stored, X)[0].dtype == jnp.float32


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ({"dropout": -0.1}, ValueError),
        ({"bidirectional": "yes"}, TypeError),
        ({"proj_size": 4}, ValueError),
        ({"rngs": 0}, TypeError),
        ({"dtype": jnp.int32}, TypeError),
        ({"param_dtype": "half precision"}, TypeError),
        ({"precision": "best"}, ValueError),
        ({"kernel_init": "orthogonal"}, TypeError),
        ({"checkpoint_every": 0}, ValueError),
        ({"implementation": "cudnn"}, ValueError),
        ({"cell_clip": -1}, ValueError),
        ({"device": "cuda"}, TypeError),
    ],
)
def test_constructor_mistakes_name_the_argument(mistake, error):
    with pytest.raises(error, match=next(iter(mistake))):
        fnrnn.LSTM(3, 4, **{"rngs": nnx.Rngs(0)} | mistake)


def test_a_mask_and_a_reset_state():
    case = Case("gru", num_layers=2, mask=True, resets=True, reset_state=True)
    (x, hx, params, reset_state), options, _ = draw(case)
    layer = gru()
    layer.load_state_dict(params)
    results = layer(x, hx, mask=options["mask"], resets=options["resets"], reset_state=reset_state)
    assert_close(results, expected(case)[0])
