import argparse
import collections
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint import models
from tests.checkpoint.models import assert_same_layer, assert_same_tensors, make, rezip, to_bytes

both_containers = pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}], ids=["zip", "legacy"]
)
Pair = collections.namedtuple("Pair", ["first", "second"])


class Slotted:
    __slots__ = ("weight",)


class Attributes(dict):
    pass


class Tagged(torch.Tensor):
    pass


class Calls:
    """Unpickling this calls `function(*args)`."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@both_containers
def test_views_of_one_storage(options, write):
    base = torch.arange(120.0).reshape(4, 5, 6)
    complex_ = torch.randn(3, dtype=torch.complex64)
    tensors = {
        "offset": base[2],
        "transposed": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(3, 6),
        "scalar": base[3, 4, 5],
        "empty": base[:0],
        "conjugate": complex_.conj(),
        "negative": torch._neg_view(base[1]),
    }
    arrays = fnrnn.read_tensors(write(tensors, **options))
    assert_same_tensors(arrays, tensors)
    assert all(a.flags.owndata and a.flags.writeable for a in arrays.values())


@both_containers
def test_dtypes(options, write):
    names = (
        "float16 bfloat16 float64 int8 int16 int32 int64 uint8 bool complex128 uint16 float8_e5m2"
    )
    tensors = {n: (torch.rand(3, 5) * 9).to(getattr(torch, n)) for n in names.split()}
    assert_same_tensors(fnrnn.read_tensors(write(tensors, **options)), tensors)


@both_containers
def test_weights_from_a_gpu(options, write, monkeypatch):
    module = make("lstm")
    weights_first = sorted(module.parameters(), key=lambda p: -p.ndim)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights_first), weights_first)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = write(module.state_dict(), **options)
    assert b"cuda:3" in path.read_bytes()
    assert_same_layer(fnrnn.load(path, batch_first=False), module)


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_training_checkpoint(protocol, options, write):
    a, b, slotted = torch.randn(2), torch.randn(3), Slotted()
    slotted.weight = nn.Parameter(a)
    slotted.weight.note = "a parameter with state"
    args = argparse.Namespace(scale=b.as_subclass(Tagged), tags={"x"}, frozen=frozenset([2**70]))
    args.itself = args
    checkpoint = {
        "epoch": 3,
        "optimizer": {"state": {0: {"moment": a}}, "groups": [{"lr": 0.1}]},
        "history": [None, (b, b"bytes"), Pair(a, 1.5)],
        "args": args,
        "mean": np.asfortranarray(torch.outer(a, b).numpy().astype(">f4")),
        "words": np.array(["not", "numbers"]),
        ("odd", "key"): a,
    } | ({"slotted": slotted} if protocol > 1 else {})
    want = {"optimizer.state.0.moment": a, "history.1.0": b}
    want |= {"history.2.0" if protocol > 1 else "history.2.2.0": a, "args.scale": b}
    want |= {"mean": torch.outer(a, b), "<key 6>": a} | (
        {"slotted.weight": a} if protocol > 1 else {}
    )
    path = write(checkpoint, pickle_protocol=protocol, **options)
    assert_same_tensors(fnrnn.read_tensors(path), want)


@both_containers
def test_pickled_module_gives_its_state_dict(options, write):
    shared = nn.BatchNorm1d(3)
    model = nn.Sequential(shared, make("gru"), shared)
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    model.cache = torch.ones(1)
    assert_same_tensors(fnrnn.read_tensors(write(model, **options)), model.state_dict())


@both_containers
def test_nothing_is_imported_or_called(options, write, tmp_path, monkeypatch):
    (tmp_path / "canary.py").write_text("def sing(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    marker = tmp_path / "marker"
    value = {
        "call": Calls(marker.mkdir),
        "code": Calls(exec, f"open({str(marker)!r}, 'w').close()"),
        "import": Calls(__import__("canary").sing),
        "rnn": make("lstm_cell").state_dict(),
    }
    path = write(value, **options)
    del sys.modules["canary"]
    assert_same_layer(fnrnn.load(path), make("lstm_cell"))
    assert not marker.exists()
    assert "canary" not in sys.modules


@both_containers
def test_tensors_without_a_numpy_form_are_named(options, write):
    with models.quietly():
        quantised = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
        sparse = torch.eye(2).to_sparse()
    value = {"s": sparse, "q": quantised, "m": torch.ones(1, device="meta")}
    value |= {"a.b": torch.ones(1), "a": {"b": torch.ones(2)}, "kept": torch.ones(2)}
    reasons = "'s' is sparse.*'q' is quantised.*'m' is on the meta.*'a.b' is the name of two"
    with pytest.warns(UserWarning, match=reasons):
        assert list(fnrnn.read_tensors(write(value, **options))) == ["kept"]


def test_variants_of_the_zip(write):
    tensors = {"a": torch.randn(2, 3).bfloat16(), "b": torch.randn(4).bfloat16()}
    data = to_bytes(torch.save, tensors)

    def big_endian(name, member):
        if "/data/" in name:
            return np.frombuffer(member, np.uint16).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else member

    with config.patch({"save.compute_crc32": False}):
        unchecked = to_bytes(torch.save, tensors)
    for variant in (
        rezip(data, compression=zipfile.ZIP_DEFLATED),
        rezip(data, big_endian),
        unchecked,
    ):
        assert_same_tensors(fnrnn.read_tensors(write(variant)), tensors)


def test_damaged_storage(write):
    tensor = torch.arange(8.0)
    data = to_bytes(torch.save, {"a": tensor})
    damaged = {
        "fails its checksum": data.replace(tensor.numpy().tobytes(), bytes(32)),
        "is missing": rezip(data, lambda name, m: None if name.endswith("data/0") else m),
        "reaches byte 32": rezip(data, lambda name, m: m[:28] if name.endswith("data/0") else m),
        "zip archive is truncated or damaged": data.replace(b"archive/version", bytes(15)),
        "other than deflate": rezip(data, compression=zipfile.ZIP_BZIP2),
    }
    for message, variant in damaged.items():
        with pytest.raises(CheckpointError, match=message):
            fnrnn.read_tensors(write(variant))


def test_dictionary_whose_keys_are_attributes(write):
    value = Attributes(a=torch.ones(2))
    value.a = value["a"]
    assert_same_tensors(fnrnn.read_tensors(write(value)), value)


def test_python_2_dictionary(write):
    value = Calls(collections.OrderedDict, [["a", torch.ones(2)]])
    assert_same_tensors(fnrnn.read_tensors(write(value)), {"a": torch.ones(2)})


def test_frozen_torchscript_says_so(write):
    with models.quietly():
        frozen = torch.jit.freeze(torch.jit.script(make("gru_cell").eval()))
    with pytest.raises(CheckpointError, match=r"before torch\.jit\.freeze"):
        fnrnn.list_layers(write(to_bytes(torch.jit.save, frozen)))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_pickle_of_arrays(protocol, write):
    module = make("lstm")
    arrays = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    assert_same_layer(
        fnrnn.load(write(pickle.dumps({"rnn": arrays}, protocol)), batch_first=False), module
    )
    with pytest.warns(UserWarning, match=r"'a' was pickled without torch\.save"):
        assert fnrnn.read_tensors(write(pickle.dumps({"a": torch.ones(2)}, protocol))) == {}


def test_plain_pickle_runs_nothing(write, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    assert list(fnrnn.read_tensors(write(pickle.dumps([Trap(), np.ones(1)])))) == ["1"]
    assert not (tmp_path / "made").exists()


def test_exported_program_is_named(write):
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(CheckpointError, match=r"a \.pt2 archive"):
        fnrnn.load(write(to_bytes(torch.export.save, program)))
