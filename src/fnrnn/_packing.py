"""`PackedSequence` and the padding and packing helpers of `torch.nn.utils.rnn`.

Lengths decide shapes here, so they are NumPy arrays on the host, and each helper is one gather.
NumPy input is gathered on the host too, so a data loader compiles nothing.
"""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fnrnn._base import checks
from fnrnn._base.types import AnyArray
from fnrnn._errors import ShapeError

_ALIGNMENT = 64
# The fields after `data`, in a form that can be hashed.
_Static = tuple[tuple[int, ...] | None, ...]


class _Fields(NamedTuple):
    data: Any
    batch_sizes: np.ndarray
    sorted_indices: np.ndarray | None
    unsorted_indices: np.ndarray | None


class PackedSequence(_Fields):
    """Sequences of different lengths, stored step by step with no padding, as in PyTorch.

    It is a pytree whose only leaf is `data`, so it passes through `jit` and `grad`. The other
    fields are static: new lengths compile a new program. In a training loop, pass padded input
    and `lengths=` instead.

    Attributes:
        data: (N, ...): every row's first step, longest row first, then the second steps, and so on.
        batch_sizes: How many rows each step has.
        sorted_indices: The user's row numbers, longest row first. None if they came sorted.
        unsorted_indices: The inverse of that permutation.
    """

    __slots__ = ()

    def __new__(
        cls,
        data: object,
        batch_sizes: object = None,
        sorted_indices: object = None,
        unsorted_indices: object = None,
    ) -> Self:
        if batch_sizes is None and isinstance(data, list | tuple) and len(data) == 2:
            data, batch_sizes = data
        data, sizes = checks.array("data", data), _known_integers("batch_sizes", batch_sizes)
        if sizes.size == 0 or sizes[-1] < 1 or (np.diff(sizes) > 0).any():
            raise ShapeError(f"batch_sizes must be positive and never grow, but got {sizes}.")
        if data.shape[:1] != (sizes.sum(),):
            raise ShapeError(
                f"data must have {sizes.sum()} rows, the sum of batch_sizes, "
                f"but has shape {data.shape}."
            )
        order = _permutation("sorted_indices", sorted_indices, sizes[0])
        inverse = _permutation("unsorted_indices", unsorted_indices, sizes[0])
        if order is None:
            order = None if inverse is None else np.argsort(inverse)
        elif inverse is None:
            inverse = np.argsort(order)
        elif not np.array_equal(np.argsort(order), inverse):
            raise ValueError(
                f"unsorted_indices must be the inverse of sorted_indices {order}, "
                f"but got {inverse}."
            )
        return super().__new__(cls, data, sizes, order, inverse)


def _flatten(packed: PackedSequence) -> tuple[list[tuple[object, Array]], _Static]:
    static = tuple(None if f is None else tuple(np.asarray(f).tolist()) for f in packed[1:])
    return [(jax.tree_util.GetAttrKey("data"), packed.data)], static


def _unflatten(static: _Static, leaves: Iterable[object]) -> PackedSequence:
    # `_make` skips the checks, since JAX puts all kinds of objects in a leaf's place.
    return PackedSequence._make([*leaves, *(None if f is None else np.array(f) for f in static)])


jax.tree_util.register_pytree_with_keys(PackedSequence, _flatten, _unflatten)


def is_packed(value: object) -> TypeGuard[PackedSequence]:
    """Whether `value` is a `PackedSequence`, ours or PyTorch's."""
    return isinstance(value, tuple) and hasattr(value, "batch_sizes")


