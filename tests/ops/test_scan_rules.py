"""Custom derivatives and awkward slopes in a step give what they give in `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from fnrnn._backends.loop import hoisting
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.ops.scans import (
    BIAS,
    H0,
    XS,
    ZEROS,
    H,
    U,
    W,
    check,
    derivatives,
    on_all,
    on_cpu,
    on_kernels,
    on_loops,
    ours,
    twice,
    unrolled,
)
from tests.tolerance import assert_close
from tests.tracing import steps
from tests.tracing.hazards import clipped, halved, penalised, soft_in_training


@on_all
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_tanh_of_gelu(implementation, approximate):
    def step(params, h, x):
        return twice(jnp.tanh(fnrnn.gelu(x @ params[0] + h @ params[1], approximate=approximate)))

    (_, ys), _ = check(ours(implementation), step, (W, U))
    assert np.abs(ys).max() <= 1


def clipping(params, h, x):
    return twice(jnp.tanh(h @ clipped(params[0]) + x + clipped(params[1])))


@on_loops
@pytest.mark.parametrize("checkpoint_every", [None, 3])
def test_a_parameters_gradient_is_clipped_at_every_step(implementation, checkpoint_every):
    scan = ours(implementation, checkpoint_every=checkpoint_every)
    _, ((_, d_bias), _, _) = check(scan, clipping, (U, BIAS), ZEROS)
    assert np.abs(d_bias).max() > 1  # Clipping the sum would give 0.1.


@on_loops
def test_it_is_clipped_in_float64(implementation):
    with jax.enable_x64():
        check(ours(implementation), clipping, *jax.tree.map(np.float64, ((U, BIAS), H0, XS)))


def test_it_is_clipped_where_products_leave_the_loop(monkeypatch):
    def step(params, h, x):
        weight, other = params
        return twice(jnp.sort(jnp.tanh(h @ clipped(weight) + h @ other + x @ clipped(other))))

    runs, run = [], hoisting.run
    monkeypatch.setattr(hoisting, "run", lambda *a: runs.append(a) or run(*a))
    weights = tuple(normal(seed, 64, 64) / 8 for seed in (0, 1))
    check(ours("auto"), step, weights, normal(2, 2, 64), normal(3, 7, 2, 64))
    assert runs


@on_kernels
def test_a_kernel_declines_to_clip_a_parameters_gradient(implementation):
    with pytest.raises(ValueError, match="not linear in the gradient"):
        ours(implementation)(partial(clipping, (U, BIAS)), H0, XS)


@on_all
@pytest.mark.parametrize("rule", [clipped, penalised], ids=["clipped", "affine"])
def test_a_rule_on_the_state_or_the_input_need_not_be_linear(implementation, rule):
    check(ours(implementation), lambda u, h, x: twice(jnp.tanh(rule(h) @ u + rule(x))), U)


@jax.custom_jvp
def rounded(w):
    return jnp.round(4 * w) / 4


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))


@on_all
@pytest.mark.parametrize("rule", [rounded, halved], ids=["straight through", "scaled"])
def test_a_linear_rule_on_a_weight_stays_in_the_kernel(implementation, rule):
    def step(params, h, x):
        return twice(jnp.tanh(h @ rule(params[0]) + x + rule(params[1])))

    check(ours(implementation), step, (U, BIAS))


@on_loops
@pytest.mark.parametrize("where", ["state", "input", "parameter"])
def test_a_rule_whose_forward_pass_gives_another_value(implementation, where):
    def step(params, h, x):
        arrays = {"state": h, "input": x, "parameter": params[1]}
        h, x, bias = (soft_in_training(a) if n == where else a for n, a in arrays.items())
        return twice(jnp.tanh(h @ params[0] + x + bias))

    def values(scan):
        def run(h):
            return scan(partial(step, (U, h[:1])), h, XS + h[None])

        return quickly(lambda h: (run(h), jax.vjp(run, h)[0]))(H0)

    inference, training = actual = values(ours(implementation))
    assert_close(actual, values(lax.scan))
    assert np.abs(inference[1] - training[1]).max() > 0.1
    check(ours(implementation), step, (U, BIAS))


@on_all
def test_the_second_derivative_through_a_surrogate_gradient(implementation):
    def second(scan):
        def loss(gain):
            def step(h, x):
                return twice(0.5 * h + steps.spike(gain * (h @ U) + x))

            return score(scan(step, H0, XS[:5]))

        return quickly(jax.grad(jax.grad(loss)))(0.7)

    # JAX 0.10 drops a rule from a loop once it has applied it, so these two may differ.
    answers = np.array([second(unrolled), second(lax.scan)])
    assert np.isclose(second(ours(implementation)), answers, rtol=1e-4).any()


@on_cpu
def test_a_power_with_whole_exponents_has_a_slope_at_zero(implementation):
    def step(params, h, x):
        powers = (h[..., None] ** jnp.arange(3)[None, None]).reshape(len(h), -1)
        return twice(jnp.tanh(powers @ params + x))

    check(ours(implementation), step, 0.1 * normal(5, 3 * H, H), ZEROS)


@on_all
@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (jnp.cosh, 1e-7, 1e-7),
        (jnp.sinh, 1e-7, 1),
        (jnp.expm1, -20, np.exp(-20)),
        (lambda x: jnp.log(jax.nn.sigmoid(x)), -87, 1),
        (jax.nn.log_sigmoid, -88, 1),
    ],
    ids=["cosh", "sinh", "expm1", "log of sigmoid", "log_sigmoid"],
)
def test_slopes_far_from_one(implementation, function, x, slope):
    def run(h):
        return ours(implementation)(lambda h, _: (h @ U, function(h)), h, length=1)[1]

    def exact(h):
        return lax.scan(lambda h, _: (h @ U, function(h)), h, length=1)[1]

    h = np.full_like(H0, x)
    actual, expected = (derivatives(f, h, loss=jnp.sum)[1][0] for f in (run, exact))
    # Where `lax.scan` itself loses digits, it sets the limit.
    allowed = max(3e-6, 2 * np.abs(expected / slope - 1).max())
    np.testing.assert_allclose(actual, slope, rtol=allowed)


@on_all
def test_the_log_of_a_sigmoid_that_underflows_has_a_slope(implementation):
    def slope(scan):
        def run(h):
            return scan(lambda h, _: (h @ U, jnp.log(jax.nn.sigmoid(h))), h, length=1)[1]

        return derivatives(run, np.full_like(H0, -88), loss=jnp.sum)[1][0]

    actual = slope(ours(implementation))
    assert np.allclose(actual, 1) or np.array_equal(actual, slope(lax.scan), equal_nan=True)
