"""Products with matrices that no step changes. Those of one operand become one.

They stay apart if a loss could have a gradient for one and none for the other. The absent gradient
would otherwise become zeros, and be multiplied.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import PrecisionLike

from fnrnn._program import reach
from fnrnn._program.graph import Graph, Node, View
from fnrnn._program.program import Matrix, Program
from fnrnn._tracing import components
from fnrnn._tracing.equations import Equation, UnsupportedError, Value, Varies
from fnrnn._tracing.structure import refuse_across_batch
from fnrnn._tracing.tensors import Tensor, dense, gather, nodes_of, runs

# Each is a product of its own in the kernel.
_MOST_COPIES = 64


class Piece(NamedTuple):
    """Some rows of a weight.

    They are a `component` of `value`, with its `axes` in order, as `shape`, cut to `columns`, and
    then so many `copies` of that. The `use` tells which product of the step it is for.
    """

    use: Hashable
    value: Value
    component: int | None
    axes: tuple[int, ...]
    shape: tuple[int, int]
    columns: list[tuple[int, int]]
    copies: int = 1

    @property
    def rows(self) -> int:
        return self.copies * self.shape[0]


@dataclass
class MergedProduct:
    """A node, which widens as more pieces turn out to have its operand."""

    node: Node
    heads: int
    precision: PrecisionLike
    is_of_input: bool
    pieces: list[Piece]
    entries: int = 0
    is_bfloat16: bool = False

    def matrix(self) -> Matrix:
        (operand,) = self.node.args
        source = operand.node.detail if self.is_of_input else None
        is_transposed = self.heads == 1 and not self.entries and _lie_transposed(self.pieces)
        sizes = (self.node.width, operand.width, self.heads)
        return Matrix(*sizes, self.precision, source, is_transposed, self.entries, self.is_bfloat16)


def is_with_matrix(equation: Equation) -> bool:
    """Whether it multiplies what changes from step to step by what does not."""
    constant = [value for value in equation.inputs if value.varies is Varies.NEVER]
    return equation.name == "dot_general" and len(constant) == 1


def operand_index(equation: Equation) -> int:
    """Which of the two factors of such a product is the one that changes."""
    return 1 if equation.inputs[0].varies is Varies.NEVER else 0


def batch_of(equations: Sequence[Equation], with_members: bool = False) -> tuple[int, ...] | None:
    """The batch, as the products of the state have it. None if there is no such product.

    `with_members` takes in the axes before the batch along which the weights are stacked too.
    """
    batches = []
    for equation in equations:
        if is_with_matrix(equation) and equation.varies is Varies.WITH_STATE:
            side = operand_index(equation)
            _, heads, free = axes_of(equation, side)
            if free or not heads:  # Otherwise each row has a matrix of its own.
                members = [axis for axis in heads if with_members and axis < free[0]]
                batches.append(
                    tuple(equation.inputs[side].aval.shape[a] for a in (*members, *free))
                )
    # A longer one is that of several vectors in each row.
    return min(batches, key=len, default=None)


def join(pieces: Sequence[Piece], arrays: Mapping[Value, Array], dtype: np.dtype) -> Array:
    """The weight that these pieces make."""

    # Joined as they lie, so that the only transpose is the last, which a kernel can undo for free.
    axis = 1 if _lie_transposed(pieces) else 0

    def oriented(piece: Piece) -> Array:
        whole = components.component(arrays[piece.value], piece.component, dtype)
        whole = jnp.transpose(whole, piece.axes).reshape(piece.shape)
        whole = jnp.moveaxis(jnp.concatenate([whole] * piece.copies), 0, axis)
        parts = [lax.slice_in_dim(whole, *columns, axis=1 - axis) for columns in piece.columns]
        return jnp.concatenate(parts, 1 - axis)

    return jnp.moveaxis(jnp.concatenate(list(map(oriented, pieces)), axis), axis, 0)


def _lie_transposed(pieces: Sequence[Piece]) -> bool:
    return all(piece.axes[:1] > (0,) for piece in pieces)


def groups_by_gradient(
    program: Program, weights: Sequence[Sequence[Piece]]
) -> dict[Hashable, Hashable]:
    """For each piece's `use`, the results whose gradients reach it."""
    after, outputs = program.differentiable
    reaching: dict[Hashable, set[int]] = {p.use: set() for pieces in weights for p in pieces}
    for number, result in enumerate((*after, *outputs)):
        for view in reach.reached([result], after, by_gradients=True):
            start = 0
            for piece in weights[view.node.detail] if view.node.op == "product" else ():
                if start < view.stop and view.start < start + piece.rows:
                    reaching[piece.use].add(number)
                start += piece.rows
    return {use: frozenset(results) for use, results in reaching.items()}


