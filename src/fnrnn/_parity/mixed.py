"""Which values of a port in mixed precision never passed through a half type.

One bfloat16 layer makes the rounding of all that follows it large enough to hide most faults. What
comes before it is still float32, and is judged so.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnrnn._base.undocumented import JaxprEqn, jaxprs_in
from fnrnn._parity.runs import as_float64
from fnrnn._tracing.equations import Equation, Value, compute, flatten
from fnrnn._tracing.primitives import CALLS, CHECKPOINTS


class Unrounded(NamedTuple):
    """The names of such outputs, and the last such values before each cast to a half type."""

    outputs: set[str]
    before_casts: list[np.ndarray]


def unrounded(outputs_of: Callable[[], dict[str, Array]]) -> Unrounded:
    """Trace a function that runs the port."""
    jaxpr, shapes = jax.make_jaxpr(outputs_of, return_shape=True)()
    equations: list[Equation] = []
    results = flatten(jaxpr, [], CALLS | CHECKPOINTS, found=equations)
    rounded: set[Value] = set()
    cast: list[Value] = []
    for equation in equations:
        is_after_half = not rounded.isdisjoint(equation.inputs)
        if is_after_half or _uses_half(equation.original):
            rounded.update(equation.outputs)
            if equation.name == "convert_element_type" and not is_after_half:
                cast += [value for value in equation.inputs if value.aval.dtype == jnp.float32]
    names = zip(sorted(shapes), results, strict=True)
    clean = {name for name, value in names if value not in rounded and not is_half(value.aval)}
    return Unrounded(clean, list(map(as_float64, compute(cast, {}))))


def is_half(array: object) -> bool:
    return getattr(array, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _uses_half(equation: JaxprEqn) -> bool:
    inner = (nested for body in jaxprs_in(equation.params) for nested in body.eqns)
    atoms = (*equation.invars, *equation.outvars)
    return any(is_half(atom.aval) for atom in atoms) or any(map(_uses_half, inner))
