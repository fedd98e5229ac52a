"""Cells as people write them, for the `scan` suite.

Each takes the input's width and the hidden size. It returns its parameters, the widths of its
states, and `step(params, states, x) -> (states, y)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import sigmoid

from benchmarks.cpu.workload import normal

Cell = tuple[Any, tuple[int, ...], Callable[[Any, Any, Array], Any]]


def _draw(**shapes: tuple[int, ...]) -> dict[str, Any]:
    """Matrices by their fan-in, and vectors near zero."""
    return {
        name: normal(*shape, seed=seed) * (shape[-2] ** -0.5 if len(shape) > 1 else 0.1)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def _norm(x: Array, gain: Array) -> Array:
    """With a gain near 1, an untrained cell is chaotic, and no two runs of it could be compared."""
    centred = x - x.mean(-1, keepdims=True)
    return (
        centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * (0.3 + gain)
    )


def _split(x: Array, count: int) -> list[Array]:
    return jnp.split(x, count, axis=-1)


def flax_gru(i: int, h: int) -> Cell:
    graph, params, rest = nnx.split(nnx.GRUCell(i, h, rngs=nnx.Rngs(0)), nnx.Param, ...)

    def step(p: Any, states: Any, x: Array) -> Any:
        state, y = nnx.merge(graph, p, rest)(*states, x)
        return (state,), y

    return params, (h,), step


def flax_lstm(i: int, h: int) -> Cell:
    graph, params, rest = nnx.split(nnx.OptimizedLSTMCell(i, h, rngs=nnx.Rngs(0)), nnx.Param, ...)
    return params, (h, h), lambda p, states, x: nnx.merge(graph, p, rest)(states, x)


def layer_norm_gru(i: int, h: int) -> Cell:
    def step(p: Any, states: Any, x: Array) -> Any:
        (h,) = states
        a_r, a_z, a_n = _split(_norm(x @ p["w"], p["gain_w"]) + p["b"], 3)
        u_r, u_z, u_n = _split(_norm(h @ p["u"], p["gain_u"]), 3)
        z = sigmoid(a_z + u_z)
        h = (1 - z) * jnp.tanh(a_n + sigmoid(a_r + u_r) * u_n) + z * h
        return (h,), h

    g = 3 * h
    return _draw(w=(i, g), u=(h, g), b=(g,), gain_w=(g,), gain_u=(g,)), (h,), step


def layer_norm_lstm(i: int, h: int) -> Cell:
    """Ba, Kiros and Hinton, 2016."""

    def step(p: Any, states: Any, x: Array) -> Any:
        h, c = states
        gates = _norm(x @ p["w"], p["gain_w"]) + _norm(h @ p["u"], p["gain_u"]) + p["b"]
        i, f, g, o = _split(gates, 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(_norm(c, p["gain_c"]) + p["b_c"])
        return (h, c), h

    g = 4 * h
    vectors = {"b": (g,), "gain_w": (g,), "gain_u": (g,), "gain_c": (h,), "b_c": (h,)}
    return _draw(w=(i, g), u=(h, g), **vectors), (h, h), step


def reset_first_gru(i: int, h: int) -> Cell:
    """Cho et al., 2014."""

    def step(p: Any, states: Any, x: Array) -> Any:
        (h,) = states
        r, z = _split(sigmoid(jnp.concatenate([x, h], -1) @ p["gates"] + p["b"]), 2)
        n = jnp.tanh(jnp.concatenate([x, r * h], -1) @ p["new"] + p["b_new"])
        h = z * h + (1 - z) * n
        return (h,), h

    return _draw(gates=(i + h, 2 * h), b=(2 * h,), new=(i + h, h), b_new=(h,)), (h,), step


def slstm(i: int, h: int) -> Cell:
    """Beck et al., 2024."""

    def step(p: Any, states: Any, x: Array) -> Any:
        h, c, n, m = states
        i, f, z, o = _split(x @ p["w"] + h @ p["u"] + p["b"], 4)
        log_f = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(log_f, i)
        i, f = jnp.exp(i - m), jnp.exp(log_f - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = sigmoid(o) * c / n
        return (h, c, n, m), h

    return _draw(w=(i, 4 * h), u=(h, 4 * h), b=(4 * h,)), (h,) * 4, step


def peephole_lstm(i: int, h: int) -> Cell:
    """Gers and Schmidhuber, 2000."""

    def step(p: Any, states: Any, x: Array) -> Any:
        h, c = states
        i, f, g, o = _split(x @ p["w"] + h @ p["u"] + p["b"], 4)
        c = sigmoid(f + p["f"] * c) * c + sigmoid(i + p["i"] * c) * jnp.tanh(g)
        h = sigmoid(o + p["o"] * c) * jnp.tanh(c)
        return (h, c), h

    return _draw(w=(i, 4 * h), u=(h, 4 * h), b=(4 * h,), i=(h,), f=(h,), o=(h,)), (h, h), step


def multiplicative_lstm(i: int, h: int) -> Cell:
    """Krause et al., 2016."""

    def step(p: Any, states: Any, x: Array) -> Any:
        h, c = states
        m = (x @ p["mx"]) * (h @ p["mh"])
        i, f, g, o = _split(x @ p["w"] + m @ p["u"] + p["b"], 4)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return _draw(mx=(i, h), mh=(h, h), w=(i, 4 * h), u=(h, 4 * h), b=(4 * h,)), (h, h), step


def highway(i: int, h: int) -> Cell:
    """Zilly et al., 2017, three deep."""

    def step(p: Any, states: Any, x: Array) -> Any:
        (s,) = states
        for depth in range(3):
            total = s @ p["u"][depth] + p[f"b{depth}"]
            new, gate = _split(total + x @ p["w"] if depth == 0 else total, 2)
            s = s + sigmoid(gate) * (jnp.tanh(new) - s)
        return (s,), s

    return _draw(w=(i, 2 * h), u=(3, h, 2 * h), b0=(2 * h,), b1=(2 * h,), b2=(2 * h,)), (h,), step


def cornn(i: int, h: int) -> Cell:
    """Rusch and Mishra, 2021."""

    def step(p: Any, states: Any, x: Array) -> Any:
        y, z = states
        z = z + 0.05 * (jnp.tanh(jnp.concatenate([x, z, y], -1) @ p["w"] + p["b"]) - 2 * y - 3 * z)
        y = y + 0.05 * z
        return (y, z), y

    return _draw(w=(i + 2 * h, h), b=(h,)), (h, h), step


def lem(i: int, h: int) -> Cell:
    """Rusch et al., 2022."""

    def step(p: Any, states: Any, x: Array) -> Any:
        y, z = states
        a, u = _split(x @ p["w"] + p["b"], 4), _split(y @ p["u"], 3)
        slow, fast = (0.5 * sigmoid(a[k] + u[k]) for k in (0, 1))
        z = (1 - fast) * z + fast * jnp.tanh(a[2] + u[2])
        y = (1 - slow) * y + slow * jnp.tanh(z @ p["z"] + a[3])
        return (y, z), y

    return _draw(w=(i, 4 * h), b=(4 * h,), u=(h, 3 * h), z=(h, h)), (h, h), step


def block_gru(i: int, h: int) -> Cell:
    """After DreamerV3 (Hafner et al., 2023): four blocks, RMS norm and SiLU."""

    def by_blocks(x: Array, weight: Array) -> Array:
        return jnp.einsum("bki,kio->bko", x.reshape(len(x), 4, -1), weight)

    def step(p: Any, states: Any, x: Array) -> Any:
        (h,) = states
        mixed = by_blocks(h, p["u"]).reshape(h.shape) + x @ p["w"]
        mixed *= jax.lax.rsqrt(jnp.square(mixed).mean(-1, keepdims=True) + 1e-4) * (1 + p["gain"])
        r, n, z = (g.reshape(h.shape) for g in _split(by_blocks(jax.nn.silu(mixed), p["gates"]), 3))
        z = sigmoid(z - 1)
        h = z * jnp.tanh(sigmoid(r) * n) + (1 - z) * h
        return (h,), h

    return (
        _draw(w=(i, h), u=(4, h // 4, h // 4), gain=(h,), gates=(4, h // 4, 3 * h // 4)),
        (h,),
        step,
    )


def indrnn(i: int, h: int) -> Cell:
    """Li et al., 2018."""

    def step(p: Any, states: Any, x: Array) -> Any:
        h = jax.nn.relu(x @ p["w"] + p["u"] * states[0] + p["b"])
        return (h,), h

    return _draw(w=(i, h), u=(h,), b=(h,)), (h,), step


def with_feedback(i: int, h: int) -> Cell:
    """A GRU that reads the embedding of its own likeliest token."""
    params, widths, gru = flax_gru(i, h)

    def step(p: Any, states: Any, x: Array) -> Any:
        token = jnp.argmax(states[0] @ p["out"], -1)
        return gru(p["gru"], states, x + p["embedding"][token])

    return _draw(out=(h, 32), embedding=(32, i)) | {"gru": params}, widths, step


def with_sorting(i: int, h: int) -> Cell:
    """A GRU whose input is gated by the order of its own scores."""
    params, widths, gru = flax_gru(i, h)

    def step(p: Any, states: Any, x: Array) -> Any:
        return gru(p["gru"], states, x * jnp.sort(states[0] @ p["out"]))

    return _draw(out=(h, i)) | {"gru": params}, widths, step


def with_attention(i: int, h: int) -> Cell:
    """An LSTM whose rows attend to each other's states."""
    params, widths, lstm = flax_lstm(i, h)

    def step(p: Any, states: Any, x: Array) -> Any:
        c, h = states
        return lstm(p["lstm"], (c, jax.nn.softmax(h @ p["query"] @ h.T) @ h), x)

    return _draw(query=(h, h)) | {"lstm": params}, widths, step


def running_mean(i: int, h: int) -> Cell:
    """No product at all."""

    def step(p: Any, states: Any, x: Array) -> Any:
        mean = states[0] + sigmoid(p["rate"]) * (x - states[0])
        return (mean,), mean

    return _draw(rate=(i,)), (i,), step


COMMON = [flax_gru, flax_lstm, layer_norm_gru, layer_norm_lstm, reset_first_gru, slstm]
# Nothing in the engine was tuned on these.
PUBLISHED = [peephole_lstm, multiplicative_lstm, highway, cornn, lem, block_gru, indrnn]
IN_A_LOOP = [with_sorting, with_attention]
# `auto` runs the last in the kernel at some sizes, and in XLA's loop at others.
UNUSUAL = [*IN_A_LOOP, with_feedback, running_mean]
