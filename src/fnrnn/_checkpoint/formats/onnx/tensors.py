"""Parses an ONNX model while leaving the values of its tensors on disk.

`onnx.load` would read the whole file. So the protobuf is first copied without its large tensor
values, each replaced by a note of where it lies, much as ONNX refers to external data.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np

from fnrnn._base.optional import require
from fnrnn._checkpoint.contents import DTYPES, as_sizes, parsing
from fnrnn._checkpoint.formats.archive import map_file, section
from fnrnn._checkpoint.limits import MAX_DEPTH, check_limit
from fnrnn._errors import CheckpointError

if TYPE_CHECKING:
    from onnx import TensorProto

# From onnx.proto: for each message, the numbers of the fields through which a tensor is reached.
_WAY_TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_VALUE_FIELDS = (4, 9, 10)  # float_data, raw_data and double_data: all little-endian bytes
_EXTERNAL_DATA_FIELD, _GRAPH_FIELD = 13, 7
# Core ML starts with the same two fields, and keeps its network in one from this number on.
_CORE_ML_FIELDS = 200
_IN_PLACE = b"fnrnn.span"
_LEFT_ON_DISK_FROM = 1024  # bytes


class NotConstant(Exception):
    """A value cannot be had from the file. The message completes "it depends on"."""


class OnnxFile:
    """A parsed model, and the files that hold its tensors."""

    def __init__(self, data: mmap.mmap, folder: Path | None) -> None:
        with parsing("the ONNX model"):
            numbers = {number for number, *_ in _fields(data, 0, len(data))}
        if _GRAPH_FIELD not in numbers and max(numbers) >= _CORE_ML_FIELDS:
            raise CheckpointError(
                "this is a Core ML model, which fnrnn does not read. Load the file that it was "
                "converted from."
            )
        self.onnx = require("onnx", "Reading an ONNX file")
        self._data = data
        self._folder = folder
        self._external: dict[Path, mmap.mmap] = {}
        with parsing("the ONNX model"):
            self.model = self.onnx.ModelProto.FromString(_strip(data, 0, len(data), "model", 0))
        # The operator sets come after the graph, so a file cut between fields lacks them.
        if not self.model.HasField("graph") or not self.model.opset_import:
            raise CheckpointError("the ONNX model is truncated: it lacks its graph or its opset.")

    @property
    def size(self) -> int:
        """The bytes in the model's file and in the external files met so far."""
        return len(self._data) + sum(map(len, self._external.values()))

    def dtype(self, data_type: int) -> np.dtype:
        """NumPy's dtype for one of ONNX's."""
        dtype = np.dtype(self.onnx.helper.tensor_dtype_to_np_dtype(data_type))
        if dtype.name not in DTYPES:
            name = self.onnx.TensorProto.DataType.Name(data_type)
            raise NotConstant(f"the unsupported type {name}")
        return dtype

    def view(self, tensor: TensorProto) -> np.ndarray:
        """A TensorProto as an array, which is a view of the file if it is large."""
        dtype, shape = self.dtype(tensor.data_type), as_sizes(list(tensor.dims), "sizes")
        size = math.prod(shape) * dtype.itemsize
        notes = {entry.key: entry.value for entry in tensor.external_data}
        if span := notes.get(_IN_PLACE.decode()):
            data, (start, length) = self._data, map(int, span.split())
        elif tensor.data_location == tensor.EXTERNAL:
            data = self._open_external(notes["location"])
            start, length = int(notes.get("offset", 0)), int(notes.get("length", size))
        else:
            return self.onnx.numpy_helper.to_array(tensor)
        if length != size:
            raise CheckpointError(
                f"the file is damaged: {tensor.name!r} has shape {shape} and dtype {dtype}, "
                f"but {length:,} bytes."
            )
        return np.ndarray(shape, dtype, section(data, start, length, repr(tensor.name)))

    def _open_external(self, location: str) -> mmap.mmap:
        if PurePath(location).anchor or ".." in PurePath(location).parts:
            raise CheckpointError(f"the external data {location!r} is outside the model's folder.")
        if self._folder is None:
            raise NotConstant(f"the external file {location!r}, which needs the model's path")
        path = self._folder / location
        if path not in self._external:
            try:
                self._external[path] = map_file(path)
            except (OSError, CheckpointError):
                raise NotConstant(f"the external file {location!r}, which cannot be read") from None
        return self._external[path]


def _strip(data: mmap.mmap, start: int, stop: int, message: str, depth: int) -> bytes:
    check_limit(depth, MAX_DEPTH, "levels of nesting")
    kept = bytearray()
    for number, begin, payload, end in _fields(data, start, stop):
        large = end - payload >= _LEFT_ON_DISK_FROM
        if large and message == "tensor" and number in _VALUE_FIELDS:
            note = _field(1, _IN_PLACE) + _field(2, b"%d %d" % (payload, end - payload))
            kept += _field(_EXTERNAL_DATA_FIELD, note)
        elif large and (inner := _WAY_TO_TENSORS[message].get(number)):
            kept += _field(number, _strip(data, payload, end, inner, depth + 1))
        else:
            kept += data[begin:end]
    return bytes(kept)


def _fields(data: mmap.mmap, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it begins, its payload begins, and it ends."""
    while position < stop:
        tag, payload = _read_varint(data, position)
        number, wire_type = divmod(tag, 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise ValueError(f"byte {position} does not start a protobuf field")
        if wire_type == 0:
            end = _read_varint(data, payload)[1]
        elif wire_type == 2:
            length, payload = _read_varint(data, payload)
            end = payload + length
        else:
            end = payload + (8 if wire_type == 1 else 4)
        if end > stop:
            raise ValueError(f"a field ends at byte {end:,} of {stop:,}")
        yield number, position, payload, end
        position = end


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = data[position + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError(f"the number at byte {position} is too long")


def _field(number: int, payload: bytes) -> bytes:
    header = bytearray()
    for value in (number * 8 + 2, len(payload)):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header) + payload
