"""Whether a custom derivative is linear in the gradient.

Only then is the rule applied to a sum of gradients the sum of the rule applied to each. A
straight-through estimator is linear. Clipping is not, and nor is adding a penalty's slope.

The rule is traced, and each value in it is classed as zero, as independent of the gradient, or as
linear in it. What cannot be shown to be one of these counts as not linear.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fnrnn._base import undocumented
from fnrnn._base.undocumented import (
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    aval_of,
    is_literal,
    jaxprs_in,
)
from fnrnn._tracing.primitives import ADDITIVE, BILINEAR, CUSTOM_CALLS, KERNELS, LINEAR, WRAPPERS


class _Kind(enum.Enum):
    ZERO = enum.auto()
    INDEPENDENT = enum.auto()
    LINEAR = enum.auto()
    OTHER = enum.auto()


def is_inexact(aval: Any) -> bool:
    """Whether it is the type of an array of real or complex floats."""
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def has_linear_rules(equation: JaxprEqn) -> bool:
    """Whether every custom derivative in a jaxpr's equation is linear, at any depth."""
    name = equation.primitive.name
    if name in KERNELS:
        return equation.params["op"].has_linear_rules()
    if name not in CUSTOM_CALLS:
        return all(has_linear_rules(e) for body in jaxprs_in(equation.params) for e in body.eqns)
    try:
        rule = trace_pullback(equation, range(len(equation.invars)))
    # The rule is the user's code, and a program that never differentiates need not have one.
    except Exception:
        return False
    kinds = [_Kind.INDEPENDENT] * len(equation.invars) + [_Kind.LINEAR] * len(equation.outvars)
    dtypes = {aval_of(atom).dtype for atom in (*equation.invars, *equation.outvars)}
    gradients = _classify(rule.jaxpr, kinds, dtypes)[len(equation.outvars) :]
    return not rule.effects and {*gradients} <= {_Kind.ZERO, _Kind.LINEAR}


def trace_pullback(equation: JaxprEqn, varied: Sequence[int]) -> ClosedJaxpr:
    """A jaxpr from a call's operands and its results' gradients.

    It gives the results as a derivative computes them, and the gradients of the `varied` operands.
    """

    def pullback(operands: list[Array], d_results: list[Array]) -> list[ArrayLike]:
        def function(floats: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            given = [floats.get(index, operand) for index, operand in enumerate(operands)]
            results = undocumented.bind(equation, given)
            return list(filter(is_inexact, results)), results

        floats = {index: operands[index] for index in varied if is_inexact(operands[index])}
        _, pull_back, results = jax.vjp(function, floats, has_aux=True)
        (gradients,) = pull_back(list(filter(is_inexact, d_results)))
        return [*results, *(gradients.get(index, 0.0) for index in varied)]

    types = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
    return jax.make_jaxpr(pullback)(*types)


def _classify(jaxpr: Jaxpr, arguments: Sequence[_Kind], dtypes: set[np.dtype]) -> list[_Kind]:
    """The kinds of a jaxpr's results. A gradient may be rounded to one of `dtypes`."""
    kinds: dict[Atom, _Kind] = dict(zip(jaxpr.invars, arguments, strict=True))

    def kind_of(atom: Atom) -> _Kind:
        if is_literal(atom):
            return _Kind.INDEPENDENT if np.any(atom.val) else _Kind.ZERO
        return kinds.get(atom, _Kind.INDEPENDENT)

    for equation in jaxpr.eqns:
        operands = list(map(kind_of, equation.invars))
        if equation.primitive.name in WRAPPERS:
            results = _classify(next(jaxprs_in(equation.params)), operands, dtypes)
        else:
            results = [_kind_of_result(equation, operands, dtypes)] * len(equation.outvars)
        kinds.update(zip(equation.outvars, results, strict=True))
    return list(map(kind_of, jaxpr.outvars))


def _kind_of_result(equation: JaxprEqn, operands: list[_Kind], dtypes: set[np.dtype]) -> _Kind:
    name, present = equation.primitive.name, set(operands)
    if _Kind.OTHER in present:
        return _Kind.OTHER
    if _Kind.LINEAR not in present:
        is_zero = name in LINEAR and operands[0] is _Kind.ZERO
        return _Kind.ZERO if is_zero else _Kind.INDEPENDENT
    if name == "convert_element_type":
        old, new = aval_of(equation.invars[0]), aval_of(equation.outvars[0])
        rounds_further = new.dtype not in dtypes and new.dtype.itemsize <= old.dtype.itemsize
        is_linear = is_inexact(new) and not rounds_further
    elif name in ADDITIVE:
        terms = (k for k, a in zip(operands, equation.invars, strict=True) if is_inexact(a.aval))
        is_linear = _Kind.INDEPENDENT not in terms
    elif name in BILINEAR:
        is_linear = operands.count(_Kind.LINEAR) == 1
    else:
        is_linear = (name in LINEAR or name == "div") and _Kind.LINEAR not in operands[1:]
    return _Kind.LINEAR if is_linear else _Kind.OTHER
