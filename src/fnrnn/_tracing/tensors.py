"""One row of an array, as the places in a graph that its elements come from.

Slices, reshapes and their kin only move those places about, in NumPy. They cost something at run
time only if an operation then needs elements that are not neighbours.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnrnn._program.graph import Graph, Stride, View
from fnrnn._tracing.equations import UnsupportedError

BatchAxes = tuple[int, ...] | None
_NODE = 1 << 32  # A place is a node's number times this, plus an element's.
# Each stretch of neighbours is a copy in every step. Past so many, one instruction takes them all.
_MOST_COPIES, _LEAST_TILES = 32, 5
_MOST_ELEMENTS = 1 << 19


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


def mapped(
    graph: Graph, function: Callable[..., Sequence[View]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """An elementwise function of views, applied to tensors that broadcast against each other."""
    places, batch_axes = together(tensors)
    places = np.broadcast_arrays(*places)
    shape = places[0].shape
    alike = [axis for axis in range(len(shape)) if not any(p.strides[axis] for p in places)]
    places = [thin(p, alike) for p in places]
    axes = memory_order(places)
    views = function(*(gather(graph, p.transpose(axes)) for p in places))
    turned = (dense(view, places[0].transpose(axes).shape, None).places for view in views)
    return [
        Tensor(np.broadcast_to(p.transpose(np.argsort(axes)), shape), batch_axes) for p in turned
    ]


def memory_order(operands: Sequence[np.ndarray]) -> list[int]:
    """An order of the axes in which the first operand that is a transposed array lies unbroken."""
    unchanged = list(range(operands[0].ndim))
    for places in operands:
        corner = places[(*[slice(2)] * places.ndim, ...)]
        steps = [abs(np.diff(corner, axis=axis)).min(initial=_NODE) for axis in unchanged]
        for axes in unchanged, sorted(unchanged, key=lambda axis: -steps[axis]):
            if (np.diff(places.transpose(axes).ravel()) == 1).all():
                return axes
    return unchanged


def gather(graph: Graph, places: np.ndarray) -> View:
    """The elements at `places`, as neighbours."""
    flat = places.ravel()
    if flat.size == 0:
        raise UnsupportedError("an array with no elements")
    if tiled := _tiled(graph, places):
        return tiled
    changes = np.flatnonzero(np.diff(flat)) + 1
    repeats = int(np.gcd.reduce(np.append(changes, flat.size)))
    if repeats > 1:
        return graph.node("repeat", flat.size, gather(graph, flat[::repeats]))
    stretches = list(itertools.islice(runs(flat), _MOST_COPIES + 1))
    if len(stretches) > _MOST_COPIES:
        return _taken(graph, flat)
    views = []
    for start, stop in stretches:
        number, element = divmod(int(flat[start]), _NODE)
        count = stop - start
        if count > 1 and flat[start + 1] == flat[start]:
            views.append(graph.node("repeat", count, gather(graph, flat[start : start + 1])))
        else:
            views.append(graph.part(graph.nodes[number].whole, element, count))
    return graph.concat(views)


def _tiled(graph: Graph, places: np.ndarray) -> View | None:
    """`places`, if they are many copies of some vectors."""
    places = places.squeeze()
    is_copied = [(places == thin(places, [axis])).all() for axis in range(places.ndim)]
    if True not in is_copied or False not in is_copied[(first := is_copied.index(True)) :]:
        return None
    stop = is_copied.index(False, first)
    if math.prod(places.shape[:stop]) < _LEAST_TILES:
        return None
    vectors = gather(graph, thin(places, range(first, stop)))
    return graph.node("tile", places.size, vectors, detail=Stride(math.prod(places.shape[stop:])))


def _taken(graph: Graph, flat: np.ndarray) -> View:
    """Places that lie scattered, by their indices in the stretch of each node that holds them."""
    parts, indices, numbers = [], np.empty_like(flat), nodes_of(flat)
    for number in np.unique(numbers):
        elements = flat[numbers == number] % _NODE
        start, stop = int(elements.min()), int(elements.max()) + 1
        indices[numbers == number] = elements - start + sum(part.width for part in parts)
        parts.append(graph.part(graph.nodes[number].whole, start, stop - start))
    table = graph.concat(parts)
    check_size(max(table.width, flat.size))
    # The largest entries in which the stretches that count upwards begin and end.
    firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    size = math.gcd(table.width, len(indices), *firsts.tolist(), *indices[firsts].tolist())
    return graph.node("take", flat.size, table, graph.integers(indices[::size] // size))


def check_size(elements: int) -> None:
    """Refuse an array that an operation makes or indexes, if it is far too wide for one row."""
    if elements > _MOST_ELEMENTS:
        raise UnsupportedError(f"an operation on {elements:,} elements in each row")


def runs(numbers: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cut `numbers` into stretches that each count upwards, or stay the same."""
    steps, start = np.diff(numbers), 0
    while start < len(numbers):
        rest = steps[start:]
        is_run = len(rest) and rest[0] in (0, 1)
        stop = start + 1 + (int(np.argmax(np.append(rest != rest[0], True))) if is_run else 0)
        yield start, stop
        start = stop


def of_numbers(graph: Graph, numbers: np.ndarray) -> Tensor:
    """Known integers, which all rows share."""
    alike = [axis for axis in range(numbers.ndim) if (numbers == thin(numbers, [axis])).all()]
    distinct = thin(numbers, alike)
    check_size(distinct.size)
    places = dense(graph.integers(distinct.ravel()), distinct.shape, None).places
    return Tensor(np.broadcast_to(places, numbers.shape), None)


def numbers_at(graph: Graph, places: np.ndarray) -> np.ndarray | None:
    """The integers at these places, if they are all known."""
    numbers, nodes = np.zeros(places.shape, np.int64), nodes_of(places)
    for node in (graph.nodes[number] for number in np.unique(nodes)):
        if node.op not in ("constant", "integers"):
            return None
        values = np.clip(np.broadcast_to(node.detail, node.width), -_NODE, _NODE)
        numbers[nodes == node.number] = values[places[nodes == node.number] % _NODE]
    return numbers


def nodes_of(places: np.ndarray) -> np.ndarray:
    """The number of each place's node."""
    return places // _NODE
