"""A jaxpr as one flat list of equations, each marked with what it depends on."""

import enum
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from jax import Array, lax

from fnrnn._base import lines, undocumented
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import (
    AnyJaxpr,
    Atom,
    Aval,
    JaxprEqn,
    Params,
    SourceInfo,
    aval_of,
    is_literal,
    jaxprs_in,
)
from fnrnn._tracing import linearity
from fnrnn._tracing.linearity import is_inexact
from fnrnn._tracing.primitives import CUSTOM_CALLS, KERNELS, LABEL, WRAPPERS

# `vmap` runs both sides of a `cond`, and draws other numbers from these generators.
_MAPPABLE = (
    undocumented.primitive_names()
    | {"split", "stack", "unstack", "tile", "random_wrap", "random_unwrap", "pvary", "reshard"}
    | {*KERNELS, LABEL}
) - {"cond", "while", "scan", "rng_bit_generator", "rng_uniform"}
_UNMAPPABLE_KEYS = ("key<rbg>", "key<urbg>")
# A message names the user's line, not ours.
undocumented.hide_from_messages(str(Path(__file__).parents[1]) + os.sep)


class Varies(enum.IntEnum):
    """With what a value changes from step to step."""

    NEVER = 0
    WITH_INPUT = 1
    WITH_STATE = 2


@dataclass(eq=False)
class Value:
    """An argument, a `constant`, or a result of its `producer`.

    A result `is_constant` if no operand of its producer has a gradient.
    """

    aval: Aval
    varies: Varies = Varies.NEVER
    constant: Any = None
    producer: "Equation | None" = field(default=None, repr=False)
    is_constant: bool = False

    @property
    def has_gradient(self) -> bool:
        """Whether a derivative can be taken with respect to it."""
        is_fixed = self.is_constant or self.constant is not None
        return not is_fixed and is_inexact(self.aval)


@dataclass(eq=False)
class Equation:
    """One primitive's application. `source` is where the user's code led to it."""

    original: JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    source: SourceInfo

    @property
    def name(self) -> str:
        return self.original.primitive.name

    @property
    def params(self) -> Params:
        return self.original.params

    @cached_property
    def varies(self) -> Varies:
        """That of its results. What must stay in the loop counts as varying with the state."""
        if self.why_it_stays:
            return Varies.WITH_STATE
        return max((value.varies for value in self.inputs), default=Varies.NEVER)

    @cached_property
    def why_it_stays(self) -> str | None:
        """Why it may not leave the loop although it reads no state, if it may not.

        This is the one rule for moving work. What reads only invariants is computed once, and what
        reads inputs too is computed for many steps at once, under `vmap`. Both must give the
        values and the derivatives that the loop gives.
        """
        most = max((value.varies for value in self.inputs), default=Varies.NEVER)
        if most is Varies.WITH_STATE:
            return None
        is_mapped = most is Varies.WITH_INPUT
        if self.name == "rng_uniform" or (is_mapped and not self._can_be_mapped()):
            return f"the operation {self.name}"
        if is_mapped and self.name in CUSTOM_CALLS and not self._maps_all_results():
            return "a custom derivative that changes from step to step while its value does not"
        # Outside the loop, the rule would meet the sum of all steps' gradients, and not each.
        if (
            any(v.varies is Varies.NEVER and v.has_gradient for v in self.inputs)
            and not self.is_linear
        ):
            return "a custom derivative of a parameter that is not linear in the gradient"
        return None

    @cached_property
    def is_linear(self) -> bool:
        """Whether its derivative is linear in the gradient, as all but custom ones are."""
        return linearity.has_linear_rules(self.original)

    def _can_be_mapped(self) -> bool:
        """With explicit mesh axes, some of `vmap`'s rules fail where the operation does not."""
        if not is_mappable(self.original):
            return False
        if not any(
            any(value.aval.sharding.spec) for value in self.inputs if is_inexact(value.aval)
        ):
            return True
        axes = [0 if value.varies else None for value in self.inputs]

        def for_two_steps(*arrays: Array) -> list[Array]:
            pairs = zip(arrays, axes, strict=True)
            stacked = [a if axis is None else lax.broadcast(a, (2,)) for a, axis in pairs]
            return jax.vmap(self, axes)(*stacked)

        try:
            jax.make_jaxpr(for_two_steps)(*(value.aval for value in self.inputs))
        except Exception:  # JAX's error for this has no public class.
            return False
        return True

    def _maps_all_results(self) -> bool:
        """`vmap` sums the gradient of a result that it does not map, before it applies the rule."""
        arguments = [Value(value.aval, value.varies, is_constant=True) for value in self.inputs]
        return all(
            value.varies for value in flatten(self.params["call_jaxpr"], arguments, WRAPPERS)
        )

    def __call__(self, *arrays: Array) -> list[Array]:
        return undocumented.bind(self.original, arrays)

    def on(self, inputs: list[Value]) -> list[Value]:
        """Its results for other inputs, which may vary in another way."""
        if inputs == self.inputs:
            return self.outputs
        return _applied(self.original, inputs, self.source).outputs


# Functions to call in place of some equations.
Replacements = Mapping[Equation, Callable[..., list[Array]]]
# From an equation and its new inputs, to its new results.
Rewrite = Callable[[Equation, list[Value]], list[Value]]


