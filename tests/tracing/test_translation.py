"""What program a step becomes, and the corners that random steps seldom reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import fnrnn
from fnrnn._ops.scan import prepare
from tests.compiling import carefully, quickly
from tests.engine.test_transforms import normal, score
from tests.tolerance import assert_close

T, B, INPUT, H = 4, 3, 5, 6
H0, XS = normal(0, B, H), normal(1, T, B, INPUT)
W, U, GAIN = normal(2, H, H) / 2, normal(3, INPUT, H) / 2, normal(4, 1, H)


def route(step, init=H0, xs=XS):
    found = prepare(step, init, xs, implementation="native").route
    return found.refusal or found.step.translation


def shapes(translation):
    """Each matrix's inputs, outputs and heads, and whether its product can leave the loop."""
    matrices = translation.program.matrices
    return sorted((m.inputs, m.outputs, m.heads, m.source is not None) for m in matrices)


def check(step, params, init=H0, xs=XS, implementations=("native", "xla"), jit=quickly):
    def derivatives(scan, *arguments):
        def run(params, init, xs):
            return scan(partial(step, params), init, xs)

        return run(*arguments), jax.grad(lambda *a: score(run(*a)), (0, 1, 2))(*arguments)

    expected = carefully(partial(derivatives, lax.scan))(params, init, xs)
    for name in implementations:
        scan = partial(fnrnn.scan, implementation=name)
        assert_close(jit(partial(derivatives, scan))(params, init, xs), expected)


@pytest.mark.parametrize(
    ("cell", "gates"), [(linen.GRUCell, 3), (linen.LSTMCell, 4), (linen.OptimizedLSTMCell, 4)]
)
def test_products_of_one_operand_merge(cell, gates):
    init = H0 if gates == 3 else (H0, H0)
    types = jax.eval_shape(cell(H).init, jax.random.key(0), init, XS[0])
    step = partial(cell(H).apply, jax.tree.map(lambda t: np.ones(t.shape, t.dtype), types))
    assert shapes(route(step, init)) == [(INPUT, gates * H, 1, True), (H, gates * H, 1, False)]


def test_a_product_of_the_state_beside_the_input_splits():
    joined = np.concatenate([W, U])
    translation = route(lambda h, x: (jnp.concatenate([h, x], -1) @ joined, None))
    assert shapes(translation) == [(INPUT, H, 1, True), (H, H, 1, False)]


def test_heads_are_features_and_other_leading_axes_are_rows():
    blocks = normal(0, 2, H, H)
    translation = route(
        lambda h, _: (jnp.einsum("abhi,hio->abho", h, blocks), None), normal(1, 4, B, 2, H)
    )
    assert (translation.batch, shapes(translation)) == ((4, B), [(2 * H, 2 * H, 2, False)])


def test_a_state_of_one_number_in_each_row():
    def step(w, h, x):
        h = jnp.tanh(h[:, None] @ w[:1] + x @ U).mean(-1)
        return h, h

    check(step, W, H0[:, 0])


def test_an_empty_slice():
    check(lambda w, h, x: (jnp.concatenate([h[:, :0], x[:, :0], jnp.roll(h, H, -1) @ w], -1), h), W)


def test_a_product_whose_result_is_cut_away():
    def step(w, h, x):
        return jnp.tanh(jnp.concatenate([h @ w, x @ U, jnp.sin(h) @ w], -1))[:, :H], None

    check(step, W)


TIES = {
    "largest": lambda a, h: a.max(-1, keepdims=True) + h,
    "smallest": lambda a, h: jnp.where(a == a.min(-1, keepdims=True), h, 0.5 * a),
    "maximum": lambda a, h: jnp.maximum(a, 0.3 * h),
    "winner": lambda a, h: h * (jnp.maximum(a, h) == a),
}


@pytest.mark.parametrize("name", TIES)
def test_a_value_is_never_recomputed_to_be_compared_with_itself(name):
    """It is cheap to recompute, and its product is fused in one pass but not in the other."""

    def step(gain, h, x):
        product = h * x * gain
        h = TIES[name](product + x, h) - product
        return h, h

    check(step, GAIN, normal(0, 40, H), normal(1, 2, 40, H), jit=carefully)


@pytest.mark.parametrize(
    "function",
    [
        *(jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu, jax.nn.elu, jax.nn.hard_tanh, jnp.abs),
        lambda h: jnp.maximum(h, 0) - 2 * jnp.minimum(h, h[:, ::-1]) + jnp.maximum(h, h),
        lambda h: jnp.clip(h, -1, 1) + lax.clamp(h[:, ::-1], h, jnp.ones_like(h)),
        lambda h: h.max(-1, keepdims=True) * h.min(-1, keepdims=True) + h,
        lambda h: h**0 + h**1.0 + h**3 + jnp.abs(h) ** 2.5,
    ],
)
def test_ties_and_kinks_are_as_in_jax(function):
    ties = np.float32([[0, 0, 1, 1, -1, 0], [6, 6, -1, -1, 0, 6], [0, 0, 0, 0, 0, 0]])
    check(lambda _, h, x: (h, function(h) / 64), (), ties, implementations=["native"])


def test_the_slope_of_a_negative_power_does_not_overflow_early():
    def slope(scan):
        return jax.grad(lambda h: scan(lambda h, _: (h**-2, None), h, length=1)[0].sum())

    native, h = partial(fnrnn.scan, implementation="native"), np.float32([1e-11, 2e-11])
    assert_close(slope(native)(h), slope(lax.scan)(h))


def scaled_with(rule):
    """`h * gain`, where `rule` makes the gain's gradient from each element's share in it."""
    scaled = jax.custom_vjp(lambda h, gain: h * gain)
    scaled.defvjp(
        lambda h, gain: (h * gain, (h, gain)), lambda kept, g: (g * kept[1], rule(g * kept[0]))
    )
    return lambda gain, h, x: (jnp.tanh(scaled(h @ W, gain)), None)


@pytest.mark.parametrize(
    "rule", [lambda d: None, lambda d: -3 * d.mean(0, keepdims=True), lambda d: d.sum() + 0 * GAIN]
)
def test_a_custom_derivative_of_a_parameter(rule):
    check(scaled_with(rule), GAIN, implementations=["auto"])


def test_only_a_linear_one_is_a_program():
    def reason(rule):
        return route(partial(scaled_with(rule), GAIN))

    assert not isinstance(reason(lambda d: -3 * d.mean(0, keepdims=True)), str)
    assert "max of a sum over the batch" in reason(lambda d: d.sum(0)[None].clip(-1, 1))
    assert "add of a sum over the batch" in reason(lambda d: d.sum(0)[None] + 1)
    assert "across the rows of the batch" in reason(lambda d: jnp.ones((1, H)))
    assert "across the rows of the batch" in reason(lambda d: d[:1])


def test_a_constant_that_is_no_real_number():
    def step(h, x):
        return lax.cond(h[0] > 0, lambda c: (h * c).imag, lambda c: h, 1j), None

    check(lambda _, h, x: step(h, x), (), H0[0])


def test_a_float64_that_float32_would_lose_is_true():
    def step(h, x):
        return jnp.tanh(h @ W) + x.astype(bool).astype(np.float32), None

    with jax.enable_x64():
        xs = np.full((T, B, H), 1e-60)
        assert_close(fnrnn.scan(step, H0, xs, implementation="native"), lax.scan(step, H0, xs))
