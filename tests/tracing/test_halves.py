"""A step in bfloat16 or float16 is computed in float32, and each result is rounded to its type."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from tests.tracing.comparing import everything, in_kernel, normal, route

HALVES = [jnp.bfloat16, jnp.float16]


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("half", HALVES)
def test_a_cast_rounds_as_numpy_does(half, implementation):
    """Every number of the type, those halfway between, and their neighbours."""
    with np.errstate(all="ignore"):
        exact = np.sort(np.arange(2**16, dtype=np.uint16).view(half).astype(np.float32))
        between = exact[:-1] / 2 + exact[1:] / 2
        x = np.concatenate(
            [exact, between, *(np.nextafter(between, s) for s in np.float32([-np.inf, np.inf]))]
        )
        x = np.concatenate([x, np.float32([65519.99, 65520, 1e30, 3.4e38])])
        x = x[~(abs(x) < np.finfo(np.float32).tiny)]  # XLA flushes these.
        desired = x.astype(half).astype(np.float32)
    found = in_kernel(lambda x: x.astype(half).astype(np.float32), x, implementation=implementation)
    np.testing.assert_array_equal(found, desired)


def gated(params, h, x):
    w, u, gain = params
    a, z = jnp.split(x @ w + h @ u, 2, -1)
    h = h + jax.nn.sigmoid(z) * (jnp.tanh(jax.nn.standardize(a) * jax.nn.softplus(gain)) - h)
    return h, jax.nn.relu(h)


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("half", HALVES)
def test_it_is_as_near_to_the_exact_answer_as_lax_scan_is(half, implementation):
    params = normal(0, 13, 66) / 4, normal(1, 33, 66) / 6, normal(2, 33)
    arguments = jax.tree.map(
        lambda a: jnp.asarray(a, half), (params, normal(3, 9, 33), normal(4, 40, 9, 13))
    )
    scans = partial(fnrnn.scan, implementation=implementation), lax.scan
    ours, theirs = (jax.jit(partial(everything, scan, gated))(*arguments) for scan in scans)
    with jax.enable_x64():
        exact = everything(lax.scan, gated, *jax.tree.map(np.float64, arguments))
    for mine, other, want in zip(*map(jax.tree.leaves, (ours, theirs, exact)), strict=True):
        assert mine.dtype == other.dtype
        errors = [np.linalg.norm(np.float64(got) - np.asarray(want)) for got in (mine, other)]
        assert errors[0] <= 1.1 * errors[1]


@pytest.mark.parametrize("half", HALVES)
def test_the_state_is_rounded_at_every_step(half):
    """So a term that is too small for it never adds up."""
    h, xs = jnp.ones((3, 9), half), jnp.full((500, 3, 9), 2.0**-12, half)
    final, _ = fnrnn.scan(lambda h, x: (h + x, None), h, xs, implementation="native")
    np.testing.assert_array_equal(final, h)


@pytest.mark.parametrize("half", HALVES)
def test_each_operation_is_rounded_as_compensated_summation_needs(half):
    def step(carry, x):
        total, lost = carry
        new = lax.fori_loop(0, 2, lambda _, total: total + x, total) - lost
        return (new, (new - total) - (2 * x - lost)), None

    init, xs = (
        (jnp.full((3, 9), 4096, half), jnp.zeros((3, 9), half)),
        jnp.asarray(normal(0, 9, 3, 9), half),
    )
    with jax.disable_jit():  # One operation at a time, so that no compiler keeps extra bits.
        desired = lax.scan(step, init, xs)[0]
    found = fnrnn.scan(step, init, xs, implementation="native")[0]
    jax.tree.map(np.testing.assert_array_equal, found, desired)


def test_a_products_operand_is_rounded():
    h, w = jnp.full(8, 1 + 2**-7, jnp.bfloat16), jnp.eye(8, dtype=jnp.bfloat16)
    found = in_kernel(lambda h: jnp.dot(h * h, w, preferred_element_type=np.float32), h)
    np.testing.assert_array_equal(found, np.full(8, 1 + 2**-6))


def test_mixed_precision_keeps_the_inputs_product_out_of_the_loop():
    def step(w, h, x):
        both = jnp.concatenate([h, x], -1).astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)
        return jnp.tanh(
            both.astype(np.float32) + x.astype(jnp.bfloat16) @ w[:8].astype(jnp.bfloat16)
        ), None

    program = route(step, normal(0, 16, 8), normal(1, 3, 8), normal(2, 5, 3, 8)).program
    assert any(matrix.source is not None for matrix in program.matrices)
