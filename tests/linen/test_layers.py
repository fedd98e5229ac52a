import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn

import fnrnn
from fnrnn import ShapeError, linen
from tests.oracle import Case, assert_close, draw, expected

KEY = jax.random.key(0)
CASE = Case("gru", num_layers=2)
(X, HX, PARAMS), _, _ = draw(CASE)
VARIABLES = {"params": PARAMS}


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RNN", (4, 2, "relu", False, True, 0.0, True)),
        ("GRU", (4, 2, True, False, 0.0, True)),
        ("LSTM", (4, 2, False, True, 0.0, False, 2)),
        ("RNNCell", (4, False, "relu")),
        ("GRUCell", (4,)),
        ("LSTMCell", (4, True)),
    ],
)
@torch.no_grad()
def test_each_module_has_pytorchs_arguments_parameters_and_results(kind, arguments):
    torch.manual_seed(0)
    ours, theirs = getattr(linen, kind)(*arguments), getattr(torch.nn, kind)(11, *arguments)
    x, params = X[0] if "Cell" in kind else X, dict(theirs.double().state_dict())
    assert jax.tree.map(np.shape, jax.eval_shape(ours.init, KEY, x)) == {
        "params": {name: value.shape for name, value in params.items()}
    }
    start = ours.initial_state(len(x) if getattr(ours, "batch_first", False) else 5)
    assert not any(np.asarray(part).any() for part in jax.tree.leaves(start))
    hx = jax.tree.map(lambda part: torch.randn(part.shape, dtype=torch.float64), start)
    assert_close(ours.apply({"params": params}, x, hx), theirs(torch.tensor(x).double(), hx))


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu(form):
    want = torch.nn.GELU(form)(torch.tensor(X).double())
    assert_close(linen.GELU(form).apply({}, X), want)


def test_options_and_gradients_inside_a_model():
    options = {"bidirectional": True, "batch_first": True, "proj_size": 3, "cell_clip": (-0.2, 0.4)}
    case = Case("lstm", 4, 2, biases=(), lengths=True, resets=True, seed=3, **options)
    arrays, given, cotangents = draw(case)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, hx):
            layer = linen.LSTM(19, bias=False, name="encoder", **options)
            return layer(x, hx, lengths=given["lengths"], resets=given["resets"])

    @jax.jit
    def both(*arrays):
        outputs, vjp = jax.vjp(
            lambda x, hx, p: Model().apply({"params": {"encoder": p}}, x, hx), *arrays
        )
        return outputs, vjp(cotangents)

    assert_close(both(*arrays), expected(case))


def test_keywords_reach_the_function():
    options = {"precision": "high", "implementation": "reference", "checkpoint_every": 2}
    program = str(jax.make_jaxpr(linen.GRU(19, 2, **options).apply)(VARIABLES, X))
    assert "fnrnn_kernel" not in program
    assert "custom_vjp" not in program
    assert "Precision.HIGH," in program
    assert "remat" in program or "checkpoint" in program


def test_init_draws_a_mapping_that_the_function_takes():
    outputs, variables = linen.GRU(19, 2).init_with_output(KEY, X, HX)
    assert_close(fnrnn.gru(X, HX, variables["params"]), outputs, 0)
    values = [np.asarray(value).ravel() * 19**0.5 for value in variables["params"].values()]
    assert all(0.8 < np.abs(value).max() <= 1 for value in values)
    assert len({value[0] for value in values}) == 8


def test_a_module_called_twice_shares_its_parameters_and_a_subclass_can_add_some():
    class Scaled(linen.GRU):
        @nn.compact
        def __call__(self, x):
            return self.param("scale", nn.initializers.ones, ()) * super().__call__(x)[0]

    class Twice(nn.Module):
        def setup(self):
            self.gru = Scaled(11)

        def __call__(self, x):
            return self.gru(self.gru(x))

    variables = jax.eval_shape(Twice().init, KEY, X)
    assert len(variables["params"]["gru"]) == 5
    assert jax.eval_shape(Twice().apply, variables, X).shape == X.shape


def test_nn_scan_over_a_cell_equals_pytorchs_layer():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, state, x):
            state = linen.GRUCell(19, name="cell")(x, state)
            return state, state

    (x, hx, params), _, _ = draw(Case("gru"))
    model = nn.scan(Step, variable_broadcast="params", split_rngs={"params": False})()
    variables = {"params": {"cell": {n.removesuffix("_l0"): p for n, p in params.items()}}}
    shapes = jax.tree.map(np.shape, (jax.eval_shape(model.init, KEY, hx[0], x), variables))
    assert shapes[0] == shapes[1]
    assert_close(model.apply(variables, hx[0], x)[1], expected(Case("gru"))[0][0])


