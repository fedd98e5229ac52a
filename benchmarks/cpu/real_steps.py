"""Twelve recurrent steps as people write them, at sizes that their users run.

Each function returns `(run, params)`, and `run(scan, params)` takes `lax.scan` or `fnrnn.scan`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid, softmax, softplus

Scan = Callable[..., tuple[Any, Any]]
Problem = tuple[Callable[[Scan, Any], Any], Any]


class Draws:
    """Seeded arrays."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def noise(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def matrix(self, *shape: int) -> np.ndarray:
        return self.noise(*shape) / shape[-2] ** 0.5

    def gru(self, inputs: int, hidden: int) -> tuple[np.ndarray, np.ndarray]:
        return self.matrix(inputs, 3 * hidden), self.matrix(hidden, 3 * hidden)


def task(run: Callable[[Scan, Any], Any], scan: Scan, training: bool) -> Callable[[Any], Any]:
    """The outputs, or the gradient of the sum of their squares."""

    def loss(params: Any) -> Array:
        floats = (y for y in jax.tree.leaves(run(scan, params)) if y.dtype.kind not in "biu")
        return sum(jnp.square(y.astype(jnp.float32)).sum() for y in floats)

    return jax.grad(loss) if training else partial(run, scan)


def gru(weights: tuple[Array, Array], h: Array, x: Array) -> Array:
    xr, xz, xn = jnp.split(x @ weights[0], 3, -1)
    hr, hz, hn = jnp.split(h @ weights[1], 3, -1)
    n = jnp.tanh(xn + sigmoid(xr + hr) * hn)
    return n + sigmoid(xz + hz) * (h - n)


def key_and_counter_in_the_carry(steps: int = 100, batch: int = 32, hidden: int = 64) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, x: Any) -> tuple[Any, Any]:
            h, key, t = carry
            key, now = jax.random.split(key)
            kept = jax.random.bernoulli(now, 0.9, x.shape)
            h = gru(p["gru"], h, kept * x + jnp.sin(t / 10))
            return (h, key, t + 1), h

        return scan(f, (jnp.zeros((batch, hidden)), jax.random.key(0), 0), p["x"])[1]

    return run, {"gru": draw.gru(32, hidden), "x": draw.noise(steps, batch, 32)}


def loss_and_predictions_in_the_step(
    steps: int = 100, batch: int = 32, hidden: int = 64
) -> Problem:
    draw = Draws()
    targets = draw.random.integers(0, 20, (steps, batch))

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, now: Any) -> tuple[Any, Any]:
            h = gru(p["gru"], carry[0], now[0])
            scores = jax.nn.log_softmax(h @ p["out"])
            loss = -jnp.take_along_axis(scores, now[1][:, None], 1).mean()
            return (h, carry[1] + loss), scores.argmax(-1)

        (_, total), tokens = scan(f, (jnp.zeros((batch, hidden)), 0.0), (p["x"], targets))
        return total, tokens

    return run, {
        "gru": draw.gru(32, hidden),
        "out": draw.matrix(hidden, 20),
        "x": draw.noise(steps, batch, 32),
    }


def stacked_state_and_carried_parameters(
    steps: int = 100, batch: int = 32, hidden: int = 64
) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, x: Any) -> tuple[Any, Any]:
            states, layers = carry
            for index, weights in enumerate(layers):
                x = gru(weights, states[index], x)
                states = states.at[index].set(x)
            return (states, layers), x

        return scan(f, (jnp.zeros((2, batch, hidden)), p["layers"]), p["x"])[1]

    return run, {
        "layers": [draw.gru(hidden, hidden), draw.gru(hidden, hidden)],
        "x": draw.noise(steps, batch, hidden),
    }


def scheduled_sampling(
    steps: int = 60, batch: int = 32, hidden: int = 128, vocabulary: int = 65
) -> Problem:
    draw = Draws()
    teacher = draw.random.integers(0, vocabulary, (steps, batch))

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, now: Any) -> tuple[Any, Any]:
            token = lax.cond(now[0] % 3 == 0, lambda: now[1], lambda: carry[1])
            h = gru(p["gru"], carry[0], p["embedding"][token])
            logits = h @ p["out"]
            return (h, jax.random.categorical(now[2], logits)), logits

        xs = (jnp.arange(steps), teacher, jax.random.split(jax.random.key(0), steps))
        return scan(f, (jnp.zeros((batch, hidden)), jnp.zeros(batch, int)), xs)[1]

    return run, {
        "gru": draw.gru(32, hidden),
        "embedding": draw.noise(vocabulary, 32),
        "out": draw.matrix(hidden, vocabulary),
    }


def _world_model(
    dtype: Any,
    steps: int = 64,
    batch: int = 16,
    width: int = 256,
    groups: int = 16,
    classes: int = 8,
) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        p = jax.tree.map(lambda a: a.astype(dtype), p)

        def f(carry: Any, now: Any) -> tuple[Any, Any]:
            h, z = carry
            h = gru(p["gru"], h, jax.nn.silu(z.reshape(batch, -1) @ p["in"]))
            logits = (jnp.concatenate([h, now[0]], -1) @ p["out"]).astype(jnp.float32)
            probabilities = softmax(logits.reshape(batch, groups, classes))
            hot = jax.nn.one_hot(jax.random.categorical(now[1], jnp.log(probabilities)), classes)
            z = (hot + probabilities - lax.stop_gradient(probabilities)).astype(dtype)
            return (h, z), (h, logits)

        init = jnp.zeros((batch, width), dtype), jnp.zeros((batch, groups, classes), dtype)
        return scan(f, init, (p["x"], jax.random.split(jax.random.key(0), steps)))[1]

    codes = groups * classes
    weights = {
        "gru": draw.gru(64, width),
        "in": draw.matrix(codes, 64),
        "out": draw.matrix(width + 64, codes),
    }
    return run, weights | {"x": draw.noise(steps, batch, 64)}


