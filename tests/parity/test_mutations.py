"""Test the check as one tests a test: each small fault in a right port must make it fail.

A port asks its `Mutant` for each constant, axis, activation and term, and passes it each value
whose gradient matters. The mutant changes one of these, by a seeded choice.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional as F

import fnrnn
from tests.parity.models import seeded

SIMILAR = {
    fnrnn.gelu: [nnx.gelu, lambda x: x * nnx.sigmoid(1.702 * x)],
    jnp.tanh: [nnx.soft_sign, nnx.hard_tanh],
    nnx.sigmoid: [nnx.hard_sigmoid],
    nnx.softplus: [lambda x: (x + jnp.sqrt(x * x + 2)) / 2],
    nnx.leaky_relu: [nnx.relu, partial(nnx.leaky_relu, negative_slope=0.02)],
}


class Mutant:
    """Changes the place numbered `target`, or with None no place. `kinds` has all that it met."""

    def __init__(self, target):
        self.target, self.kinds = target, []

    def begin(self):
        self.kinds, self.rng = [], np.random.default_rng(self.target or 0)
        return self

    def _is_target(self, kind):
        self.kinds.append(kind)
        return len(self.kinds) - 1 == self.target

    def constant(self, value):
        return value * self.rng.choice([0.99, 1.01]) if self._is_target("constant") else value

    def axis(self, axis, wrong):
        return wrong if self._is_target("axis") else axis

    def activation(self, function):
        return self.rng.choice(SIMILAR[function]) if self._is_target("activation") else function

    def term(self, value):
        return 0 * value if self._is_target("dropped term") else value

    def flow(self, value):
        return jax.lax.stop_gradient(value) if self._is_target("stopped gradient") else value


class TorchTagger(nn.Module):
    """Packed rows, attention over their steps, and banned tags."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(14, 6)
        self.rnn = nn.GRU(5, 7, 3, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        lengths = (tokens > 0).sum(1)
        x = nn.utils.rnn.pack_padded_sequence(self.embed(tokens) * 5**0.5, lengths, True, False)
        y, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(x)[0], True, total_length=tokens.shape[1])
        scores = (y @ y.mT / 2).masked_fill(tokens[:, None] == 0, -1e9)
        logits = self.head(F.gelu(3 * (y + scores.softmax(-1) @ y)))
        return logits.masked_fill(torch.arange(6) == 2, -1e9)


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = nnx.Embed(11, 5, rngs=rngs), nnx.Linear(14, 6, rngs=rngs)
        self.rnn = fnrnn.GRU(5, 7, 3, batch_first=True, bidirectional=True, rngs=rngs)

    def run(self, m, tokens):
        x = m.flow(self.embed(tokens)) * m.constant(5**0.5)
        y, _ = self.rnn(x, lengths=(tokens > 0).sum(1))
        scores = jnp.where(tokens[:, None] == 0, -1e9, m.flow(y) @ y.mT / m.constant(2))
        context = m.flow(nnx.softmax(scores, m.axis(-1, 1))) @ y
        logits = self.head(m.activation(fnrnn.gelu)(m.constant(3) * (m.term(y) + m.term(context))))
        return jnp.where(jnp.arange(6) == 2, -1e9, logits)


class TorchEncoder(nn.Module):
    """A posterior in a dictionary, and its divergence from the prior."""

    def __init__(self):
        super().__init__()
        self.rnn, self.mu, self.sd = nn.LSTM(3, 5, 3), nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x):
        y, (_, c) = self.rnn(x)
        summary = 4 * (y.mean(0) + c[-1].tanh())
        mu, sd = self.mu(summary), F.softplus(self.sd(summary)) + 0.1
        kl = (0.5 * (mu**2 + sd**2 - 1) - sd.log()).sum(-1)
        return {"mu": mu, "sd": sd, "kl": kl, "beta": 0.25}


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.rnn = fnrnn.LSTM(3, 5, 3, rngs=rngs)
        self.mu, self.sd = nnx.Linear(5, 5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)

    def run(self, m, x):
        y, (_, c) = self.rnn(x)
        summary = m.term(y.mean(m.axis(0, 1))) + m.activation(jnp.tanh)(m.flow(c[-1]))
        mu, sd = self.mu(4 * summary), self.sd(4 * m.flow(summary))
        sd = m.activation(nnx.softplus)(sd) + m.constant(0.1)
        kl = m.constant(0.5) * (m.flow(mu) ** 2 + sd**2 - 1) - m.term(jnp.log(sd))
        losses = {"kl": kl.sum(m.axis(-1, 0)), "beta": float(m.constant(0.25))}
        return {"posterior": {"sd": sd, "mu": mu}, "losses": losses}


