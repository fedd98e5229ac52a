"""Files that Keras writes, against Keras itself on its JAX back end."""

import json
import re

import h5py
import jax
import numpy as np
import pytest
import torch

import fnrnn
from fnrnn import CheckpointError
from fnrnn._cli import main
from tests.checkpoint.keras_models import keras, quiet_keras
from tests.checkpoint.models import write_keras_2
from tests.oracle import assert_close

pytestmark = pytest.mark.xdist_group("keras")

X = np.random.default_rng(0).standard_normal((3, 6, 5), np.float32)
BOTH = {"return_sequences": True, "return_state": True}
LAYERS = {
    "rnn": (lambda L, **k: L.SimpleRNN(7, **k), fnrnn.RNN),
    "relu": (lambda L, **k: L.SimpleRNN(7, "relu", use_bias=False, **k), fnrnn.RNN),
    "gru": (lambda L, **k: L.GRU(7, **k), fnrnn.GRU),
    "lstm": (lambda L, **k: L.LSTM(7, **k), fnrnn.LSTM),
    "wrapped_cell": (lambda L, **k: L.RNN(L.LSTMCell(7, use_bias=False), **k), fnrnn.LSTM),
    "both": (lambda L, name, **k: L.Bidirectional(L.LSTM(7, **k), name=name), fnrnn.LSTM),
    **{
        mode: (
            lambda L, name, m=mode, **k: L.Bidirectional(L.GRU(7, **k), merge_mode=m, name=name),
            fnrnn.Recurrent,
        )
        for mode in ("sum", "mul", "ave")
    },
    "named_cell": (
        lambda L, name, **k: L.Bidirectional(L.RNN(L.GRUCell(7, name="core"), **k), name=name),
        fnrnn.GRU,
    ),
    "resets_first": (lambda L, **k: L.GRU(7, reset_after=False, **k), fnrnn.Recurrent),
    "hard": (lambda L, **k: L.LSTM(7, "softsign", "hard_sigmoid", **k), fnrnn.Recurrent),
    "backward_gru": (lambda L, **k: L.GRU(7, go_backwards=True, **k), fnrnn.Recurrent),
    "unlike": (
        lambda L, name, **k: L.Bidirectional(
            L.GRU(7, "selu", **k),
            backward_layer=L.GRU(7, "silu", go_backwards=True, **k),
            name=name,
        ),
        fnrnn.Recurrent,
    ),
    **{
        name: (lambda L, a=name, **k: L.SimpleRNN(7, a, **k), fnrnn.Recurrent)
        for name in ("linear", "elu", "gelu", "relu6", "leaky_relu", "softplus")
    },
}
WITH_DEFAULTS = ("rnn", "gru", "lstm", "both", "resets_first")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model of every layer, with some inside another model, and the folder of its files."""
    folder, rng = tmp_path_factory.mktemp("keras"), np.random.default_rng(1)
    with quiet_keras():
        layers = {n: make(keras.layers, name=n, **BOTH) for n, (make, _) in LAYERS.items()}
        x, inner_x = keras.Input((None, 5)), keras.Input((None, 5))
        nested = ("gru", "both")
        inner = keras.Model(inner_x, [layers[n](inner_x)[0] for n in nested], name="inner")
        model = keras.Model(
            x, [*inner(x), *(v(x)[0] for n, v in layers.items() if n not in nested)]
        )
        model.set_weights([rng.uniform(-0.6, 0.6, w.shape) for w in model.get_weights()])
        model.save(folder / "model.keras")
        model.save(folder / "model.h5")
        model.save_weights(folder / "model.weights.h5")
    return layers, folder


def assert_same_as_keras(layer, theirs):
    directions = 2 if hasattr(theirs, "backward_layer") else 1
    parts = 2 if "LSTM" in repr(getattr(theirs, "forward_layer", theirs).cell) else 1
    state = np.random.default_rng(2).standard_normal((directions, parts, 3, 7), np.float32)
    with quiet_keras():
        y, *final = map(np.asarray, theirs(X, initial_state=list(state.reshape(-1, 3, 7))))
    layer.implementation = "native"
    output, ours = layer(X, tuple(state.swapaxes(0, 1)) if parts == 2 else state[:, 0])
    assert_close(output, y)
    assert_close(np.stack(jax.tree.leaves(ours), 1), np.reshape(final, state.shape))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_keras(saved, name):
    layers, folder = saved
    layer, other = (fnrnn.load(folder / f"model.{suffix}", name) for suffix in ("keras", "h5"))
    assert type(layer) is LAYERS[name][1]
    assert jax.tree.all(jax.tree.map(np.array_equal, layer, other))
    assert_same_as_keras(layer, layers[name])


@pytest.mark.parametrize("name", WITH_DEFAULTS)
def test_weights_alone_load_by_the_line_in_the_error(saved, name):
    layers, folder = saved
    with pytest.raises(CheckpointError, match="no configuration") as caught:
        fnrnn.load(folder / "model.weights.h5", name)
    line = re.search(r"fnrnn\.load\(.*activation='tanh'.*?\)", str(caught.value))[0]
    assert_same_as_keras(eval(line), layers[name])


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("relu", {"activation": "relu"}),
        ("relu", {"nonlinearity": "relu"}),
        ("backward_gru", {"activation": "tanh", "go_backwards": True}),
        ("mul", {"activation": "tanh", "merge_mode": "mul"}),
        (
            "hard",
            {
                "activation": "softsign",
                "recurrent_activation": "hard_sigmoid",
                "keras_version": "3.0",
            },
        ),
    ],
)
def test_weights_alone_take_keras_keywords(saved, name, keywords):
    layers, folder = saved
    assert_same_as_keras(fnrnn.load(folder / "model.weights.h5", name, **keywords), layers[name])


def test_keywords_win_over_the_configuration_or_are_refused(saved):
    path = saved[1] / "model.keras"
    assert fnrnn.load(path, "rnn", activation="relu").nonlinearity == "relu"
    with pytest.raises(CheckpointError, match=r"takes no merge_mode.*go_backwards"):
        fnrnn.load(path, "gru", merge_mode="sum")
    with pytest.raises(CheckpointError, match="the activation 'tahn'"):
        fnrnn.load(path, "gru", activation="tahn")
    with pytest.raises(TypeError, match="go_backwards must be a bool"):
        fnrnn.load(path, "gru", go_backwards="no")
    with pytest.raises(CheckpointError, match=r"keras_version='2\.15'"):
        fnrnn.load(path.with_name("model.weights.h5"), "rnn", activation="hard_sigmoid")


def test_listing_reading_and_the_commands(saved, tmp_path, capsys):
    layers, folder = saved
    for suffix in ("keras", "h5", "weights.h5"):
        infos = {
            i.name.removeprefix("inner."): i for i in fnrnn.list_layers(folder / f"model.{suffix}")
        }
        assert infos.keys() == LAYERS.keys()
        assert (infos["both"].kind, infos["both"].bidirectional) == ("LSTM", True)
    kernel = fnrnn.read_tensors(folder / "model.keras")["layers.lstm.cell.vars.0"]
    np.testing.assert_array_equal(kernel, layers["lstm"].get_weights()[0])
    command = ["convert", str(folder / "model.h5"), str(tmp_path / "a.safetensors"), "--name=hard"]
    assert main(command) == 0
    assert "an LSTM with the activations hardsigmoid(0.166667, 0.5)" in capsys.readouterr().out
    assert_same_as_keras(fnrnn.load(tmp_path / "a.safetensors"), layers["hard"])
    command = ["convert", str(folder / "model.weights.h5"), command[2], "--name=backward_gru"]
    assert main(command) == 1
    assert "--activation, --recurrent-activation, --go-backwards" in capsys.readouterr().err
    assert main([*command, "--activation=tanh", "--go-backwards"]) == 0
    assert_same_as_keras(fnrnn.load(tmp_path / "a.safetensors"), layers["backward_gru"])


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_cudnn_layers(kind, has_config, tmp_path):
    """cuDNN's matrices are PyTorch's, and Keras stored each gate's numbers in that order."""
    module = getattr(torch.nn, kind)(5, 7, batch_first=True)
    order = [1, 0, 2] if kind == "GRU" else [0, 1, 2, 3]
    w, r, *biases = (p.detach().numpy().reshape(len(order), -1)[order] for p in module.parameters())
    weights = [np.hstack([gate.reshape(-1, 7) for gate in m]) for m in (w, r)] + [np.ravel(biases)]
    layer = {"class_name": f"CuDNN{kind}", "config": {"name": "old", "go_backwards": False}}
    write_keras_2(tmp_path / "old.h5", weights, layer if has_config else None, "2.2.4")
    loaded = fnrnn.load(tmp_path / "old.h5", **({} if has_config else {"activation": "tanh"}))
    assert type(loaded).__name__ == kind
    assert_close(loaded(X)[0], module.double()(torch.tensor(X).double())[0].detach().numpy())


