"""A graph in JAX, on arrays with any leading axes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import Node, View, order


class Evaluator:
    """Computes each node when it is first asked for.

    Args:
        leaves: For each kind of leaf, its arrays. The first of them all gives the leading axes.
        known: Results that are not to be computed, such as those of the products.
        products: Else, for each matrix, the function that multiplies by it.
    """

    def __init__(
        self,
        leaves: Mapping[str, Sequence[PyTree]],
        known: Mapping[Node, Array],
        products: Sequence[Callable[[Array], Array]] = (),
    ) -> None:
        self._leaves, self._products = leaves, products
        self._model = next(iter(leaves.values()))[0]
        # A constant is a scalar here, and a repeated element has a last axis of 1.
        self._values: dict[Node, Array] = dict(known)
        self._views: dict[View, Array] = {}

    def __call__(self, view: View) -> Array:
        if view not in self._views:
            for node in order([view], lambda needed: needed.node in self._values):
                self._values[node] = self._compute(node)
            self._views[view] = self._full(view)
        return self._views[view]

    def all(self, views: Sequence[View]) -> tuple[Array, ...]:
        return tuple(map(self, views))

    def _compute(self, node: Node) -> Array:
        if node.op in OPERATIONS:
            return OPERATIONS[node.op](*map(self._thin, node.args))
        if node.op == "constant":
            return jnp.asarray(node.detail, self._model.dtype)
        if node.op == "integers":
            numbers = jnp.asarray(node.detail, self._model.dtype)
            return self._zeros() + lax.expand_dims(numbers, range(self._model.ndim - 1))
        if not node.args:
            return self._leaves[node.op][node.detail]
        if node.op == "repeat" and node.args[0].width == 1:
            return self._thin(node.args[0])
        if node.op in _SMALLEST and _is_whole(node.args[0], "neg"):
            # LLVM would fuse the negation into the operand, and round that apart from its copies.
            return -_SMALLEST[node.op](node, self._full(*node.args[0].node.args))
        if node.op == "sum" and node.width > 1 and _is_whole(node.args[0], "mul"):
            # With a reshape between them, a GPU would write the products out before it sums them.
            a, b = (_groups(node.width, self._full(factor)) for factor in node.args[0].node.args)
            return (a * b).sum(-1)
        if node.op == "product":
            return self._products[node.detail](self._full(*node.args))
        if node.op == "custom":
            return node.detail.function(*map(self._full, node.args[1:]))
        return _STRUCTURE[node.op](node, *map(self._full, node.args))

    def _thin(self, view: View) -> Array:
        value = self._values[view.node]
        if view.is_whole or value.shape[-1:] != (view.node.width,):
            return value
        return lax.slice_in_dim(value, view.start, view.stop, axis=-1)

    def _full(self, view: View) -> Array:
        value = self._thin(view)
        value = self._zeros() + value if value.ndim == 0 else value
        return jnp.broadcast_to(value, (*value.shape[:-1], view.width))

    def _zeros(self) -> Array:
        """One for each row. They are made from a real array, so as to be sharded as those are."""
        return jnp.zeros_like(self._model[..., :1])


def _is_whole(view: View, op: str) -> bool:
    return view.is_whole and view.node.op == op


def _groups(width: int, array: Array) -> Array:
    return array.reshape(*array.shape[:-1], width, array.shape[-1] // width)


def _vectors(node: Node, narrow: int, array: Array) -> Array:
    """As (groups, vectors, stride), where one vector of each group makes `narrow` elements."""
    stride = node.detail.size
    return array.reshape(*array.shape[:-1], narrow // stride, array.shape[-1] // narrow, stride)


def _tile(node: Node, array: Array) -> Array:
    vectors = _vectors(node, array.shape[-1], array)
    shape = (*vectors.shape[:-2], node.width // array.shape[-1], vectors.shape[-1])
    return lax.collapse(jnp.broadcast_to(vectors, shape), -3)


def _cumsum(node: Node, array: Array) -> Array:
    groups = _groups(node.width // node.detail, array)
    return lax.collapse(lax.cumsum(groups, array.ndim, reverse=node.op != "cumsum"), -2)


def _for_each_row(function: Callable[[Array, Array], Array], a: Array, indices: Array) -> Array:
    for _ in indices.shape[:-1]:
        function = jax.vmap(function)
    return lax.collapse(function(a, indices.astype(jnp.int32)), -2)


def _take(node: Node, table: Array, indices: Array) -> Array:
    entries = _groups(table.shape[-1] * indices.shape[-1] // node.width, table)
    return _for_each_row(partial(jnp.take, axis=0, mode="clip"), entries, indices)


def _put(node: Node, values: Array, indices: Array) -> Array:
    size = values.shape[-1] // indices.shape[-1]

    def put(entries: Array, indices: Array) -> Array:
        zeros = jnp.zeros_like(entries, shape=(node.width // size, size))
        return zeros.at[jnp.maximum(indices, 0)].add(entries, mode="clip")

    return _for_each_row(put, _groups(indices.shape[-1], values), indices)


_STRUCTURE: dict[str, Callable[..., Array]] = {
    "concat": lambda _, *parts: jnp.concatenate(parts, axis=-1),
    "sum": lambda node, array: _groups(node.width, array).sum(-1),
    "largest": lambda node, array: _groups(node.width, array).max(-1),
    "argmax": lambda node, array: _groups(node.width, array).argmax(-1).astype(array.dtype),
    "repeat": lambda node, array: jnp.repeat(array, node.width // array.shape[-1], axis=-1),
    "sum_across": lambda node, a: lax.collapse(_vectors(node, node.width, a).sum(-2), -2),
    "largest_across": lambda node, a: lax.collapse(_vectors(node, node.width, a).max(-2), -2),
    "argmax_across": lambda node, a: lax.collapse(
        _vectors(node, node.width, a).argmax(-2).astype(a.dtype), -2
    ),
    "tile": _tile,
    "cumsum": _cumsum,
    "reverse_cumsum": _cumsum,
    "take": _take,
    "put": _put,
}
_SMALLEST: dict[str, Callable[..., Array]] = {
    "largest": lambda node, array: _groups(node.width, array).min(-1),
    "largest_across": lambda node, a: lax.collapse(_vectors(node, node.width, a).min(-2), -2),
}
