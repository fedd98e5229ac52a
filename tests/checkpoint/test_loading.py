import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint import fuzz, models
from tests.checkpoint.models import assert_same_layer, assert_same_tensors, make, to_bytes


def as_npz(tensors, save=np.savez):
    return to_bytes(lambda file: save(file, **{k: v.numpy() for k, v in tensors.items()}))


def scripted(module):
    with models.quietly():
        return to_bytes(torch.jit.save, torch.jit.script(module))


LEGACY = {"_use_new_zipfile_serialization": False}
STATE_DICTS = {
    "zip": lambda m: to_bytes(torch.save, m.state_dict()),
    "legacy": lambda m: to_bytes(torch.save, m.state_dict(), **LEGACY),
    "safetensors": lambda m: safetensors.torch.save(m.state_dict()),
    "npz": lambda m: as_npz(m.state_dict()),
    "compressed_npz": lambda m: as_npz(m.state_dict(), np.savez_compressed),
}
WHOLE_MODULES = {
    "pickled": lambda m: to_bytes(torch.save, m),
    "pickled_legacy": lambda m: to_bytes(torch.save, m, **LEGACY),
    "torchscript": scripted,
}


@pytest.mark.parametrize("form", STATE_DICTS | WHOLE_MODULES)
def test_every_layer_from_every_format(form, write):
    model = models.everything()
    path = write((STATE_DICTS | WHOLE_MODULES)[form](model), "misleading.onnx")
    order = sorted if form == "safetensors" else list  # as its package lays them out
    state = model.state_dict()
    assert_same_tensors(fnrnn.read_tensors(path), {key: state[key] for key in order(state)})

    infos = fnrnn.list_layers(path)
    assert [info.name for info in infos] == order(model)
    for info in infos:
        module = model[info.name]
        sizes = [getattr(module, k, v) for k, v in {"num_layers": 1, "bidirectional": 0}.items()]
        rest = (*sizes, getattr(module, "proj_size", 0), module.bias)
        assert info == fnrnn.LayerInfo(info.name, type(module).__name__, 5, 7, *rest)
        overrides = models.unrecorded(module) if form in STATE_DICTS else {}
        layer = fnrnn.load(path, info.name, **overrides)
        assert_same_layer(layer, module)
        assert layer.deterministic


@pytest.mark.parametrize("name", ["rnn_relu", "gru", "lstm", "rnn_cell"])
def test_traced_module_gives_its_settings(name, write):
    module = make(name).eval()
    with models.quietly():
        traced = torch.jit.trace(module, torch.tensor(models.draw_inputs(module)[0]))
    assert_same_layer(fnrnn.load(write(to_bytes(torch.jit.save, traced))), module)


def test_more_than_ten_layers(write):
    module = nn.GRU(2, 3, 12)
    assert_same_layer(
        fnrnn.load(write(dict(sorted(module.state_dict().items()))), batch_first=False), module
    )


def test_files_load_without_torch_and_onnx_says_what_to_install(tmp_path):
    for name, data in fuzz.samples().items():
        (tmp_path / name).write_bytes(data)
    script = """if True:
        import json, pathlib, sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        import fnrnn
        results = {}
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                info = fnrnn.list_layers(path)[0]
                fnrnn.load(path, info.name, batch_first=False)
                results[path.name] = info.hidden_size
            except ImportError as error:
                results[path.name] = str(error)
        print(json.dumps(results))
    """
    command = [sys.executable, "-c", script, tmp_path]
    results = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert results.keys() == fuzz.samples().keys()
    for name, result in results.items():
        assert "pip install onnx" in result if "onnx" in name else result == 3


class TestNames:
    @pytest.fixture
    def path(self, write) -> Path:
        both = nn.ModuleDict({"rnn": make("gru"), "cell": make("lstm_cell")})
        return write({"model": both.state_dict(), "ema": {"rnn": make("lstm").state_dict()}})

    def test_full_name_or_unique_ending(self, path):
        assert isinstance(fnrnn.load(path, "ema.rnn", batch_first=False), fnrnn.LSTM)
        assert isinstance(fnrnn.load(path, "cell"), fnrnn.LSTMCell)

    @pytest.mark.parametrize(
        ("name", "cause"), [(None, "has 3 layers"), ("rnn", "2 layers match"), ("ell", "no layers")]
    )
    def test_bad_name_gets_the_list(self, path, name, cause):
        there = r"'model.rnn' \(GRU\), 'model.cell' \(LSTMCell\), 'ema.rnn' \(LSTM\)"
        with pytest.raises(CheckpointError, match=f"{cause}.*{there}"):
            fnrnn.load(path, name)

    def test_no_layer(self, write):
        path = write(nn.Linear(2, 3).state_dict())
        assert fnrnn.list_layers(path) == []
        with pytest.raises(CheckpointError, match="no recurrent layer"):
            fnrnn.load(path)

    def test_wrong_types(self, path):
        with pytest.raises(TypeError, match="name must be a string"):
            fnrnn.load(path, 0)
        with pytest.raises(TypeError, match="path must be"):
            fnrnn.load({})
        with pytest.raises(FileNotFoundError):
            fnrnn.load(path.with_name("absent"))


