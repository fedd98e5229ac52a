"""A small problem for `scan`, and ways to compare it with `lax.scan` and with each row alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.tolerance import assert_close

T, B, H = 20, 4, 8
U, W, BIAS = 0.3 * normal(0, H, H), 0.3 * normal(1, H, H), normal(2, 1, H)
XS, H0, ZEROS = normal(3, T, B, H), normal(4, B, H), np.zeros((B, H), np.float32)

KERNELS = ("native", "cuda")
LOOPS = ("auto", "xla", "reference")  # These take any step.
on_all = pytest.mark.parametrize("implementation", [*KERNELS, *LOOPS])
on_cpu = pytest.mark.parametrize("implementation", ["native", *LOOPS])
on_loops = pytest.mark.parametrize("implementation", LOOPS)
on_kernels = pytest.mark.parametrize("implementation", KERNELS)


def ours(implementation, **options):
    return partial(fnrnn.scan, implementation=implementation, **options)


def twice(h):
    return h, h


def derivatives(run, *arguments, loss=score):
    """The results of `run`, and the gradients of a `loss` of them."""

    def both(*arguments):
        gradients = jax.grad(lambda arguments: loss(run(*arguments)))(arguments)
        return run(*arguments), gradients

    return quickly(both)(*arguments)


def check(scan, step, params, init=H0, xs=XS, loss=score):
    """`scan` gives `lax.scan`'s values and gradients for `step(params, state, x)`."""

    def run(scan, params, init, xs):
        return scan(partial(step, params), init, xs)

    actual, expected = (
        derivatives(partial(run, each), params, init, xs, loss=loss) for each in (scan, lax.scan)
    )
    assert_close(actual, expected)
    return actual


def unrolled(step, state, xs):
    """`lax.scan`, as a loop in Python."""
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, jnp.stack(ys)


def rows_alone(run_row, lengths, length=T):
    """What `lengths` means. `run_row(row, steps)` scans a batch of that one row."""

    def padded(y):
        return jnp.pad(y, [(0, length - len(y))] + [(0, 0)] * (y.ndim - 1))

    states, ys = zip(*(run_row(slice(r, r + 1), n) for r, n in enumerate(lengths)), strict=True)
    return (
        jax.tree.map(lambda *rows: jnp.concatenate(rows), *states),
        jax.tree.map(lambda *rows: jnp.concatenate(list(map(padded, rows)), 1), *ys),
    )
