"""JAX's primitives that move elements and compute nothing."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.primitives import UNCHANGED
from fnrnn._tracing.tensors import BatchAxes, Tensor, row_shape, together

# The places of the result, or of each result, and its batch axes.
Moved = tuple[np.ndarray | list[np.ndarray], BatchAxes]


def move(equation: Equation, tensors: list[Tensor]) -> list[Tensor]:
    """The results of a primitive in `RULES`."""
    if equation.name == "dynamic_slice":
        tensors = tensors[:1]
    places, batch_axes = together(tensors)
    moved, batch_axes = RULES[equation.name](equation, batch_axes, *places)
    return [
        Tensor(np.asarray(p), batch_axes) for p in (moved if isinstance(moved, list) else [moved])
    ]


def refuse_across_batch(equation: Equation, batch_axes: BatchAxes, axes: Iterable[int]) -> None:
    """Refuse an operation that works along `axes`, if the batch is among them."""
    if not set(axes).isdisjoint(batch_axes or ()):
        raise UnsupportedError(f"{equation.name} across the rows of the batch")


def without(batch_axes: BatchAxes, axes: Iterable[int]) -> BatchAxes:
    """Where the batch axes are once `axes` are gone."""
    gone = list(axes)
    return batch_axes and tuple(
        batch_axis - len([axis for axis in gone if axis < batch_axis]) for batch_axis in batch_axes
    )


def _shapes(equation: Equation) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return equation.inputs[0].aval.shape, equation.outputs[0].aval.shape


def _resized(equation: Equation) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(*_shapes(equation), strict=True)) if a != b]


def _broadcast(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    axes, shape = equation.params["broadcast_dimensions"], _shapes(equation)[1]
    batch_axes = batch_axes and tuple(axes[batch_axis] for batch_axis in batch_axes)
    places = np.expand_dims(places, [axis for axis in range(len(shape)) if axis not in axes])
    return np.broadcast_to(places, row_shape(shape, batch_axes)), batch_axes


def _reshape(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    before, after = _shapes(equation)
    if equation.params.get("dimensions") is not None:
        raise UnsupportedError("a reshape that also transposes")
    new = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    old = {
        batch_axis: (math.prod(before[:batch_axis]), before[batch_axis])
        for batch_axis in batch_axes or ()
    }
    refuse_across_batch(
        equation, batch_axes, [batch_axis for batch_axis in old if old[batch_axis] not in new]
    )
    batch_axes = batch_axes and tuple(new[old[batch_axis]] for batch_axis in batch_axes)
    return places.reshape(row_shape(after, batch_axes)), batch_axes


def _transpose(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    axes = equation.params["permutation"]
    return places.transpose(axes), batch_axes and tuple(map(axes.index, batch_axes))


def _slice(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    refuse_across_batch(equation, batch_axes, _resized(equation))
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * places.ndim
    return places[tuple(map(slice, starts, limits, strides))], batch_axes


def _dynamic_slice(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    refuse_across_batch(equation, batch_axes, _resized(equation))
    starts = [value.constant for value in equation.inputs[1:]]
    if any(start is None for start in starts):
        raise UnsupportedError("a slice whose start is computed")
    before, after = _shapes(equation)
    starts = np.clip(np.array(starts, int), 0, np.subtract(before, after))
    return places[tuple(map(slice, starts, starts + after))], batch_axes


def _split(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    refuse_across_batch(equation, batch_axes, [axis])
    return np.split(places, np.cumsum(equation.params["sizes"])[:-1], axis), batch_axes


def _concatenate(equation: Equation, batch_axes: BatchAxes, *places: np.ndarray) -> Moved:
    refuse_across_batch(equation, batch_axes, [equation.params["dimension"]])
    return np.concatenate(places, equation.params["dimension"]), batch_axes


def _stack(equation: Equation, batch_axes: BatchAxes, *places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    return np.stack(places, axis), batch_axes and tuple(
        batch_axis + 1 if batch_axis >= axis else batch_axis for batch_axis in batch_axes
    )


def _unstack(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    refuse_across_batch(equation, batch_axes, [axis])
    return list(np.moveaxis(places, axis, 0)), without(batch_axes, [axis])


def _tile(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    refuse_across_batch(equation, batch_axes, _resized(equation))
    return np.tile(places, equation.params["reps"]), batch_axes


def _reverse(equation: Equation, batch_axes: BatchAxes, places: np.ndarray) -> Moved:
    refuse_across_batch(equation, batch_axes, equation.params["dimensions"])
    return np.flip(places, equation.params["dimensions"]), batch_axes


def _pad(
    equation: Equation, batch_axes: BatchAxes, places: np.ndarray, filler: np.ndarray
) -> Moved:
    amounts = equation.params["padding_config"]
    refuse_across_batch(
        equation, batch_axes, [axis for axis, amount in enumerate(amounts) if any(amount)]
    )
    if any(low < 0 or high < 0 or between for low, high, between in amounts):
        raise UnsupportedError("a pad that cuts or spreads")
    return np.pad(places, [amount[:2] for amount in amounts], constant_values=filler), batch_axes


RULES: dict[str, Callable[..., Moved]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda equation, batch_axes, places: (
        places.squeeze(equation.params["dimensions"]),
        without(batch_axes, equation.params["dimensions"]),
    ),
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": _split,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "rev": _reverse,
    "pad": _pad,
    **dict.fromkeys(UNCHANGED, lambda _, batch_axes, places: (places, batch_axes)),
}