class TestOverrides:
    @pytest.mark.parametrize("name", ["rnn_tanh", "rnn_cell"])
    def test_nonlinearity_is_never_guessed(self, name, write):
        with pytest.raises(CheckpointError, match="nonlinearity='relu'"):
            fnrnn.load(write(make(name).state_dict()))

    def test_batch_first_is_never_guessed(self, write):
        path = write(make("gru").state_dict())
        with pytest.raises(CheckpointError, match=r"batch_first=True for an input of \(B, T, I\)"):
            fnrnn.load(path)
        layer = fnrnn.load(path, batch_first=True)
        assert (layer.batch_first, layer.dropout) == (True, 0)

    def test_one_error_names_all_that_is_missing(self, write):
        with pytest.raises(CheckpointError, match=r"nonlinearity='relu'.*batch_first=False"):
            fnrnn.load(write(make("rnn_relu").state_dict()))

    def test_they_win_over_the_file(self, write):
        options = {"param_dtype": jnp.bfloat16, "implementation": "xla", "hidden_size": 7}
        layer = fnrnn.load(write(make("gru")), batch_first=False, **options)
        assert (layer.batch_first, layer.dropout, layer.implementation) == (False, 0.25, "xla")
        assert layer.weight_hh_l2.dtype == jnp.bfloat16

    @pytest.mark.parametrize(
        ("override", "message"),
        [
            ({"nonlinearity": "relu"}, "takes no nonlinearity.*batch_first"),
            ({"batchfirst": True}, "takes no batchfirst"),
            ({"hidden_size": 8}, "hidden_size=7, not 8"),
        ],
    )
    def test_wrong_ones(self, override, message, write):
        with pytest.raises(CheckpointError, match=message):
            fnrnn.load(write(make("gru").state_dict()), **override)


class TestOddWeights:
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda s: s.pop("bias_hh_l1"), "bias_hh_l1 is missing"),
            (lambda s: s.pop("weight_hh_l0"), "must hold weight_hh_l0"),
            (lambda s: s.update(weight_ih_l2=torch.ones(21, 7)), r"weight_ih_l2 has shape \(21, 7"),
            (lambda s: s.update(weight_hh_l0=s["weight_hh_l0"].T), "fits no cell"),
            (lambda s: s.update(weight_ih_l999999999=torch.ones(1)), "unexpected"),
            (lambda s: s.update(w_hh_l0=torch.ones(21, 7)), "two spellings"),
        ],
    )
    def test_broken_layer_is_reported_and_its_neighbour_loads(self, change, message, write):
        state = make("gru").state_dict()
        change(state)
        path = write({"bad": state, "good": make("lstm_cell").state_dict()})
        with pytest.warns(UserWarning, match=message):
            assert [info.name for info in fnrnn.list_layers(path)] == ["good"]
        with pytest.raises(CheckpointError, match=message):
            fnrnn.load(path, "bad")
        assert_same_layer(fnrnn.load(path, "good"), make("lstm_cell"))

    def test_integer_weights(self, write):
        state = {k: v.to(torch.int8) for k, v in make("gru_cell").state_dict().items()}
        with pytest.raises(CheckpointError, match="weight_ih is int8"):
            fnrnn.load(write(state))

    def test_lone_bias_gets_a_zero_partner(self, write):
        module = make("lstm_cell")
        nn.init.zeros_(module.bias_hh)
        state = {key: value for key, value in module.state_dict().items() if key != "bias_hh"}
        assert_same_layer(fnrnn.load(write(state)), module)

    def test_mixed_dtypes_widen(self, write):
        module = make("gru_cell")
        state = {"weight_ih": module.weight_ih.bfloat16(), "weight_hh": module.weight_hh.half()}
        module.load_state_dict(state)
        assert_same_layer(fnrnn.load(write(state)), module)