def pack_padded_sequence(
    input: ArrayLike,
    lengths: ArrayLike | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pack the first `lengths[b]` steps of each row `b`.

    Args:
        input: (T, B, ...), or (B, T, ...) with `batch_first`.
        lengths: (B,) concrete integers from 1 to T.
        batch_first: Whether the batch is the first axis of `input`.
        enforce_sorted: Whether `lengths` must never grow. If not, the rows are sorted, and equal
            lengths keep their order.

    >>> packed = fnrnn.pack_padded_sequence(jnp.array([[1, 4], [2, 0], [3, 0]]), [3, 1])
    >>> packed.data, packed.batch_sizes
    (Array([1, 4, 2, 3], dtype=int32), array([2, 1, 1]))
    """
    x, lengths = _padded_with_lengths("input", input, lengths, batch_first, shortest=1)
    if lengths.size == 0:
        raise ShapeError(f"input must have at least one row, but has shape {x.shape}.")
    order = np.argsort(-lengths, kind="stable")
    if checks.flag("enforce_sorted", enforce_sorted) and (np.diff(lengths) > 0).any():
        raise ShapeError(
            f"lengths must be sorted, longest first, but got {lengths}. "
            "Pass enforce_sorted=False to have them sorted."
        )
    steps, ranks = np.nonzero(np.arange(lengths.max())[:, None] < lengths[order][None])
    data = _gather(x, (order[ranks], steps) if batch_first else (steps, order[ranks]))
    return PackedSequence(data, np.bincount(steps), None if enforce_sorted else order)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Array, np.ndarray]:
    """Undo `pack_padded_sequence`: the padded rows and their lengths, in the user's row order.

    The result is (T, B, ...), or (B, T, ...) with `batch_first`, where T is `total_length` or the
    longest row. The lengths are a NumPy array, so they stay concrete under `jit`.

    >>> packed = fnrnn.pack_sequence([jnp.array([4]), jnp.array([1, 2])], enforce_sorted=False)
    >>> padded, lengths = fnrnn.pad_packed_sequence(packed, batch_first=True, total_length=3)
    >>> padded.tolist(), lengths
    ([[4, 0, 0], [1, 2, 0]], array([1, 2]))
    """
    if not is_packed(sequence):
        raise TypeError(f"sequence must be a PackedSequence, but got {type(sequence).__name__}.")
    data, sizes, _, ranks = PackedSequence(*sequence)
    if total_length is not None:
        steps = checks.integer("total_length", total_length, minimum=len(sizes))
        sizes = np.pad(sizes, (0, steps - len(sizes)))
    ranks = (np.arange(sizes[0]) if ranks is None else ranks)[None]
    index, real = (np.cumsum(sizes) - sizes)[:, None] + ranks, ranks < sizes[:, None]
    return _to_jax("sequence", _pad(data, index, real, batch_first, padding_value)), real.sum(
        axis=0
    )


def pad_sequence(
    sequences: Iterable[ArrayLike],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Array:
    """Stack arrays of shape (length, ...) into (T, B, ...), or (B, T, ...) with `batch_first`.

    T is the longest length. `padding_side` is `"right"` or `"left"`; the `lengths` argument of
    the recurrent functions means padding on the right.

    >>> fnrnn.pad_sequence([jnp.array([1, 2]), jnp.array([3])], True, padding_value=-1).tolist()
    [[1, 2], [3, -1]]
    """
    return _to_jax(
        "sequences", _stack_rows(_rows(sequences), batch_first, padding_value, padding_side)
    )


def unpad_sequence(
    padded_sequences: ArrayLike, lengths: ArrayLike | Sequence[int], batch_first: bool = False
) -> list[Array]:
    """Undo `pad_sequence`: the first `lengths[b]` steps of each row `b`."""
    x, lengths = _padded_with_lengths("padded_sequences", padded_sequences, lengths, batch_first, 0)
    rows = (x[b, :n] if batch_first else x[:n, b] for b, n in enumerate(lengths))
    return [_to_jax("padded_sequences", row) for row in rows]


def pack_sequence(sequences: Iterable[ArrayLike], enforce_sorted: bool = True) -> PackedSequence:
    """Pack arrays of shape (length, ...). See `pack_padded_sequence` for `enforce_sorted`."""
    rows = _rows(sequences)
    lengths = [len(row) for row in rows]
    return pack_padded_sequence(
        _stack_rows(rows, False, 0, "right"), lengths, False, enforce_sorted
    )


def unpack_sequence(packed_sequences: PackedSequence) -> list[Array]:
    """Undo `pack_sequence`: each row as an array of its own, in the user's order."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


def pack_like(padded: Array, like: PackedSequence) -> PackedSequence:
    """Pack (T, B, ...), whose rows are in the user's order, exactly as `like` is packed."""
    _, sizes, order, inverse = PackedSequence(*like)
    steps, ranks = np.nonzero(np.arange(sizes[0])[None] < sizes[:, None])
    data = _gather(padded, (steps, ranks if order is None else order[ranks]))
    return PackedSequence._make((data, sizes, order, inverse))


def _known_integers(name: str, value: object) -> np.ndarray:
    known = checks.concrete(checks.integers(name, value))
    if known is None:
        raise TypeError(
            f"{name} must be concrete, since it decides a shape, but it is traced. Under jit, "
            "give the layer padded input and lengths= instead."
        )
    if known.ndim != 1:
        raise ShapeError(f"{name} must have one axis, but has shape {known.shape}.")
    return known.astype(np.int64)


def _permutation(name: str, value: object, size: int) -> np.ndarray | None:
    indices = None if value is None else _known_integers(name, value)
    if indices is not None and not np.array_equal(np.sort(indices), np.arange(size)):
        raise ValueError(f"{name} must be a permutation of the {size} rows, but got {indices}.")
    return indices


def _padded_with_lengths(
    name: str, padded: object, lengths: object, batch_first: bool, shortest: int
) -> tuple[AnyArray, np.ndarray]:
    x, lengths = checks.array(name, padded), _known_integers("lengths", lengths)
    time_axis = 1 if checks.flag("batch_first", batch_first) else 0
    if x.ndim < 2:
        raise ShapeError(f"{name} must have a time axis and a batch axis, but has shape {x.shape}.")
    steps, batch = x.shape[time_axis], x.shape[1 - time_axis]
    if len(lengths) != batch:
        hint = f" Did you mean batch_first={not batch_first}?" if len(lengths) == steps else ""
        raise ShapeError(
            f"lengths must have {batch} entries for {name} of shape {x.shape}, "
            f"but has {len(lengths)}.{hint}"
        )
    if (outside := lengths[(lengths < shortest) | (lengths > steps)]).size:
        raise ShapeError(f"lengths must be from {shortest} to T = {steps}, but got {outside[0]}.")
    return x, lengths


def _rows(sequences: object) -> list[AnyArray]:
    if not isinstance(sequences, Iterable):
        raise TypeError(f"sequences must be a list of arrays, but got {type(sequences).__name__}.")
    rows = [checks.array(f"sequences[{b}]", row) for b, row in enumerate(sequences)]
    if not rows:
        raise ShapeError("sequences must hold at least one array, but is empty.")
    for b, row in enumerate(rows):
        if row.ndim == 0 or row.shape[1:] != rows[0].shape[1:]:
            raise ShapeError(
                f"sequences[{b}] must have a time axis and then the shape {rows[0].shape[1:]}, "
                f"but has shape {row.shape}."
            )
    return rows


def _stack_rows(
    rows: list[AnyArray], batch_first: bool, padding_value: float, padding_side: str
) -> AnyArray:
    lengths = np.array([len(row) for row in rows])[None]
    steps = np.arange(lengths.max())[:, None]
    if checks.choice("padding_side", padding_side, ("right", "left")) == "left":
        steps = steps - (lengths.max() - lengths)
    dtype = jnp.result_type(*rows)
    for b, row in enumerate(rows):
        _check_fit(f"sequences[{b}]", row, dtype)
    if all(isinstance(row, np.ndarray) for row in rows):
        data = np.concatenate(rows, dtype=dtype, casting="unsafe")
    else:
        data = jnp.concatenate(rows)
    index, real = np.cumsum(lengths, axis=1) - lengths + steps, (steps >= 0) & (steps < lengths)
    return _pad(data, index, real, batch_first, padding_value)


def _pad(
    data: AnyArray, index: np.ndarray, real: np.ndarray, batch_first: bool, padding_value: float
) -> AnyArray:
    """`data[index]` where `real` is true and the padding elsewhere. Both are (T, B)."""
    padding = _padding(padding_value, data.dtype)
    index = np.where(real, index, len(data))
    index = index.T if checks.flag("batch_first", batch_first) else index
    if isinstance(data, np.ndarray):
        return np.concatenate([data, np.full((1, *data.shape[1:]), padding)])[index]
    return _take_or_pad(data, index, padding)


def _padding(value: object, dtype: np.dtype) -> np.ndarray:
    value = checks.scalar(value)
    if not isinstance(value, numbers.Number):
        raise TypeError(f"padding_value must be a number, but got {checks.describe(value)}.")
    with np.errstate(all="ignore"):
        padding = np.asarray(value).astype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact) and padding != value:
        raise ValueError(f"padding_value must fit the data's dtype {dtype}, but got {value}.")
    return padding


@jax.jit
def _take_or_pad(data: Array, index: Array, padding: Array) -> Array:
    return jnp.concatenate([data, jnp.full((1, *data.shape[1:]), padding)])[index]


def _gather(x: AnyArray, index: tuple[np.ndarray, np.ndarray]) -> Array:
    return _to_jax("input", x[index]) if isinstance(x, np.ndarray) else _take(x, index)


_take = jax.jit(lambda x, index: x[index])


def _to_jax(name: str, array: AnyArray) -> Array:
    """A JAX array, made with no compiler and none of XLA's threads, which a forked process lacks.

    On a CPU, JAX takes over a buffer that is aligned and of the right dtype, and copies nothing.
    """
    if not isinstance(array, np.ndarray):
        return array
    dtype = np.dtype(jnp.result_type(array))
    _check_fit(name, array, dtype)
    size = array.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(array.shape)
    aligned[...] = array
    return jax.device_put(aligned)


def _check_fit(name: str, array: AnyArray, dtype: np.dtype) -> None:
    if isinstance(array, np.ndarray) and (problem := checks.narrowing_problem(array, dtype)):
        raise ValueError(f"{name} {problem}.")
