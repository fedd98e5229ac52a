"""Steps for `fnrnn.scan`, and their results from `lax.scan` in float64. It needs no PyTorch.

Each takes the batch, the input size and the hidden size. It gives the shapes of its parameters, its
state and its input, and `f(params, state, x)`.
"""

from dataclasses import dataclass, fields
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import sigmoid

import fnrnn
from fnrnn._program.elementwise import PRIMITIVES
from tests.program.operations import arity
from tests.tolerance import assert_close


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def flax(kind, b, i, h):
    try:
        from flax import linen
    except Exception as error:
        if jax.default_backend() != "gpu":
            raise
        pytest.skip(f"this GPU's machine has a Flax that does not import: {error}")
    cell = getattr(linen, kind)(h)
    state = floats(b, h) if kind == "GRUCell" else (floats(b, h),) * 2
    params = jax.eval_shape(cell.init, jax.random.key(0), state, floats(b, i))
    return params, state, floats(b, i), cell.apply


def peepholes(b, i, h):
    def f(params, state, x):
        (w, bias, (p_i, p_f, p_o)), (h, c) = params, state
        i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w + bias, 4, -1)
        c = sigmoid(f + p_f * c) * c + sigmoid(i + p_i * c) * jnp.tanh(g)
        h = sigmoid(o + p_o * c) * jnp.tanh(c)
        return (h, c), (h, c)

    params = floats(i + h, 4 * h), floats(1, 4 * h), (floats(1, h),) * 3
    return params, (floats(b, h),) * 2, floats(b, i), f


def slstm(b, i, h):
    def f(params, state, x):
        (w, r, bias), (h, c, n, m) = params, state
        i, f, z, o = jnp.split(x @ w + h @ r + bias, 4, -1)
        f = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(f, i)
        i, f = jnp.exp(i - m), jnp.exp(f - m)
        c, n = f * c + i * jnp.tanh(z), f * jnp.abs(n) + i
        h = sigmoid(o) * c / jnp.maximum(n, 1)
        return (h, c, n, m), h

    params = floats(i, 4 * h), floats(h, 4 * h), floats(1, 4 * h)
    return params, (floats(b, h),) * 4, floats(b, i), f


def zoneout_and_locked_dropout(b, i, h):
    """The product's operand is computed, and the output is no state."""

    def f(params, h, x):
        (w, r, keep), (x, noise) = params, x
        new = jnp.tanh(x @ w + (h * keep) @ r)
        return jnp.where(noise > 0, h, new), new * noise

    params = floats(i, h), floats(h, h), floats(b, h)
    return params, floats(b, h), (floats(b, i), floats(b, h)), f


def scalars(b, i, h):
    """A scalar parameter and a scalar input, two input products, and two states in the operand."""

    def f(params, state, x):
        (w, v, r, rate), (h, c), (x, z, dt) = params, state, x
        both = jnp.concatenate([h * dt, c], -1)
        c = c + jnp.exp(rate * dt) * (jnp.tanh(both @ r + x @ w) * sigmoid(z @ v) - c) / 2
        return (jnp.sin(c) * rate, c), jnp.concatenate([h, c], -1)

    params = floats(i, h), floats(2, h), floats(2 * h, h), floats()
    return params, (floats(b, h),) * 2, (floats(b, i), floats(b, 2), floats(b, 1)), f


def no_recurrent_product(b, i, h):
    def f(params, h, x):
        return jax.nn.elu(x @ params[0] + h * params[1]), None

    return (floats(i, h), floats(1, h)), floats(b, h), floats(b, i), f


def no_input(b, i, h):
    """One product has no gradient."""

    def f(w, h, _):
        h = jnp.cos(h + lax.stop_gradient(h @ w))
        return h, h

    return floats(h, h), floats(b, h), None, f


def every_operation(b, i, h):
    positive = ("div", "pow", "rem", "sqrt", "rsqrt", "log", "log1p")

    def f(params, h, x):
        a, b = jnp.split(3 * (x @ params[0] + h @ params[1]), 2, -1)
        ys = {"gelu": fnrnn.gelu(a), "gelu_tanh": fnrnn.gelu(b, "tanh"), "rint": jnp.rint(a)}
        for name, function in PRIMITIVES.items():
            operands = (a, jnp.minimum(a, b) if name in ("le", "eq", "ne") else b)
            operands = [0.5 + sigmoid(v) for v in operands] if name in positive else operands
            ys[name] = function(*operands[: arity(function)])
        # Twelve bits, which each half type rounds in the same way for float32 and float64.
        coarse = lax.stop_gradient(jnp.rint(2 * b) + 2.0**-10 * jnp.rint(2 * a))
        for half in "bfloat16", "float16":
            ys[half] = coarse.astype(half).astype(a.dtype)
        ys["cbrt"] = lax.cbrt(jnp.where(a > 0, a + 1, a - 1))
        return jnp.tanh(a) / 3, ys

    return (floats(i, 2 * h), floats(h, 2 * h)), floats(b, h), floats(b, i), f


def two_stages(b, i, h):
    """A GRU that resets before its product."""

    def f(params, h, x):
        r, z = jnp.split(sigmoid(jnp.concatenate([h, x], -1) @ params[0] + params[2]), 2, -1)
        h = h + z * (jnp.tanh(jnp.concatenate([r * h, x], -1) @ params[1]) - h)
        return h, h

    params = floats(i + h, 2 * h), floats(i + h, h), floats(1, 2 * h)
    return params, floats(b, h), floats(b, i), f


