"""What every reader makes of a file: tensors that are not read yet, and what it says of layers."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from fnrnn import _layout
from fnrnn._errors import CheckpointError

# By NumPy's names, which are PyTorch's too.
DTYPES = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
}
FLOATS = tuple(DTYPES[name] for name in ("float16", "bfloat16", "float32", "float64"))


@dataclass(frozen=True)
class Stored:
    """A tensor whose shape and dtype are known. `read()` gives an array that owns its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        """Wrap an array, which may be a view of a mapped file."""
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        return cls(array.shape, dtype, lambda: np.array(array, dtype, order="C"))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Refused:
    """A tensor that cannot be read. It stops only the calls that need it."""

    reason: str
    """The rest of a sentence that begins with the tensor's name."""


Tensors = dict[str, Stored | Refused]


@dataclass(frozen=True)
class LayerInfo:
    """A recurrent layer or cell in a file. Pass its `name` to `fnrnn.load`.

    `kind` is the name of its class: "RNN", "GRU", "LSTM", "RNNCell", "GRUCell" or "LSTMCell". The
    other fields are PyTorch's constructor arguments. A cell has one layer and one direction.
    """

    name: str
    kind: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    proj_size: int = 0
    bias: bool = True


def weight_shapes(info: LayerInfo) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter, under PyTorch's names and in its order."""
    family = info.kind.removesuffix("Cell")
    return _layout.Layout(
        "rnn_tanh" if family == "RNN" else family.lower(),
        info.input_size,
        info.hidden_size,
        info.num_layers,
        bias_ih=info.bias,
        bias_hh=info.bias,
        bidirectional=info.bidirectional,
        proj_size=info.proj_size,
        single_step=family != info.kind,
    ).shapes()


@dataclass(frozen=True)
class StoredLayer:
    """A layer in a file, with its weights under PyTorch's names.

    `settings` are the constructor arguments that the file records and the shapes cannot tell. A
    layer with a `problem` cannot be loaded, and has no `info` if its sizes are unknown too.
    """

    name: str
    info: LayerInfo | None = None
    weights: Mapping[str, Stored] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class Contents:
    """An open file.

    `records` holds what the file says of the module at each prefix. `layers` is given by a format
    whose layers are not found from the names of its tensors.
    """

    tensors: Tensors
    records: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    layers: Callable[[], list[StoredLayer]] | None = None


def as_sizes(values: Any, what: str) -> tuple[int, ...]:
    """Check a shape or strides that a file claims."""
    if not (
        isinstance(values, tuple | list)
        and len(values) <= 64  # NumPy's highest rank
        and all(type(value) is int and 0 <= value < 2**63 for value in values)
    ):
        raise CheckpointError(f"the file is damaged: it gives a tensor impossible {what}.")
    return tuple(values)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Report a parser's failure on `what` as damage to the file.

    The parsers of zip, pickle, JSON, NumPy and protobuf have no common exception for bad input.
    """
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        text = "".join(char if char.isprintable() else " " for char in str(error)[:200])
        cause = text or type(error).__name__
        raise CheckpointError(f"{what} is truncated or damaged ({cause}).") from error
