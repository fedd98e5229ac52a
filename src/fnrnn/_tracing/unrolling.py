"""A step without its short inner loops and its branches, so that it is one straight line.

A loop of a fixed length is written out. A `cond` computes every branch, and selects the results.
The gradient of a branch that was not taken is then 0, but that branch may have an infinite slope,
and 0 times infinity is NaN. So whatever enters a branch gets a gradient only if it was taken.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._base import undocumented
from fnrnn._base.undocumented import AnyJaxpr, JaxprEqn, aval_of, jaxprs_in
from fnrnn._tracing import pairing
from fnrnn._tracing.equations import Equation, Value, Varies, flatten, is_mappable, rebuilt
from fnrnn._tracing.linearity import is_inexact
from fnrnn._tracing.primitives import ADDITIVE, CALLS, CHECKPOINTS, KERNELS, LINEAR

INLINED = CALLS | CHECKPOINTS | KERNELS
# The most equations that one loop may become. Each takes time to translate, and to start in a step.
_MOST_EQUATIONS = 1500
# These stay the same product, or the same lookup, if only their result is guarded.
_WITH_WEIGHTS = ("dot_general", "gather", "dynamic_slice")


class Unroller:
    """Rewrites the equations of one step, for `rebuilt`."""

    def __init__(self) -> None:
        self._invariants: dict[Hashable, list[Value]] = {}

    def __call__(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        varies, name = any(value.varies for value in inputs), equation.name
        if varies and name == "scan" and 0 < _size(equation.original) <= _MOST_EQUATIONS:
            return self._loop(equation, inputs)
        if varies and name == "cond" and _may_run_all_branches(equation):
            return self._branches(equation, inputs)
        if varies and (found := pairing.paired(equation, inputs)):
            return self._emit(equation, found[0], *found[1])
        results = equation.on(inputs)
        if any(value.varies for value in results):
            return results
        # Each turn of a loop may prepare its parameters again, and each copy would be an invariant.
        key = (id(equation.original), *map(_identity, inputs))
        return self._invariants.setdefault(key, results)

    def _loop(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        consts, carries = undocumented.scan_counts(equation.original)
        length, reverse, _ = undocumented.scan_settings(equation.original)
        body, emit = self._body(equation.params["jaxpr"]), partial(self._emit, equation)
        state, sequences = inputs[consts : consts + carries], inputs[consts + carries :]
        xs = [emit(lambda array: list(jnp.unstack(array)), sequence) for sequence in sequences]
        ys: dict[int, list[Value]] = {}
        for turn in reversed(range(length)) if reverse else range(length):
            results = body([*inputs[:consts], *state, *(x[turn] for x in xs)])
            state, ys[turn] = results[:carries], results[carries:]
        columns = zip(*(ys[turn] for turn in range(length)), strict=True)
        return [*state, *(emit(lambda *y: jnp.stack(y), *column)[0] for column in columns)]

    def _branches(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        (index, *operands), branches = inputs, equation.params["branches"]
        emit, results = partial(self._emit, equation), []
        for number, branch in enumerate(branches):
            (taken,) = emit(partial(_is_taken, number, len(branches)), index)
            # Stand-ins mark where the branch begins.
            entries = [Value(v.aval, v.varies, v.constant, None, v.is_constant) for v in operands]
            given = {
                entry: self._detached(equation, taken, value) if value.varies else value
                for entry, value in zip(entries, operands, strict=True)
            }
            own = rebuilt(self._body(branch)(entries), given, partial(self._guarded, taken))
            pairs = zip(own, results or own, strict=True)
            results = [emit(lax.select, taken, *pair)[0] for pair in pairs] if number else own
        return results

    def _guarded(self, taken: Value, equation: Equation, inputs: list[Value]) -> list[Value]:
        """An equation of a branch, which gives its parameters a gradient only if it is taken."""
        is_parameter = [not value.varies and value.has_gradient for value in inputs]
        varies = any(value.varies for value in inputs)
        if not any(is_parameter) or (not varies and _keeps_zeros(equation)):
            return self(equation, inputs)
        if equation.name in _WITH_WEIGHTS and varies:
            zeroed = partial(self._emit, equation, _zero_unless, taken)
            inputs = [zeroed(v)[0] if v.varies and is_inexact(v.aval) else v for v in inputs]
            return [self._detached(equation, taken, value) for value in self(equation, inputs)]
        pairs = zip(inputs, is_parameter, strict=True)
        return self(
            equation, [self._detached(equation, taken, v) if flag else v for v, flag in pairs]
        )

    def _detached(self, equation: Equation, taken: Value, value: Value) -> Value:
        return (
            self._emit(equation, _detach_unless, taken, value)[0] if value.has_gradient else value
        )

    def _body(self, jaxpr: AnyJaxpr) -> Callable[[Sequence[Value]], list[Value]]:
        arguments = [Value(aval_of(variable), Varies.WITH_STATE) for variable in jaxpr.invars]
        results = flatten(jaxpr, arguments, INLINED)
        return lambda given: rebuilt(results, dict(zip(arguments, given, strict=True)), self)

    def _emit(
        self, owner: Equation, function: Callable[..., object], *values: Value
    ) -> list[Value]:
        """The results of a small function, whose equations take the line of their `owner`."""
        with undocumented.context_of(owner.original):
            jaxpr = jax.make_jaxpr(function)(*(value.aval for value in values))
        return flatten(jaxpr, values, INLINED, source=owner.source)


def _may_run_all_branches(equation: Equation) -> bool:
    """One that was not taken could hold a loop that never ends, or be for another platform.

    And where each device chooses for itself, a `select` would change the types of its results.
    """
    is_by_platform = equation.params.get("branches_platforms") is not None
    is_by_device = bool(undocumented.varying_axes(equation.inputs[0].aval))
    return not (is_by_platform or is_by_device) and is_mappable(equation.original, ("cond", "scan"))


def _keeps_zeros(equation: Equation) -> bool:
    """Whether a gradient of zeros gives zeros, whatever its operands hold."""
    if equation.name not in ("mul", "div"):
        return equation.name in LINEAR | ADDITIVE
    factors = [value.constant for value in equation.inputs[equation.name == "div" :]]
    return any(np.all(np.isfinite(f) & (f != 0)) for f in factors if f is not None)


def _is_taken(number: int, count: int, index: Array) -> Array:
    """`cond` takes an index that is out of range as the last."""
    return index == number if number + 1 < count else (index < 0) | (index >= number)


def _zero_unless(taken: Array, x: Array) -> Array:
    return lax.select(taken, x, jnp.zeros_like(x))


def _detach_unless(taken: Array, x: Array) -> Array:
    return lax.select(taken, x, lax.stop_gradient(x))


def _identity(value: Value) -> Hashable:
    is_number = value.constant is not None and not value.aval.shape
    return (value.aval, np.asarray(value.constant).tobytes()) if is_number else value


def _size(equation: JaxprEqn) -> int:
    """How many equations it becomes."""
    inner = sum(_size(e) for body in jaxprs_in(equation.params) for e in body.eqns)
    turns = undocumented.scan_settings(equation)[0] if equation.primitive.name == "scan" else 1
    return max(inner, 1) * turns if isinstance(turns, int) else _MOST_EQUATIONS + 1
