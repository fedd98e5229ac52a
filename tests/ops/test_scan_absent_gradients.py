"""A result that no loss reads gives no gradient, and so its NaN reaches none."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.engine.test_transforms import normal, score
from tests.ops.scans import (
    H0,
    XS,
    ZEROS,
    B,
    H,
    T,
    U,
    derivatives,
    on_all,
    on_cpu,
    on_loops,
    ours,
    twice,
)
from tests.tolerance import assert_close

POISONED = normal(7, T, B, H)
POISONED[3, 1, 2] = np.nan

with_chunks = pytest.mark.parametrize("checkpoint_every", [None, 6])


def check_gradients(scan, run, *arguments):
    """`run(scan, *arguments)` returns only what the loss reads."""
    actual, expected = (
        derivatives(lambda *a, each=each: run(each, *a), *arguments) for each in (scan, lax.scan)
    )
    assert_close(actual, expected)


@on_all
@with_chunks
def test_a_state_that_the_loss_never_reads(implementation, checkpoint_every):
    def run(scan, u, h, xs):
        def step(state, x):
            h = jnp.tanh(state[0] @ u + x)
            return (h, state[1] + jnp.sqrt(state[0] * state[0])), h

        (h, _), ys = scan(step, (h, ZEROS), xs)
        return h, ys

    check_gradients(ours(implementation, checkpoint_every=checkpoint_every), run, U, ZEROS, XS)


@on_cpu
@with_chunks
def test_a_total_of_norms_that_the_loss_never_reads(implementation, checkpoint_every):
    def run(scan, u, h, xs):
        def step(state, x):
            h = jnp.tanh(state[0] @ u + x)
            return (h, state[1] + jnp.linalg.norm(h, axis=-1)), h

        return scan(step, (h, jnp.zeros(B)), xs)[1]

    xs = XS * (np.arange(B) != 1)[None, :, None]
    check_gradients(ours(implementation, checkpoint_every=checkpoint_every), run, U, ZEROS, xs)


@on_all
@with_chunks
def test_an_ignored_product_with_nan(implementation, checkpoint_every):
    def run(scan, u, h, xs):
        return scan(lambda h, x: (jnp.tanh(h @ u + x[0]), x[1] @ u), h, (xs, POISONED))[0]

    check_gradients(ours(implementation, checkpoint_every=checkpoint_every), run, U, H0, XS)


@on_all
def test_an_ignored_output_that_is_nan(implementation):
    def run(scan, u, h, xs):
        def step(h, x):
            return jnp.tanh(h @ u + x), (h, jnp.log(-jnp.abs(h)) * h)

        return scan(step, h, xs)[1][0]

    check_gradients(ours(implementation), run, U, H0, XS)


@on_all
def test_a_product_with_nan_under_stop_gradient(implementation):
    def run(scan, u, h, xs):
        def step(h, x):
            stopped = lax.stop_gradient(x[1] @ u)
            return twice(jnp.tanh(h @ u + x[0] + jnp.where(stopped > h, 0.3, -0.3)))

        return scan(step, h, (xs, POISONED))

    check_gradients(ours(implementation), run, U, H0, XS)


@on_loops
def test_an_ignored_product_that_left_the_loop(implementation):
    def run(scan, u, h, xs):
        def step(h, x):
            return jnp.sort(jnp.tanh(h @ u + x @ u)), jnp.sqrt(h - 2) @ u

        return scan(step, h, xs)[0]

    arguments = normal(0, 64, 64) / 8, normal(1, 2, 64), normal(2, 5, 2, 64)
    check_gradients(ours(implementation), run, *arguments)


@on_all
def test_losses_that_read_different_results_take_turns(implementation):
    def step(u, state, x):
        h, other = state
        return (jnp.tanh(h @ u + x), jnp.sin(other) + h), h

    def gradients(scan):
        run = jax.jit(lambda u, other: scan(partial(step, u), (H0, other), XS))
        reads = [lambda r: r[1], lambda r: r[0][1], lambda r: r[0][0], lambda r: r[0][1]]
        return [jax.grad(lambda *a, f=f: score(f(run(*a))), (0, 1))(U, H0) for f in reads]

    assert_close(gradients(ours(implementation)), gradients(lax.scan))
