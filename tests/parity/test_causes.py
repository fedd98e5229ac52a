"""Each planted fault is caught, placed and named."""

from dataclasses import astuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import fnrnn
from fnrnn import check_parity
from tests.parity.models import (
    LENGTHS,
    Around,
    TorchAround,
    edit,
    linear_pair,
    seeded,
    statuses,
    tagger_pair,
    tokens,
)

LAST_STEP = 22  # of the inputs that check_parity draws


def finding(*arguments, **keywords):
    """Where a check that must fail diverges, and its first cause."""
    report = check_parity(*arguments, **keywords)
    assert not report.ok
    return astuple(report.divergence), report.causes[0] if report.causes else None


def pair(kind, *sizes, **options):
    module = seeded(getattr(torch.nn, kind), *sizes, **options)
    return module, fnrnn.from_torch(module)


def merge_biases(port):
    edit(port.bias_ih_l0, lambda bias: bias + port.bias_hh_l0[...])
    edit(port.bias_hh_l0, jnp.zeros_like)


def test_swapped_gates():
    gru, port = pair("GRU", 5, 7)
    for name in gru.state_dict():
        edit(getattr(port, name), lambda w: jnp.concatenate([w[7:14], w[:7], w[14:]]))
    place, cause = finding(gru, against=port)
    assert place == ("", "output", 0, False, 0)
    assert cause.startswith("swapped gates: the port has them in the order z, r, n in weight_ih_l0")


def test_merged_biases_break_a_gru():
    gru, port = pair("GRU", 5, 7)
    merge_biases(port)
    assert finding(gru, against=port)[1].startswith("merged GRU biases: bias_ih_l0 and bias_hh_l0")


def test_merged_biases_are_right_for_an_lstm():
    lstm, port = pair("LSTM", 5, 7)
    merge_biases(port)
    assert check_parity(lstm, against=port).ok


@pytest.mark.parametrize(
    ("name", "place"),
    [("bias_ih_l0", (0, False, 0)), ("bias_hh_l1_reverse", (1, True, LAST_STEP))],
)
def test_one_bias_off_by_a_thousandth(name, place):
    gru, port = pair("GRU", 5, 7, 2, bidirectional=True, batch_first=True)
    edit(getattr(port, name), lambda bias: bias.at[16].add(1e-3))
    assert finding(gru, against=port) == (
        ("", "output", *place),
        f"{name} is off by 0.001 at [16].",
    )


def test_step_at_which_a_fault_first_matters():
    gru, port = pair("GRU", 5, 7)
    x = seeded(torch.randn, 23, 5, 5)
    x[:11, :, 3] = 0
    edit(port.weight_ih_l0, lambda weight: weight.at[20, 3].add(0.1))
    assert finding(gru, x, against=port)[0] == ("", "output", 0, False, 11)


def test_wrong_weight_that_this_input_does_not_reach():
    embed, port = seeded(torch.nn.Embedding, 5, 3), nnx.Embed(5, 3, rngs=nnx.Rngs(0))
    fnrnn.load_into(port, embed.state_dict())
    edit(port.embedding, lambda table: table.at[4, 1].add(0.5))
    place, cause = finding(embed, np.array([0, 1]), against=port)
    assert (place[1], cause) == ("weights", "weight is off by 0.5 at [4, 1].")


@pytest.mark.parametrize(
    ("form", "other", "named"), [("none", "tanh", "exact"), ("tanh", "none", "tanh")]
)
def test_the_other_gelu(form, other, named):
    _, cause = finding(torch.nn.GELU(form), against=fnrnn.GELU(other))
    assert cause.startswith(f"the other GELU: PyTorch computes the {named} form")


def test_another_activation_is_not_blamed_on_the_gelu():
    assert finding(torch.nn.GELU(), against=Around(None, lambda _, x: nnx.silu(x)))[1] is None


@pytest.mark.parametrize(
    ("end", "function"),
    [
        ("takes", lambda lstm, x, hx: lstm(x, hx[::-1])),
        ("returns", lambda lstm, x, hx: (lstm(x, hx)[0], lstm(x, hx)[1][::-1])),
    ],
)
def test_swapped_state(end, function):
    lstm, port = pair("LSTM", 5, 7)
    _, cause = finding(lstm, against=Around(port, function))
    assert cause.startswith(f"swapped (h, c): the port treats the state that the LSTM {end} as")


@pytest.mark.parametrize("inputs", [(), (seeded(torch.randn, 4, 4, 5),)], ids=["raises", "square"])
def test_wrong_batch_first(inputs):
    gru, port = pair("GRU", 5, 7, batch_first=True)
    port.batch_first = False
    _, cause = finding(gru, *inputs, against=port)
    assert cause == "the wrong batch_first: the GRU has True in PyTorch, but False in the port."


