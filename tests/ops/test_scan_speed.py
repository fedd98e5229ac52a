"""Which steps `auto` leaves in XLA's loop. The benchmarks have the times."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.tracing.comparing import route


def zeros(*shape):
    return np.zeros(shape, np.float32)


def average(rows, width):
    return (
        lambda rate, h, x: (h + rate * (x - h), h),
        zeros(width),
        zeros(rows, width),
        zeros(3, rows, width),
    )


def normalised(rows, width):
    def step(w, h, x):
        return jnp.tanh(jax.nn.standardize(h @ w + x)), h

    return step, zeros(width, width), zeros(rows, width), zeros(3, rows, width)


def ring(size):
    def step(w, carry, time):
        h = jnp.tanh((carry[0] + carry[1][:, time % size]) @ w)
        return (h, carry[1].at[:, time % size].set(h)), h

    return step, zeros(256, 256), (zeros(16, 256), zeros(16, size, 256)), np.arange(3)


def branch(products):
    def step(weights, h, time):
        def deep(h):
            for weight in weights[1:]:
                h = jnp.tanh(h @ weight)
            return h

        return lax.cond(time == 0, deep, jnp.sin, h @ weights[0]), h

    return step, [zeros(128, 128)] * (1 + products), zeros(32, 128), np.arange(3)


def row_matrices(size):
    return lambda _, h, x: (jnp.tanh(h @ h), h), (), zeros(8, size, size), zeros(3)


@pytest.mark.parametrize(
    ("taken", "left", "reason"),
    [
        (average(32, 128), average(2, 16), "no product and so little work"),
        (average(32, 128), average(1024, 2), "more work"),
        (normalised(1024, 16), normalised(1024, 4), "more work"),
        (ring(2), ring(200), "more work"),
        (branch(0), branch(4), "more work"),
        (row_matrices(4), row_matrices(64), "more work"),
    ],
    ids=["little work", "narrow rows", "narrow cell", "ring", "branch", "row matrices"],
)
def test_one_of_two_sizes_stays_with_xla(taken, left, reason):
    assert route(*taken, implementation="auto").refusal is None
    assert reason in route(*left, implementation="auto").refusal
    assert route(*left, implementation="native").refusal is None
