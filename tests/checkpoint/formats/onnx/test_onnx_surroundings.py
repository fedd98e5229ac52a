"""What a graph does around a recurrent node: a constant initial state, and a swap of axes."""

import io
import pickle

import jax
import numpy as np
import onnx
import pytest
import safetensors
import torch
from flax import nnx
from torch import nn

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import run_onnx
from tests.checkpoint.onnx_models import draw_weights, exported, model_of, recurrent
from tests.oracle import assert_close

pytestmark = pytest.mark.xdist_group("dynamo")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 4, 11), np.float32)


class LearnedStart(nn.Module):
    def __init__(self, kind, spread):
        super().__init__()
        self.rnn, self.spread = kind(11, 13, 3, bidirectional=True), spread
        self.h, self.c = nn.Parameter(torch.randn(6, 1, 13)), nn.Parameter(torch.randn(6, 1, 13))

    def forward(self, x):
        h, c = (self.spread(part, x.shape[1]) for part in (self.h, self.c))
        return self.rnn(x, (h, c) if isinstance(self.rnn, nn.LSTM) else h)


SPREADS = {
    "expand": lambda h, batch: h.expand(-1, batch, -1).contiguous(),
    "repeat": lambda h, batch: h.repeat(1, batch, 1),
    "tanh": lambda h, batch: h.tanh().repeat(1, batch, 1),
    "full": lambda h, batch: torch.full((6, batch, 13), 0.3),
}


@pytest.mark.parametrize(
    ("kind", "spread", "dynamo"),
    [
        *((nn.GRU, name, False) for name in SPREADS),
        *((nn.LSTM, "expand", d) for d in (False, True)),
    ],
)
def test_a_learned_state_is_the_default_one(kind, spread, dynamo):
    torch.manual_seed(0)
    options = {"dynamic_axes": {"X": {1: "B"}}}
    if dynamo:
        options = {"dynamic_shapes": [{1: torch.export.Dim("B")}]}
    model = LearnedStart(kind, SPREADS[spread])
    file = exported(model, torch.tensor(X), dynamo=dynamo, input_names=["X"], **options)
    layer = fnrnn.load(file)
    assert (type(layer).__name__, layer.num_layers) == (kind.__name__, 3)
    for x in X, X[:, :3]:
        assert_close(jax.tree.leaves(layer(x)), run_onnx(file.getvalue(), X=x))


def file_with_state(op, state, nodes=(), **attributes):
    node = recurrent(op, [*"XWRB", "", "H"], **attributes)
    nodes = [*map(onnx.parser.parse_node, nodes), node]
    return io.BytesIO(model_of(nodes, draw_weights(op) | state).SerializeToString())


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])  # This GRU is none of PyTorch's.
def test_a_default_state_is_used_everywhere_and_kept(op, tmp_path):
    h = RNG.standard_normal((1, 1, 13), np.float32)
    file = file_with_state(op, {"H": np.tile(h, (1, 4, 1))})
    layer, expected = fnrnn.load(file), run_onnx(file.getvalue(), X=X)[0][:, 0]
    for again in layer, pickle.loads(pickle.dumps(layer)):
        assert_close(nnx.jit(lambda layer: layer(X)[0])(again), expected)
    assert_close(layer(X[:, 1])[0], expected[:, 1])
    packed = fnrnn.pack_padded_sequence(X[:, :2], [6, 6])
    assert_close(fnrnn.pad_packed_sequence(layer(packed)[0])[0], expected[:, :2])
    assert_close(fnrnn.trace(layer, X).output, expected)
    assert not np.allclose(layer(X, jax.tree.map(np.zeros_like, layer(X)[1]))[0], expected)

    for name, model in ("layer", layer), ("model", nnx.Dict(rnn=layer)):
        fnrnn.save(model, path := tmp_path / f"{name}.safetensors")
        assert_close(fnrnn.load(path)(X)[0], expected)
        with safetensors.safe_open(path, "np") as opened:
            assert opened.metadata()["fnrnn.format_version"] == "3"
    if op != "GRU":
        assert_close(layer(X, layer.initial_state(4))[0], expected)
        with pytest.raises(ValueError, match="a default state"):
            fnrnn.to_torch(layer)
        with pytest.raises(ValueError, match="a default state"):
            fnrnn.save(layer, tmp_path / "layer.onnx")


def test_a_state_for_each_row_fits_only_that_batch():
    file = file_with_state("RNN", {"H": RNG.standard_normal((1, 4, 13), np.float32)})
    layer = fnrnn.load(file)
    assert_close(layer(X)[0], run_onnx(file.getvalue(), X=X)[0][:, 0])
    with pytest.raises(fnrnn.ShapeError, match="for a batch of 4, but the input's batch is 3"):
        layer(X[:, :3])


def test_a_state_of_zeros_adds_nothing():
    layer = fnrnn.load(file_with_state("RNN", {"H": np.zeros((1, 4, 13), np.float32)}))
    assert list(layer.state_dict()) == list(nn.RNN(11, 13).state_dict())


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (["H = Erf(G)"], "the operator 'Erf'"),
        (["s = Shape<end = 1>(X)", "n = Cast<to = 1>(s)", "H = Mul(G, n)"], "the sizes"),
    ],
)
def test_a_state_that_cannot_be_evaluated_is_not_dropped_in_silence(nodes, cause):
    file = file_with_state("RNN", {"G": np.ones((1, 1, 13), np.float32)}, nodes)
    with pytest.raises(CheckpointError, match=f"constant initial state.*{cause}.*strict=False"):
        fnrnn.load(file)
    assert type(fnrnn.load(file, strict=False)) is fnrnn.RNN


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_node_behind_a_swap_needs_batch_first(dynamo):
    module = nn.GRU(11, 13, 2, batch_first=True)
    file = exported(module, torch.tensor(X), dynamo=dynamo, input_names=["X"])
    for name in None, fnrnn.list_layers(file)[1].name:
        with pytest.raises(CheckpointError, match="batch_first=True for an input of"):
            fnrnn.load(file, name)
    layer = fnrnn.load(file, batch_first=True)
    assert_close(list(layer(X)), run_onnx(file.getvalue(), X=X))


def test_a_swap_further_up_counts_and_a_weights_transpose_does_not():
    class Model(nn.Module):
        def __init__(self, swaps):
            super().__init__()
            self.swaps, self.linear, self.rnn = swaps, nn.Linear(11, 11), nn.GRU(11, 13)

        def forward(self, x):
            return self.rnn(self.linear(x.transpose(0, 1) if self.swaps else x))

    def load(swaps):
        options = {"dynamo": False, "do_constant_folding": False}
        return fnrnn.load(exported(Model(swaps), torch.tensor(X), **options))

    assert not load(swaps=False).batch_first
    with pytest.raises(CheckpointError, match="batch_first"):
        load(swaps=True)
