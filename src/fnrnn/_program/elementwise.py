"""The elementwise operations of a graph. Each back end implements these, under these names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fnrnn._cells import gelu


def _comparison(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: compare(a, b).astype(jnp.result_type(a, b))


COMPARISONS = {
    "lt": _comparison(jnp.less),
    "le": _comparison(jnp.less_equal),
    "eq": _comparison(jnp.equal),
    "ne": _comparison(jnp.not_equal),
}

# No gradient passes these.
FLAT = frozenset({*COMPARISONS, "stop_gradient", "sign", "floor", "rint"})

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
    "gelu": partial(gelu.value, tanh=False),
    "gelu_tanh": partial(gelu.value, tanh=True),
    # Gradients, from that of the result and the result itself, or for GELU its argument.
    "d_logistic": lambda dy, y: dy * y * (1 - y),
    "d_tanh": lambda dy, y: dy * (1 - y * y),
    "d_gelu": lambda dy, x: gelu.gradient(x, jnp.asarray(dy), False),
    "d_gelu_tanh": lambda dy, x: gelu.gradient(x, jnp.asarray(dy), True),
}
