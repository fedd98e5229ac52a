"""The products of a program's matrices. Half types stay half in them, and sum in float32."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends.xla.schedule import Schedule
from fnrnn._cells.cell import state_dtype
from fnrnn._engine.problem import Linear
from fnrnn._engine.sharding import explicit_sharding
from fnrnn._program.program import Matrix


def product(
    matrix: Matrix, linear: Linear, schedule: Schedule | None = None, transposed: bool = False
) -> Callable[[Array], Array]:
    """`x ↦ x weightᵀ + bias`, or `transposed`, `dy ↦ dy weight`.

    With a `schedule` it is for the loop, and takes what `schedule.operand` gives. Make it outside.
    """
    weight, bias = linear
    wide, precision = state_dtype(weight.dtype), matrix.precision
    if matrix.entries:
        return partial(_look_up, matrix, weight)
    if matrix.heads > 1:
        blocks = weight.reshape(matrix.heads, -1, weight.shape[-1])
        subscripts = "...ho,hoi->...hi" if transposed else "...hi,hoi->...ho"
        width = matrix.outputs if transposed else matrix.inputs
        return lambda x: lax.collapse(
            jnp.einsum(subscripts, _by_head(matrix, x[..., :width]), blocks, precision=precision),
            -2,
        )
    axis, bias = (0, None) if transposed else (1, bias)
    weight, axis = schedule.weight(weight, axis) if schedule else (weight, axis)

    def multiply(x: Array) -> Array:
        contract = (((x.ndim - 1,), (axis,)), ((), ()))
        y = lax.dot_general(x.astype(weight.dtype), weight, contract, precision, wide)
        return y if bias is None else y + lax.expand_dims(bias.astype(wide), range(y.ndim - 1))

    return multiply


def gradient(matrix: Matrix, linear: Linear, dy: Array, x: Array) -> Linear:
    """The gradients of the weight and the bias, summed over time and the batch."""
    weight, bias = linear
    if matrix.entries:
        _, pull_back = jax.vjp(lambda table: _look_up(matrix, table, x), weight)
        return Linear(*pull_back(dy))
    axes, wide = tuple(range(x.ndim - 1)), state_dtype(weight.dtype)
    d_bias = None if bias is None else dy.sum(axes, wide).astype(bias.dtype)
    heads: tuple[int, ...] = ()
    if matrix.heads > 1:
        heads, dy, x = (x.ndim - 1,), _by_head(matrix, dy), _by_head(matrix, x)
    d_weight = lax.dot_general(
        dy.astype(weight.dtype),
        x.astype(weight.dtype),
        ((axes, axes), (heads, heads)),
        matrix.precision,
        wide,
        out_sharding=explicit_sharding(weight),
    )
    return Linear(d_weight.reshape(weight.shape).astype(weight.dtype), d_bias)


def _look_up(matrix: Matrix, table: Array, indices: Array) -> Array:
    indices = jnp.maximum(indices[..., : matrix.inputs].astype(jnp.int32), 0)
    sharding = explicit_sharding(indices[..., None])
    return lax.collapse(table.at[indices].get(mode="clip", out_sharding=sharding), -2)


def _by_head(matrix: Matrix, x: Array) -> Array:
    return x.reshape(*x.shape[:-1], matrix.heads, x.shape[-1] // matrix.heads)
