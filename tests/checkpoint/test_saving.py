import io
import resource

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from flax import nnx
from torch import nn

import fnrnn
from tests.checkpoint.models import MODULES, assert_same_layer, draw_inputs, make, run_onnx
from tests.oracle import assert_close

SUFFIXES = [".safetensors", ".pt", ".onnx"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODULES)
def test_pytorch_loads_what_we_save(name, dtype, tmp_path):
    module = make(name).to(dtype)
    layer = fnrnn.from_torch(module)
    for suffix, read in [(".pt", torch.load), (".safetensors", safetensors.torch.load_file)]:
        fnrnn.save(layer, path := str(tmp_path / f"layer{suffix}"))
        fresh = MODULES[name]()
        fresh.load_state_dict(read(path), assign=True)
        assert_same_layer(layer, fresh)
        assert_same_layer(fnrnn.load(path), module)


def test_the_settings_survive_pytorchs_own_load_and_save(tmp_path):
    module = make("rnn_relu")
    fnrnn.save(fnrnn.from_torch(module), tmp_path / "layer.pt")
    state = torch.load(tmp_path / "layer.pt", weights_only=True)
    module.load_state_dict(state, strict=True)
    torch.save({"epoch": 3, "model": state}, tmp_path / "training.pt")
    assert_same_layer(fnrnn.load(tmp_path / "training.pt"), module)


def test_our_own_options_survive(tmp_path):
    cell = fnrnn.LSTMCell(2, 3, cell_clip=np.float32(2), dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for suffix in SUFFIXES[:2]:
        fnrnn.save(cell, tmp_path / f"cell{suffix}")
        again = fnrnn.load(tmp_path / f"cell{suffix}")
        assert (again.cell_clip, again.dtype, again.param_dtype) == (2, jnp.bfloat16, jnp.float32)
    with pytest.raises(ValueError, match="cannot express cell_clip=2"):
        fnrnn.save(cell, tmp_path / "cell.onnx")


@pytest.mark.parametrize("name", [name for name in MODULES if name != "lstm_projected"])
def test_onnx_runtime_gives_our_numbers(name, tmp_path):
    layer, path = fnrnn.from_torch(make(name).eval()), tmp_path / "layer.onnx"
    fnrnn.save(layer, path)
    onnx.checker.check_model(path, full_check=True)
    is_cell = name.endswith("cell")
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert ops.count(name.partition("_")[0].upper()) == (1 if is_cell else layer.num_layers)
    for steps, lengths in [(6, [6, 0, 3, 1]), (9, [4, 2])]:
        x, hx = draw_inputs(layer, steps, len(lengths))
        inputs = {"input": x, **dict(zip(["h_0", "c_0"], jax.tree.leaves(hx), strict=False))}
        options = {} if is_cell else {"lengths": np.array(lengths, np.int32)}
        want = layer(x, hx, **options)
        assert_close(run_onnx(path, **inputs, **options), jax.tree.leaves(want))


def test_one_layer_comes_back_from_onnx(tmp_path):
    module = nn.RNN(5, 7, nonlinearity="relu", batch_first=True, bidirectional=True).bfloat16()
    fnrnn.save(fnrnn.from_torch(module), tmp_path / "layer.onnx")
    assert_same_layer(fnrnn.load(tmp_path / "layer.onnx"), module.float())


def test_what_cannot_be_saved_leaves_nothing(tmp_path):
    layer = fnrnn.from_torch(make("lstm_projected"))
    with pytest.raises(ValueError, match="cannot express proj_size=3"):
        fnrnn.save(layer, tmp_path / "layer.onnx")
    with pytest.raises(
        ValueError, match=r"must end in \.safetensors, \.pt, \.pth, \.onnx.*layer\.npz"
    ):
        fnrnn.save(layer, tmp_path / "layer.npz")
    with pytest.raises(TypeError, match="no weights"):
        fnrnn.save(fnrnn.GELU(), tmp_path / "layer.pt")
    with pytest.raises(TypeError, match="fnrnn's NNX modules"):
        fnrnn.save(make("gru"), tmp_path / "layer.pt")
    with pytest.raises(FileNotFoundError, match=r"absent/layer\.pt"):
        fnrnn.save(layer, tmp_path / "absent" / "layer.pt")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_that_fails_half_way_leaves_the_old_file(suffix, tmp_path):
    layer, path = fnrnn.from_torch(nn.GRU(50, 70)), tmp_path / f"layer{suffix}"
    path.write_text("old")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limit[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*layer{suffix}"):
            fnrnn.save(layer, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_replacing_keeps_links_and_permissions(tmp_path):
    module, path, link = make("gru_cell"), tmp_path / "target", tmp_path / "link.safetensors"
    path.touch(0o600)
    link.symlink_to(path)
    fnrnn.save(fnrnn.from_torch(module), link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert_same_layer(fnrnn.load(path), module)


def test_open_files(tmp_path):
    module = make("rnn_relu")
    fnrnn.save(fnrnn.from_torch(module), buffer := io.BytesIO())
    assert_same_layer(fnrnn.load(buffer), module)
    with (tmp_path / "layer.pth").open("wb") as file:
        fnrnn.save(fnrnn.load(buffer), file)
    module.load_state_dict(torch.load(tmp_path / "layer.pth"))
    with (tmp_path / "layer.pth").open("rb") as file:
        assert fnrnn.read_tensors(file).keys() == module.state_dict().keys()
    with pytest.raises(TypeError, match="binary file, but got StringIO"):
        fnrnn.load(io.StringIO())


@pytest.mark.parametrize("writes", [1, 4, 9])
def test_ctrl_c_while_pytorch_writes(writes, tmp_path, monkeypatch):
    class Interrupted(io.FileIO):
        count = 0

        def write(self, data):
            self.count += 1
            if self.count == writes:
                raise KeyboardInterrupt
            return super().write(data)

    layer = fnrnn.from_torch(make("gru"))
    monkeypatch.setattr(type(tmp_path), "open", lambda path, mode: Interrupted(path, mode))
    with pytest.raises(KeyboardInterrupt):
        fnrnn.save(layer, tmp_path / "layer.pt")
    assert list(tmp_path.iterdir()) == []
