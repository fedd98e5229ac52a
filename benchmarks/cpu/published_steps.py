"""Six more steps, from the equations of papers. Nothing in the engine was tuned on these."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid, softmax, softplus

from benchmarks.cpu.real_steps import Draws, Problem, Scan, gru


def _unit(x: Array) -> Array:
    return x / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)


def delta_rule(steps: int = 128, batch: int = 8, heads: int = 4, size: int = 32) -> Problem:
    """Schlag, Irie and Schmidhuber, 2021: a matrix of fast weights for each head."""
    draw, width = Draws(), heads * size

    def run(scan: Scan, p: Any) -> Any:
        def f(fast: Array, x: Array) -> tuple[Array, Array]:
            q, k, v = ((x @ p[name]).reshape(batch, heads, size) for name in "qkv")
            q, k, rate = _unit(q), _unit(k), sigmoid(x @ p["rate"])
            error = rate[..., None] * (v - jnp.einsum("bhvk,bhk->bhv", fast, k))
            fast = fast + jnp.einsum("bhv,bhk->bhvk", error, k)
            return fast, jnp.einsum("bhvk,bhk->bhv", fast, q).reshape(batch, width)

        return scan(f, jnp.zeros((batch, heads, size, size)), p["x"])[1]

    weights = {name: draw.matrix(width, width) for name in "qkv"}
    return run, weights | {"rate": draw.matrix(width, heads), "x": draw.noise(steps, batch, width)}


def neural_turing_machine(
    steps: int = 40, batch: int = 16, hidden: int = 100, slots: int = 128, size: int = 20
) -> Problem:
    """Graves, Wayne and Danihelka, 2014, with one head that reads and one that writes."""
    draw = Draws()

    def address(memory: Array, before: Array, controls: Array) -> Array:
        key, strength, gate, shift, sharpness = jnp.split(
            controls, [size, size + 1, size + 2, size + 5], -1
        )
        similarity = jnp.einsum("bnm,bm->bn", _unit(memory), _unit(key))
        by_content = softmax(softplus(strength) * similarity)
        gated = sigmoid(gate) * by_content + (1 - sigmoid(gate)) * before
        shift = softmax(shift)
        shifted = sum(shift[:, i, None] * jnp.roll(gated, i - 1, -1) for i in range(3))
        sharp = shifted ** (1 + softplus(sharpness))
        return sharp / sharp.sum(-1, keepdims=True)

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, x: Array) -> tuple[Any, Array]:
            h, memory, reading, writing, read = carry
            h = gru(p["gru"], h, jnp.concatenate([x, read], -1))
            writing = address(memory, writing, h @ p["write"])
            erase, add = sigmoid(h @ p["erase"]), jnp.tanh(h @ p["add"])
            memory = (
                memory * (1 - writing[:, :, None] * erase[:, None])
                + writing[:, :, None] * add[:, None]
            )
            reading = address(memory, reading, h @ p["read"])
            read = jnp.einsum("bn,bnm->bm", reading, memory)
            return (h, memory, reading, writing, read), jnp.concatenate([h, read], -1) @ p["out"]

        evenly = jnp.full((batch, slots), 1 / slots)
        memory = jnp.broadcast_to(p["memory"], (batch, slots, size))
        init = jnp.zeros((batch, hidden)), memory, evenly, evenly, jnp.zeros((batch, size))
        return scan(f, init, p["x"])[1]

    widths = {"read": size + 6, "write": size + 6, "erase": size, "add": size}
    return run, {name: draw.matrix(hidden, width) for name, width in widths.items()} | {
        "gru": draw.gru(9 + size, hidden),
        "out": draw.matrix(hidden + size, 8),
        "memory": draw.noise(slots, size),
        "x": draw.noise(steps, batch, 9),
    }


def ordered_neurons(
    steps: int = 70, batch: int = 20, hidden: int = 200, chunk: int = 10
) -> Problem:
    """Shen et al., 2019: an LSTM whose master gates are running sums of a softmax."""
    draw, levels = Draws(), hidden // chunk

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, x: Array) -> tuple[Any, Any]:
            h, c = carry
            gates = x @ p["w"] + h @ p["u"]
            keep = jnp.cumsum(softmax(gates[:, :levels]), -1)[..., None]
            write = 1 - jnp.cumsum(softmax(gates[:, levels : 2 * levels]), -1)[..., None]
            i, f, g, o = jnp.split(gates[:, 2 * levels :].reshape(batch, 4 * levels, chunk), 4, 1)
            both = keep * write
            c = (sigmoid(f) * both + keep - both) * c + (
                sigmoid(i) * both + write - both
            ) * jnp.tanh(g)
            h = (sigmoid(o) * jnp.tanh(c)).reshape(batch, hidden)
            return (h, c), (h, 1 - keep.mean((1, 2)))

        return scan(f, (jnp.zeros((batch, hidden)), jnp.zeros((batch, levels, chunk))), p["x"])[1]

    gates = 4 * hidden + 2 * levels
    weights = {"w": draw.matrix(100, gates), "u": draw.matrix(hidden, gates)}
    return run, weights | {"x": draw.noise(steps, batch, 100)}


def pointer_network(steps: int = 20, batch: int = 64, hidden: int = 128) -> Problem:
    """Bello et al., 2017: it draws a tour, and visits each of `steps` cities once."""
    draw = Draws()

    def run(scan: Scan, p: Any) -> Any:
        references = p["cities"] @ p["reference"]

        def f(carry: Any, _: None) -> tuple[Any, Array]:
            h, last, visited, key, likelihood = carry
            h = gru(p["gru"], h, last)
            scores = 10 * jnp.tanh(jnp.tanh(references + (h @ p["query"])[:, None]) @ p["v"])
            scores = jax.nn.log_softmax(jnp.where(visited, -1e9, scores))
            key, now = jax.random.split(key)
            city = jax.random.categorical(now, scores)
            rows = jnp.arange(batch)
            visited = visited.at[rows, city].set(True)
            return (h, p["cities"][rows, city], visited, key, likelihood + scores[rows, city]), city

        zeros = jnp.zeros((batch, hidden))
        init = zeros, zeros, jnp.zeros((batch, steps), bool), jax.random.key(0), jnp.zeros(batch)
        carry, tour = scan(f, init, length=steps)
        return carry[-1], tour

    weights = {name: draw.matrix(hidden, hidden) for name in ("reference", "query")}
    weights |= {"gru": draw.gru(hidden, hidden), "v": draw.matrix(hidden, 1)[:, 0]}
    return run, weights | {"cities": draw.noise(batch, steps, hidden)}


def variational_rnn(
    steps: int = 100, batch: int = 32, hidden: int = 100, latent: int = 16
) -> Problem:
    """Chung et al., 2015, which sums its evidence bound as it goes."""
    draw = Draws()

    def gaussian(layers: Any, x: Array) -> tuple[Array, Array]:
        mean, spread = jnp.split(jnp.tanh(x @ layers[0]) @ layers[1], 2, -1)
        return mean, softplus(spread) + 1e-3

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, x: Array) -> tuple[Any, None]:
            h, key, bound = carry
            key, now = jax.random.split(key)
            seen = jnp.tanh(x @ p["x_features"])
            prior_mean, prior_spread = gaussian(p["prior"], h)
            mean, spread = gaussian(p["encoder"], jnp.concatenate([seen, h], -1))
            z = jnp.tanh((mean + spread * jax.random.normal(now, mean.shape)) @ p["z_features"])
            fit = jax.scipy.stats.norm.logpdf(
                x, *gaussian(p["decoder"], jnp.concatenate([z, h], -1))
            )
            ratio = (spread**2 + (mean - prior_mean) ** 2) / prior_spread**2
            divergence = jnp.log(prior_spread / spread) + (ratio - 1) / 2
            h = gru(p["gru"], h, jnp.concatenate([seen, z], -1))
            return (h, key, bound + fit.sum(-1).mean() - divergence.sum(-1).mean()), None

        return scan(f, (jnp.zeros((batch, hidden)), jax.random.key(0), 0.0), p["x"])[0][-1]

    def layers(inputs: int, outputs: int) -> Any:
        return draw.matrix(inputs, hidden), draw.matrix(hidden, 2 * outputs)

    return run, {
        "x_features": draw.matrix(28, hidden),
        "z_features": draw.matrix(latent, hidden),
        "prior": layers(hidden, latent),
        "encoder": layers(2 * hidden, latent),
        "decoder": layers(2 * hidden, 28),
        "gru": draw.gru(2 * hidden, hidden),
        "x": draw.noise(steps, batch, 28),
    }


def conditional_random_field(steps: int = 100, batch: int = 32, tags: int = 17) -> Problem:
    """Lample et al., 2016: the forward algorithm and Viterbi's, with each row's own length."""
    draw = Draws()
    lengths = draw.random.integers(steps // 2, steps + 1, (batch, 1))

    def run(scan: Scan, p: Any) -> Any:
        def f(carry: Any, now: Any) -> tuple[Any, Array]:
            (total, best), (time, emission) = carry, now
            paths = best[:, :, None] + p["transitions"][None]
            summed = jax.nn.logsumexp(total[:, :, None] + p["transitions"][None], 1)
            total = jnp.where(time < lengths, summed + emission, total)
            best = jnp.where(time < lengths, paths.max(1) + emission, best)
            return (total, best), paths.argmax(1)

        return scan(f, (p["x"][0], p["x"][0]), (jnp.arange(1, steps), p["x"][1:]))

    return run, {"transitions": draw.noise(tags, tags), "x": draw.noise(steps, batch, tags)}


STEPS = [
    delta_rule,
    neural_turing_machine,
    ordered_neurons,
    pointer_network,
    variational_rnn,
    conditional_random_field,
]
