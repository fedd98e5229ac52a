"""One row of an array, as the places in a graph that its elements come from.

Slices, reshapes and their kin only move those places about, in NumPy. They cost something at run
time only if an operation then needs elements that are not neighbours.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnrnn._program.graph import Graph, View
from fnrnn._tracing.equations import UnsupportedError

BatchAxes = tuple[int, ...] | None
_NODE = 1 << 32  # A place is a node's number times this, plus an element's.
_MOST_RUNS = 128  # Each is a copy in every step.


class Tensor(NamedTuple):
    """`places` has the array's shape, but with 1 for each batch axis.

    `batch_axes` says where those axes are, in the batch's order. It is None if all rows share the
    array.
    """

    places: np.ndarray
    batch_axes: BatchAxes

    def along(self, batch_axes: BatchAxes) -> "Tensor":
        """This tensor beside others, whose batch axes are `batch_axes`."""
        if self.batch_axes == batch_axes or batch_axes is None or self.places.ndim == 0:
            return self
        first = thin(self.places, batch_axes)
        if self.batch_axes is not None or (first != self.places).any():
            raise UnsupportedError("an operation between different rows of the batch")
        return Tensor(first, batch_axes)


def dense(view: View, shape: Sequence[int], batch_axes: BatchAxes) -> Tensor:
    """The array of `shape` whose rows `view` holds."""
    places = view.node.number * _NODE + np.arange(view.start, view.stop, dtype=np.int64)
    return Tensor(places.reshape(row_shape(shape, batch_axes)), batch_axes)


def row_shape(shape: Sequence[int], batch_axes: BatchAxes) -> tuple[int, ...]:
    return tuple(1 if axis in (batch_axes or ()) else size for axis, size in enumerate(shape))


def row_width(shape: Sequence[int], batch_axes: BatchAxes) -> int:
    return math.prod(row_shape(shape, batch_axes))


def together(tensors: Sequence[Tensor]) -> tuple[list[np.ndarray], BatchAxes]:
    """The places of one operation's operands, and the batch axes that they agree on."""
    batch_axes = next(
        (t.batch_axes for t in tensors if t.batch_axes is not None and t.places.ndim), None
    )
    if batch_axes is None and any(t.batch_axes is not None for t in tensors):
        batch_axes = ()
    return [tensor.along(batch_axes).places for tensor in tensors], batch_axes


def thin(places: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The first entry along each of `axes`."""
    return places[(*(slice(1 if a in axes else None) for a in range(places.ndim)), ...)]


def gather(graph: Graph, places: np.ndarray) -> View:
    """The elements at `places`, as neighbours."""
    flat = places.ravel()
    if flat.size == 0:
        raise UnsupportedError("an array with no elements")
    changes = np.flatnonzero(np.diff(flat)) + 1
    repeats = int(np.gcd.reduce(np.append(changes, flat.size)))
    if repeats > 1:
        return graph.node("repeat", flat.size, gather(graph, flat[::repeats]))
    views = []
    for start, stop in runs(flat):
        number, element = divmod(int(flat[start]), _NODE)
        count = stop - start
        if count > 1 and flat[start + 1] == flat[start]:
            views.append(graph.node("repeat", count, gather(graph, flat[start : start + 1])))
        else:
            views.append(graph.part(graph.nodes[number].whole, element, count))
    return graph.concat(views)


def runs(numbers: np.ndarray) -> list[tuple[int, int]]:
    """Cut `numbers` into stretches that each count upwards, or stay the same."""
    steps, found, start = np.diff(numbers), [], 0
    while start < len(numbers):
        rest = steps[start:]
        is_run = len(rest) and rest[0] in (0, 1)
        stop = start + 1 + (int(np.argmax(np.append(rest != rest[0], True))) if is_run else 0)
        found.append((start, stop))
        if len(found) > _MOST_RUNS:
            raise UnsupportedError("an operation on features that lie scattered")
        start = stop
    return found


def nodes_of(places: np.ndarray) -> np.ndarray:
    """The number of each place's node."""
    return places // _NODE
