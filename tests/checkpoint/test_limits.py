import json
import mmap
import pickle
import tracemalloc
import zipfile
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest
import torch
from onnx import helper

import fnrnn
from fnrnn import CheckpointError
from fnrnn._checkpoint import limits
from fnrnn._checkpoint.formats.torch import inert_pickle
from tests.checkpoint.models import assert_same_layer, make, rezip, to_bytes
from tests.checkpoint.onnx_models import OPSETS, draw_weights, model_of, recurrent

BIG = 2**31 - 2**20  # bytes; just within what one protobuf may hold


def with_pickle(data):
    return rezip(to_bytes(torch.save, {}), lambda name, m: data if name.endswith(".pkl") else m)


def nested(value, depth, width=1):
    for _ in range(depth):
        value = [value] * width
    return value


def test_nesting(write):
    assert len(fnrnn.read_tensors(write(nested(torch.ones(1), limits.MAX_DEPTH)))) == 1
    with pytest.raises(CheckpointError, match="100 levels of nesting"):
        fnrnn.read_tensors(write(nested(torch.ones(1), limits.MAX_DEPTH + 1)))


def test_deep_key_is_never_hashed(write):
    deep = pickle.EMPTY_DICT + pickle.EMPTY_TUPLE + pickle.TUPLE1 * 200_000
    data = deep + pickle.NONE + pickle.SETITEM + pickle.STOP
    assert fnrnn.read_tensors(write(with_pickle(data))) == {}


def test_references_that_multiply(write):
    with pytest.raises(CheckpointError, match="repeated references"):
        fnrnn.list_layers(write(nested(None, 20, width=50)))


def test_tensor_count(write):
    with pytest.raises(CheckpointError, match="250,000 tensors"):
        fnrnn.list_layers(write(nested(torch.ones(1), 2, width=501)))


def test_name_length(write):
    with pytest.raises(CheckpointError, match="1,000 characters in a name"):
        fnrnn.list_layers(write({"k" * 1001: torch.ones(1)}))


def test_pickle_length(write, monkeypatch):
    monkeypatch.setattr(inert_pickle, "MAX_PICKLE_INSTRUCTIONS", 100)
    with pytest.raises(CheckpointError, match="100 pickle instructions"):
        fnrnn.list_layers(write(list(range(100))))


def test_claimed_size(write):
    archive = bytearray(to_bytes(lambda file: np.savez_compressed(file, a=np.ones(3))))
    size = archive.rindex(b"PK\x01\x02") + 24
    archive[size : size + 4] = (2**31).to_bytes(4, "little")
    huge = helper.make_node("Expand", ["W", "shape"], ["wide"])
    nodes = [huge, helper.make_node("Neg", ["wide"], ["V"]), recurrent("RNN", "XVR")]
    graph = model_of(nodes, draw_weights("RNN") | {"shape": [10**9, 1, 1]})
    for value in (
        {"a": torch.ones(1).expand(10**6, 10**6)},
        bytes(archive),
        graph.SerializeToString(),
    ):
        with pytest.raises(CheckpointError, match="claims to hold"):
            fnrnn.list_layers(write(value))
    with pytest.raises(CheckpointError, match="bytes of header"):
        fnrnn.list_layers(write((2**31).to_bytes(8, "little") + b"{}"))


def test_onnx_that_refers_to_itself(write):
    loop = [helper.make_node("Identity", ["V"], ["V"]), recurrent("RNN", "XVR")]
    call = helper.make_node("Again", ["X"], ["Y"], domain="local")
    function = helper.make_function("local", "Again", ["X"], ["Y"], [call], OPSETS)
    for model in (model_of(loop, draw_weights("RNN")), model_of([call], {}, [function])):
        with pytest.raises(CheckpointError, match="levels of nesting"):
            fnrnn.list_layers(write(model.SerializeToString()))


# Each of these writes a layer beside a 2 GB tensor, as a hole that takes no room on disk.


def big_safetensors(path, module):
    fnrnn.save(fnrnn.from_torch(module), path.with_suffix(".safetensors"))
    data = path.with_suffix(".safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    span = [len(data) - start, len(data) - start + BIG]
    big = {"big": {"dtype": "U8", "shape": [BIG], "data_offsets": span}}
    header = json.dumps(json.loads(data[8:start]) | big).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + data[start:])
        file.truncate(file.tell() + BIG)


