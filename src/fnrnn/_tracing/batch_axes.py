"""Which axis of each value in a step is the batch, by the flow of data and never by its size.

A step's results start with the batch's axes. From there this walks backward, and asks of each
operand which of its elements one row of the result reads. The answer is a `Use`: an axis, if row r
reads only index r of it; `SHARED`, if all rows read the same; or `LOST`, if the operation mixes
rows or is unknown here. A value that is read in several ways has several uses.

If a value's only use is an axis, then what it holds in a masked row reaches no other row.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fnrnn._base.undocumented import AnyJaxpr, Params, aval_of, scan_counts
from fnrnn._tracing.equations import Equation, Value, Varies, body_of, flatten, needed
from fnrnn._tracing.primitives import CALLS, KERNELS, POINTWISE, WRAPPERS


class Marker(enum.Enum):
    SHARED = enum.auto()
    LOST = enum.auto()


SHARED, LOST = Marker.SHARED, Marker.LOST
Use = int | Marker
Uses = dict[Value, set[Use]]


def follow(equations: Sequence[Equation], seeds: Iterable[tuple[Value, Use]]) -> Uses:
    """The uses of every value, for one axis of the batch. `seeds` are those of the results."""
    uses: Uses = defaultdict(set)
    for value, use in seeds:
        uses[value].add(use)
    for equation in reversed(equations):
        for value, found in zip(equation.inputs, of_operands(equation, uses), strict=True):
            uses[value] |= found
    return uses


def of_operands(equation: Equation, uses: Uses) -> list[set[Use]]:
    """How one equation uses each of its operands, given the `uses` of its results."""
    name, results = equation.name, [uses[value] for value in equation.outputs]
    if name == "scan":
        return _of_scan(equation, results)
    if name == "cond":
        branches = [_of_body(branch, results) for branch in equation.params["branches"]]
        return [{SHARED}, *(set().union(*each) for each in zip(*branches, strict=True))]
    if name in WRAPPERS | KERNELS and (body := body_of(equation)):
        return _of_body(body, results)
    if name in ("optimization_barrier", "device_put"):
        return results
    found: list[set[Use]] = [set() for _ in equation.inputs]
    for use in set().union(*results):
        if isinstance(use, Marker):
            operands = [use] * len(found)
        else:
            operands = _rule(equation)(equation, use) or [LOST] * len(found)
        for operand, each in zip(operands, found, strict=True):
            # `vmap` leaves NumPy's integers among a primitive's parameters.
            each.add(operand if isinstance(operand, Marker) else int(operand))
    return found


def of_axis(equation: Equation, result: Value, axis: int) -> list[set[Use]]:
    """How an equation uses each operand, if that axis of one of its results is the batch."""
    return of_operands(equation, defaultdict(set, {result: {axis}}))


def _of_body(jaxpr: AnyJaxpr, results: Sequence[set[Use]]) -> list[set[Use]]:
    arguments = [Value(aval_of(variable), Varies.WITH_STATE) for variable in jaxpr.invars]
    values = flatten(jaxpr, arguments, CALLS)
    seeds = [(value, use) for value, each in zip(values, results, strict=True) for use in each]
    uses = follow(needed(values), seeds)
    return [uses[argument] for argument in arguments]


def _of_scan(equation: Equation, results: list[set[Use]]) -> list[set[Use]]:
    """An inner loop. Its stacked operands and results have one axis more than in its body."""
    body = equation.params["jaxpr"]
    consts, carries = scan_counts(equation.original)
    first_x = consts + carries

    def shifted(uses: set[Use], by: int) -> set[Use]:
        return {
            use if isinstance(use, Marker) else LOST if use + by < 0 else use + by for use in uses
        }

    carried, ys = results[:carries], [shifted(uses, -1) for uses in results[carries:]]
    while True:
        found = _of_body(body, [*carried, *ys])
        grown = [a | b for a, b in zip(carried, found[first_x - carries : first_x], strict=True)]
        if grown == carried:
            return [
                *found[: first_x - carries],
                *carried,
                *(shifted(u, 1) for u in found[first_x:]),
            ]
        carried = grown


# From the batch's axis in a result to its use of each operand. None is `LOST` for all.
_AxisRule = Callable[[Equation, int], Sequence[Use] | None]


def _rule(equation: Equation) -> _AxisRule:
    name = equation.name
    if name in POINTWISE or getattr(equation.params.get("op"), "elementwise", None):
        return _same_axis
    return _RULES.get(name, lambda *_: None)


def _shapes(equation: Equation) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return equation.inputs[0].aval.shape, equation.outputs[0].aval.shape


def _other_axes(rank: int, axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)) - set(axes))


def _same_axis(equation: Equation, axis: int) -> list[Use]:
    """For operands of the result's rank, and scalars."""
    shapes = (value.aval.shape for value in equation.inputs)
    return [axis if shape and shape[axis] != 1 else SHARED for shape in shapes]


def _working_along(axes: Callable[[Params], Iterable[int]]) -> _AxisRule:
    """An operation that keeps the rank. `axes` gives those that it mixes, from its parameters."""

    def rule(equation: Equation, axis: int) -> Sequence[Use] | None:
        size = equation.outputs[0].aval.shape[axis]
        shapes = [value.aval.shape for value in equation.inputs]
        is_resized = any(shape[axis] != size for shape in shapes if shape)
        return None if is_resized or axis in axes(equation.params) else _same_axis(equation, axis)

    return rule


