"""GELU against mpmath, since PyTorch's own float32 is wrong in the tail."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import fnrnn
from fnrnn._backends import library

POINTS = np.linspace(-9, 9, 721).astype(np.float32)
LARGEST = np.finfo(np.float32).max


@pytest.fixture(params=["xla", "reference", *library.load().instruction_sets])
def implementation(request, monkeypatch):
    if request.param in ("xla", "reference"):
        return request.param
    monkeypatch.setenv("FNRNN_INSTRUCTION_SET", request.param)
    return "native"


@pytest.fixture(params=["none", "tanh"])
def form(request):
    return request.param


def derivatives(x, form, implementation, count=2):
    functions = [partial(fnrnn.gelu, approximate=form, implementation=implementation)]
    while len(functions) < count:
        functions.append(jax.grad(lambda x, f=functions[-1]: f(x).sum()))
    return [np.asarray(r, np.float64) for r in jax.jit(lambda x: [f(x) for f in functions])(x)]


@cache
def exact(form, order, points):
    def gelu(x):
        if form == "none":
            return x * mpmath.ncdf(x)
        inner = mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3)
        return x * (1 + mpmath.tanh(inner)) / 2

    with mpmath.workdps(60):
        return np.array([float(mpmath.diff(gelu, mpmath.mpf(x), order)) for x in points])


def test_accuracy(form, implementation):
    value, gradient = derivatives(POINTS, form, implementation)
    points = tuple(POINTS.tolist())
    np.testing.assert_allclose(value, exact(form, 0, points), rtol=3e-5, atol=0)
    allowed = 3e-5 * np.abs(exact(form, 1, points)) + 5e-7 * (POINTS > -2)
    assert (np.abs(gradient - exact(form, 1, points)) <= allowed).all()


def test_second_derivative_and_tiny_values(form, implementation):
    x = np.float32([-6, -2.5, -1e-20, 0, 1e-30, 0.3, 3])
    value, _, second = derivatives(x, form, implementation, 3)
    np.testing.assert_allclose(value, exact(form, 0, tuple(x.tolist())), rtol=3e-5)
    np.testing.assert_allclose(second, exact(form, 2, tuple(x.tolist())), rtol=3e-5)


def test_extremes(form, implementation):
    x = np.float32([np.inf, -np.inf, np.nan, LARGEST, -LARGEST, 1e20, -1e20])
    value, gradient, second = derivatives(x, form, implementation, 3)
    np.testing.assert_array_equal(value, [np.inf, 0, np.nan, LARGEST, 0, x[5], 0])
    np.testing.assert_array_equal(gradient, [1, 0, np.nan, 1, 0, 1, 0])
    np.testing.assert_array_equal(second, [0, 0, np.nan, 0, 0, 0, 0])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_half_value(form, implementation, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
    results = derivatives(x, form, implementation, 3)
    assert all(np.isfinite(result[np.isfinite(wide)]).all() for result in results)
    info = jnp.finfo(dtype)
    for result, expected in zip(results, derivatives(wide, form, "xla"), strict=False):
        floor = max(float(info.smallest_subnormal), 1e-35)
        np.testing.assert_allclose(result, expected, rtol=float(info.eps), atol=floor)


def test_reported_cases(implementation):
    value, _ = derivatives(np.float32([-5.5, -8, 2]), "none", implementation)
    np.testing.assert_allclose(value, [-1.044e-7, -4.977e-15, 1.95450], rtol=5e-4)
    assert derivatives(np.float16([256]), "tanh", implementation) == [256, 1]


def test_float64(form):
    with jax.enable_x64():
        results = derivatives(POINTS.astype(np.float64), form, "auto")
    for order, result in enumerate(results):
        np.testing.assert_allclose(result, exact(form, order, tuple(POINTS.tolist())), rtol=1e-11)


@pytest.mark.parametrize("name", ["auto", "native", "xla"])
def test_only_the_input_is_saved(name):
    x = jnp.asarray(POINTS)
    _, vjp = jax.vjp(partial(fnrnn.gelu, implementation=name), x)
    (saved,) = jax.tree.leaves(vjp)
    np.testing.assert_array_equal(saved, x)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5, 7), (513, 1025)])
def test_shapes_and_vmap(shape):
    x = np.random.default_rng(0).standard_normal((2, *shape)).astype(np.float32)
    native = partial(fnrnn.gelu, implementation="native")
    mapped = jax.vmap(jax.grad(lambda x: (native(x) ** 2).sum()), -1, -1)(x)
    expected = jax.grad(lambda x: (fnrnn.gelu(x, implementation="reference") ** 2).sum())(x)
    np.testing.assert_allclose(mapped, expected, rtol=1e-5, atol=1e-6)


def test_arguments():
    np.testing.assert_array_equal(fnrnn.gelu(POINTS), fnrnn.gelu(POINTS, False))
    np.testing.assert_array_equal(fnrnn.gelu(POINTS, "tanh"), fnrnn.gelu(POINTS, True))
    for approximate in ("erf", None, 1):
        with pytest.raises(ValueError, match="approximate must be one of"):
            fnrnn.gelu(POINTS, approximate)
    with pytest.raises(ValueError, match="implementation must be one of"):
        fnrnn.gelu(POINTS, implementation="cudnn")
    with pytest.raises(TypeError, match=r"x must be float32.*int32"):
        fnrnn.gelu(jnp.arange(3))


def test_a_value_that_underflows_keeps_its_sign(form, implementation):
    x = np.float32([-13.24, -14.5, -30, -1e30, -np.inf, -0.0, 0.0, 1e-45])
    for dtype in np.float32, jnp.bfloat16:
        value = np.asarray(fnrnn.gelu(x.astype(dtype), form, implementation=implementation))
        np.testing.assert_array_equal(np.signbit(value), np.signbit(x))