def big_zip(path, module):
    small = to_bytes(torch.save, {"big": torch.ones(2**16 + 1, dtype=torch.uint8), "rnn": module})
    claims = [pickle.BININT + size.to_bytes(4, "little") for size in (2**16 + 1, BIG)]
    path.write_bytes(rezip(small, lambda name, member: member.replace(*claims)))
    grow_member(path, "archive/data/0", b"")


def big_npz(path, module):
    with path.open("wb") as file:
        np.savez(file, big=0, **{k: v.numpy() for k, v in module.state_dict().items()})
    header = {"descr": "u1", "fortran_order": False, "shape": (BIG,)}
    grow_member(
        path, "big.npy", to_bytes(lambda f: np.lib.format.write_array_header_1_0(f, header))
    )


def grow_member(path, name, head):
    path.write_bytes(rezip(path.read_bytes(), lambda other, old: None if other == name else old))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, head + bytes(8192))
        info = archive.getinfo(name)
        info.file_size = info.compress_size = len(head) + BIG
        archive.start_dir += BIG


def big_legacy(path, module):
    value = {"big": torch.ones(2**16 + 1, dtype=torch.uint8), "rnn": module}
    data = to_bytes(torch.save, value, _use_new_zipfile_serialization=False)
    before, after = data.split((2**16 + 1).to_bytes(8, "little") + b"\1" * (2**16 + 1))
    claims = [pickle.BININT + size.to_bytes(4, "little") for size in (2**16 + 1, BIG)]
    with path.open("wb") as file:
        file.write(before.replace(*claims) + BIG.to_bytes(8, "little"))
        file.seek(BIG, 1)
        file.write(after)
        file.truncate()


def big_onnx(path, module):
    def opening(number, size):
        """The tag and the length of a protobuf field."""
        digits = [size >> shift & 0x7F for shift in range(0, 35, 7)]
        return bytes([number * 8 + 2, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])

    fnrnn.save(fnrnn.from_torch(module), path.with_suffix(".onnx"))
    tensor = onnx.TensorProto(name="big", dims=[BIG], data_type=onnx.TensorProto.UINT8)
    head = tensor.SerializeToString() + opening(9, BIG)
    for number in (5, 7):  # an initialiser in a graph, which protobuf merges with the first
        head = opening(number, len(head) + BIG) + head
    with path.open("wb") as file:
        file.write(path.with_suffix(".onnx").read_bytes() + head)
        file.truncate(file.tell() + BIG)


@pytest.mark.parametrize("write_big", [big_safetensors, big_zip, big_npz, big_legacy, big_onnx])
def test_small_layer_of_a_big_file_leaves_the_rest_unread(write_big, tmp_path):
    module, path = make("rnn_tanh"), tmp_path / "big"
    write_big(path, module)
    assert path.stat().st_size > BIG
    before = psutil.Process().memory_info().rss
    # Holding every map open keeps the pages that were touched resident, where they are counted.
    maps, real = [], mmap.mmap
    with mock.patch("mmap.mmap", lambda *a, **k: maps.append(real(*a, **k)) or maps[-1]):
        assert [info.kind for info in fnrnn.list_layers(path)] == ["RNN"]
        layer = fnrnn.load(path, nonlinearity="tanh", batch_first=module.batch_first, strict=False)
        assert_same_layer(layer, module)
    assert len(maps) == 2
    assert psutil.Process().memory_info().rss - before < BIG / 10
    path.unlink()


def test_only_the_chosen_onnx_node_is_evaluated(write):
    nodes = [
        helper.make_node("Expand", ["one", "shape"], ["wide"]),
        helper.make_node("Concat", ["wide", "wide"], ["V"], axis=2),
        recurrent("RNN", "XVR", name="big"),
        recurrent("RNN", name="small"),
    ]
    constants = draw_weights("RNN") | {"one": np.float32(1), "shape": [1, 13, 2_000_000]}
    path = write(model_of(nodes, constants).SerializeToString())
    tracemalloc.start()
    try:
        assert [info.input_size for info in fnrnn.list_layers(path)] == [4_000_000, 11]
        assert fnrnn.load(path, "small", batch_first=False).input_size == 11
        assert tracemalloc.get_traced_memory()[1] < 20e6  # of the 208 MB that V would take
    finally:
        tracemalloc.stop()