class TorchDenoiser(nn.Module):
    """Zero padding under kinks, and a complex output."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 6, 3, padding=1), nn.LayerNorm(6, eps=0.01)
        self.rnn = nn.RNN(6, 4, 3, batch_first=True)

    def forward(self, x):
        features = self.conv(F.leaky_relu(x).mT + 0.3 * x.abs().mT).mT
        gain = torch.sigmoid(2 * self.rnn(self.norm(features))[0])
        return torch.fft.rfft(gain * x + 0.05 * x.clamp(0, 1), dim=1)


class Denoiser(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(4, 6, 3, rngs=rngs), nnx.LayerNorm(6, rngs=rngs)
        self.rnn = fnrnn.RNN(6, 4, 3, batch_first=True, rngs=rngs)

    def run(self, m, x):
        self.norm.epsilon = m.constant(0.01)
        features = self.conv(m.activation(nnx.leaky_relu)(x) + m.constant(0.3) * m.flow(abs(x)))
        gain = m.activation(nnx.sigmoid)(m.constant(2) * self.rnn(self.norm(features))[0])
        clean = m.flow(gain) * x + m.term(0.05 * m.flow(x.clip(0, 1)))
        return jnp.fft.rfft(m.flow(clean), axis=1)


class TorchTracker(nn.Module):
    """A cell in a loop, and one output with positions in the millions beside tiny rates."""

    def __init__(self):
        super().__init__()
        self.cell, self.place, self.rate = nn.GRUCell(3, 5), nn.Linear(5, 2), nn.Linear(5, 2)

    def forward(self, xs):
        h, smooth = xs.new_zeros(xs.shape[1], 5), 0
        for x in xs:
            h = self.cell(x - x.mean(-1, keepdim=True), h)
            smooth = 0.8 * smooth + h
        return torch.cat([1e6 * self.place(smooth), 1e-4 * self.rate(smooth + h).tanh()], -1)


class Tracker(nnx.Module):
    def __init__(self, rngs):
        self.cell = fnrnn.GRUCell(3, 5, rngs=rngs)
        self.place, self.rate = nnx.Linear(5, 2, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)

    def run(self, m, xs):
        h, smooth, decay = None, 0, m.constant(0.8)
        for x in xs - m.flow(xs.mean(m.axis(-1, 1), keepdims=True)):
            h = self.cell(x, h)
            smooth = decay * smooth + h
        rate = m.activation(jnp.tanh)(m.flow(self.rate(smooth + m.term(h))))
        place = m.constant(1e6) * self.place(m.flow(smooth))
        return jnp.concatenate([place, m.constant(1e-4) * rate], -1)


def normal(*shape):
    return seeded(torch.randn, *shape)


PORTS = {
    "tagger": (
        TorchTagger,
        Tagger,
        torch.tensor([[3, 1, 4, 1, 5], [9, 2, 0, 0, 0], [6, 0, 0, 0, 0]]),
    ),
    "encoder": (TorchEncoder, Encoder, normal(5, 5, 3)),
    "denoiser": (TorchDenoiser, Denoiser, normal(3, 7, 4) * (torch.arange(7) < 5)[:, None]),
    "tracker": (TorchTracker, Tracker, normal(4, 3, 3)),
}


def check(name, mutant):
    original, kind, x = PORTS[name]

    class Port(kind):
        def __call__(self, x):
            with jax.numpy_rank_promotion("allow"):
                return self.run(mutant.begin(), x)

    model, port = seeded(original), nnx.eval_shape(lambda: Port(nnx.Rngs(0)))
    fnrnn.load_into(port, model.state_dict())
    return fnrnn.check_parity(model, x, against=port)


@pytest.mark.parametrize("name", PORTS)
def test_a_right_port_passes_and_each_mutation_fails(name):
    check(name, right := Mutant(None)).assert_ok()
    assert len(right.kinds) >= 9
    for target, kind in zip(itertools.count(), right.kinds):
        report = check(name, Mutant(target))
        assert not report.ok, f"{kind} at place {target}\n{report}"
        assert not any("raised" in cause for cause in report.causes), report
