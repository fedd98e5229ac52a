"""JAX's primitives that move elements and compute nothing."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fnrnn._program.equations import Equation, UnsupportedError
from fnrnn._program.primitives import UNCHANGED
from fnrnn._program.tensors import Rows, Tensor, row_shape, together

Moved = tuple[Any, Rows]


def move(equation: Equation, tensors: list[Tensor]) -> list[Tensor]:
    """The results of a primitive in `RULES`."""
    if equation.name == "dynamic_slice":
        tensors = tensors[:1]
    places, rows = together(tensors)
    moved, rows = RULES[equation.name](equation, rows, *places)
    return [Tensor(np.asarray(p), rows) for p in (moved if isinstance(moved, list) else [moved])]


def keep_rows(equation: Equation, rows: Rows, axes: Iterable[int]) -> None:
    """Refuse an operation that works along `axes`, if the batch is among them."""
    if not set(axes).isdisjoint(rows or ()):
        raise UnsupportedError(f"{equation.name} across the rows of the batch")


def without(rows: Rows, axes: Iterable[int]) -> Rows:
    """Where the batch axes are once `axes` are gone."""
    gone = list(axes)
    return rows and tuple(row - sum(axis < row for axis in gone) for row in rows)


def _shapes(equation: Equation) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return equation.inputs[0].aval.shape, equation.outputs[0].aval.shape


def _resized(equation: Equation) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(*_shapes(equation), strict=True)) if a != b]


def _broadcast(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    axes, shape = equation.params["broadcast_dimensions"], _shapes(equation)[1]
    rows = rows and tuple(axes[row] for row in rows)
    places = np.expand_dims(places, [axis for axis in range(len(shape)) if axis not in axes])
    return np.broadcast_to(places, row_shape(shape, rows)), rows


def _reshape(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    before, after = _shapes(equation)
    if equation.params.get("dimensions") is not None:
        raise UnsupportedError("a reshape that also transposes")
    new = {(math.prod(after[:axis]), size): axis for axis, size in enumerate(after)}
    old = {row: (math.prod(before[:row]), before[row]) for row in rows or ()}
    keep_rows(equation, rows, [row for row in old if old[row] not in new])
    rows = rows and tuple(new[old[row]] for row in rows)
    return places.reshape(row_shape(after, rows)), rows


def _transpose(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    axes = equation.params["permutation"]
    return places.transpose(axes), rows and tuple(map(axes.index, rows))


def _slice(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    keep_rows(equation, rows, _resized(equation))
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    strides = equation.params["strides"] or [1] * places.ndim
    return places[tuple(map(slice, starts, limits, strides))], rows


def _dynamic_slice(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    keep_rows(equation, rows, _resized(equation))
    starts = [value.constant for value in equation.inputs[1:]]
    if any(start is None for start in starts):
        raise UnsupportedError("a slice whose start is computed")
    before, after = _shapes(equation)
    starts = np.clip(np.array(starts, int), 0, np.subtract(before, after))
    return places[tuple(map(slice, starts, starts + after))], rows


def _split(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    keep_rows(equation, rows, [axis])
    return np.split(places, np.cumsum(equation.params["sizes"])[:-1], axis), rows


def _concatenate(equation: Equation, rows: Rows, *places: np.ndarray) -> Moved:
    keep_rows(equation, rows, [equation.params["dimension"]])
    return np.concatenate(places, equation.params["dimension"]), rows


def _stack(equation: Equation, rows: Rows, *places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    return np.stack(places, axis), rows and tuple(row + (row >= axis) for row in rows)


def _unstack(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    axis = equation.params["axis"]
    keep_rows(equation, rows, [axis])
    return list(np.moveaxis(places, axis, 0)), without(rows, [axis])


def _tile(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    keep_rows(equation, rows, _resized(equation))
    return np.tile(places, equation.params["reps"]), rows


def _reverse(equation: Equation, rows: Rows, places: np.ndarray) -> Moved:
    keep_rows(equation, rows, equation.params["dimensions"])
    return np.flip(places, equation.params["dimensions"]), rows


def _pad(equation: Equation, rows: Rows, places: np.ndarray, filler: np.ndarray) -> Moved:
    amounts = equation.params["padding_config"]
    keep_rows(equation, rows, [axis for axis, own in enumerate(amounts) if any(own)])
    if any(low < 0 or high < 0 or between for low, high, between in amounts):
        raise UnsupportedError("a pad that cuts or spreads")
    return np.pad(places, [own[:2] for own in amounts], constant_values=filler), rows


RULES: dict[str, Callable[..., Moved]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda equation, rows, places: (
        places.squeeze(equation.params["dimensions"]),
        without(rows, equation.params["dimensions"]),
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
    **dict.fromkeys(UNCHANGED, lambda _, rows, places: (places, rows)),
}