def heads(b, i, h):
    def f(params, state, x):
        u = jnp.einsum("bhd,hde->bhe", state.reshape(b, 2, -1), params[1]).reshape(b, h)
        state = jnp.tanh(u + x @ params[0])
        return state, state

    return (floats(i, h), floats(2, h // 2, h // 2)), floats(b, h), floats(b, i), f


def layer_norm(b, i, h):
    def f(params, h, x):
        w, r, gain = params
        z, n = jnp.split(gain * jax.nn.standardize(x @ w + h @ r), 2, -1)
        h = h + sigmoid(z) * (jnp.tanh(n) - h)
        return h, (h, jax.nn.softmax(h))

    return (floats(i, 2 * h), floats(h, 2 * h), floats(1, 2 * h)), floats(b, h), floats(b, i), f


def around_a_cell(extra):
    """A step with `extra(params, h)` in its recurrence, and a readout that sorts."""

    def make(b, i, h):
        def f(params, h, x):
            h = jnp.tanh(x @ params[0] + h @ params[1] + extra(params, h))
            return h, (h, jnp.sort(h))

        return (floats(i, h), floats(h, h)), floats(b, h), floats(b, i), f

    return make


AROUND = {
    "inner_loop": lambda params, h: lax.fori_loop(0, 3, lambda _, h: jnp.sin(h), h),
    "argmax": lambda params, h: h.argmax(-1)[:, None] / 9,
    "embedding": lambda params, h: jnp.asarray(params[1])[h.argmax(-1)],
    "cumsum": lambda params, h: jnp.cumsum(h, -1),
    "indices": lambda params, h: h[:, np.arange(h.shape[1])[::-1]],
    "outer_product": lambda params, h: jnp.sin(h[:, :, None] * h[:, None]).mean(1),
}
STEPS = {
    **{name: around_a_cell(extra) for name, extra in AROUND.items()},
    **{kind: partial(flax, kind) for kind in ("GRUCell", "LSTMCell", "OptimizedLSTMCell")},
    **{
        step.__name__: step
        for step in (
            *(peepholes, slstm, zoneout_and_locked_dropout, scalars, no_recurrent_product),
            *(no_input, every_operation, two_stages, heads, layer_norm),
        )
    },
}


@dataclass(frozen=True)
class Scan:
    step: str
    steps: int = 11
    batch: int = 3
    hidden: int = 6
    reverse: bool = False
    lengths: bool = False
    mask: bool = False
    resets: bool = False
    reset_state: bool = False

    def __str__(self):
        changed = [f for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        return "-".join([self.step, *(f"{f.name}={getattr(self, f.name)}" for f in changed)])


def draw(case):
    """`f`, the arrays `(params, init, xs, reset_state)`, the masks, and which steps are true."""
    rng, front = np.random.default_rng(0), (case.steps, case.batch)
    params, state, x, f = STEPS[case.step](case.batch, 4, case.hidden)

    def normal(shapes, scale, *steps):
        return jax.tree.map(lambda s: np.float32(rng.normal(0, scale, (*steps, *s.shape))), shapes)

    arrays = normal(params, 0.7 * case.hidden**-0.5), normal(state, 0.5), normal(x, 1, case.steps)
    masks, valid = {}, np.ones(front, bool)
    if case.lengths:
        masks["lengths"] = np.linspace(case.steps, 0, case.batch).astype(int)
        valid &= np.arange(case.steps)[:, None] < masks["lengths"]
    if case.mask:
        masks["mask"] = rng.random(front) < 0.7
        valid &= masks["mask"]
    if case.resets:
        masks["resets"] = rng.random(front) < 0.3
    return f, (*arrays, normal(state, 0.5) if case.reset_state else None), masks, valid


def function(case, implementation):
    """`fnrnn.scan` for a case, taking its arrays."""
    f, _, masks, _ = draw(case)
    options = masks | {"implementation": implementation}
    return lambda params, init, xs, reset_state: fnrnn.scan(
        partial(f, params), init, xs, case.steps, case.reverse, reset_state=reset_state, **options
    )


def plain(case):
    """The same from `lax.scan`, with the masks spelled out."""
    f, _, masks, valid = draw(case)
    restarts = np.zeros_like(valid)
    for row, resets in enumerate(masks.get("resets", restarts).T):
        times = np.flatnonzero(valid[:, row])
        marks = resets[times[1:] if case.reverse else times]
        restarts[times[: len(marks)], row] = marks

    def run(params, init, xs, reset_state):
        zeros = partial(jax.tree.map, jnp.zeros_like)

        def where(rows, *trees):
            return jax.tree.map(partial(jnp.where, rows[:, None]), *trees)

        def step(state, now):
            x, is_true, restart = now
            fresh = zeros(state) if reset_state is None else reset_state
            new, y = f(params, where(restart, fresh, state), x)
            return where(is_true, new, state), where(is_true, y, zeros(y))

        return lax.scan(step, init, (xs, valid, restarts), reverse=case.reverse)

    return run


def with_gradients(run):
    """A function of all of `run`'s arrays, which gives their gradients and its results."""

    def loss(arrays):
        results = run(*arrays)
        return sum(jnp.sin(a + 1).sum() for a in jax.tree.leaves(results)), results

    return jax.grad(loss, has_aux=True)


def in_float64(function, arrays):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(jax.tree.map(np.float64, arrays)))


def check(case, implementation):
    """Values and every gradient are `lax.scan`'s, though the masked inputs hold NaN."""
    _, arrays, _, valid = draw(case)
    params, init, xs, reset_state = arrays
    xs = jax.tree.map(lambda x: np.where(valid[..., None], x, np.nan), xs)
    ours = jax.jit(with_gradients(function(case, implementation)))((params, init, xs, reset_state))
    assert_close(ours, in_float64(with_gradients(plain(case)), arrays))
