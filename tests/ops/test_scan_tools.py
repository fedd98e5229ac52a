"""JAX's tools treat `scan` as they treat `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.scipy.sparse.linalg import gmres

import fnrnn
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.ops.scans import H0, XS, ZEROS, B, H, T, U, W, on_all, on_loops, ours, twice
from tests.tolerance import assert_close


def linear(h, x):
    return twice(x @ W + 0.5 * h @ U)


def tanh(h, x):
    return twice(jnp.tanh(x @ W + h @ U))


@on_all
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"])
def test_checkify_finds_a_nan_inside_the_step(implementation, wrap):
    def error(scan, xs):
        def run(xs):
            return score(scan(lambda h, x: twice(jnp.log(h @ U / 10 + x)), ZEROS, xs))

        return checkify.checkify(wrap(run), checkify.float_checks)(xs)

    scan, positive = ours(implementation), np.abs(XS) + 1
    assert "log" in error(lax.scan, XS)[0].get()
    assert error(scan, XS)[0].get() == error(lax.scan, XS)[0].get()
    found, value = error(scan, positive)
    assert found.get() is None
    assert_close(value, error(lax.scan, positive)[1])


@on_all
def test_checkify_passes_over_masked_steps(implementation):
    def run(xs):
        step = lambda h, x: twice(jnp.log(h @ U / 10 + x))  # noqa: E731
        return ours(implementation, lengths=[T, 5, 5, 5])(step, ZEROS, xs)

    xs = np.abs(XS) + 1
    xs[5:, 1:] = -1
    assert checkify.checkify(run, checkify.float_checks)(xs)[0].get() is None
    xs[4, 1] = -1
    assert "log" in checkify.checkify(run, checkify.float_checks)(xs)[0].get()


@on_all
@pytest.mark.parametrize("options", [{}, {"checkpoint_every": 6}], ids=["whole", "chunks"])
def test_a_linear_step_can_be_transposed(implementation, options):
    def transposed(scan):
        return jax.linear_transpose(partial(scan, linear), H0, XS)((H0, XS))

    expected = quickly(lambda: jax.vjp(partial(lax.scan, linear), H0, XS)[1]((H0, XS)))()
    assert_close(quickly(partial(transposed, ours(implementation, **options)))(), expected)


@on_all
def test_gmres_solves_with_a_linear_step(implementation):
    def operator(scan, xs):
        return xs + 0.1 * scan(linear, ZEROS[:1], xs)[1]

    def solve(scan, target):
        return gmres(partial(operator, scan), target, tol=1e-7, restart=12)[0]

    def results(scan):
        return quickly(lambda b: (solve(scan, b), jax.grad(lambda b: score(solve(scan, b)))(b)))

    target = XS[:3, :1]
    solution, _ = actual = results(ours(implementation))(target)
    assert_close(operator(lax.scan, solution), target)
    assert_close(actual, results(lax.scan)(target))


@on_all
def test_a_vjp_can_be_transposed(implementation):
    def run(scan, u, xs):
        return scan(lambda h, x: twice(jnp.tanh(h @ u + x)), H0, xs)

    def transposed(u, xs):
        results, pull_back = jax.vjp(partial(run, ours(implementation)), u, xs)
        return jax.linear_transpose(pull_back, results)((W, xs))[0]

    assert_close(quickly(transposed)(U, XS), jax.jvp(partial(run, lax.scan), (U, XS), (W, XS))[1])


@on_loops
@pytest.mark.parametrize("options", [{}, {"lengths": [T] * B}], ids=["plain", "masked"])
def test_a_step_that_reads_a_ref_is_traced_once(implementation, options):
    gain, traces = jax.new_ref(jnp.float32(0.5)), []

    def step(h, x):
        traces.append(None)
        return tanh(gain[...] * h, x)

    results = ours(implementation, **options)(step, H0, XS)
    assert len(traces) == 1
    assert_close(results, lax.scan(step, H0, XS))


@on_all
def test_an_unchanged_carry_stays_unmapped(implementation):
    def run(scan, flag, xs):
        def step(state, x):
            h, y = tanh(state[0] + state[1], x)
            return (h, state[1]), y

        def scanned():
            return scan(step, (H0, jnp.asarray(ZEROS + 1)), xs)[0]

        return lax.cond(flag, scanned, lambda: (jnp.asarray(H0), jnp.asarray(ZEROS)))

    def mapped(scan):
        return jax.vmap(partial(run, scan), (None, 0), (0, None))(True, normal(9, 3, T, B, H))

    assert_close(mapped(ours(implementation)), mapped(lax.scan))


@pytest.mark.parametrize("split", [False, True])
def test_it_takes_the_keyword_that_linen_passes(split):
    assert_close(fnrnn.scan(tanh, H0, XS, _split_transpose=split), lax.scan(tanh, H0, XS))


def test_a_long_step_of_elementwise_work_is_dispatched_and_not_waited_for():
    def step(h, x):
        h = h + (h[:, :4] @ U[:4, :4]).sum(-1, keepdims=True)
        for _ in range(10):
            h = jnp.sin(h) + jnp.exp(-h * h)
        return h, None

    def flops(length):
        run = partial(fnrnn.scan, step, length=length, implementation="native")
        return jax.jit(run).lower(jnp.zeros((4, 4096))).compile().cost_analysis().get("flops", 0)

    # XLA runs a program on the caller's thread, deaf to Ctrl-C, if it counts fewer than this.
    assert flops(1) < 1000 < flops(5000)
