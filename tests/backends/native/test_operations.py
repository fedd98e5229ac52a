"""Each of the kernel's functions over its whole range, against float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from fnrnn._backends import library
from tests.compiling import quickly

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
ULP = 2.0**-23
SPECIAL = np.float32([0, np.inf, np.nan, 1, 0.5, 1.5, 2, 2.5, 3, 2**23 - 0.5, 2**24, TINY, HUGE])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def everywhere():
    """Every exponent, and closely where the functions change. XLA flushes what is subnormal."""
    rng = np.random.default_rng(0)
    sizes = np.concatenate(
        [
            np.exp2(rng.uniform(-126, 127.99, 20_000)),
            np.linspace(0, 12, 20_000),
            np.linspace(12, 110, 5_000),
            rng.uniform(100, 5000, 5_000),
            1 + rng.choice([-1, 1], 2_000) * np.exp2(rng.uniform(-24, 0, 2_000)),
            np.arange(1, 2_700) * np.pi / 2,
        ]
    )
    return np.concatenate([np.sort(sizes), -np.sort(sizes), SPECIAL], dtype=np.float32)


def pairs():
    rng = np.random.default_rng(1)
    wide = rng.choice(everywhere(), (2, 10_000))
    narrow = rng.uniform(-6, 6, (2, 10_000))
    special = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    return np.concatenate([wide, narrow, narrow.round(), special], 1, dtype=np.float32)


@pytest.fixture(autouse=True, params=library.load().instruction_sets)
def _instruction_set(request, monkeypatch):
    monkeypatch.setenv("FNRNN_INSTRUCTION_SET", request.param)


def in_kernel(function, *arrays):
    """`function` of the states, since JAX would compute one of the inputs before the loop."""

    def run(*arrays):
        return fnrnn.scan(lambda s, _: (s, function(*s)), arrays, length=1, implementation="native")

    return np.asarray(quickly(run)(*arrays)[1][0])


def check(actual, exact, arguments, relative, absolute=0.0):
    """Infinities and NaN are exact. What is subnormal, or nearly so, may be zero."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        is_near = np.abs(actual - exact) <= relative * np.abs(exact) + absolute + 4 * TINY
    is_right = np.where(np.isfinite(rounded), is_near, actual == rounded)
    is_right = np.where(np.isnan(exact), np.isnan(actual), is_right)
    wrong = [own[~is_right][:5] for own in (*arguments, actual, exact)]
    assert is_right.all(), f"{(~is_right).sum()} are wrong: {wrong}"


def exactly(function, *arrays):
    with np.errstate(all="ignore"):
        return np.asarray(function(*(array.astype(np.float64) for array in arrays)), np.float64)


def constant(ulps):
    return lambda x: ulps


# The function, its exact form, and its error in units in the last place. An exponential's grows
# with its exponent, as that of rounding the exponent does.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, lambda x: 2 + np.abs(x) / 2),
    "expm1": (lax.expm1, np.expm1, lambda x: 3 + np.maximum(x, 0) / 2),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), lambda x: 3 - np.minimum(x, 0) / 2),
    "tanh": (lax.tanh, np.tanh, constant(3)),
    "log": (lax.log, np.log, constant(3)),
    "log1p": (lax.log1p, np.log1p, constant(3)),
    "erf": (lax.erf, np.vectorize(math.erf), constant(4)),
    "erfc": (lax.erfc, np.vectorize(math.erfc), lambda x: 6 + 2 * np.maximum(x, 0) ** 2),
    "sqrt": (lax.sqrt, np.sqrt, constant(0.5)),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), constant(1.5)),
    "cbrt": (lax.cbrt, np.cbrt, constant(2)),
    "atan": (lax.atan, np.arctan, constant(2)),
    "sinh": (lax.sinh, np.sinh, lambda x: 4 + np.abs(x) / 2),
    "cosh": (lax.cosh, np.cosh, lambda x: 4 + np.abs(x) / 2),
    "cube": (lambda x: x**3, lambda x: x**3, constant(1.5)),
    "inverse square": (lambda x: x**-2, lambda x: x**-2.0, constant(1.5)),
}
EXACT = {
    "rint": (jnp.rint, np.rint),
    "floor": (lax.floor, np.floor),
    "ceil": (lax.ceil, np.ceil),
    "sign": (lax.sign, lambda x: np.where(x == 0, x, np.sign(x))),
    "abs": (lax.abs, np.abs),
    "neg": (lax.neg, np.negative),
    "is_finite": (lax.is_finite, np.isfinite),
}
PAIRS = {
    "pow": (lax.pow, np.power, 1),
    "atan2": (lax.atan2, np.arctan2, 2),
    "rem": (lax.rem, np.fmod, 0),
    "div": (lax.div, np.divide, 0.5),
    "max": (lax.max, np.maximum, 0),
    "min": (lax.min, np.minimum, 0),
    **{n: (getattr(jnp, n), getattr(np, n), 0) for n in ("less", "greater_equal", "not_equal")},
    "where": (lambda a, b: jnp.where(a == b, 7, b), lambda a, b: np.where(a == b, 7, b), 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    (function, exact, ulps), x = FUNCTIONS[name], everywhere()
    relative = ULP * ulps(np.clip(np.nan_to_num(x), -100, 100))
    check(in_kernel(function, x), exactly(exact, x), [x], relative)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine(name):
    """Near a root, the error is that of subtracting a multiple of pi from `x`."""
    x = everywhere()
    absolute = 1e-14 * np.clip(np.abs(np.nan_to_num(x)), 0, 4096)
    check(in_kernel(getattr(lax, name), x), exactly(getattr(np, name), x), [x], 2 * ULP, absolute)


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name):
    (function, exact), x = EXACT[name], everywhere()
    actual, expected = in_kernel(function, x), exactly(exact, x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(a[~np.isnan(x)]) for a in (actual, expected)))


@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_two(name):
    (function, exact, ulps), (a, b) = PAIRS[name], pairs()
    check(in_kernel(function, a, b), exactly(exact, a, b), [a, b], ULP * ulps)


def test_sums_and_extremes_of_every_width():
    widths, rng = (
        [2, 3, 4, 5, 8, 15, 16, 17, 31, 32, 33, 64, 65, 129, 1000],
        np.random.default_rng(2),
    )
    arrays = []
    for width in widths:
        x = rng.standard_normal((14, 3, width), np.float32)
        x[0], x[1], x[2], x[3], x[4] = -np.abs(x[0]), np.abs(x[1]), -np.inf, np.inf, 0
        for index, special in enumerate([np.inf, -np.inf, np.nan]):
            for offset, place in enumerate([0, width // 2, width - 1]):
                x[5 + 3 * index + offset, offset, place] = special
        arrays.append(x)

    def reductions(numpy, *arrays):
        each = [
            [x.sum(-1), (x * abs(x)).sum(-1), x.max(-1), x.min(-1), x.sum((1, 2))[:, None]]
            for x in arrays
        ]
        return numpy.concatenate(jax.tree.leaves(each), -1)

    exact = exactly(lambda *a: reductions(np, *a), *arrays)
    sizes = exactly(lambda *a: reductions(np, *map(np.abs, a)), *arrays)
    actual = in_kernel(lambda *a: reductions(jnp, *a), *arrays)
    check(actual, exact, [], 0, 4 * ULP * np.where(np.isfinite(sizes), sizes, 0))
