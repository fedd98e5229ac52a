"""Complex steps give `lax.scan`'s values, and its gradients with JAX's convention."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.tracing.comparing import B, H, T, check, in_kernel, normal, route


def numbers(seed, *shape):
    return (normal(seed, *shape) + 1j * normal(seed + 50, *shape)) / 2


W, Z0, XS = numbers(0, H, H) / 2, numbers(1, B, H), numbers(2, T, B, H)
STEPS = {
    "diagonal": lambda w, z, x: jnp.exp(1j * w[0].real - 0.1) * z + x.real @ w,
    "unitary": lambda w, z, x: (y := z @ w + x) / abs(y) * jnp.maximum(abs(y) - 0.3, 0),
    "real matrices": lambda w, z, x: z @ w.real + z.imag @ w + lax.complex(z.imag, x.real) / 2,
    "quotients": lambda w, z, x: x / (2 + z * z.conj()) - (z + 3) ** -2 + z**3 / 9 + 1j,
    "functions": lambda w, z, x: (
        jnp.log(jnp.exp(z / 2) + 2) * x + jnp.angle(z + 3) - jnp.square(z) / 4
    ),
    "sums": lambda w, z, x: jnp.where(
        z == x, 0, z.mean(-1, keepdims=True) + jnp.cumsum(z * x, -1) / 4
    ),
    "places": lambda w, z, x: (
        jnp.roll(z, 2, -1).at[:, 1].set(x[:, 0]) + jnp.asarray(w)[abs(z).argmax(-1)]
    ),
    "a matrix for each row": lambda w, z, x: jnp.einsum("bi,bij->bj", z, w * x[:, :, None]),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps(name):
    def step(w, z, x):
        z = STEPS[name](w, z, x)
        return z, (z, z.real)

    assert not route(step, W, Z0, XS).step.others
    check(step, W, Z0, XS)


def test_the_magnitude_of_zero_has_no_slope():
    check(lambda w, z, x: (z @ w + x, abs(z)), W, Z0 * 0, XS)


def test_magnitudes_and_quotients_neither_overflow_nor_vanish():
    z = np.complex64([3e30 + 4e30j, 3e-30 - 4e-30j, 5j])
    size, one = in_kernel(lambda a, b: (abs(a), a / b), z, z)
    np.testing.assert_allclose(size, [5e30, 5e-30, 5], 1e-6)
    np.testing.assert_allclose(one, 1, 1e-6)


def test_a_part_of_a_product_that_nothing_reads_is_not_computed():
    program = route(lambda w, z, x: (z * x, (z @ w).real), W, Z0, XS).program
    assert sum(matrix.cost for matrix in program.matrices) == 2 * H * H


def test_a_function_with_no_rule_is_named():
    assert (
        "tanh of complex numbers"
        in route(lambda w, z, x: (jnp.tanh(z @ w), None), W, Z0, XS).refusal
    )


def test_infinities_give_no_nan_where_jax_gives_none():
    found = in_kernel(lambda a, b: (jnp.exp(a), 1 / b), np.complex64([100]), np.complex64([np.inf]))
    np.testing.assert_array_equal(found, [[np.inf], [0]])