def world_model(**sizes: int) -> Problem:
    return _world_model(jnp.float32, **sizes)


def world_model_in_bfloat16(**sizes: int) -> Problem:
    return _world_model(jnp.bfloat16, **sizes)


def _decoder(
    score: Callable[[Any, Array], Array],
    steps: int = 30,
    places: int = 30,
    batch: int = 32,
    hidden: int = 128,
) -> Problem:
    draw = Draws()
    real = np.arange(places) < draw.random.integers(places // 2, places + 1, (batch, 1))

    def run(scan: Scan, p: Any) -> Any:
        def f(h: Any, x: Any) -> tuple[Any, Any]:
            weights = softmax(jnp.where(real, score(p, h @ p["query"]), -1e9))
            context = jnp.einsum("bs,bsh->bh", weights, p["memory"])
            h = gru(p["gru"], h, jnp.concatenate([x, context], -1))
            return h, (h, weights)

        return scan(f, jnp.zeros((batch, hidden)), p["x"])[1]

    weights = {
        "query": draw.matrix(hidden, hidden),
        "key": draw.matrix(hidden, hidden),
        "v": draw.matrix(hidden, 1),
    }
    return run, weights | {
        "gru": draw.gru(2 * hidden, hidden),
        "memory": draw.noise(batch, places, hidden),
        "x": draw.noise(steps, batch, hidden),
    }


def additive_attention(**sizes: int) -> Problem:
    return _decoder(
        lambda p, q: (jnp.tanh(q[:, None] + p["memory"] @ p["key"]) @ p["v"])[..., 0], **sizes
    )


def dot_product_attention(**sizes: int) -> Problem:
    return _decoder(lambda p, q: jnp.einsum("bh,bsh->bs", q, p["memory"]) / 11, **sizes)


def selective_state_space(
    steps: int = 256, batch: int = 8, width: int = 128, size: int = 16
) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        def f(h: Any, now: Any) -> tuple[Any, Any]:
            dt, u, b, c = now
            h = jnp.exp(-dt[..., None] * jnp.exp(p["a"])) * h + (dt * u)[..., None] * b[:, None]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        return scan(
            f, jnp.zeros((batch, width, size)), (softplus(p["dt"] - 3), p["u"], p["b"], p["c"])
        )[1]

    sizes = {"dt": width, "u": width, "b": size, "c": size}
    sequences = {name: draw.noise(steps, batch, n) for name, n in sizes.items()}
    return run, sequences | {"a": draw.noise(width, size)}


def liquid_time_constants(steps: int = 32, batch: int = 16, size: int = 32) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        def f(v: Any, x: Any) -> tuple[Any, Any]:
            for _ in range(3):
                g = softplus(p["w"]) * sigmoid(3 * (v[..., None] - p["mu"])) / size
                v = (v + x + (g * p["e"]).sum(1)) / (2 + g.sum(1))
            return v, v

        return scan(f, jnp.zeros((batch, size)), p["x"])[1]

    return run, {
        "w": draw.noise(size, size),
        "mu": draw.noise(size, size),
        "e": draw.noise(size, size),
        "x": draw.noise(steps, batch, size),
    }


def ode_substeps(steps: int = 100, batch: int = 50, hidden: int = 20) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        def slope(h: Array) -> Array:
            return jnp.tanh(h @ p["a"]) @ p["b"]

        def f(h: Any, x: Any) -> tuple[Any, Any]:
            h = lax.fori_loop(0, 4, lambda _, h: h + 0.05 * slope(h + 0.025 * slope(h)), h)
            h = gru(p["gru"], h, x)
            return h, h

        return scan(f, jnp.zeros((batch, hidden)), p["x"])[1]

    return run, {
        "a": draw.matrix(hidden, 100),
        "b": draw.matrix(100, hidden),
        "gru": draw.gru(4, hidden),
        "x": draw.noise(steps, batch, 4),
    }


def complex_diagonal(steps: int = 512, batch: int = 16, size: int = 128) -> Problem:
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        decay = jnp.exp(-jnp.exp(p["nu"] - 3) + 1j * p["theta"])

        def f(h: Any, x: Any) -> tuple[Any, Any]:
            h = decay * h + lax.complex(x @ p["real"], x @ p["imaginary"])
            return h, h.real

        return scan(f, jnp.zeros((batch, size), jnp.complex64), p["x"])[1]

    weights = {
        "nu": draw.noise(size),
        "theta": draw.noise(size),
        "real": draw.matrix(64, size),
        "imaginary": draw.matrix(64, size),
    }
    return run, weights | {"x": draw.noise(steps, batch, 64)}


STEPS = [
    key_and_counter_in_the_carry,
    loss_and_predictions_in_the_step,
    stacked_state_and_carried_parameters,
    scheduled_sampling,
    world_model,
    world_model_in_bfloat16,
    additive_attention,
    dot_product_attention,
    selective_state_space,
    liquid_time_constants,
    ode_substeps,
    complex_diagonal,
]
