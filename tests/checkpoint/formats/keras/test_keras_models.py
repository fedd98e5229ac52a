"""The ways in which a Keras model holds a recurrent layer, and is saved, against Keras itself."""

import shutil

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.keras_models import keras, quiet_keras
from tests.oracle import assert_close

pytestmark = pytest.mark.xdist_group("keras")

L = keras.layers
X = np.random.default_rng(0).standard_normal((3, 6, 5), np.float32)
SEQUENCES = {"return_sequences": True}
in_both_files = pytest.mark.parametrize("suffix", ["keras", "h5"])


@pytest.fixture(autouse=True)
def _quiet_keras(monkeypatch):
    """Keras's own warnings are not ours to see, but fnrnn's stay errors."""
    for name in "__call__", "save", "save_weights":
        method = getattr(keras.Model, name)
        monkeypatch.setattr(keras.Model, name, quiet_keras()(method))


def model_of(*layers, shape=(None, 5), batch_size=None, functional=True):
    with quiet_keras():
        x = y = keras.Input(shape, batch_size)
        for layer in layers if functional else ():
            y = layer(y)
        model = keras.Model(x, y) if functional else keras.Sequential([x, *layers])
        rng = np.random.default_rng(1)
        model.set_weights([rng.uniform(-0.6, 0.6, w.shape) for w in model.get_weights()])
    return model


def saved(model, path):
    model.save(path)
    return path


@in_both_files
def test_stacked_cells_that_are_alike_are_one_layer(suffix, tmp_path):
    cells = [L.SimpleRNNCell(7, "relu", name=name) for name in ("c", "b", "a")]
    model = model_of(L.RNN(cells, **SEQUENCES))
    layer = fnrnn.load(saved(model, tmp_path / f"model.{suffix}"))
    assert (layer.num_layers, layer.nonlinearity) == (3, "relu")
    assert_close(layer(X)[0], model(X))


@in_both_files
@pytest.mark.parametrize("go_backwards", [False, True])
def test_stacked_cells_that_differ_are_listed_in_their_order(suffix, go_backwards, tmp_path):
    cells = [L.LSTMCell(7), L.GRUCell(4, "relu"), L.LSTMCell(3, "softsign")]
    model = model_of(L.RNN(cells, go_backwards=go_backwards, name="stack", **SEQUENCES))
    path, y = saved(model, tmp_path / f"model.{suffix}"), X
    for info in fnrnn.list_layers(path):
        y, _ = fnrnn.load(path, info.name)(y)
    assert info.name == "stack.2"
    assert_close(y, model(X))


@in_both_files
def test_stacked_cells_in_two_directions_are_refused(suffix, tmp_path):
    model = model_of(L.Bidirectional(L.RNN([L.GRUCell(7), L.GRUCell(7)])))
    with pytest.raises(CheckpointError, match="stacks several cells in each of two directions"):
        fnrnn.load(saved(model, tmp_path / f"model.{suffix}"))


class Holder(L.Layer):
    """Its configuration has the layer that it was given, and a number called `layers`."""

    def __init__(self, inner, records_inner=True, **options):
        super().__init__(**options)
        self.body, self.records_inner = inner, records_inner

    def call(self, x):
        return self.body(x)

    def get_config(self):
        inner = keras.saving.serialize_keras_object(self.body) if self.records_inner else None
        return {"name": self.name, "layers": 2, "inner": inner}


@in_both_files
@pytest.mark.parametrize("both", [False, True])
def test_a_layer_inside_a_custom_one_has_its_configuration(suffix, both, tmp_path):
    inner = L.SimpleRNN(7, "relu", name="rnn", **SEQUENCES)
    model = model_of(Holder(Holder(L.Bidirectional(inner, "sum") if both else inner)))
    assert_close(fnrnn.load(saved(model, tmp_path / f"model.{suffix}"))(X)[0], model(X))


@in_both_files
def test_a_custom_layer_that_records_nothing_needs_the_activation(suffix, tmp_path):
    hidden = Holder(L.SimpleRNN(7, "relu", **SEQUENCES), records_inner=False)
    model = model_of(hidden, L.GRU(4, name="last", **SEQUENCES))
    path = saved(model, tmp_path / f"model.{suffix}")
    (name,) = {info.name for info in fnrnn.list_layers(path)} - {"last"}
    with pytest.raises(CheckpointError, match="no configuration"):
        fnrnn.load(path, name)
    y, _ = fnrnn.load(path, name, activation="relu")(X)
    assert_close(fnrnn.load(path, "last")(y)[0], model(X))


