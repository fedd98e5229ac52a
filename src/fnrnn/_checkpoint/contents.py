"""What every reader makes of a file: tensors that are not read yet, and what it says of layers."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fnrnn import _layout
from fnrnn._errors import CheckpointError
from fnrnn._nnx.variant import Equations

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
    """A tensor whose shape and dtype are known. `read()` gives an array that owns its values.

    Tied tensors have one `origin`. None is a tensor that is not known to be tied.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    origin: Hashable = None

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
    origin: None = None


Tensors = dict[str, Stored | Refused]
# What a file says of one module: constructor arguments by name, as plain JSON values.
Record = Mapping[str, Any]


@dataclass(frozen=True)
class LayerInfo:
    """A recurrent layer or cell in a file. Pass its `name` to `fnrnn.load`.

    `kind` is the name of its class: "RNN", "GRU", "LSTM", "RNNCell", "GRUCell" or "LSTMCell". The
    other fields are PyTorch's constructor arguments: `input_size`, `hidden_size`, `num_layers`,
    `bidirectional`, `proj_size` and `bias`. A cell has one layer and one direction.
    """

    name: str
    kind: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    proj_size: int = 0
    bias: bool = True


def direction_count(bidirectional: object) -> int:
    """PyTorch takes any truth value for `bidirectional`."""
    return 2 if bidirectional else 1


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


class Keywords(NamedTuple):
    """The settings of a Keras layer that the caller may give, under Keras's names.

    Attributes:
        assumed: Keras's defaults, if the file has no configuration. The caller must confirm them.
        apply: Reads the layer again, with some of them.
    """

    taken: tuple[str, ...]
    assumed: Record
    apply: Callable[[Record], "StoredLayer"]


class Order(NamedTuple):
    """The arguments of `Recurrent` that say how a layer runs through time."""

    reverse: bool = False
    merge: str | None = "concat"
    keep_order: bool = True


@dataclass(frozen=True)
class StoredLayer:
    """A layer in a file.

    Attributes:
        info: None if its sizes are unknown.
        weights: Under PyTorch's names. They include its default state, if it has one.
        settings: The constructor arguments that the file records and the shapes cannot tell.
        problem: Why it cannot be loaded.
        surplus: What it computes besides, so that only `strict=False` loads it.
        equations: For each direction, if PyTorch cannot express it. It then has an `order` too.
        notes: Warnings for whoever loads it, each of which follows the layer's name.
    """

    name: str
    info: LayerInfo | None = None
    weights: Mapping[str, Stored] = field(default_factory=dict)
    settings: Record = field(default_factory=dict)
    problem: str | None = None
    surplus: str | None = None
    equations: tuple[Equations, ...] = ()
    order: Order = field(default_factory=Order)
    keywords: Keywords | None = None
    notes: tuple[str, ...] = ()


class Unreadable(Exception):
    """The message is a layer's `problem`."""


@dataclass(frozen=True)
class Contents:
    """An open file.

    Attributes:
        records: What the file says of the module at each prefix.
        layers: Given by a format whose layers are not found from the names of its tensors.
        stack: Gives all of those as one, if they are the layers of one module.
        aliases: Further names of tied tensors, which the file stores once.
        elsewhere: The tensors of the other shards, each with the reason that it is not here.
        remarks: Sentences on what may be recurrent layers, and cannot be read.
        if_empty: One more, which counts only if no layer is found.
        problem: Why no layer of it can be loaded, though its tensors can be read.
        constants: The tensors that belong to a graph's code, and to no module.
    """

    tensors: Tensors
    records: Mapping[str, Record] = field(default_factory=dict)
    layers: Callable[[], list[StoredLayer]] | None = None
    stack: Callable[[], StoredLayer | None] = lambda: None
    aliases: Tensors = field(default_factory=dict)
    elsewhere: Mapping[str, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    if_empty: str | None = None
    problem: str | None = None
    constants: Collection[str] = ()

    def with_ties(self, metadata: Record) -> "Contents":
        """Safetensors' `save_model` notes each name that it drops, with the name that it keeps."""
        tensors, aliases = dict(self.tensors), dict(self.aliases)
        for dropped, kept in metadata.items():
            tensor = tensors.get(kept) if isinstance(kept, str) else None
            if isinstance(tensor, Stored) and dropped not in tensors:
                aliases[dropped] = tensors[kept] = replace(tensor, origin=kept)
        return replace(self, tensors=tensors, aliases=aliases)


def unique(name: str | bytes, taken: Collection[str]) -> str:
    """`name`, with a number if it is taken. Protobuf gives bytes for text that is not UTF-8."""
    name = name if isinstance(name, str) else name.decode(errors="replace")
    while name in taken:
        name += f"#{len(taken)}"
    return name


def as_sizes(values: object, what: str) -> tuple[int, ...]:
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