@pytest.mark.parametrize(("version", "has_config"), [("2.4.0", True), ("2.2.4", False)])
def test_hard_sigmoid_of_keras_2(version, has_config, tmp_path):
    with quiet_keras():
        theirs = keras.layers.LSTM(7, "tanh", lambda x: (0.2 * x + 0.5).clip(0, 1), **BOTH)
        theirs.build(X.shape)
    config = {"name": "old", "go_backwards": False, "recurrent_activation": "hard_sigmoid"}
    layer = {"class_name": "LSTM", "config": config} if has_config else None
    write_keras_2(tmp_path / "old.h5", theirs.get_weights(), layer, version)
    assert_same_as_keras(fnrnn.load(tmp_path / "old.h5", activation="tanh"), theirs)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("Mine", {}, "it is a 'Mine'"),
        ("SimpleRNN", {"activation": "softmax"}, "the activation 'softmax'"),
        ("GRU", {}, "not those of a SimpleRNN, GRU or LSTM"),
    ],
)
def test_what_cannot_be_loaded(kind, config, message, tmp_path):
    layer = {"class_name": kind, "config": {"name": "old", "go_backwards": False, **config}}
    write_keras_2(tmp_path / "old.h5", [np.ones((2, 3)), np.ones((3, 3))], layer, "2.4.0")
    with pytest.raises(CheckpointError, match=message):
        fnrnn.load(tmp_path / "old.h5")