@in_both_files
@pytest.mark.parametrize("functional", [False, True])
def test_a_mask_is_named_as_an_argument(suffix, functional, tmp_path):
    layers = [L.Masking(), L.Dropout(0.1), L.GRU(7, zero_output_for_mask=True, **SEQUENCES)]
    model = model_of(*layers, functional=functional)
    with pytest.warns(UserWarning, match="gets a mask in Keras.*mask="):
        layer = fnrnn.load(saved(model, tmp_path / f"model.{suffix}"))
    x = X * (X[..., :1] > -0.5)
    assert_close(layer(x, mask=x.any(-1))[0], model(x))


def test_only_the_layers_that_a_mask_reaches_warn(tmp_path):
    layers = [L.Embedding(9, 5, mask_zero=True), L.GRU(7, name="encoder")]
    model = model_of(*layers, L.RepeatVector(3), L.GRU(7, name="decoder"), shape=(None,))
    fnrnn.load(path := saved(model, tmp_path / "model.keras"), "decoder")
    with pytest.warns(UserWarning, match="mask_zero"):
        fnrnn.load(path, "encoder")


def test_a_stateful_layer_names_hx(tmp_path):
    model = model_of(L.LSTM(7, stateful=True, **SEQUENCES), batch_size=3)
    model.layers[-1].reset_state()
    with pytest.warns(UserWarning, match="stateful in Keras.*hx="):
        layer = fnrnn.load(saved(model, tmp_path / "model.keras"))
    first, state = layer(X)
    assert_close([first, layer(X, state)[0]], [model(X), model(X)])


def test_two_directions_that_are_not_merged(tmp_path):
    model = model_of(L.Bidirectional(L.LSTM(7, **SEQUENCES), merge_mode=None))
    layer = fnrnn.load(saved(model, tmp_path / "model.keras"))
    fnrnn.save(layer, tmp_path / "layer.safetensors")
    for each in layer, fnrnn.load(tmp_path / "layer.safetensors"):
        assert_close(list(each(X)[0]), list(model(X)))


@in_both_files
def test_bfloat16(suffix, tmp_path):
    theirs = L.LSTM(7, recurrent_initializer="glorot_uniform", dtype="bfloat16", **SEQUENCES)
    layer = fnrnn.load(saved(model_of(theirs), tmp_path / f"model.{suffix}"))
    assert layer.param_dtype == jnp.bfloat16
    np.testing.assert_array_equal(layer.weight_hh_l0[...].T, theirs.get_weights()[1])


def test_a_model_that_was_saved_as_a_folder(tmp_path):
    model = model_of(L.SimpleRNN(7, "relu", **SEQUENCES))
    model.save(tmp_path / "model", zipped=False)
    assert_close(fnrnn.load(tmp_path / "model")(X)[0], model(X))


def test_shards_load_as_a_set_and_never_alone(tmp_path):
    model = model_of(L.LSTM(7, name="first", **SEQUENCES), L.GRU(7, name="second", **SEQUENCES))
    model.save_weights(index := tmp_path / "model.weights.json", max_shard_size=1400 / 2**30)
    shards = sorted(tmp_path.glob("*.h5"))
    with h5py.File(shards[0]) as file:  # Its bias lies in the next.
        assert list(file["layers/lstm/cell/vars"]) == ["0", "1"]
    for path in index, tmp_path:
        first, second = (fnrnn.load(path, name, activation="tanh") for name in ("first", "second"))
        assert_close(second(first(X)[0])[0], model(X))
    for advice in r"load 'model\.weights\.json'", "put all the shards":
        for shard in shards:
            with pytest.raises(CheckpointError, match=f"one shard of several.*{advice}"):
                fnrnn.load(shard, activation="tanh")
        index = shutil.move(index, tmp_path / "index.txt")


def test_a_checkpoint_that_is_numbered_like_a_shard(tmp_path):
    model = model_of(L.GRU(7, **SEQUENCES))
    model.save_weights(path := tmp_path / "model_00012.weights.h5")
    assert_close(fnrnn.load(path, activation="tanh")(X)[0], model(X))
