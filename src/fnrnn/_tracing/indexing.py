"""Reading and writing a row's elements by index: `x[i]`, `x.at[i].set(y)`, and their kin.

JAX has several primitives for these, which all move a *window* of the operand for each index.
`Access` puts them in one form: for each element of each window, its position in the flattened
operand. Known positions only move places. The others become a `take` or a `put`, or for an
embedding a lookup.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import GatherScatterMode

from fnrnn._program.graph import Graph, Stride, View
from fnrnn._tracing.components import Components
from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.rowwise import each
from fnrnn._tracing.tensors import (
    Tensor,
    check_size,
    dense,
    gather,
    mapped,
    numbers_at,
    of_numbers,
)

READS = ("gather", "dynamic_slice")
ADDING = {"scatter-add": lax.add, "scatter-sub": lax.sub}
WRITES = ("scatter", "dynamic_update_slice", *ADDING)


class _Windows(NamedTuple):
    """What a primitive says of its windows.

    Attributes:
        grid: The shape of its indices, which has a window at each point.
        sizes: A window's, along each of the operand's axes.
        starts: For some of the operand's axes, where each window starts, with bounds.
        paired: For some others, the axis of the grid whose index is the start.
        places: Where the result, or the update, has each of the grid's axes and then each of the
            operand's. It is None for one of size 1 that it lacks.
    """

    grid: Sequence[int]
    sizes: Sequence[int]
    starts: dict[int, Components]
    paired: dict[int, int]
    places: Sequence[int | None]


class Access:
    """One equation's windows, in an operand that is seen as a table of equal entries.

    Its tensors have the axes of the grid, and then those of a window. They are all for one row.

    Args:
        operands: All the equation's.
        shape: That of one row of the operand.
        moved: That of one row of the result, or of the update.

    Attributes:
        count: That of the windows.
        entry: The size of an entry: the last axes, which every window has whole.
        index: Each entry's index. Those last axes have a size of 1.
        is_inside: Whether a window lies within the operand. None if all do, or are moved there.
    """

    def __init__(
        self,
        graph: Graph,
        equation: Equation,
        operands: Sequence[Components],
        shape: Sequence[int],
        moved: Sequence[int],
    ) -> None:
        self.graph, self.equation, self._moved = graph, equation, moved
        windows = _windows(equation, operands, shape)
        self._places, rank = windows.places, len(windows.grid)
        self.shape, self.count = (*windows.grid, *windows.sizes), math.prod(windows.grid)
        whole = len(shape)
        while whole and windows.sizes[whole - 1] == shape[whole - 1]:
            whole -= 1
        self.entry = math.prod(shape[whole:])
        self.entries = math.prod(shape[:whole])
        check_size(math.prod(self.shape))
        if self.entries >= 1 << 23:
            raise UnsupportedError(f"an index into {self.entries:,} entries")
        thin_shape = (*self.shape[: rank + whole], *[1] * (len(shape) - whole))
        coordinates = np.indices(thin_shape, sparse=True)
        strides = [math.prod(shape[axis + 1 : whole]) for axis in range(len(shape))]
        fixed = np.zeros(thin_shape, np.int64)
        for axis, stride in enumerate(strides):
            start = coordinates[windows.paired[axis]] if axis in windows.paired else 0
            fixed = fixed + stride * (start + coordinates[rank + axis])
        computed, self.is_inside = [], None
        for axis, start in windows.starts.items():
            last = shape[axis] - windows.sizes[axis]
            places = start.first.places.reshape((*windows.grid, *[1] * len(shape)))
            numbers = numbers_at(graph, places)
            low, high = start.bounds if numbers is None else (numbers.min(), numbers.max())
            if (low < 0 or high > last) and _mode(equation) is not GatherScatterMode.CLIP:
                self._require_inside(Tensor(places, ()), last)
            if numbers is not None:
                fixed = fixed + strides[axis] * np.clip(numbers, 0, last)
            elif last:
                computed.append((Tensor(places, ()), last, strides[axis], low < 0 or high > last))
        self.index = of_numbers(graph, fixed)._replace(batch_axes=())
        for start, last, stride, clamps in computed:
            settings = {"last": last if clamps else None, "stride": stride}
            (self.index,) = each(graph, _advanced, self.index, start, **settings)

    def _require_inside(self, start: Tensor, last: int) -> None:
        (inside,) = each(self.graph, _is_within, start, last=last)
        others = self.is_inside
        self.is_inside = each(self.graph, lax.min, inside, others)[0] if others else inside

    def read(self, operand: np.ndarray) -> Tensor:
        """The windows of an operand with these places."""
        numbers = numbers_at(self.graph, self.index.places)
        if numbers is not None:
            return Tensor(operand.reshape(-1, self.entry)[numbers.ravel()].reshape(self.shape), ())
        table, index = gather(self.graph, operand), self.indices()
        return self.windows(self.graph.node("take", index.width * self.entry, table, index))

    def indices(self) -> View:
        return _without_gradient(self.graph, gather(self.graph, self.index.places))

    def windows(self, entries: View) -> Tensor:
        """The windows that are these entries side by side."""
        return dense(entries, self.shape, ())

    def as_result(self, windows: Tensor, fill: Tensor | None) -> np.ndarray:
        """The places of a read's result. With no `fill`, a window outside is moved in."""
        if self.is_inside and fill:
            (windows,) = each(self.graph, _where, self.is_inside, windows, fill)
        elif self.is_inside:  # JAX's gradient drops it all the same.
            (windows,) = each(self.graph, _detached_outside, self.is_inside, windows)
        return windows.places.transpose(self._order()).reshape(self._moved)

    def write(self, operand: np.ndarray, update: np.ndarray) -> np.ndarray:
        """The places of a write's result. A window outside is dropped."""
        order = self._order()
        turned = update.reshape([self.shape[axis] for axis in order])
        windows, name = Tensor(turned.transpose(np.argsort(order)), ()), self.equation.name
        combine = ADDING.get(name)
        numbers = None if self.is_inside else numbers_at(self.graph, self.index.places)
        if numbers is not None and (not combine or np.unique(numbers).size == numbers.size):
            if combine:
                (windows,) = each(self.graph, combine, self.read(operand), windows)
            result = operand.reshape(-1, self.entry).copy()
            result[numbers.ravel()] = windows.places.reshape(-1, self.entry)
            return result.reshape(operand.shape)
        table = Tensor(operand.reshape(-1, self.entry), ())
        result = self._add(table, windows, combine) if combine else self._set(table, windows)
        return result.places.reshape(operand.shape)

    def _add(self, table: Tensor, windows: Tensor, combine: Callable[..., Array]) -> Tensor:
        graph = self.graph
        if self.is_inside:
            (windows,) = each(graph, _zero_outside, self.is_inside, windows)
        terms = graph.node("put", table.places.size, gather(graph, windows.places), self.indices())
        return each(graph, combine, table, dense(terms, table.places.shape, ()))[0]

    def _set(self, table: Tensor, windows: Tensor) -> Tensor:
        """Each entry finds the last window that is written to it, as XLA's CPU runs them."""
        graph, index, count = self.graph, self.index, self.index.places.size
        if self.is_inside:
            (index,) = each(graph, _nowhere_outside, self.is_inside, index)
        check_size(count * self.entries)
        targets = Tensor(index.places.reshape(count, 1), ())
        writers, entries = (of_numbers(graph, a) for a in np.indices((count, self.entries)))
        (claims,) = each(graph, _claim, targets, entries, writers)
        view = gather(graph, claims.places)
        last = graph.node("largest_across", self.entries, view, detail=Stride(self.entries))
        last = _without_gradient(graph, last)
        new = Tensor(windows.places.reshape(count, self.entry), ())
        if count > 1:
            taken = graph.node("take", table.places.size, gather(graph, new.places), last)
            new = dense(taken, table.places.shape, ())
        (is_written,) = each(graph, _is_claimed, dense(last, (self.entries, 1), ()))
        return mapped(graph, lambda *v: [graph.apply("select", *v)], [is_written, new, table])[0]

    def _order(self) -> list[int]:
        """Its axes in the order that the result, or the update, has them."""
        places = [-1 if place is None else place for place in self._places]
        return np.argsort(places, kind="stable").tolist()