class Products:
    """A step's products.

    Args:
        private_sequence: Gives a product the part of an input that it reads.
        groups: Uses in different groups are not merged.
    """

    def __init__(
        self,
        graph: Graph,
        private_sequence: Callable[[View], View],
        groups: Mapping[Hashable, Hashable],
        has_batch: bool,
    ) -> None:
        self._has_batch = has_batch
        self.all: list[MergedProduct] = []
        self._graph, self._private_sequence, self._groups = graph, private_sequence, groups
        self._by_operand: dict[Hashable, MergedProduct] = {}

    def add(self, equation: Equation, operand: Tensor, parts: tuple[int, int | None]) -> Tensor:
        """The result of an equation that `is_with_matrix`, for one component of each factor."""
        graph, (result,), side = self._graph, equation.outputs, operand_index(equation)
        if 0 in (operand.places.size, result.aval.size):
            raise UnsupportedError("an array with no elements")
        weight = equation.inputs[1 - side]
        summed, heads, free = axes_of(equation, side)
        refuse_across_batch(equation, operand.batch_axes, (*summed, *heads))
        # Several vectors of a row are heads, each with a copy of the weight.
        places = operand.places.transpose((*free, *heads, *summed))
        copies = math.prod(places.shape[: len(free)])
        is_shared = operand.batch_axes is None
        if is_shared or (
            copies > 1 and not (operand.batch_axes and equation.varies is Varies.WITH_STATE)
        ):
            raise UnsupportedError("a product of one matrix with several vectors of a row")
        if copies > _MOST_COPIES:
            raise UnsupportedError(f"a product of one matrix with {copies} vectors of a row")
        count = math.prod(places.shape[: len(free) + len(heads)])
        weight_summed, weight_heads, weight_free = axes_of(equation, 1 - side)
        depth, axes = places.size // count, (*weight_heads, *weight_free, *weight_summed)
        shape = (weight.aval.size // depth, depth)
        piece = Piece((equation, parts), weight, parts[1], axes, shape, [], copies)
        total, flat = graph.constant(0, piece.rows), places.ravel()
        for columns in self._by_origin(flat) if count == 1 else [np.arange(len(flat))]:
            stretches = [
                (int(columns[a]), int(columns[b - 1]) + 1) for a, b in runs(columns[:depth])
            ]
            view = gather(graph, flat[columns])
            share = self._multiply(view, piece._replace(columns=stretches), count, equation)
            total = graph.apply("add", total, share)
        # It lies as (the operand's own axes, the heads, the weight's own).
        own = [weight.aval.shape[axis] for axis in weight_free]
        found = dense(total, (*places.shape[: len(free) + len(heads)], *own), None).places
        first = len(heads) + (len(weight_free) if side == 1 else 0)
        found = np.moveaxis(found, range(len(free)), range(first, first + len(free)))
        return Tensor(found, tuple(first + free.index(axis) for axis in operand.batch_axes or ()))

    def look_up(self, equation: Equation, component: int | None, indices: View, entry: int) -> View:
        """The entries at `indices`, in the table that is an equation's first operand."""
        table = equation.inputs[0]
        shape = (table.aval.size // entry, entry)
        piece = Piece(
            (equation, component),
            table,
            component,
            tuple(range(table.aval.ndim)),
            shape,
            [(0, entry)],
        )
        view = self._graph.node("product", indices.width * entry, indices, detail=len(self.all))
        self.all.append(MergedProduct(view.node, 1, None, False, [piece], entries=shape[0]))
        return view

    def _by_origin(self, places: np.ndarray) -> list[np.ndarray]:
        """The columns that each input fills, and the rest. `[h, x] W` is two products."""
        nodes = nodes_of(places)
        inputs = [n for n in np.unique(nodes) if self._graph.nodes[n].op == "sequence"]
        origins = np.where(np.isin(nodes, inputs), nodes, -1)
        return [np.flatnonzero(origins == origin) for origin in np.unique(origins)]

    def _multiply(self, operand: View, piece: Piece, heads: int, equation: Equation) -> View:
        precision = equation.params["precision"]
        is_bfloat16 = all(value.aval.dtype == jnp.bfloat16 for value in equation.inputs)
        # Each head's outputs must stay together, so those products are not merged.
        group = len(self.all) if heads > 1 else self._groups.get(piece.use)
        is_of_input = operand.node.op == "sequence"
        # With no batch, `vmap` may yet give each row its own memory to attend to. What is no whole
        # number of gates may be that, and would make the weights that it joined each row's own too.
        may_be_memory = not self._has_batch and piece.rows % operand.width
        own_size = piece.rows if may_be_memory and not is_of_input else None
        key = (operand, precision, is_bfloat16, group, own_size)
        if key not in self._by_operand:
            operand = self._private_sequence(operand) if is_of_input else operand
            node = self._graph.node("product", 0, operand, detail=len(self.all)).node
            self.all.append(
                MergedProduct(node, heads, precision, is_of_input, [], is_bfloat16=is_bfloat16)
            )
            self._by_operand[key] = self.all[-1]
        product, width = self._by_operand[key], piece.rows
        product.pieces.append(piece)
        product.node.width += width
        return View(product.node, product.node.width - width, width)


def axes_of(equation: Equation, side: int) -> tuple[tuple[int, ...], ...]:
    """An operand's axes: those summed over, those matched with the other's, and the rest."""
    summed, matched = (tuple(pair[side]) for pair in equation.params["dimension_numbers"])
    rank = equation.inputs[side].aval.ndim
    return summed, matched, tuple(a for a in range(rank) if a not in (*summed, *matched))
