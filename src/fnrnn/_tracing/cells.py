"""The four built-in cells as programs, with their hand-derived backward passes."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Cell, Clip, state_dtype
from fnrnn._layout import Layout
from fnrnn._program.graph import Graph, View
from fnrnn._program.program import Matrix, Program
from fnrnn._tracing.rowwise import inline


class BuiltIn(NamedTuple):
    """One layer of a built-in cell. `dtype` is that of its states, also if it `is_bfloat16`."""

    cell: Cell
    input_size: int
    states: tuple[int, ...]
    is_projected: bool
    clip: Clip
    precision: PrecisionLike
    dtype: np.dtype
    is_bfloat16: bool

    @property
    def program(self) -> Program:
        """Its matrices are `weight_ih`, `weight_hh` and perhaps `weight_hr`."""
        return _program(self)


def for_layer(
    layout: Layout, index: int, dtype: DTypeLike, clip: Clip = None, precision: PrecisionLike = None
) -> BuiltIn:
    return BuiltIn(
        cell=layout.cell,
        input_size=layout.layer_shapes(index)["weight_ih"][1],
        states=layout.state_sizes,
        is_projected=layout.proj_size > 0,
        clip=clip,
        precision=precision,
        dtype=state_dtype(dtype),
        is_bfloat16=np.dtype(dtype) == jnp.bfloat16,
    )


@functools.lru_cache(maxsize=256)
def _program(layer: BuiltIn) -> Program:
    cell, input_size, states, is_projected, clip, precision, dtype, is_bfloat16 = layer
    graph, gates, hidden = Graph(dtype), len(cell.gates), states[-1]
    step, derivative = (functools.partial(f, clip=clip) for f in (cell.step, cell.derivative))
    matrix = functools.partial(Matrix, precision=precision, is_bfloat16=is_bfloat16)
    matrices = [matrix(gates * hidden, input_size, source=0), matrix(gates * hidden, states[0])]
    if is_projected:
        matrices.append(matrix(states[0], hidden))

    def product(index: int, operand: View) -> View:
        return graph.node("product", matrices[index].outputs, operand, detail=index)

    def transposed(index: int, gradient: View) -> View:
        return graph.node("transposed", matrices[index].inputs, gradient, detail=index)

    x = graph.leaf("sequence", 0, input_size)
    h, *rest = (graph.leaf("state", index, width) for index, width in enumerate(states))
    # A cell that can be projected reads `h` only through its product.
    before = (graph.constant(0, hidden) if is_projected else h, *rest)
    a, u = (graph.split(product(*pair), gates) for pair in enumerate((x, h)))
    values = inline(graph, step, a, u, before)
    new = tuple(values[name] for name in cell.states)
    after = (product(2, new[0]), *new[1:]) if is_projected else new

    def derive(d_after: PyTree, _: object) -> Sequence[Sequence[View]]:
        d_new = (transposed(2, d_after[0]), *d_after[1:]) if is_projected else d_after
        das, dus, (direct, *d_rest) = inline(graph, derivative, values, before, d_new)
        da, du = graph.concat(das), graph.concat(dus)
        dh = transposed(1, du) if is_projected else graph.apply("add", direct, transposed(1, du))
        count = len(matrices)
        d_sequences = [graph.constant(0, input_size)]
        return (dh, *d_rest), d_sequences, (), (da, du, d_after[0])[:count], (x, h, new[0])[:count]

    return Program(cell.name, graph, ([input_size], []), matrices, (after, after[:1]), derive)
