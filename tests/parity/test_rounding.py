"""Rounding raises no alarm, however large, and does not hide a bug."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import fnrnn
from fnrnn import check_parity
from tests.parity.models import Around, TorchAround, edit, linear_pair, seeded, statuses


def chaotic_rnn():
    rnn = seeded(torch.nn.RNN, 3, 48)
    with torch.no_grad():
        rnn.weight_hh_l0 *= 6
    return rnn, 0.1 * seeded(torch.randn, 400, 2, 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types(dtype):
    gru = seeded(torch.nn.GRU, 5, 7).to(getattr(torch, dtype))
    x, port = seeded(torch.randn, 300, 3, 5), fnrnn.from_torch(gru)
    report = check_parity(gru, x, against=port)
    assert (report.ok, report.dtype) == (True, dtype)
    assert report.rows[0].error > 1e-4
    edit(port.bias_hh_l0, lambda bias: jnp.roll(bias, 7))
    assert statuses(check_parity(gru, x, against=port))["output"] == "differs"


def test_port_that_computes_in_a_coarser_dtype_is_judged_in_it():
    cell = seeded(torch.nn.GRUCell, 5, 7)
    port = fnrnn.GRUCell(5, 7, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    port.load_state_dict(cell.state_dict())
    report = check_parity(cell, against=port)
    assert (report.ok, report.dtype) == (True, "bfloat16")


def test_float64_sees_what_float32_cannot():
    identity, x = torch.nn.Identity(), np.linspace(-1, 1, 5)
    port = Around(None, lambda _, x: x * (1 + 1e-9))
    assert check_parity(identity, x.astype(np.float32), against=port).ok
    assert not check_parity(identity, x, against=port).ok


def test_chaos_is_judged_on_the_steps_before_it_sets_in():
    rnn, x = chaotic_rnn()
    port = fnrnn.from_torch(rnn)
    assert np.abs(port(x)[0] - rnn(x)[0].detach().numpy()).max() > 1
    report = check_parity(rnn, x, against=port)
    assert report.ok
    assert (statuses(report)["output"], statuses(report)["h_n"]) == ("ok", "unclear")
    wrong = Around(port, lambda rnn, x: rnn(1.01 * x))
    assert statuses(check_parity(rnn, x, against=wrong))["output"] == "differs"


def test_nothing_is_proved_by_chaos_alone():
    rnn, x = chaotic_rnn()
    model, port = (
        TorchAround(rnn, lambda m, x: m(x)[1]),
        Around(fnrnn.from_torch(rnn), lambda m, x: m(x)[1]),
    )
    report = check_parity(model, x, against=port)
    assert not report.ok
    assert "differs" not in statuses(report).values()
    assert "unproven" in str(report)


def test_relu_that_rounding_puts_on_the_other_side_of_its_kink():
    x = np.array([1.0, 0.5, 2.0], np.float32)
    model = TorchAround(None, lambda _, x: torch.relu(x - 1))
    report = check_parity(model, x, against=Around(None, lambda _, x: nnx.relu(x - 1 + 1e-7)))
    assert report.ok
    assert report.rows[1].error > 0.01


def test_nan_in_the_port_differs_and_nan_in_pytorch_is_set_aside():
    x = np.array([-1.0, 4.0, 9.0], np.float32)
    root, port = TorchAround(None, lambda _, x: x.sqrt()), Around(None, lambda _, x: jnp.sqrt(x))
    report = check_parity(root, x, against=port)
    assert report.ok
    assert "1 entries are not finite" in report.rows[0].note
    assert not check_parity(root, -np.abs(x), against=port).ok
    absolute = TorchAround(None, lambda _, x: x.abs().sqrt())
    assert check_parity(absolute, x, against=port).rows[0].error == np.inf


def test_gradient_that_cancels_to_zero():
    linear, ported = linear_pair(3, 5)
    model = TorchAround(linear, lambda m, x: m(x).log_softmax(0))
    port = Around(ported, lambda m, x: nnx.log_softmax(m(x), 0))
    assert check_parity(model, seeded(torch.randn, 40, 3), against=port).ok
