"""Comparing a step in the kernel, and as a program on `xla`, with the same in `lax.scan`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fnrnn
from fnrnn._ops.scan import prepare
from tests.compiling import carefully, quickly
from tests.tolerance import TOLERANCE, assert_close

T, B, H = 5, 3, 7


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


W, H0, XS = normal(0, H, H) / 2, normal(1, B, H), normal(2, T, B, H)


def cell(w, h, x):
    return jnp.tanh(h @ w + x)


def route(step, params, init, xs=XS, implementation="native", **options):
    with jax.numpy_rank_promotion("allow"):
        return prepare(
            partial(step, params), init, xs, implementation=implementation, **options
        ).route


def everything(scan, step, *arguments):
    """The results of `step(params, state, x)`, and the gradients of all that is a float."""

    def run(params, init, xs):
        with jax.numpy_rank_promotion("allow"):
            return scan(partial(step, params), init, xs)

    def loss(*arguments):
        floats = filter(_is_float, jax.tree.leaves(run(*arguments)))
        parts = (part.astype(np.float32) for a in floats for part in (a.real, 2 * a.imag))
        return sum(jnp.sin(part).sum() for part in parts)

    gradients = jax.grad(loss, (0, 1, 2), allow_int=True)(*arguments)
    return run(*arguments), list(filter(_is_float, jax.tree.leaves(gradients)))


def assert_same(actual, desired, tolerance=TOLERANCE):
    """Floats are close, and everything else is equal. So are the dtypes."""
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for got, want in zip(*map(jax.tree.leaves, (actual, desired)), strict=True):
        assert got.dtype == want.dtype
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = map(jax.random.key_data, (got, want))
        if _is_float(want):
            assert_close([got.real, got.imag], [want.real, want.imag], tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def check(step, params=W, init=H0, xs=XS, tolerance=TOLERANCE, reverse=False, **options):
    """With masks among the `options`, it compares with a plain loop that has them."""
    peer = partial(fnrnn.scan, implementation="reference", **options) if options else lax.scan
    desired = carefully(partial(everything, partial(peer, reverse=reverse), step))(params, init, xs)
    for name in "native", "xla":
        scan = partial(fnrnn.scan, implementation=name, reverse=reverse, **options)
        assert_same(quickly(partial(everything, scan, step))(params, init, xs), desired, tolerance)


def in_kernel(function, *arrays, implementation="native"):
    """`function` of states that the recurrence reads and writes, or JAX would compute it."""

    def step(_, carry, __):
        level, states = carry
        level = level + sum(state.ravel()[0] == 0 for state in states)
        return (level, [lax.select(level > 0, state, state) for state in states]), function(*states)

    def run(*arrays):
        init = np.float32(1), list(arrays)
        assert not route(step, None, init, None, length=1).step.others, "JAX computes a part of it."
        return fnrnn.scan(partial(step, None), init, length=1, implementation=implementation)[1]

    return jax.tree.map(lambda y: y[0], quickly(run)(*arrays))


def _is_float(array):
    return array.dtype != jax.dtypes.float0 and jnp.issubdtype(array.dtype, jnp.inexact)
