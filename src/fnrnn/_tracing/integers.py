"""Integers, computed exactly in floats.

Most integers in a step are small, such as the result of `argmax`. Each therefore has bounds, and
while those fit a float, so does its arithmetic. One that comes from outside the step may be any
size. Its arithmetic goes digit by digit, and wraps around as JAX's does. Both forms are always
built, and the program keeps only what its results read.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._program.elementwise import ROUNDINGS
from fnrnn._program.graph import Graph, View
from fnrnn._tracing import components, reductions
from fnrnn._tracing.components import DIGIT_BITS, Bounds, Components, is_integer, range_of, union
from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.rowwise import each
from fnrnn._tracing.tensors import Tensor, mapped, numbers_at, of_numbers

# Below this, a float32 holds an integer and whatever is added to it on the way to its digits.
_EXACT = 1 << 23
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


def known(graph: Graph, numbers: np.ndarray) -> Components:
    """Constants, which all rows share."""
    digits = [numbers >> (DIGIT_BITS * i) for i in range(components.count(numbers.dtype))]
    digits[:-1] = [digit & (2**DIGIT_BITS - 1) for digit in digits[:-1]]
    tensors = [of_numbers(graph, np.asarray(array)) for array in (numbers, *digits)]
    return Components(tensors, (int(numbers.min()), int(numbers.max())))


def stored(graph: Graph, digits: Sequence[Tensor], dtype: np.dtype) -> Components:
    """The integer with these digits, which may be any size."""
    return Components([*each(graph, _of_proper_digits, *digits), *digits], range_of(dtype))


def apply(graph: Graph, equation: Equation, operands: list[Components]) -> Components:
    """The result of an equation that reads or gives integers."""
    name, dtype, first = equation.name, equation.outputs[0].aval.dtype, operands[0]
    if name == "stop_gradient":
        return first
    if name == "convert_element_type":
        return _cast(graph, first, equation.inputs[0].aval.dtype, dtype)
    if name == "select_n":
        return select(graph, first, operands[1:])
    if name in _COMPARISONS:
        return _compare(graph, name, *operands)
    if name in _ARITHMETIC:
        return _arithmetic(graph, name, operands, dtype)
    if name in ("max", "min"):
        return _extreme(graph, name, dtype, *operands)
    if name == "clamp":
        low, x, high = operands
        return _extreme(graph, "min", dtype, _extreme(graph, "max", dtype, low, x), high)
    if name == "sign":
        return _of_nearest(graph, each(graph, lax.sign, first.first)[0], (-1, 1), dtype)
    if name == "abs":
        negated = _arithmetic(graph, "neg", operands, dtype)
        return _extreme(graph, "max", dtype, first, negated)
    if name in ("div", "rem"):
        return _divide(graph, name, dtype, *operands)
    if name in reductions.NAMES:
        return _reduce(graph, equation, first)
    raise UnsupportedError(f"{name} in {equation.inputs[0].aval.dtype}")


def select(graph: Graph, which: Components, cases: Sequence[Components]) -> Components:
    """`lax.select_n`, for cases of any dtype."""
    known_case = _only_number(graph, which.first)
    if known_case is not None and 0 <= known_case < len(cases) and _are_alike(cases, which):
        return cases[known_case]
    tensors = zip(*(case.tensors for case in cases), strict=True)
    chosen = [each(graph, _select, which.first, *alternatives)[0] for alternatives in tensors]
    return Components(chosen, union([case.bounds for case in cases]))


def _select(which: Array, *cases: Array) -> Array:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = lax.select(which >= number, case, chosen)
    return chosen


def _only_number(graph: Graph, tensor: Tensor) -> int | None:
    numbers = numbers_at(graph, tensor.places)
    return int(numbers.min()) if numbers is not None and np.ptp(numbers) == 0 else None


def _are_alike(cases: Sequence[Components], which: Components) -> bool:
    """Whether each case is laid out as the result would be."""
    tensors = [operand.first for operand in (*cases, which) if operand.first.places.ndim]
    return len({(tensor.batch_axes, tensor.places.shape) for tensor in tensors}) <= 1


def _is_small(bounds: Bounds) -> bool:
    return max(map(abs, bounds)) < _EXACT


def _fits(bounds: Bounds, dtype: np.dtype) -> bool:
    return union([bounds, range_of(dtype)]) == range_of(dtype)


def _of_nearest(graph: Graph, nearest: Tensor, bounds: Bounds, dtype: np.dtype) -> Components:
    """A small integer. It wraps around if it does not fit its dtype."""
    zeros = [_filled(graph, nearest, 0)] * (components.count(dtype) - 1)
    if not _fits(bounds, dtype):
        return _of_digits(graph, [nearest, *zeros], dtype)
    if bounds[0] >= 0 and bounds[1] < 2**DIGIT_BITS:
        return Components([nearest, nearest, *zeros], bounds)
    return Components([nearest, *_of_digits(graph, [nearest, *zeros], dtype).tensors[1:]], bounds)


def _of_digits(graph: Graph, digits: Sequence[Tensor], dtype: np.dtype) -> Components:
    """An integer from digits that may be too large, or negative."""
    return Components(each(graph, _normalised, *digits, kind=dtype), range_of(dtype))


def _filled(graph: Graph, like: Tensor, number: int) -> Tensor:
    return like._replace(places=of_numbers(graph, np.full(like.places.shape, number)).places)


def _normalised(*digits: Array, kind: np.dtype) -> list[Array]:
    proper = _carried(digits, DIGIT_BITS, kind)
    return [_number(proper), *proper]


def _carried(digits: Sequence[Array], bits: int, dtype: np.dtype) -> list[Array]:
    """Digits of so many bits, each within its range. The highest loses what it would carry."""
    found, carry, base = [], 0, 2 ** min(bits, jnp.iinfo(dtype).bits)
    for index, digit in enumerate(digits):
        has_sign = index + 1 == len(digits) and range_of(dtype)[0] < 0
        total = digit + carry
        carry = jnp.floor((total + (base // 2 if has_sign else 0)) * (1 / base))
        found.append(total - carry * base)
    return found


def _number(digits: Sequence[Array]) -> Array:
    return functools.reduce(lambda high, low: high * 2**DIGIT_BITS + low, reversed(digits))


def _of_proper_digits(*digits: Array) -> Array:
    return _number(digits)


def _bytes(digits: Sequence[Array], dtype: np.dtype) -> list[Array]:
    highs = [jnp.floor(digit * (1 / 256)) for digit in digits]
    pairs = [(digit - 256 * high, high) for digit, high in zip(digits, highs, strict=True)]
    return list(digits) if dtype.itemsize == 1 else [byte for pair in pairs for byte in pair]


def _of_bytes(found: Sequence[Array]) -> list[Array]:
    return [low + 256 * high for low, high in zip(found[::2], [*found[1::2], 0], strict=False)]


def _arithmetic(graph: Graph, name: str, operands: list[Components], dtype: np.dtype) -> Components:
    function = _ARITHMETIC[name]
    corners = [function(*ends) for ends in itertools.product(*(o.bounds for o in operands))]
    bounds = min(corners), max(corners)
    if all(map(_is_small, (bounds, *(operand.bounds for operand in operands)))):
        (nearest,) = each(graph, _without_signed_zero, *(o.first for o in operands), of=function)
        return _of_nearest(graph, nearest, bounds, dtype)
    digits = [operand.tensors[1:] for operand in operands]
    if name == "mul":
        result = each(graph, _long_product, *itertools.chain(*digits), kind=dtype)
    else:
        result = [each(graph, function, *column)[0] for column in zip(*digits, strict=True)]
    return _of_digits(graph, result, dtype)._replace(
        bounds=bounds if _fits(bounds, dtype) else range_of(dtype)
    )


def _without_signed_zero(*numbers: Array, of: Callable[..., Array]) -> Array:
    """An integer has no -0.0, which a cast to a float would show."""
    result = of(*numbers)
    return result if of in (operator.add, operator.sub) else jnp.where(result == 0, 0, result)


def _long_product(*digits: Array, kind: np.dtype) -> list[Array]:
    """Byte by byte, since the product of two digits is too large for a float32."""
    a, b = (_bytes(half, kind) for half in (digits[: len(digits) // 2], digits[len(digits) // 2 :]))
    terms = ([a[i] * b[k - i] for i in range(k + 1)] for k in range(len(a)))
    columns = [functools.reduce(operator.add, column) for column in terms]
    return _of_bytes(_carried(columns, 8, kind))


def _compare(graph: Graph, name: str, a: Components, b: Components) -> Components:
    compare = _COMPARISONS[name]
    if _is_small(a.bounds) or _is_small(b.bounds):  # Rounding moves no number past a small one.
        (result,) = each(graph, compare, a.first, b.first)
    else:
        (result,) = each(graph, _compare_digits, *a.tensors[1:], *b.tensors[1:], by=compare)
    answers = {compare(x, y) for x in a.bounds for y in b.bounds}
    if len(answers) == 1 and name not in ("eq", "ne"):  # As when JAX tests an index for a sign.
        return Components([_filled(graph, result, answers.pop())])
    return Components([result])


def _compare_digits(*digits: Array, by: Callable[[Array, int], Array]) -> Array:
    half = len(digits) // 2
    return by(_number([a - b for a, b in zip(digits[:half], digits[half:], strict=True)]), 0)


def _extreme(graph: Graph, name: str, dtype: np.dtype, a: Components, b: Components) -> Components:
    pick = max if name == "max" else min
    bounds = pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1])
    if _is_small(bounds):
        (nearest,) = each(graph, getattr(lax, name), a.first, b.first)
        return _of_nearest(graph, nearest, bounds, dtype)
    takes_b = _compare(graph, "lt" if name == "max" else "gt", a, b)
    pairs = zip(a.tensors, b.tensors, strict=True)
    return Components([each(graph, _select, takes_b.first, *pair)[0] for pair in pairs], bounds)


def _divide(graph: Graph, name: str, dtype: np.dtype, a: Components, b: Components) -> Components:
    """Towards zero, by a positive number."""
    (low, high), (least, greatest) = a.bounds, b.bounds
    if least < 1 or greatest >= _EXACT >> 8:
        raise UnsupportedError(f"{name} by an integer that may not be from 1 to 32,767")
    remainder, *quotient = each(graph, _long_division, b.first, *a.tensors, kind=dtype)
    if name == "div":
        return _of_digits(graph, quotient, dtype)._replace(bounds=(min(low, 0), max(high, 0)))
    return _of_nearest(graph, remainder, (1 - greatest if low < 0 else 0, greatest - 1), dtype)


def _long_division(divisor: Array, nearest: Array, *digits: Array, kind: np.dtype) -> list[Array]:
    """The remainder, and then the quotient's digits."""
    rest, quotient = jnp.zeros_like(nearest), []
    for byte in reversed(_bytes(digits, kind)):
        rest = 256 * rest + byte
        times = jnp.rint(rest / divisor)  # A rounded quotient is never too small, even if inexact.
        times = jnp.where(times * divisor > rest, times - 1, times)
        rest, quotient = rest - times * divisor, [times, *quotient]
    is_past_zero = (nearest < 0) & (rest > 0)
    quotient[0] = jnp.where(is_past_zero, quotient[0] + 1, quotient[0])
    return [jnp.where(is_past_zero, rest - divisor, rest), *_of_bytes(quotient)]


