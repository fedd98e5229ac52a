"""`x[jnp.arange(B), i]`, as the gather or the scatter in which each row has its own index.

As JAX traces it, any row could read any other, and only the values of the first index say that none
does. Where those are known, the two axes are paired instead, as `vmap` would have paired them.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._tracing.equations import Equation, Value
from fnrnn._tracing.folding import folded

_SCATTERS = {"scatter": lax.scatter, "scatter-add": lax.scatter_add, "scatter-sub": lax.scatter_sub}


def paired(
    equation: Equation, inputs: list[Value]
) -> tuple[Callable[..., Array], list[Value]] | None:
    """An equal function and its arguments, if the equation has such an index."""
    name, params = equation.name, equation.params
    if name not in ("gather", *_SCATTERS) or (name == "scatter" and params["update_jaxpr"]):
        return None
    operand, indices, *update = inputs
    window, dropped, indexed, own, partners = numbers = params["dimension_numbers"]
    columns = indices.producer.inputs if indices.producer else []
    is_joined = indices.producer is not None and indices.producer.name == "concatenate"
    if not is_joined or [c.aval.shape for c in columns] != [(*indices.aval.shape[:-1], 1)] * len(
        indexed
    ):
        return None
    pairs: dict[int, int] = {}
    for axis, column in zip(indexed, columns, strict=True):
        partner = _counted_axis(column, operand.aval.shape[axis]) if axis in dropped else None
        if partner is not None and partner not in (*partners, *pairs.values()):
            pairs[axis] = partner
    if not 0 < len(pairs) < len(indexed):
        return None
    own, partners = zip(*sorted([*zip(own, partners, strict=True), *pairs.items()]), strict=True)
    dropped, left = (tuple(a for a in axes if a not in pairs) for axes in (dropped, indexed))
    numbers = type(numbers)(window, dropped, left, own, partners)
    settings = {key: params[key] for key in ("mode", "slice_sizes", "fill_value") if key in params}
    function = partial(_SCATTERS.get(name, lax.gather), dimension_numbers=numbers, **settings)

    def with_pairs(operand: Array, *others: Array) -> Array:
        return function(operand, jnp.concatenate(others[: len(left)], -1), *others[len(left) :])

    columns = [column for axis, column in zip(indexed, columns, strict=True) if axis in left]
    return with_pairs, [operand, *columns, *update]


def _counted_axis(column: Value, size: int) -> int | None:
    """The axis along which a known index counts from 0 up to `size`, if it does only that."""
    numbers = folded(column)
    if numbers is None:
        return None
    counts = enumerate(np.indices(numbers.shape, sparse=True)[:-1])
    return next((a for a, count in counts if count.size == size and (numbers == count).all()), None)