def _leading(core_axes: int) -> _AxisRule:
    """An operation on the last `core_axes` of its operands, or one that appends axes."""

    def rule(equation: Equation, axis: int) -> Sequence[Use] | None:
        if axis < equation.inputs[0].aval.ndim - core_axes:
            return _same_axis(equation, axis)
        return None if core_axes else [SHARED] * len(equation.inputs)

    return rule


def _removing(axes: Callable[[Params], Iterable[int]]) -> _AxisRule:
    return lambda e, axis: [_other_axes(e.inputs[0].aval.ndim, axes(e.params))[axis]]


def _broadcast(equation: Equation, axis: int) -> list[Use]:
    axes, shape = equation.params["broadcast_dimensions"], _shapes(equation)[0]
    return [axes.index(axis) if axis in axes and shape[axes.index(axis)] != 1 else SHARED]


def _reshape(equation: Equation, axis: int) -> Sequence[Use] | None:
    before, after = _shapes(equation)
    if equation.params.get("dimensions") is None:
        for old, size in enumerate(before):
            if size == after[axis] and math.prod(before[:old]) == math.prod(after[:axis]):
                return [old]
    return None


def _stack(equation: Equation, axis: int) -> Sequence[Use] | None:
    new = equation.params["axis"]
    return None if axis == new else [axis - 1 if axis > new else axis] * len(equation.inputs)


def _dot(equation: Equation, axis: int) -> list[Use]:
    summed, matched = equation.params["dimension_numbers"]
    left, right = (
        _other_axes(value.aval.ndim, (*summed[side], *matched[side]))
        for side, value in enumerate(equation.inputs)
    )
    sources: list[list[Use]] = [[a, b] for a, b in zip(*matched, strict=True)]
    sources += [[a, SHARED] for a in left]
    sources += [[SHARED, b] for b in right]
    return sources[axis]


def _convolution(equation: Equation, axis: int) -> Sequence[Use] | None:
    image, _, result = equation.params["dimension_numbers"]
    is_batch = axis == result[0] and equation.params["batch_group_count"] == 1
    return [image[0], SHARED] if is_batch else None


def _gather(equation: Equation, axis: int) -> Sequence[Use] | None:
    numbers, (before, after) = equation.params["dimension_numbers"], _shapes(equation)
    if axis in numbers.offset_dims:
        gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        old = _other_axes(len(before), gone)[numbers.offset_dims.index(axis)]
        return [old, SHARED] if before[old] == after[axis] else None
    index = _other_axes(len(after), numbers.offset_dims).index(axis)
    matched = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return [dict(matched).get(index, SHARED), index]


def _scatter(equation: Equation, axis: int) -> list[Use]:
    numbers, shape = equation.params["dimension_numbers"], _shapes(equation)[0]
    updates = equation.inputs[2].aval.shape
    if axis in numbers.operand_batching_dims:
        index = numbers.scatter_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return [axis, index, _other_axes(len(updates), numbers.update_window_dims)[index]]
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(zip(_other_axes(len(shape), gone), numbers.update_window_dims, strict=True))
    if axis in windows and updates[windows[axis]] == shape[axis]:
        return [axis, SHARED, windows[axis]]
    return [axis, LOST, LOST]


def _windowed(params: Params) -> list[int]:
    return [axis for axis, size in enumerate(params["window_dimensions"]) if size != 1]


_REDUCTIONS = ("sum", "prod", "max", "min", "and", "or", "xor")
_RULES: dict[str, _AxisRule] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": lambda equation, axis: [equation.params["permutation"][axis]],
    "stack": _stack,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "squeeze": _removing(lambda params: params["dimensions"]),
    "unstack": _removing(lambda params: [params["axis"]]),
    "rev": _working_along(lambda params: params["dimensions"]),
    "sort": _working_along(lambda params: [params["dimension"]]),
    "concatenate": _working_along(lambda params: [params["dimension"]]),
    "pad": _working_along(lambda p: [a for a, pads in enumerate(p["padding_config"]) if any(pads)]),
    "fft": lambda e, axis: _leading(len(e.params["fft_lengths"]))(e, axis),
    "random_wrap": _leading(1),
    **dict.fromkeys(
        ("slice", "dynamic_slice", "dynamic_update_slice", "tile"), _working_along(lambda _: ())
    ),
    **dict.fromkeys(
        ("split", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
        _working_along(lambda params: [params["axis"]]),
    ),
    **dict.fromkeys(
        ("argmax", "argmin", *(f"reduce_{name}" for name in _REDUCTIONS)),
        _removing(lambda params: params["axes"]),
    ),
    **dict.fromkeys(
        ("reduce_window_sum", "reduce_window_max", "reduce_window_min"), _working_along(_windowed)
    ),
    **dict.fromkeys(
        ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        _scatter,
    ),
    **dict.fromkeys(
        ("random_seed", "random_unwrap", "random_split", "random_bits", "bitcast_convert_type"),
        _leading(0),
    ),
    **dict.fromkeys(("cholesky", "triangular_solve", "lu", "qr", "svd", "eigh"), _leading(2)),
}
