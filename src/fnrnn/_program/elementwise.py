"""The elementwise operations of a graph. Each back end implements these, under these names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fnrnn._cells import gelu


def _comparison(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: compare(a, b).astype(jnp.result_type(a, b))


def _round_bfloat16(x: Array) -> Array:
    """Not by two casts, which XLA may drop."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _round_float16(x: Array) -> Array:
    """With float16's exponent, `reduce_precision` would flush its subnormal numbers and slopes."""
    least_normal, least, greatest = 2.0**-14, 2.0**-24, 65504
    fixed, normal = lax.stop_gradient(x), lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    subnormal = jnp.rint(fixed / least) * least + (x - fixed)
    nearest = jnp.where(abs(fixed) < least_normal, subnormal, normal)
    return jnp.where(abs(normal) > greatest, jnp.copysign(jnp.inf, fixed), nearest)


COMPARISONS = {
    "lt": _comparison(jnp.less),
    "le": _comparison(jnp.less_equal),
    "eq": _comparison(jnp.equal),
    "ne": _comparison(jnp.not_equal),
}

# No gradient passes these.
FLAT = frozenset(
    {*COMPARISONS, "stop_gradient", "sign", "floor", "rint", "argmax", "argmax_across"}
)

# The operation that rounds to each half type.
ROUNDINGS = {jnp.dtype(half): f"round_{half}" for half in ("bfloat16", "float16")}

# These are JAX's primitives of the same names.
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "pow": jnp.power,
    "rem": jnp.fmod,
    "atan2": jnp.arctan2,
    "neg": lax.neg,
    "abs": lax.abs,
    "sign": lax.sign,
    "floor": lax.floor,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "cbrt": lax.cbrt,
    "exp": lax.exp,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "logistic": lax.logistic,
    "tanh": lax.tanh,
    "sin": lax.sin,
    "cos": lax.cos,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "stop_gradient": lax.stop_gradient,
    **COMPARISONS,
}

OPERATIONS: dict[str, Callable[..., Array]] = {
    **PRIMITIVES,
    "select": lambda condition, a, b: jnp.where(condition != 0, a, b),
    "rint": jnp.rint,
    "round_bfloat16": _round_bfloat16,
    "round_float16": _round_float16,
    "gelu": partial(gelu.value, tanh=False),
    "gelu_tanh": partial(gelu.value, tanh=True),
    # Gradients, from that of the result and the result itself, or for GELU its argument.
    "d_logistic": lambda dy, y: dy * y * (1 - y),
    "d_tanh": lambda dy, y: dy * (1 - y * y),
    "d_gelu": lambda dy, x: gelu.gradient(x, jnp.asarray(dy), False),
    "d_gelu_tanh": lambda dy, x: gelu.gradient(x, jnp.asarray(dy), True),
}
