"""Four PyTorch models, each with its Flax port and an input."""

import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

import fnrnn

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(0, 11, (3, 6))


def randomised(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("running_var") else -0.6, 0.6)
    return model


class TorchTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.lstm = nn.LSTM(5, 7, 3, batch_first=True, dropout=0.25, bidirectional=True)
        self.drop = nn.Dropout(0.1)
        self.fc = nn.Linear(14, 3)

    def forward(self, tokens):
        return self.fc(self.drop(self.lstm(self.embed(tokens))[0]))


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 5, rngs=rngs)
        self.rnn = fnrnn.LSTM(5, 7, 3, True, True, 0.25, True, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(14, 3, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.drop(self.rnn(self.embed(tokens))[0]))


class TorchCrnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, (3, 2))
        self.norm = nn.BatchNorm2d(3)
        self.pool = nn.MaxPool2d(2)
        self.gru = nn.GRU(6, 5, batch_first=True)

    def forward(self, images):
        x = self.pool(self.norm(self.conv(images[:, None])).relu())
        return self.gru(x.flatten(1, 2).mT)[0]


class Crnn(nnx.Module):
    def __init__(self, rngs, fault=None):
        self.fault = fault
        padding = "SAME" if fault == "padding" else "VALID"
        self.conv = nnx.Conv(1, 3, (3, 2), padding=padding, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.9, rngs=rngs)
        self.gru = fnrnn.GRU(6, 5, batch_first=True, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.norm(self.conv(images[..., None])))
        x = nnx.max_pool(x, (2, 2), None if self.fault == "stride" else (2, 2))
        x = x.transpose((0, 2, 1, 3) if self.fault == "flatten" else (0, 2, 3, 1))
        return self.gru(x.reshape(*x.shape[:2], -1))[0]


class TorchSeq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.encoder = nn.GRU(6, 6, batch_first=True)
        self.decoder = nn.GRU(6, 6, batch_first=True)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.norm = nn.RMSNorm(6, 1e-6)
        self.out = nn.Linear(6, 11, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        memory, h = self.encoder(self.embed(tokens))
        y, _ = self.decoder(self.embed(tokens[:, :4]), h)
        return self.out(self.norm(y + self.attention(y, memory, memory)[0]))


class Seq2Seq(nnx.Module):
    def __init__(self, rngs):
        self.embed = self.out = nnx.Embed(11, 6, rngs=rngs)
        self.encoder = fnrnn.GRU(6, 6, batch_first=True, rngs=rngs)
        self.decoder = fnrnn.GRU(6, 6, batch_first=True, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
        self.norm = nnx.RMSNorm(6, rngs=rngs)

    def __call__(self, tokens):
        memory, h = self.encoder(self.embed(tokens))
        y, _ = self.decoder(self.embed(tokens[:, :4]), h)
        return self.out.attend(self.norm(y + self.attention(y, memory)))


class TorchEnhancer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.ones(18))
        self.down = nn.Conv1d(1, 4, 4, 2)
        self.norm = nn.GroupNorm(2, 4)
        self.act = nn.PReLU()
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.instance = nn.InstanceNorm1d(4, affine=True)
        self.up = nn.ConvTranspose1d(4, 4, 4, 2)

    def forward(self, wave):
        x = self.act(self.norm(self.down((wave * self.window)[:, None])))
        return self.up(self.instance(self.lstm(x.mT)[0].mT)).mT


class Enhancer(nnx.Module):
    def __init__(self, rngs):
        exact = {"epsilon": 1e-5, "use_fast_variance": False, "rngs": rngs}
        self.window = jnp.ones(18)
        self.down = nnx.Conv(1, 4, 4, 2, padding="VALID", rngs=rngs)
        self.norm = nnx.GroupNorm(4, 2, **exact)
        self.act = nnx.PReLU()
        self.lstm = fnrnn.LSTM(4, 4, batch_first=True, rngs=rngs)
        self.instance = nnx.InstanceNorm(4, **exact)
        self.up = nnx.ConvTranspose(4, 4, 4, 2, padding="VALID", rngs=rngs)

    def __call__(self, wave):
        x = self.act(self.norm(self.down((wave * self.window[None])[..., None])))
        return self.up(self.instance(self.lstm(x)[0]))


# Each has PyTorch's class, Flax's, an input, and the `rename` between them.
PORTS = {
    "tagger": (TorchTagger, Tagger, TOKENS, {"lstm": "rnn", "fc": "head", "optimizer": None}),
    "crnn": (TorchCrnn, Crnn, RNG.standard_normal((3, 6, 11), np.float32), None),
    "seq2seq": (TorchSeq2Seq, Seq2Seq, TOKENS, None),
    "enhancer": (TorchEnhancer, Enhancer, RNG.standard_normal((3, 18), np.float32), None),
}


def ported(name, **options):
    """A PyTorch model with random weights, its port with the same, and an input."""
    theirs, ours, x, rename = PORTS[name]
    original, port = randomised(theirs()), nnx.eval_shape(lambda: ours(nnx.Rngs(0), **options))
    fnrnn.load_into(port, original.state_dict(), rename)
    return original, port, x