def summed(graph: Graph, equation: Equation, digits: Sequence[Tensor], terms: int) -> Components:
    """An equation's result, of whose `digits` each is a sum of up to so many `terms` of digits."""
    dtype = equation.outputs[0].aval.dtype
    if terms << DIGIT_BITS > _EXACT:
        raise UnsupportedError(f"{equation.name} of {terms} integers that may be large")
    return _of_digits(graph, digits, dtype)


def _reduce(graph: Graph, equation: Equation, operand: Components) -> Components:
    (value,), name, bounds = equation.inputs, equation.name, operand.bounds
    size = math.prod(value.aval.shape[axis] for axis in reductions.axes_of(equation))
    if name in ("reduce_or", "reduce_and") or components.is_complex(value.aval.dtype):
        raise UnsupportedError(f"{name} in {value.aval.dtype}")
    if name in ("reduce_sum", "cumsum"):
        bounds = union([bounds, (size * bounds[0], size * bounds[1])])
        if not _is_small(bounds):
            digits = [reductions.apply(graph, equation, digit) for digit in operand.tensors[1:]]
            return summed(graph, equation, digits, size)
    if not _is_small(bounds):
        raise UnsupportedError(f"{name} of integers that may be large")
    bounds = (0, size - 1) if name in ("argmax", "argmin") else bounds
    result = reductions.apply(graph, equation, operand.first)
    return _of_nearest(graph, result, bounds, equation.outputs[0].aval.dtype)


