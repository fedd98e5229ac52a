"""Right ports pass, every tensor is compared, and the models are left alone."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_sequence

import fnrnn
from fnrnn import check_parity
from tests.parity.models import (
    LENGTHS,
    Around,
    TorchAround,
    linear_pair,
    seeded,
    statuses,
    tagger_pair,
    tokens,
)


def test_compares_outputs_states_and_every_gradient():
    lstm = seeded(torch.nn.LSTM, 5, 7, 3, batch_first=True, dropout=0.5, bidirectional=True)
    x = seeded(torch.randn, 4, 6, 5)
    x[1], x[2, 1:] = torch.nan, torch.nan
    hx = (np.random.default_rng(0).normal(size=(6, 4, 7)), jnp.ones((6, 4, 7)))
    report = check_parity(lstm, x, hx, lengths=[5, 0, 1, 4])
    gradients = ["input", "hx[0]", "hx[1]", *lstm.state_dict()]
    names = ["output", "h_n", "c_n", *(f"grad {name}" for name in gradients)]
    assert report.ok
    assert [(row.name, row.status, row.note) for row in report.rows] == [
        (n, "ok", "") for n in names
    ]
    assert all(0 < row.error < 2e-6 and 0 < row.torch_error < 2e-6 for row in report.rows)


def test_unbatched_input_with_a_length():
    report = check_parity(seeded(torch.nn.GRU, 5, 7), seeded(torch.randn, 6, 5), lengths=4)
    assert set(statuses(report).values()) == {"ok"}


def test_packed_input():
    rows = [seeded(torch.randn, length, 5) for length in (2, 4, 3)]
    report = check_parity(seeded(torch.nn.GRU, 5, 7), pack_sequence(rows, enforce_sorted=False))
    assert report.ok
    assert statuses(report)["grad input"] == "ok"


def test_whole_model_is_compared_in_full_and_left_as_it_was():
    model, port = tagger_pair()
    model.embed.weight.requires_grad_(False)
    model.norm.weight.grad = torch.ones(7)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    graph, state = nnx.split(nnx.clone(port))
    with torch.no_grad():
        report = check_parity(model, tokens(), against=port, lengths=LENGTHS)
    outputs = ["output['logits']", "output['features']"]
    assert statuses(report) == dict.fromkeys([*outputs, *(f"grad {n}" for n in weights)], "ok")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert [n for n, p in model.named_parameters() if p.grad is not None] == ["norm.weight"]
    assert model.norm.weight.grad.eq(1).all()
    assert not model.embed.weight.requires_grad
    assert torch.equal(torch.get_rng_state(), random_state)
    assert nnx.graphdef(port) == graph
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), nnx.state(port), state))


def test_wrapped_weights_are_compared_as_plain_ones():
    gru = seeded(torch.nn.GRU, 5, 7, 2)
    prune.l1_unstructured(gru, "weight_ih_l0", 0.5)
    parametrizations.weight_norm(gru, "weight_hh_l0")
    with pytest.warns(FutureWarning):
        torch.nn.utils.weight_norm(gru, "weight_hh_l1")
    x, keys = seeded(torch.randn, 6, 3, 5), list(gru.state_dict())
    before = gru(x)[0]
    report = check_parity(torch.nn.DataParallel(gru), x, against=fnrnn.from_torch(gru))
    assert set(statuses(report).values()) == {"ok"}
    assert {"grad weight_ih_l0", "grad weight_hh_l0", "grad weight_hh_l1"} <= statuses(
        report
    ).keys()
    assert list(gru.state_dict()) == keys
    assert torch.equal(gru(x)[0], before)


def test_model_that_names_float32_and_writes_into_its_input():
    def forward(linear, x):
        return linear(x.relu_().float() + torch.ones(3, dtype=torch.float32)) @ torch.eye(3)

    linear, ported = linear_pair()
    x = seeded(torch.randn, 4, 3)
    port = Around(ported, lambda linear, x: linear(nnx.relu(x) + 1))
    report = check_parity(TorchAround(linear, forward), x, against=port)
    assert report.ok
    assert report.rows[0].torch_error > 0  # so the reference did run in float64
    assert x.min() < 0


def test_batch_norm_uses_its_running_statistics():
    norm, port = torch.nn.BatchNorm1d(3), nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    x = seeded(torch.randn, 6, 3)
    norm(3 * x + 1)
    fnrnn.load_into(port, norm.state_dict())
    assert check_parity(norm, x, against=port).ok
    assert norm.num_batches_tracked == 1
    np.testing.assert_array_equal(port.mean[...], norm.running_mean)


def test_torchscript():
    linear, port = linear_pair()
    with pytest.warns(DeprecationWarning, match="jit"):
        scripted = torch.jit.script(linear)
    assert statuses(check_parity(scripted, torch.ones(2, 3), against=port))["grad weight"] == "ok"


GRU, LINEAR, X = torch.nn.GRU(3, 5), torch.nn.Linear(3, 3), torch.ones(4, 2, 3)
ABSTRACT = nnx.eval_shape(lambda: fnrnn.GRU(3, 5, rngs=nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((fnrnn.GELU(), X), {}, TypeError, "torch_module must be a torch.nn.Module"),
        ((LINEAR, X), {}, TypeError, "against must be the Flax port of .*Linear"),
        ((GRU, X), {"against": GRU}, TypeError, "against must be an nnx.Module"),
        ((GRU, X), {"against": ABSTRACT}, ValueError, "only a shape for"),
        ((LINEAR,), {"against": fnrnn.GELU()}, TypeError, "inputs must be given"),
        ((GRU, X), {"lengths": [4]}, fnrnn.ShapeError, r"lengths must have shape \(2,\)"),
        ((GRU, X), {"lengths": [5, 1]}, ValueError, "from 0 to T = 4"),
        ((GRU, X), {"lengths": [1.5, 1]}, TypeError, "lengths must be integers"),
        ((GRU, pack_sequence([X[0]])), {"lengths": [2]}, ValueError, "holds its own"),
        ((torch.nn.GRUCell(3, 5), X[0]), {"lengths": [1, 1]}, TypeError, "needs a recurrent layer"),
        ((torch.nn.LSTM(3, 5), X, (torch.ones(1, 2, 5), torch.ones(1, 1, 5))), {"lengths": [1, 1]},
         fnrnn.ShapeError, r"hx\[1\] must have shape"),
        ((TorchAround(LINEAR, lambda m, x: None), X), {"against": fnrnn.GELU()},
         ValueError, "at least one tensor"),
    ],
)  # fmt: skip
def test_bad_arguments(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        check_parity(*arguments, **keywords)
