import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_tensors

# Never regenerate this file: it stands for those that users have written.
VERSION_1 = Path(__file__).with_name("version_1.safetensors")
CONFIG = {"input_size": 2, "hidden_size": 3, "bias": True, "num_layers": 2, "batch_first": True}
CONFIG |= {"dropout": 0.25, "bidirectional": True, "proj_size": 2}


def test_version_1_still_loads():
    layer = fnrnn.load(VERSION_1)
    assert isinstance(layer, fnrnn.LSTM)
    assert {key: getattr(layer, key) for key in CONFIG} == CONFIG
    assert (layer.cell_clip, layer.dtype) == ((-1.5, 2.0), np.float32)
    values = np.concatenate([np.ravel(value) for value in layer.state_dict().values()])
    np.testing.assert_array_equal(values, np.arange(360, dtype=np.float32) / 512)


def test_version_1_is_still_what_is_written(tmp_path):
    fnrnn.save(fnrnn.load(VERSION_1), tmp_path / "again.safetensors")
    paths = (tmp_path / "again.safetensors", VERSION_1)
    new, old = (safetensors.safe_open(path, "pt").metadata() for path in paths)
    assert new == old
    new, old = (dict(safetensors.deserialize(path.read_bytes())) for path in paths)
    assert new == old


def with_metadata(version="1", **changes):
    with safetensors.safe_open(VERSION_1, "pt") as file:
        config = json.loads(file.metadata()["fnrnn.config"]) | changes
    metadata = {"fnrnn.format_version": version, "fnrnn.config": json.dumps(config)}
    return safetensors.torch.save(safetensors.torch.load_file(VERSION_1), metadata)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "4"}, "format version 4, but .* up to version 3. Upgrade"),
        ({"kind": "GRU"}, "says kind='GRU', but its weights 'LSTM'"),
        ({"num_layers": 3}, "says num_layers=3, but its weights 2"),
        ({"dropout": 7}, "wrong setting: dropout"),
        ({"batch_first": "no"}, "wrong setting: batch_first"),
        ({"cell_clip": [2, 1]}, "wrong setting: cell_clip"),
        ({"dtype": "int8"}, "wrong setting: dtype"),
    ],
)
def test_wrong_metadata(changes, message, write):
    with pytest.raises(CheckpointError, match=message):
        fnrnn.load(write(with_metadata(**changes)))


def test_dtypes(write):
    names = "float64 float16 bfloat16 int64 int8 uint8 bool float8_e4m3fn float8_e5m2"
    tensors = {n: (torch.rand(3, 5) * 9).to(getattr(torch, n)) for n in names.split()}
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(2.0)}
    found = fnrnn.read_tensors(write(safetensors.torch.save(tensors)))
    assert_same_tensors({name: found[name] for name in tensors}, tensors)


@pytest.mark.parametrize(
    ("old", "new", "message"), [(b"[8,16]", b"[4,12]", "overlaps"), (b"[2]", b"[1]", "but 8 bytes")]
)
def test_header_must_fit_the_bytes(old, new, message, write):
    data = safetensors.torch.save({"a": torch.ones(2), "b": torch.ones(2)})
    with pytest.raises(CheckpointError, match=message):
        fnrnn.read_tensors(write(data.replace(old, new)))
