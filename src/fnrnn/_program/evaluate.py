"""A graph in JAX, on arrays with any leading axes."""

from collections.abc import Callable, Mapping, Sequence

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
        if not node.args:
            return self._leaves[node.op][node.detail]
        if node.op == "repeat" and node.args[0].width == 1:
            return self._thin(node.args[0])
        if node.op == "largest" and node.args[0].is_whole and node.args[0].node.op == "neg":
            # LLVM would fuse the negation into the operand, and round that apart from its copies.
            return -_groups(node.width, self._full(*node.args[0].node.args)).min(-1)
        if node.op == "product":
            return self._products[node.detail](self._full(*node.args))
        if node.op == "custom":
            return node.detail.function(*map(self._full, node.args[1:]))
        return _STRUCTURE[node.op](node.width, *map(self._full, node.args))

    def _thin(self, view: View) -> Array:
        value = self._values[view.node]
        if view.is_whole or value.shape[-1:] != (view.node.width,):
            return value
        return lax.slice_in_dim(value, view.start, view.stop, axis=-1)

    def _full(self, view: View) -> Array:
        value = self._thin(view)
        if value.ndim == 0:  # Made from a real array, so that it is sharded as those are.
            value = jnp.zeros_like(self._model[..., :1]) + value
        return jnp.broadcast_to(value, (*value.shape[:-1], view.width))


def _groups(width: int, array: Array) -> Array:
    return array.reshape(*array.shape[:-1], width, array.shape[-1] // width)


_STRUCTURE: dict[str, Callable[..., Array]] = {
    "concat": lambda _, *parts: jnp.concatenate(parts, axis=-1),
    "sum": lambda width, array: _groups(width, array).sum(-1),
    "largest": lambda width, array: _groups(width, array).max(-1),
    "repeat": lambda width, array: jnp.repeat(array, width // array.shape[-1], axis=-1),
}
