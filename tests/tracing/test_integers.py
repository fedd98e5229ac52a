"""Integers of any size are exact in a program, which holds only floats."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.tracing.comparing import H0, XS, B, H, T, W, cell, check, in_kernel, normal, route

DTYPES = ["int32", "uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64"]


def pairs(dtype):
    """Every pair of numbers at which a digit, a float or the dtype runs out, and random ones."""
    info = np.iinfo(dtype)
    edges = {
        s * 2**p + d
        for p in (0, 7, 8, 15, 16, 23, 24, 31, 32, 63)
        for s in (1, -1)
        for d in (-1, 0, 1)
    }
    edges = [n for n in sorted({*edges, info.min, info.max}) if info.min <= n <= info.max]
    random = np.random.default_rng(0).integers(info.min, info.max, (2, 500), dtype, endpoint=True)
    return np.concatenate([np.array(list(itertools.product(edges, edges)), dtype).T, random], 1)


def arithmetic(a, b):
    results = [a + b, a - b, a * b, lax.neg(a), abs(a), lax.sign(a), lax.max(a, b), lax.min(a, b)]
    results += [a < b, a <= b, a == b, a != b, a > 5, jnp.where(a > b, a, b + 1), a.astype(bool)]
    sums = [jnp.stack([a, b, a], -1).cumsum(-1, a.dtype), a.at[np.array([0, 3, 3])].add(b[-3:])]
    results += [
        lax.div(a, jnp.clip(b, 1, min(32767, np.iinfo(b.dtype).max))),
        lax.div(a, jnp.ones_like(a)),
    ]
    return [
        *results,
        a % 7,
        lax.rem(a, jnp.asarray(113, a.dtype)),
        jnp.clip(a, 2, 99) // 3,
        a // 7,
        *sums,
    ]


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_and_casts(dtype, implementation):
    def everything(a, b):
        return arithmetic(a, b) + [a.astype(other) for other in DTYPES]

    with jax.enable_x64():
        a, b = pairs(dtype)
        found = in_kernel(everything, a, b, implementation=implementation)
        for number, pair in enumerate(zip(found, jax.jit(everything)(a, b), strict=True)):
            np.testing.assert_array_equal(*pair, strict=True, err_msg=f"result {number}")


@pytest.mark.parametrize("dtype", DTYPES[:6])
def test_casts_to_and_from_floats(dtype):
    sizes = np.float32(
        [0, 0.5, 1.9, 127.5, 128, 255.9, 65535, 65536, 2**24 + 2, 2**31, 2**32, np.inf]
    )
    x, (a, _) = np.concatenate([sizes, -sizes, np.float32([np.nan])]), pairs(dtype)

    def casts(x, a):
        return x.astype(dtype), a.astype(np.float32), 1 / (x.astype(dtype) * 0).astype(np.float32)

    jax.tree.map(np.testing.assert_array_equal, in_kernel(casts, x, a), jax.jit(casts)(x, a))


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 16, 17, 33, 70])
def test_argmax_takes_the_first_of_equals_and_of_nans(size, implementation):
    rng = np.random.default_rng(size)
    x = rng.choice(np.float32([-np.inf, -1, 0, 0, 2, np.inf, np.nan]), (40, size, size))
    x[:20] = np.nan_to_num(x[:20], nan=-np.inf, posinf=-3)
    x[0] = -np.inf

    def places(x):
        return [f(x, axis) for f in (jnp.argmax, jnp.argmin) for axis in (1, 2)]

    found = in_kernel(places, x, implementation=implementation)
    jax.tree.map(np.testing.assert_array_equal, found, places(x))


def test_a_token_that_a_teacher_gives_passes_through_whole():
    teacher = np.random.default_rng(0).integers(-(2**31), 2**31, (T, B), np.int32)

    def step(params, carry, now):
        (h, token, has_ended), (x, given) = carry, now
        h = cell(params[0], h, x + params[1][token % H] + jax.nn.one_hot(token, H))
        token = jnp.where(x[:, 0] > 0, given, h.argmax(-1))
        return (h, token, has_ended | (token == 2)), (token, has_ended)

    check(step, (W, normal(3, H, H)), (H0, teacher[0], np.zeros(B, bool)), (XS, teacher))


def test_spikes_are_counted_in_the_kernel():
    def step(w, carry, x):
        h = cell(w, carry[0], x) / (1 + carry[1][:, None])
        return (h, carry[1] + (h > 0).sum(-1)), jnp.cumsum(h > 0, -1)

    assert not route(step, W, (H0, np.zeros(B, np.int32))).step.others
    check(step, W, (H0, np.zeros(B, np.int32)))


@pytest.mark.parametrize(
    "function", [lambda n: 3 // n, lambda n: n >> 1, lambda n: n.max(-1)[:, None] + n]
)
def test_what_might_not_be_exact_is_declined(function):
    def step(w, carry, x):
        return (cell(w, carry[0], x * carry[1]), function(carry[1]) + (carry[0] > 0)), None

    assert "int" in route(step, W, (H0, np.ones((B, H), np.int32))).refusal
