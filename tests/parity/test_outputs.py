"""No part of an output hides behind a larger part, and no output is passed over."""

from collections import namedtuple
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import fnrnn
from tests.parity.models import Around, TorchAround, linear_pair, seeded, statuses

X = seeded(torch.randn, 9, 3)
F = torch.nn.functional


def check(theirs, ours, x=X):
    """Each is a function of what one linear layer gives."""
    linear, ported = linear_pair(3, 6)
    model, port = (
        TorchAround(linear, lambda m, x: theirs(m(x))),
        Around(ported, lambda m, x: ours(m(x))),
    )
    return fnrnn.check_parity(model, x, against=port)


@pytest.mark.parametrize("fill", [-1e9, -1e4, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("banned", [0.1, 0.9])
def test_a_banned_logit_does_not_set_the_scale(fill, banned):
    mask = np.random.default_rng(0).random((9, 6)) < banned

    def theirs(y):
        return y.masked_fill(torch.tensor(mask), fill)

    assert check(theirs, lambda y: jnp.where(mask, fill, y)).ok
    for offset in 3, 1e-3:
        report = check(theirs, lambda y, offset=offset: jnp.where(mask, fill, y + offset))
        assert statuses(report)["output"] == "differs"


def test_nor_does_it_beside_zeros():
    def theirs(y):
        return torch.where(y > 0, 0.0, -1e9)

    assert check(theirs, lambda y: jnp.where(y > 0, 0.0, -1e9)).ok
    assert not check(theirs, lambda y: jnp.where(y > 0, 3.0, -1e9)).ok


@pytest.mark.parametrize("shape", [(1, 6), (9, 1)], ids=["feature", "row"])
@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_a_part_in_other_units_is_judged_in_those(shape, scale):
    units, fault = np.ones((2, *shape), np.float32)
    units.flat[1], fault.flat[1 if scale < 1 else 2] = scale, 1.001

    def theirs(y):
        return y.detach() * torch.tensor(units)

    assert check(theirs, lambda y: y * units).ok
    report = check(theirs, lambda y: y * units * fault)
    assert not report.ok
    assert "smaller entries" in report.rows[0].note


def test_a_huge_output_does_not_hide_another_ones_gradient():
    def theirs(y):
        return 1e8 * y, y.tanh()

    assert check(theirs, lambda y: (1e8 * y, jnp.tanh(y))).ok
    assert not check(theirs, lambda y: (1e8 * y, jnp.tanh(jax.lax.stop_gradient(y)))).ok


def test_large_integers_must_be_equal():
    def theirs(y):
        return y, y.argmax(-1) + 10**8

    assert check(theirs, lambda y: (y, y.argmax(-1) + 10**8)).ok
    assert not check(theirs, lambda y: (y, y.argmax(-1) + 10**8 + 1)).ok


def normal(y, scale=2.0):
    return SimpleNamespace(loc=y, scale=jnp.full_like(y, scale))


# What PyTorch returns beside a right tensor, what a right port returns, and a wrong one.
OTHERS = {
    "float": (lambda y: 0.5, lambda y: 0.5, lambda y: 0.6),
    "item": (lambda y: y.sum().item(), lambda y: jax.lax.stop_gradient(y.sum()), lambda y: 0.6),
    "bool": (lambda y: True, lambda y: True, lambda y: False),
    "list": (lambda y: [[1, 2], [3, 4]], lambda y: np.array([[1, 2], [3, 4]]), lambda y: [[1, 2]]),
    "ragged list": (lambda y: [[1], [2, 3]], lambda y: [[1], [2, 3]], lambda y: [[1], [2, 4]]),
    "tolist": (lambda y: y.argmax(-1).tolist(), lambda y: y.argmax(-1), lambda y: y.argmin(-1)),
    "text": (lambda y: ["cat"], lambda y: ["cat"], lambda y: ["dog"]),
    "None": (lambda y: None, lambda y: None, lambda y: 1.0),
    "Normal": (lambda y: torch.distributions.Normal(y, 2.0), normal, lambda y: normal(y, 3.0)),
    "Categorical": (
        lambda y: torch.distributions.Categorical(logits=y),
        lambda y: {"logits": nnx.log_softmax(y)},
        lambda y: {"logits": nnx.log_softmax(-y)},
    ),
}


@pytest.mark.parametrize(("theirs", "right", "wrong"), OTHERS.values(), ids=OTHERS)
def test_what_is_no_tensor_is_judged_too(theirs, right, wrong):
    check(lambda y: (y, theirs(y)), lambda y: (y, right(y))).assert_ok()
    assert not check(lambda y: (y, theirs(y)), lambda y: (y, wrong(y))).ok
    assert not check(lambda y: (y, theirs(y), 7), lambda y: (y, 7, right(y), 7)).ok


def test_what_cannot_be_judged_is_not_ok():
    report = check(lambda y: (y, object()), lambda y: (y, object()))
    assert (report.ok, statuses(report)["output[1]"]) == (False, "skipped")
    assert "unproven" in str(report)
    assert "object cannot be compared" in report.causes[0]


MuSd, SdMu = namedtuple("MuSd", "mu sd"), namedtuple("SdMu", "sd mu")
NESTINGS = {
    "deeper": lambda mu, sd: {"posterior": {"sd": sd, "mu": mu}},
    "in a list": lambda mu, sd: [{"sd": sd}, {"mu": mu}],
    "named tuple": lambda mu, sd: SdMu(sd, mu),
    "attributes": lambda mu, sd: SimpleNamespace(sd=sd, mu=mu),
    "in order": lambda mu, sd: (mu, [sd]),
}


@pytest.mark.parametrize("theirs", [dict, MuSd])
@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_outputs_are_paired_by_key(theirs, nest):
    def model(y):
        return theirs(mu=y, sd=y.exp())

    check(model, lambda y: nest(y, jnp.exp(y))).assert_ok()
    assert not check(model, lambda y: nest(jnp.exp(y), y)).ok


def test_a_complex_output_has_a_gradient():
    def theirs(y):
        return torch.fft.rfft(y).conj()

    check(theirs, lambda y: jnp.fft.rfft(y).conj()).assert_ok()
    report = check(theirs, lambda y: jnp.fft.rfft(jax.lax.stop_gradient(y)).conj())
    assert (report.ok, report.divergence.where) == (False, "gradient")


@pytest.mark.parametrize(
    "noise",
    [torch.randn_like, lambda y: torch.tensor(np.random.default_rng().normal(size=y.shape))],
)
def test_a_random_model_proves_nothing(noise):
    report = check(lambda y: y + 0.002 * noise(y), lambda y: y + 0.02)
    assert not report.ok
    assert "is random" in report.causes[0]
    assert check(lambda y: y + 0 * noise(y), lambda y: y).ok


class TorchHeaded(torch.nn.Module):
    def __init__(self, dtype, returns_features):
        super().__init__()
        self.body, self.head = torch.nn.Linear(3, 16), torch.nn.Linear(16, 2).to(dtype)
        self.returns_features = returns_features

    def forward(self, x):
        features = F.gelu(self.body(3 * x))
        y = self.head(features.to(self.head.weight.dtype)).float()
        return (features, y) if self.returns_features else y


class Headed(nnx.Module):
    def __init__(self, gelu, casts, returns_features):
        rngs, half = nnx.Rngs(0), jnp.bfloat16
        self.body = nnx.Linear(3, 16, rngs=rngs)
        self.head = nnx.Linear(16, 2, dtype=half, param_dtype=half, rngs=rngs)
        self.gelu, self.casts, self.returns_features = gelu, casts, returns_features

    def __call__(self, x):
        features = self.gelu(self.body(3 * x))
        y = self.head(features.astype(jnp.bfloat16) if self.casts else features).astype("float32")
        return (features, y) if self.returns_features else y


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("casts", "returns_features"), [(0, 0), (1, 0), (1, 1)])
def test_one_bfloat16_head_does_not_hide_the_other_gelu(dtype, casts, returns_features):
    model = seeded(TorchHeaded, dtype, returns_features)
    for gelu in fnrnn.gelu, nnx.gelu:
        fnrnn.load_into(port := Headed(gelu, casts, returns_features), model.state_dict())
        report = fnrnn.check_parity(model, X, against=port)
        assert report.ok == (gelu is fnrnn.gelu), report
    assert report.causes[0].startswith("the other GELU")


KINKS = {
    "abs": (torch.abs, jnp.abs),
    "clamp": (lambda y: y.clamp(0, 1), lambda y: y.clip(0, 1)),
    "leaky_relu": (F.leaky_relu, nnx.leaky_relu),
    "in place": (lambda y: F.leaky_relu(y.clone(), 0.2, True), lambda y: nnx.leaky_relu(y, 0.2)),
    "relu as a maximum": (torch.relu, lambda y: jnp.maximum(y, 0)),
    "ties": (lambda y: y.max(0, keepdim=True).values, lambda y: y.max(0, keepdims=True)),
    "two in a row": (lambda y: abs(F.leaky_relu(y)), lambda y: abs(nnx.leaky_relu(y))),
}


@pytest.mark.parametrize(("theirs", "ours"), KINKS.values(), ids=KINKS)
def test_a_right_port_may_take_another_slope_at_zero_padding(theirs, ours):
    (linear, ported), x = linear_pair(), X * (torch.arange(9) < 2)[:, None]
    model = TorchAround(linear, lambda m, x: m(theirs(x)))
    report = fnrnn.check_parity(model, x, against=Around(ported, lambda m, x: m(ours(x))))
    report.assert_ok()
    assert set(statuses(report).values()) == {"ok"}
    assert "kink" in report.warnings[0]

    def steeper(m, x):
        return m(ours(x + 0.01 * (x - jax.lax.stop_gradient(x))))

    assert not fnrnn.check_parity(model, x, against=Around(ported, steeper)).ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_with_no_gradient_is_judged_by_its_values(mode):
    linear, ported = linear_pair()
    model = TorchAround(linear, mode()(lambda m, x: m(x)))
    report = fnrnn.check_parity(model, X, against=ported)
    report.assert_ok()
    assert "no gradient" in report.warnings[0]
    assert not fnrnn.check_parity(model, X, against=Around(ported, lambda m, x: m(x) + 1e-3)).ok