def test_nothing_outside_the_file_is_read(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(8))
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["values"] = np.ones(2)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["plain"], file["cycle"] = np.ones(2, ">f4"), file["/"]
        file["link"] = h5py.ExternalLink(tmp_path / "other.h5", "values")
        file["soft"] = h5py.SoftLink("/link")
        file.create_dataset("external", (2,), "f", external=[(tmp_path / "raw", 0, 8)])
        layout = h5py.VirtualLayout((2,), "d")
        layout[:] = h5py.VirtualSource(tmp_path / "other.h5", "values", (2,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.warns(
        UserWarning, match="'external' is stored.*'link' is a link.*'soft'.*'virtual'"
    ):
        found = fnrnn.read_tensors(tmp_path / "model.h5")
    assert {name: array.tolist() for name, array in found.items()} == {"plain": [1, 1]}


def test_limits(tmp_path):
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("big", (10**6, 10**6), "f", chunks=(1, 1))[0, 0] = 1
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["/".join("a" * 102)] = 1
    with h5py.File(tmp_path / "nested.h5", "w") as file:
        file.attrs["model_config"] = "[" * 100_000 + json.dumps(1)
    for name, message in [("big", "claims to hold"), ("deep", "nesting"), ("nested", "damaged")]:
        with pytest.raises(CheckpointError, match=message):
            fnrnn.list_layers(tmp_path / f"{name}.h5")
