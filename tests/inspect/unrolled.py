"""Layers for the oracle's cases, and the same cases unrolled step by step in PyTorch."""

from functools import cache

import jax
import numpy as np
import torch
from flax import nnx

import fnrnn
from tests.oracle import Case, draw

_HARD = {"bidirectional": True, "lengths": True, "resets": True, "batch": 3}
CASES = {
    "lstm": Case(
        "lstm", num_layers=3, proj_size=5, cell_clip=(-0.6, 0.4), batch_first=True, seed=4, **_HARD
    ),
    "gru": Case("gru", num_layers=2, seed=4, **_HARD),
    "relu": Case("rnn_relu", num_layers=2, batch=None),
    "tanh": Case("rnn_tanh", num_layers=3, batch=3),
}


def filled(kind, *sizes, params=None, **options):
    """A layer with `params`, or random weights from NumPy, which has nothing to compile."""
    layer = nnx.eval_shape(lambda: kind(*sizes, rngs=nnx.Rngs(0), **options))
    rng = np.random.default_rng(0)
    for (name,), param in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
        value = rng.normal(0, 0.4, param.shape) if params is None else params[name]
        getattr(layer, name).set_value(jax.device_put(np.asarray(value, param.dtype)))
    if layer.rngs is not None:
        layer.rngs = nnx.Rngs(0).default
    return layer


def build(case):
    """A layer with the case's weights, and the arguments of a call to it."""
    (x, hx, params), options, _ = draw(case)
    kind, extra = {
        "gru": (fnrnn.GRU, {}),
        "lstm": (fnrnn.LSTM, {"proj_size": case.proj_size, "cell_clip": case.cell_clip}),
    }.get(case.mode, (fnrnn.RNN, {"nonlinearity": case.mode[4:]}))
    sizes = (case.input_size, case.hidden_size, case.num_layers)
    flags = {"bidirectional": case.bidirectional, "batch_first": case.batch_first}
    layer = filled(kind, *sizes, params=params, **flags, **extra)
    masks = {name: options[name] for name in ("lengths", "resets") if name in options}
    return layer, {"input": x.copy(), "hx": jax.tree.map(np.copy, hx), **masks}


def weighted_sum(case):
    """The loss whose gradient is the case's cotangents."""
    weights = jax.tree.leaves(draw(case)[2])

    def loss(output, state):
        pairs = zip(jax.tree.leaves((output, state)), weights, strict=True)
        return sum((result * weight).sum() for result, weight in pairs)

    return loss


@cache
def unroll(case):
    """`values[layer, reverse][name]` and `gradients[layer, reverse][name]`, each (T, B, width)."""
    (x, hx, params), options, (dy, d_state) = jax.tree.map(_tensor, draw(case))
    resets = options.get("resets", torch.zeros(x.shape[:-1]))
    x, dy, resets = (_time_first(case, a) for a in (x, dy, resets))
    hx, d_state = (
        [part[:, None] if case.batch is None else part for part in jax.tree.leaves(state)]
        for state in (hx, d_state)
    )
    steps, batch = x.shape[:2]
    lengths = options.get("lengths", torch.full((batch,), steps)).tolist()
    inputs = {(t, b): x[t, b] for b in range(batch) for t in range(lengths[b])}
    taken, loss = {}, 0
    for layer in range(case.num_layers):
        for reverse in (False, True)[: 1 + case.bidirectional]:
            number, suffix = len(taken), f"_l{layer}" + "_reverse" * reverse
            w = {name.removesuffix(suffix): p.requires_grad_() for name, p in params.items()}
            taken[layer, reverse] = own = {}
            for b, length in enumerate(lengths):
                state = [part[number, b] for part in hx]
                for t in range(length)[:: -1 if reverse else 1]:
                    if t + reverse < length and resets[t + reverse, b]:
                        state = [torch.zeros_like(part) for part in state]
                    own[t, b] = _step(case, w, inputs[t, b], *state)
                    state = [own[t, b][name] for name in "hc"[: len(hx)]]
                    for part in state:
                        part.retain_grad()
                loss += sum(s @ d[number, b] for s, d in zip(state, d_state, strict=True))
        halves = [own for (index, _), own in taken.items() if index == layer]
        inputs = {at: torch.cat([own[at]["h"] for own in halves]) for at in inputs}
    (loss + sum(y @ dy[at] for at, y in inputs.items())).backward()

    def gather(own, name, read):
        dense = np.zeros((steps, batch, len(next(iter(own.values()))[name])))
        for at, values in own.items():
            dense[at] = read(values[name])
        return dense

    def gradient(tensor):
        return 0 if tensor.grad is None else tensor.grad.numpy()

    values = {
        where: {n: gather(own, n, lambda v: v.detach().numpy()) for n in next(iter(own.values()))}
        for where, own in taken.items()
    }
    return values, {
        where: {name: gather(own, name, gradient) for name in "hc"[: len(hx)]}
        for where, own in taken.items()
    }


def _step(case, w, x, h, c=None):
    a, u = w["weight_ih"] @ x + w["bias_ih"], w["weight_hh"] @ h + w["bias_hh"]
    if case.mode == "gru":
        r, z, _ = (a + u).sigmoid().chunk(3)
        n = (a.chunk(3)[2] + r * u.chunk(3)[2]).tanh()
        return {"r": r, "z": z, "n": n, "h": (1 - z) * n + z * h}
    if case.mode == "lstm":
        (i, f, _, o), g = (a + u).sigmoid().chunk(4), (a + u).tanh().chunk(4)[2]
        c = (f * c + i * g).clamp(*case.cell_clip)
        # The copy is the state that the step leaves, so its gradient omits this step's own `h`.
        return {"i": i, "f": f, "g": g, "o": o, "h": w["weight_hr"] @ (o * c.tanh()), "c": c + 0}
    return {"h": getattr(torch, case.mode[4:])(a + u)}


def _tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value, dtype=torch.float64 if value.dtype.kind == "f" else None)


def _time_first(case, sequence):
    if case.batch is None:
        return sequence[:, None]
    return sequence.transpose(0, 1) if case.batch_first else sequence
