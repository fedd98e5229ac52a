"""The pickles, checkpoints and files that a release wrote still open, and give what they gave."""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors
from flax import nnx

import fnrnn
from tests.released.record import CHECKPOINTS, Model, X, call, randomised
from tests.tolerance import assert_close

MODULES = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell", "GELU"]


RELEASES = ["73634d1", "d65da2b"]
since_recurrent = pytest.mark.parametrize("release", RELEASES[1:], indirect=True)


@pytest.fixture(params=RELEASES)
def release(request):
    return Path(__file__).with_name(request.param)


def load(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def assert_as_recorded(release, name, results):
    with np.load(release / "outputs.npz") as outputs:
        recorded = [outputs[key] for key in outputs if key.rpartition(".")[0] == name]
    assert recorded
    assert_close(jax.tree.leaves(results), recorded)


@pytest.mark.parametrize(
    "name", [*MODULES, "Sequential", "graphdef", *(f"linen.{m}" for m in MODULES)]
)
def test_modules(release, name):
    assert_as_recorded(release, name, call(name, load(release, name)))


@since_recurrent
@pytest.mark.parametrize("name", ["Recurrent", "Recurrent.graphdef", "linen.Recurrent", "variant"])
def test_layers_of_any_cell(release, name):
    assert_as_recorded(release, name, call(name, load(release, name)))


@since_recurrent
def test_a_saved_variant(release):
    assert_as_recorded(release, "variant", fnrnn.load(release / "variant.safetensors")(X))


@since_recurrent
def test_a_whole_model_in_format_version_2(release):
    path = release / "model.safetensors"
    with safetensors.safe_open(path, "np") as opened:
        assert opened.metadata()["fnrnn.format_version"] == "2"
    model = randomised(Model(fnrnn.load(path, "variant"), nnx.Rngs(0)), seed=0)
    fnrnn.load_into(model, path)
    assert_as_recorded(release, "model", model(X))
    assert_as_recorded(release, "model.lstm", fnrnn.load(path, "lstm")(np.tile(X, 2)[..., :4]))


def test_an_old_module_has_the_structure_of_a_new_one(release):
    old, (graphdef, _) = load(release, "GRU"), load(release, "graphdef")
    new = fnrnn.GRU(3, 5, 2, dropout=0.5, bidirectional=True, rngs=nnx.Rngs(1))
    assert nnx.graphdef(old) == graphdef == nnx.graphdef(new)


def test_public_functions_and_classes(release):
    public = load(release, "public")
    assert len(public) > 40
    assert public == {name: getattr(fnrnn, name) for name in public}


def test_values(release):
    keys = load(release, "IncompatibleKeys")
    assert (len(keys.missing_keys), keys.unexpected_keys) == (4, ["other"])
    padded, lengths = fnrnn.pad_packed_sequence(load(release, "PackedSequence"))
    assert lengths.tolist() == [2, 4]
    np.testing.assert_array_equal(padded[:, 1], X[:, 1])
    assert [(type(error), str(error)) for error in load(release, "errors")] == [
        (fnrnn.ShapeError, "a shape"),
        (fnrnn.CheckpointError, "a file"),
    ]
    assert load(release, "LayerInfo") == [fnrnn.LayerInfo("", "GRU", 3, 5)]
    report = load(release, "ParityReport")
    assert (report.ok, report.divergence.where) == (False, "output")
    assert "Parity fails" in str(report)
    assert "Parity fails" in report._repr_html_()


@pytest.mark.parametrize(
    ("release", "name"),
    [*((release, "orbax") for release in RELEASES), ("d65da2b", "orbax_cells")],
    indirect=["release"],
)
def test_orbax(release, name, tmp_path):
    shutil.unpack_archive(release / f"{name}.zip", tmp_path)
    module, linen = CHECKPOINTS[name](seed=0)
    target = {"nnx": nnx.state(module), "linen": linen.init(jax.random.key(0), X)}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path, target)
    nnx.update(module, restored["nnx"])
    assert_as_recorded(release, name, (module(X), linen.apply(restored["linen"], X)))
