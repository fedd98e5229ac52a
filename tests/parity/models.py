"""A PyTorch model, and a port of it in which a fault can be planted."""

import jax.numpy as jnp
import torch
from flax import nnx
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fnrnn

VOCABULARY, WIDTH, HIDDEN, CLASSES = 13, 6, 7, 4
LENGTHS = (5, 8, 2)  # All short of the 9 steps.


def seeded(make, *args, **kwargs):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make(*args, **kwargs)


def tokens():
    return seeded(torch.randint, VOCABULARY, (len(LENGTHS), 9))


class TorchTagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.conv = torch.nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.lstm = torch.nn.LSTM(WIDTH, HIDDEN, 2, batch_first=True, dropout=0.5)
        self.norm = torch.nn.LayerNorm(HIDDEN)
        self.head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(HIDDEN, CLASSES))

    def forward(self, tokens, lengths):
        x = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, (h, _) = self.lstm(packed)
        y, _ = pad_packed_sequence(y, batch_first=True, total_length=tokens.shape[1])
        logits = self.head(torch.nn.functional.gelu(self.norm(h[-1])))
        return {"logits": logits.log_softmax(-1), "features": y}


class Tagger(nnx.Module):
    def __init__(self, fault=None):
        rngs, self.fault = nnx.Rngs(0), fault
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, 3, rngs=rngs)
        first = fault != "batch_first"
        self.lstm = fnrnn.LSTM(WIDTH, HIDDEN, 2, batch_first=first, dropout=0.5, rngs=rngs)
        self.norm = nnx.LayerNorm(HIDDEN, epsilon=1e-6 if fault == "epsilon" else 1e-5, rngs=rngs)
        self.head = nnx.Sequential(
            nnx.Dropout(0.5, rngs=rngs), nnx.Linear(HIDDEN, CLASSES, rngs=rngs)
        )

    def __call__(self, tokens, lengths):
        x = self.conv(self.embed(tokens))
        y, state = self.lstm(x, lengths=None if self.fault == "lengths" else lengths)
        h = state[1] if self.fault == "state" else state[0]
        gelu = nnx.gelu if self.fault == "gelu" else fnrnn.gelu
        logits = self.head(gelu(self.norm(h[-1])))
        return {"features": y, "logits": nnx.log_softmax(logits)}


def tagger_pair(fault=None):
    model = seeded(TorchTagger)
    port = Tagger(fault)
    fnrnn.load_into(port, model.state_dict())
    return model, port


class Around(nnx.Module):
    """A port whose code is `function(inner, *inputs)`."""

    def __init__(self, inner, function):
        self.inner, self.function = inner, function

    def __call__(self, *inputs):
        return self.function(self.inner, *inputs)


class TorchAround(torch.nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs):
        return self.function(self.inner, *inputs)


def linear_pair(inputs=3, outputs=3):
    linear, port = (
        seeded(torch.nn.Linear, inputs, outputs),
        nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0)),
    )
    fnrnn.load_into(port, linear.state_dict())
    return linear, port


def edit(parameter, function):
    parameter[...] = jnp.asarray(function(parameter[...]))


def statuses(report):
    return {row.name: row.status for row in report.rows}
