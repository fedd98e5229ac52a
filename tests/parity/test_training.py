"""Ports that agree in one forward pass, and would train differently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fnrnn
from fnrnn import check_parity
from tests.checkpoint.ports import ported
from tests.parity.models import Around, TorchAround, linear_pair, seeded, statuses

X = seeded(torch.randn, 4, 3)
RNGS = nnx.Rngs(0)


def test_a_lost_tie_fails():
    theirs = seeded(lambda: nn.ModuleDict({"embed": nn.Embedding(5, 3), "out": nn.Linear(3, 5)}))
    theirs.out.weight = theirs.embed.weight
    ours = nnx.Dict(table=nnx.Embed(5, 3, rngs=RNGS), out=nnx.Linear(3, 5, rngs=RNGS))
    with pytest.warns(UserWarning, match="ties embed.weight"):
        fnrnn.load_into(ours, theirs.state_dict(), rename={"embed": "table"})
    model, tokens = TorchAround(theirs, lambda m, x: m.out(m.embed(x))), np.array([1, 4, 1])
    port = Around(ours, lambda m, x: m["out"](m["table"](x)))
    report = check_parity(model, tokens, against=port)
    assert (report.ok, statuses(report)["output"]) == (False, "ok")
    assert "PyTorch ties inner.embed.weight and inner.out.weight" in report.causes[0]

    ours["out"].kernel = None
    port.function = lambda m, x: m["table"].attend(m["table"](x)) + m["out"].bias[...][None]
    report = check_parity(model, tokens, against=port)
    assert (report.ok, report.warnings) == (True, ())


class Scale(nnx.Module):
    def __init__(self, hold, use=lambda weight: weight):
        self.weight, self.use = hold(jnp.array([[2.0, 3.0, 4.0]])), use

    def __call__(self, x):
        return x * self.use(self.weight[...])


def scale(trains):
    weight = nn.Parameter(torch.tensor([[2.0, 3.0, 4.0]]), trains)
    model = TorchAround(nn.Module(), lambda m, x: x * m.weight)
    model.inner.weight = weight
    return model


@pytest.mark.parametrize(
    "port", [Scale(jnp.asarray), Scale(nnx.Variable), Scale(nnx.Param, jax.lax.stop_gradient)]
)
def test_a_weight_that_the_port_cannot_train(port):
    report = check_parity(scale(True), X, against=port)
    assert (report.ok, statuses(report)["grad inner.weight"]) == (False, "differs")
    assert "inner.weight" in report.causes[0]
    report = check_parity(scale(False), X, against=port)
    assert (report.ok, report.warnings) == (True, ())


def test_frozen_only_in_pytorch():
    report = check_parity(scale(False), X, against=Scale(nnx.Param))
    assert report.ok
    assert report.warnings == ("PyTorch keeps inner.weight frozen, but the port would train it.",)
    assert f"Warning: {report.warnings[0]}" in str(report)


def test_rename_pairs_what_has_no_partner():
    model = TorchAround(nn.LayerNorm(3, bias=False), lambda m, x: x * m.weight)
    ours = nnx.Dict(a=nnx.Param(jnp.ones(3)), b=nnx.Param(jnp.ones(3)))
    port = Around(ours, lambda m, x: x * m["b"][...][None])
    report = check_parity(model, X, against=port)
    assert (report.ok, statuses(report)["grad inner.weight"]) == (True, "skipped")
    assert "PyTorch trains inner.weight, for which the port has no partner" in report.warnings[0]
    assert "The port would train inner.b" in report.warnings[1]
    report = check_parity(model, X, against=port, rename={"inner.weight": "inner.b"})
    assert (statuses(report)["grad inner.weight"], report.warnings) == ("ok", ())
    assert not check_parity(model, X, against=port, rename={"inner.weight": "inner.a"})


def warnings_of(change):
    theirs = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.25))
    ours = nnx.Sequential(nnx.BatchNorm(3, momentum=0.9, rngs=RNGS), nnx.Dropout(0.25, rngs=RNGS))
    change(theirs, ours)
    report = check_parity(theirs, X, against=ours)
    assert report.ok
    return report.warnings


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda t, o: setattr(o.layers[0], "momentum", 0.1), "Flax's 0.9, but the port has 0.1."),
        (lambda t, o: setattr(o.layers[0], "momentum", 0.99), "Flax's 0.9, but the port has 0.99."),
        (lambda t, o: setattr(t[0], "momentum", None), "momentum=None"),
        (lambda t, o: setattr(o.layers[0], "epsilon", 1.1e-5), "epsilon=1.1e-05"),
        (lambda t, o: setattr(o.layers[1], "rate", 0.5), "0.25 in PyTorch, but 0.5 in the port"),
        (lambda t, o: t.append(nn.Dropout(0.4)), "Only PyTorch has a dropout of 0.4."),
        (lambda t, o: o.layers.append(nnx.Dropout(0.4)), "Only the port has a dropout of 0.4."),
        (
            lambda t, o: t.append(
                TorchAround(None, lambda _, x: nn.functional.dropout(x, 0.3, False))
            ),
            "Only PyTorch has a dropout of 0.3.",
        ),
        (lambda t, o: t.eval(), "in eval mode, but the port is in training mode"),
        (lambda t, o: o.eval(), "in training mode, but the port is in eval mode"),
        (lambda t, o: t[0].eval(), "Only one of the models has 0 in eval mode."),
    ],
)
def test_settings_that_these_numbers_cannot_show(change, warning):
    (found,) = warnings_of(change)
    assert warning in found


def test_no_warning_for_a_right_port():
    assert warnings_of(lambda t, o: None) == warnings_of(lambda t, o: (t.eval(), o.eval())) == ()
    assert check_parity(nn.GRU(3, 5, 2, dropout=0.5)).warnings == ()


@pytest.mark.parametrize("end", [lambda y: y, lambda y: y.mean(0)], ids=["shape", "values"])
def test_unpacking_to_the_longest_row(end):
    def packing(gru, x, lengths):
        return end(pad_packed_sequence(gru(pack_padded_sequence(x, lengths, False, False))[0])[0])

    gru, x = seeded(nn.GRU, 3, 5), seeded(torch.randn, 10, 3, 3)
    port = Around(fnrnn.from_torch(gru), lambda gru, x, lengths: end(gru(x, lengths=lengths)[0]))
    report = check_parity(TorchAround(gru, packing), x, np.array([7, 3, 5]), against=port)
    assert not report.ok
    assert "total_length=10" in report.causes[0]


@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        ("padding", ("conv", "output"), "padding='SAME' in the port"),
        ("stride", ("gru", "input"), "PyTorch runs pool, a MaxPool2d"),
        ("flatten", ("gru", "input"), "the flatten order"),
    ],
)
def test_first_submodule_whose_shape_or_values_differ(fault, place, cause):
    model, port, x = ported("crnn", fault=fault)
    report = check_parity(model, x, against=port)
    assert (report.divergence.submodule, report.divergence.where) == place
    assert cause in " ".join(report.causes)


def test_names_stay_text():
    linear, port = linear_pair()
    model = nn.Sequential()
    model.add_module("a\x1b[31m", linear)
    port.bias[...] += 1
    text = str(check_parity(model, X, against=nnx.Sequential(port)))
    assert "\x1b" not in text
    assert r"value of a\x1b[31m.bias" in text
    assert r"output of a\x1b[31m" in text