class UnsupportedError(Exception):
    """A step that no program can express. Its text completes "the kernel cannot run"."""

    equation: Equation | None = None

    @property
    def line(self) -> str | None:
        return self.equation and lines.of_equation(self.equation.source)

    def __str__(self) -> str:
        return super().__str__() + (f", at {self.line}" if self.equation else "")


def flatten(
    jaxpr: AnyJaxpr,
    arguments: Sequence[Value],
    calls: frozenset[str],
    consts: Sequence[Value] = (),
    found: list[Equation] | None = None,
    source: SourceInfo | None = None,
) -> list[Value]:
    """The results of a jaxpr, with the primitives in `calls` replaced by their bodies.

    `consts`, if given, stand for the jaxpr's own. `found` gets every equation, in order. A
    `source` is given to all equations, in place of their own.
    """

    def visit(
        closed: AnyJaxpr,
        arguments: Sequence[Value],
        source: SourceInfo | None,
        consts: Sequence[Value] = (),
    ) -> list[Value]:
        body = getattr(closed, "jaxpr", closed)
        closed_over = zip(body.constvars, getattr(closed, "consts", ()), strict=True)
        consts = consts or [
            Value(aval_of(variable), constant=constant) for variable, constant in closed_over
        ]
        values = dict(zip((*body.constvars, *body.invars), (*consts, *arguments), strict=True))

        def read(atoms: Iterable[Atom]) -> list[Value]:
            return [
                Value(aval_of(a), constant=a.val) if is_literal(a) else values[a] for a in atoms
            ]

        for original in body.eqns:
            equation = Equation(original, read(original.invars), [], source or original.source_info)
            if equation.name in calls and (inner := body_of(equation)) is not None:
                source_of_all = equation.source if _is_library(inner) else None
                results = visit(inner, equation.inputs, source_of_all)
            else:
                equation = _applied(original, equation.inputs, equation.source)
                results = equation.outputs
                if found is not None:
                    found.append(equation)
            values.update(zip(original.outvars, results, strict=True))
        return read(body.outvars)

    return visit(jaxpr, arguments, source, consts)


def _applied(original: JaxprEqn, inputs: list[Value], source: SourceInfo) -> Equation:
    equation = Equation(original, inputs, [], source)
    is_constant = not original.effects and not any(value.has_gradient for value in inputs)
    equation.outputs = [
        Value(aval_of(variable), equation.varies, producer=equation, is_constant=is_constant)
        for variable in original.outvars
    ]
    return equation


def rebuilt(
    results: Sequence[Value], given: Mapping[Value, Value], apply: Rewrite = Equation.on
) -> list[Value]:
    """`results`, with other values in the place of some. `apply` may rewrite each equation."""
    made = dict(given)
    for equation in needed(results, given):
        outputs = apply(equation, [made.get(value, value) for value in equation.inputs])
        for old, new in zip(equation.outputs, outputs, strict=True):
            made.setdefault(old, new)
    return [made.get(value, value) for value in results]


def needed(results: Iterable[Value], given: Container[Value] | None = None) -> list[Equation]:
    """The equations that lead from what is `given` to `results`, each after those it reads."""
    found: dict[Equation, None] = {}
    waiting: list[tuple[Value, bool]] = [(value, False) for value in reversed(list(results))]
    while waiting:
        value, is_ready = waiting.pop()
        equation = value.producer
        if equation is None or equation in found or value in (given or ()):
            continue
        if is_ready:
            found[equation] = None
        else:
            waiting += [(value, True), *((v, False) for v in reversed(equation.inputs))]
    return list(found)


def compute(
    results: Sequence[Value],
    given: Mapping[Value, Array],
    replacements: Replacements | None = None,
    equations: Sequence[Equation] | None = None,
) -> list[Array]:
    """The arrays of `results`. Some equations may have a function to call in their place.

    It runs the `equations`, or if there are none, those that are needed.
    """
    arrays = dict(given)

    def read(values: Sequence[Value]) -> list[PyTree]:
        return [arrays.get(value, value.constant) for value in values]

    for equation in equations or needed(results, given):
        outputs = (replacements or {}).get(equation, equation)(*read(equation.inputs))
        for value, array in zip(equation.outputs, outputs, strict=True):
            arrays.setdefault(value, array)
    return read(results)


def size_in_bytes(values: Iterable[Value]) -> int:
    return sum(value.aval.size * value.aval.dtype.itemsize for value in values)


def is_mappable(original: JaxprEqn, control: Container[str] = ()) -> bool:
    """Whether `vmap` over the steps gives what a loop gives, but for the `control` primitives."""
    name = original.primitive.name
    bodies = () if name in KERNELS else jaxprs_in(original.params)
    return (
        (name in _MAPPABLE or name in control)
        and all(str(aval_of(v).dtype) not in _UNMAPPABLE_KEYS for v in original.invars)
        and all(is_mappable(inner, control) for body in bodies for inner in body.eqns)
    )


def body_of(equation: Equation) -> AnyJaxpr | None:
    """The jaxpr that a call runs. One of fnrnn's kernels may have none."""
    params = equation.params
    if equation.name in KERNELS:
        return params["op"].body(params["axes"], [value.aval for value in equation.inputs])
    return params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"]


def _is_library(closed: AnyJaxpr) -> bool:
    """A jitted function is traced once, and keeps the line of whoever called it first."""
    return any(lines.is_written_in(package, closed) for package in ("jax", "fnrnn"))