def test_other_batch_first_is_right_if_the_port_transposes():
    gru, port = pair("GRU", 5, 7, batch_first=True)
    port.batch_first = False

    def transposing(gru, x, hx):
        y, h = gru(x.swapaxes(0, 1), hx)
        return y.swapaxes(0, 1), h

    assert check_parity(gru, against=Around(port, transposing)).ok


def test_wrong_nonlinearity():
    cell = seeded(torch.nn.RNNCell, 5, 7, nonlinearity="relu")
    port = fnrnn.RNNCell(5, 7, rngs=nnx.Rngs(0))
    assert "Were the weights loaded?" in finding(cell, against=port)[1]
    port.load_state_dict(cell.state_dict())
    assert "nonlinearity='relu' in PyTorch, but 'tanh'" in finding(cell, against=port)[1]


@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        ("gelu", ("head.0", "input"), "the other GELU"),
        ("state", ("norm", "input"), "swapped (h, c): the port treats the state that lstm returns"),
        ("batch_first", ("lstm", "output"), "the wrong batch_first: lstm has True"),
        ("lengths", ("lstm", "output"), "PyTorch packs the input of lstm"),
        ("epsilon", ("norm", "output"), "norm has eps=1e-05 in PyTorch, but epsilon=1e-06"),
    ],
)
def test_faults_in_a_whole_model(fault, place, cause):
    model, port = tagger_pair(fault)
    found_place, found_cause = finding(model, tokens(), against=port, lengths=LENGTHS)
    assert found_place[:2] == place
    assert found_cause.startswith(cause)
    assert type(port.lstm) is fnrnn.LSTM
    assert not model.lstm._forward_hooks


def test_layer_and_step_inside_a_whole_model():
    model, port = tagger_pair()
    edit(port.lstm.bias_ih_l1, lambda bias: bias.at[15].add(1e-3))
    found = finding(model, tokens(), against=port, lengths=LENGTHS)
    assert found == (("lstm", "output", 1, False, 0), "lstm.bias_ih_l1 is off by 0.001 at [15].")


def test_step_of_a_cell_under_scan():
    def loop(cell, xs):
        h = None
        for x in xs:
            h = cell(x, h)
        return h

    def scan(cell, xs):
        return jax.lax.scan(lambda h, x: (cell(x, h), None), cell.initial_state(2), xs)[0]

    cell, port = pair("GRUCell", 5, 7)
    xs = seeded(torch.randn, 6, 2, 5)
    xs[:4, :, 3] = 0
    edit(port.weight_ih, lambda weight: weight.at[20, 3].add(0.1))
    place, _ = finding(TorchAround(cell, loop), xs, against=Around(port, scan))
    assert place == ("inner", "output", None, None, 4)


def test_untransposed_kernel():
    linear, port = linear_pair()
    edit(port.kernel, jnp.transpose)
    assert finding(linear, torch.ones(2, 3), against=port)[1] == "weight should be transposed."


def test_swapped_directions():
    gru, port = pair("GRU", 5, 7, 2, bidirectional=True, batch_first=True)
    port.weight_hh_l1, port.weight_hh_l1_reverse = port.weight_hh_l1_reverse, port.weight_hh_l1
    place, cause = finding(gru, against=port)
    assert place[2:4] == (1, False)
    assert cause == "weight_hh_l1 holds the values of PyTorch's weight_hh_l1_reverse."


def test_fault_in_the_backward_pass_alone():
    linear, ported = linear_pair()
    model = TorchAround(linear, lambda m, x: m(x) + x)
    port = Around(ported, lambda m, x: jax.lax.stop_gradient(m(x)) + x)
    place, cause = finding(model, torch.ones(2, 3), against=port)
    assert place[:2] == ("inner", "gradient")
    assert cause.startswith("no gradient reaches inner.weight and inner.bias")


def test_padding_row_of_an_embedding():
    embed, port = seeded(torch.nn.Embedding, 5, 3, padding_idx=0), nnx.Embed(5, 3, rngs=nnx.Rngs(0))
    fnrnn.load_into(port, embed.state_dict())
    assert "padding_idx=0" in finding(embed, np.array([0, 1]), against=port)[1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m(x)[0], {"output": "differs"}),
        (lambda m, x: (m(x), x), dict.fromkeys(["output", "output[0]", "output[1]"], "differs")),
    ],
)
def test_outputs_of_another_shape_or_number(function, expected):
    linear, port = linear_pair()
    report = check_parity(linear, torch.ones(2, 3), against=Around(port, function))
    assert (report.ok, statuses(report)) == (False, expected)
