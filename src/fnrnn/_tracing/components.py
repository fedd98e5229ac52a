"""A program holds only floats, so a number of another kind is one or more of those.

| Kind | Its components |
|---|---|
| A real float or a boolean | Itself |
| A complex number | Its real and its imaginary part |
| An integer | Its digits in base 2^16, from the lowest. Only the highest has a sign |

A float32 holds only 24 bits of an integer, and the digits keep the rest.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._program.graph import Graph
from fnrnn._tracing import halves
from fnrnn._tracing.tensors import Tensor

DIGIT_BITS = 16
Bounds = tuple[int, int]


class Components(NamedTuple):
    """One row of an array of any dtype.

    Attributes:
        tensors: Its components. Those of an integer follow the float that is nearest to it, which
            is all that most operations need.
        bounds: For an integer, the least and the greatest that it can be.
    """

    tensors: Sequence[Tensor]
    bounds: Bounds = (0, 0)

    @property
    def first(self) -> Tensor:
        """A real number itself, or the float that is nearest to an integer."""
        return self.tensors[0]


def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def can_hold(graph: Graph, dtype: np.dtype) -> bool:
    """Whether a graph can compute with numbers of this dtype. It cannot with keys."""
    if is_complex(dtype):
        return jnp.finfo(dtype).dtype == graph.dtype
    return (is_integer(dtype) and jnp.iinfo(dtype).bits >= 8) or halves.is_real(graph, dtype)


def count(dtype: np.dtype) -> int:
    """How many components a number has."""
    if is_integer(dtype):
        return -(-jnp.iinfo(dtype).bits // DIGIT_BITS)
    return 2 if is_complex(dtype) else 1


def indices(dtype: np.dtype) -> list[int | None]:
    """What `component` takes to give each of the `tensors` of a `Components`."""
    if is_integer(dtype):
        return [None, *range(count(dtype))]
    return [0, 1] if is_complex(dtype) else [None]


def range_of(dtype: np.dtype) -> Bounds:
    return (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)) if is_integer(dtype) else (0, 0)


def union(bounds: Sequence[Bounds]) -> Bounds:
    return min(low for low, _ in bounds), max(high for _, high in bounds)


def component(array: Array, index: int | None, dtype: np.dtype) -> Array:
    """One component of an array, or with None the array itself, as floats of `dtype`."""
    array = jnp.asarray(array)
    if index is not None and is_complex(array.dtype):
        array = array.imag if index else array.real
    elif index is not None and is_integer(array.dtype):
        array = array >> (DIGIT_BITS * index)
        array = array & (2**DIGIT_BITS - 1) if index + 1 < count(array.dtype) else array
    return array.astype(dtype)


def joined(parts: Sequence[Array], dtype: np.dtype) -> Array:
    """The array of `dtype` that has these components."""
    if is_complex(dtype):
        return lax.complex(*parts)
    first, *others = (part.astype(dtype) for part in parts)
    shifted = (digit << (DIGIT_BITS * index) for index, digit in enumerate(others, start=1))
    return functools.reduce(jnp.bitwise_or, shifted, first)
