"""The public `gelu`: its checks and its choice of implementation."""

from functools import partial

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._ops.route import Route


def gelu(x: ArrayLike, approximate: str | bool = "none", *, implementation: str = "auto") -> Array:
    """The Gaussian error linear unit, `x·Φ(x)`, as `torch.nn.functional.gelu` defines it.

    The default is the exact form, as in PyTorch; `jax.nn.gelu` defaults to the tanh form. Unlike
    both, this keeps its relative accuracy in the negative tail, and its value and derivatives are
    right at ±inf. Half types are computed in float32. The backward pass saves only `x`.

    Args:
        x: Floats of any shape.
        approximate: `"none"` or `"tanh"`. False and True mean the same.
        implementation: `"auto"`, `"native"`, `"cuda"`, `"xla"` or `"reference"`. All but `"xla"`,
            which is a `custom_vjp`, have forward mode (`jax.jvp`).

    >>> [f"{y:.3e}" for y in fnrnn.gelu(jnp.array([-8.0, 1.0, jnp.inf]))]
    ['-4.977e-15', '8.413e-01', 'inf']
    """
    tanh = check_approximate(approximate) == "tanh"
    implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
    return _run(checks.float_array("x", x), tanh, implementation)


def check_approximate(approximate: object) -> str:
    """`approximate` as `"none"` or `"tanh"`."""
    if isinstance(approximate, bool | np.bool_):
        return "tanh" if approximate else "none"
    return checks.choice("approximate", approximate, ("none", "tanh"))


@partial(jax.jit, static_argnums=(1, 2))
def _run(x: Array, tanh: bool, implementation: str) -> Array:
    return Route(implementation, x.dtype).backend().gelu(x, tanh)