def fill_of(equation: Equation) -> object | None:
    """What a read gives for a window outside, if it does not move the window in."""
    is_filled = _mode(equation) is GatherScatterMode.FILL_OR_DROP
    return equation.params["fill_value"] if is_filled else None


def _mode(equation: Equation) -> GatherScatterMode:
    return equation.params.get("mode", GatherScatterMode.CLIP)


def _windows(equation: Equation, operands: Sequence[Components], shape: Sequence[int]) -> _Windows:
    name, numbers = equation.name, equation.params.get("dimension_numbers")
    if name == "scatter" and equation.params["update_jaxpr"] is not None:
        raise UnsupportedError("a function that is applied at an index")
    moved = equation.outputs[0] if name in READS else equation.inputs[2 if numbers else 1]
    if numbers is None:
        starts = operands[len(operands) - len(shape) :]
        sizes = list(map(min, moved.aval.shape, shape))
        return _Windows((), sizes, dict(enumerate(starts)), {}, range(len(shape)))
    # A gather's numbers and a scatter's have the same meanings, under different names.
    window_axes, dropped, indexed, paired, paired_with = numbers
    gone = (*dropped, *paired)
    kept = dict(zip((a for a in range(len(shape)) if a not in gone), window_axes, strict=True))
    sizes = [min(moved.aval.shape[kept[a]], n) if a in kept else 1 for a, n in enumerate(shape)]
    indices = operands[1]
    starts = {
        axis: Components([Tensor(indices.first.places[..., number], ())], indices.bounds)
        for number, axis in enumerate(indexed)
    }
    places = [axis for axis in range(moved.aval.ndim) if axis not in window_axes]
    return _Windows(
        grid=indices.first.places.shape[:-1],
        sizes=sizes,
        starts=starts,
        paired=dict(zip(paired, paired_with, strict=True)),
        places=[*places, *map(kept.get, range(len(shape)))],
    )


def _without_gradient(graph: Graph, index: View) -> View:
    return graph.apply("stop_gradient", index)


def _advanced(index: Array, start: Array, last: int | None, stride: int) -> Array:
    return index + stride * (start if last is None else jnp.clip(start, 0, last))


def _is_within(start: Array, last: int) -> Array:
    return (start >= 0) & (start <= last)


def _where(flag: Array, a: Array, b: Array) -> Array:
    return jnp.where(flag != 0, a, b)


def _detached_outside(is_inside: Array, x: Array) -> Array:
    return _where(is_inside, x, lax.stop_gradient(x))


def _zero_outside(is_inside: Array, x: Array) -> Array:
    return jnp.where(is_inside != 0, x, 0)


def _nowhere_outside(is_inside: Array, index: Array) -> Array:
    return jnp.where(is_inside != 0, index, -1)


def _claim(target: Array, entry: Array, writer: Array) -> Array:
    return jnp.where(target == entry, writer, -1)


def _is_claimed(writer: Array) -> Array:
    return writer >= 0
