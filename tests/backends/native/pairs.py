"""Checks of the bfloat16 products, on one step whose every rounding NumPy can repeat."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fnrnn
from tests.oracle import assert_close

EPSILON = float(jnp.finfo(jnp.bfloat16).eps)


def rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(np.float64)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def relu_layer(rows, inputs, hidden):
    """The states are float32, so they show whether the products rounded their operands."""
    shapes = {"weight_ih": (hidden, inputs), "weight_hh": (hidden, hidden), "bias_ih": (hidden,)}
    x, h, d_final, *arrays = draw((rows, inputs), (rows, hidden), (rows, hidden), *shapes.values())
    params = {f"{name}_l0": a.astype(jnp.bfloat16) for name, a in zip(shapes, arrays, strict=True)}

    @jax.jit
    def both(x, h, params):
        layer = partial(fnrnn.rnn_relu, implementation="native")
        final, vjp = jax.vjp(lambda x, h, p: layer(x[None], h[None], p)[1][0], x, h, params)
        return final, vjp(d_final)

    final, (dx, dh, d_params) = both(x.astype(jnp.bfloat16), h, params)
    w, u, bias = map(rounded, arrays)
    da = d_final * (final > 0)
    assert_close(final, np.maximum(rounded(x) @ w.T + rounded(h) @ u.T + bias, 0))
    assert_close(dh, rounded(da) @ u)
    expected = rounded(da) @ w, rounded(da).T @ rounded(x), rounded(da).T @ rounded(h), da.sum(0)
    for found, desired in zip((dx, *(d_params[name] for name in params)), expected, strict=True):
        np.testing.assert_allclose(found.astype(np.float32), desired, EPSILON / 2, atol=1e-4)


def own_step(subscripts, weight_shape, rows=9):
    """The kernel gets this weight as float32. A float32 product has the same operand."""
    width = np.prod(weight_shape[::2]) if len(weight_shape) == 3 else weight_shape[0]
    h, d_final, w, v = draw((rows, width), (rows, width), weight_shape, (width, width))

    def multiply(einsum, h, w):
        return einsum(subscripts, h.reshape(rows, *weight_shape[:-1]), w).reshape(rows, width)

    def step(w, h, _):
        einsum = partial(jnp.einsum, preferred_element_type=np.float32)
        half = h.astype(jnp.bfloat16)
        return multiply(einsum, half, w.astype(jnp.bfloat16)) + half.astype(np.float32) @ v, None

    @jax.jit
    def both(h, w):
        def run(h, w):
            return fnrnn.scan(partial(step, w), h, length=1, implementation="native")[0]

        final, vjp = jax.vjp(run, h, w)
        return final, vjp(d_final)

    final, (dh, dw) = both(h, w)
    with jax.enable_x64():
        product, vjp = jax.vjp(partial(multiply, jnp.einsum), rounded(h), rounded(w))
        expected_dh, expected_dw = map(np.asarray, vjp(rounded(d_final)))
    assert_close(final, np.asarray(product) + rounded(h) @ v)
    assert_close(dh, expected_dh + d_final.astype(np.float64) @ v.T)
    np.testing.assert_allclose(dw, expected_dw, EPSILON / 2, atol=1e-4)


PROBLEMS = {
    "smallest": partial(relu_layer, 1, 1, 1),
    "direct": partial(relu_layer, 2, 45, 67),
    "odd": partial(relu_layer, 37, 13, 35),
    "even": partial(relu_layer, 24, 64, 96),
    "many rows": partial(relu_layer, 301, 7, 19),
    "several blocks deep": partial(relu_layer, 99, 601, 531),
    "few rows for its weights": partial(relu_layer, 171, 2, 1101),
    "own, inputs first": partial(own_step, "bi,io->bo", (37, 37), 13),
    "own, outputs first": partial(own_step, "bi,oi->bo", (37, 37), 13),
    "own, by heads": partial(own_step, "bki,koi->bko", (3, 13, 13), 13),
}