def test_dropout_follows_linens_rules():
    layer, (want, _) = linen.GRU(19, 2, dropout=0.5), expected(CASE)[0]

    def train(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return layer.apply(VARIABLES, X, HX, deterministic=False, rngs=rngs)[0]

    assert np.array_equal(train(0), train(0))
    assert not np.array_equal(train(0), train(1))
    assert_close(layer.apply(VARIABLES, X, HX, deterministic=True)[0], want)
    assert_close(layer.clone(deterministic=True).apply(VARIABLES, X, HX)[0], want)
    with pytest.raises(ValueError, match="deterministic"):
        layer.apply(VARIABLES, X, HX)
    with pytest.warns(UserWarning, match="num_layers=1") as caught:
        linen.GRU(19, dropout=0.5)
    assert caught[0].filename == __file__


def test_packed_input_and_dtypes():
    layer = linen.LSTM(4, dtype=jnp.bfloat16, param_dtype=jnp.float16)
    packed = fnrnn.pack_padded_sequence(X, [3, 7, 1, 2, 2], enforce_sorted=False)
    (y, state), variables = jax.eval_shape(layer.init_with_output, KEY, packed)
    assert (y.data.shape, y.data.dtype) == ((15, 4), jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float16"}
    assert {part.dtype.name for part in state + layer.initial_state(5)} == {"float32"}


def test_tabulate():
    table = linen.GRU(19, 2).tabulate(KEY, X, console_kwargs={"force_terminal": False})
    assert f"Total Parameters: {sum(p.size for p in PARAMS.values()):,}" in table


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (linen.GRU(19, 2), X[..., :3], "input must have 11 features"),
        (linen.GRU(19, 2), X[..., :0], "must have features"),
        (linen.GRU(19, 2), 1.0, "must have features"),
        (linen.GRU(19), X, "weight_ih_l1 is unexpected"),
        (linen.GRU(19, 3), X, "weight_ih_l2 is missing"),
        (linen.GRU(19, 2, bias=False), X, "bias_ih_l0 is unexpected"),
        (linen.LSTM(19, 2), X, r"do not fit this LSTM.*expected \(76, 11\)"),
    ],
)
def test_parameters_and_input_must_fit(layer, x, message):
    with pytest.raises(ShapeError, match=message):
        layer.apply(VARIABLES, x)


@pytest.mark.parametrize(
    ("kind", "mistake", "error"),
    [
        (linen.RNN, {"nonlinearity": "gelu"}, ValueError),
        (linen.RNNCell, {"nonlinearity": "gelu"}, ValueError),
        (linen.GRU, {"hidden_size": 0}, ValueError),
        (linen.GRU, {"batch_first": 1}, TypeError),
        (linen.GRU, {"dropout": 2}, ValueError),
        (linen.GRU, {"checkpoint_every": 0}, ValueError),
        (linen.GRU, {"dtype": jnp.int8}, TypeError),
        (linen.GRU, {"param_dtype": jnp.int8}, TypeError),
        (linen.GRUCell, {"precision": "best"}, ValueError),
        (linen.GRUCell, {"bias_init": 0.0}, TypeError),
        (linen.GRUCell, {"implementation": "cudnn"}, ValueError),
        (linen.LSTM, {"proj_size": 4}, ValueError),
        (linen.LSTMCell, {"cell_clip": 0}, ValueError),
        (linen.GELU, {"approximate": "fast"}, ValueError),
        (linen.GELU, {"implementation": "cudnn"}, ValueError),
    ],
)
def test_constructor_mistakes_name_the_argument(kind, mistake, error):
    with pytest.raises(error, match=next(iter(mistake))):
        kind(**({} if kind is linen.GELU else {"hidden_size": 4}) | mistake)


def test_a_mask_and_a_reset_state():
    case = Case("gru", num_layers=2, mask=True, resets=True, reset_state=True)
    (x, hx, params, reset_state), options, _ = draw(case)
    masks = {"mask": options["mask"], "resets": options["resets"], "reset_state": reset_state}
    assert_close(linen.GRU(19, 2).apply({"params": params}, x, hx, **masks), expected(case)[0])