def _cast(graph: Graph, operand: Components, old: np.dtype, new: np.dtype) -> Components:
    if not is_integer(new):
        return _to_float(graph, operand.first, new)
    if old == np.bool_:
        return _of_nearest(graph, operand.first, (0, 1), new)
    if not is_integer(old):
        return Components(each(graph, _truncated, operand.first, kind=new), range_of(new))
    if _is_small(operand.bounds):
        return _of_nearest(graph, operand.first, operand.bounds, new)
    digits = [*operand.tensors[1:], *[_filled(graph, operand.first, 0)] * 3]
    result = _of_digits(graph, digits[: components.count(new)], new)
    return result._replace(bounds=operand.bounds) if _fits(operand.bounds, new) else result


def _to_float(graph: Graph, nearest: Tensor, dtype: np.dtype) -> Components:
    def cast(view: View) -> list[View]:
        view = graph.apply("stop_gradient", view) if view.node.args else view
        if dtype == np.bool_:
            return [graph.apply("ne", view, graph.constant(0, view.width))]
        if dtype in ROUNDINGS:
            return [graph.apply(ROUNDINGS[dtype], view)]
        return [view, graph.constant(0, view.width)][: components.count(dtype)]

    return Components(mapped(graph, cast, [nearest]))


def _truncated(x: Array, kind: np.dtype) -> list[Array]:
    """As XLA casts: towards zero, with 0 for NaN, and the nearest end for what is out of range."""
    (low, high), count = range_of(kind), components.count(kind)
    whole = jnp.maximum(jnp.where(abs(x) >= 1, jnp.sign(x) * jnp.floor(abs(x)), 0), float(low))
    greatest = [high, *[2**DIGIT_BITS - 1] * (count - 1), high >> (DIGIT_BITS * (count - 1))]
    found = _normalised(whole, *[jnp.zeros_like(x)] * (count - 1), kind=kind)
    pairs = zip(greatest, found, strict=True)
    return [jnp.where(whole >= float(high + 1), float(end), each) for end, each in pairs]
