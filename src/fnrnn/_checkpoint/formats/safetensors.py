"""Safetensors: the size of a JSON header, the header, then every tensor's bytes.

fnrnn's own format is such a file with PyTorch's keys and two entries in its metadata.

The `safetensors` package writes it, but does not read it here. Its lazy reader takes only a path,
and fails on the float8 types under NumPy. Its other reader copies every tensor of a file, where
`load` promises to read only one layer's.
"""

import json
import math
import mmap
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import safetensors.numpy

from fnrnn._checkpoint.contents import DTYPES, Contents, Refused, Stored, Tensors, as_sizes, parsing
from fnrnn._checkpoint.formats.archive import section
from fnrnn._checkpoint.formats.metadata import decode
from fnrnn._checkpoint.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from fnrnn._errors import CheckpointError

_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def matches(head: bytes) -> bool:
    """Whether a file starts with a 64-bit size below 4 GiB and then a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def read(data: mmap.mmap) -> Contents:
    """Index the tensors from the header."""
    size = int.from_bytes(data[:8], "little")
    check_limit(size, MAX_HEADER_BYTES, "bytes of header")
    with parsing("the safetensors header"):
        header = json.loads(bytes(section(data, 8, size, "the header")))
        metadata = dict(header.pop("__metadata__", None) or {})
        records = decode(metadata)
        check_limit(len(header), MAX_TENSORS, "tensors")
        tensors: Tensors = {}
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = as_sizes(entry["data_offsets"], "offsets")
            if start != end:
                raise CheckpointError(f"the file is damaged: {name!r} overlaps or leaves a gap.")
            end = stop
            view = section(data, 8 + size + start, stop - start, repr(name))
            tensors[name] = _tensor(name, entry, view)
    return Contents(tensors, records).with_ties(metadata)


def write(file: IO[bytes], weights: Mapping[str, np.ndarray], strings: Mapping[str, str]) -> None:
    """Write a state dict of contiguous arrays, with `strings` in its metadata."""
    for name, array in weights.items():
        if array.dtype.name not in _DTYPE_NAMES.values():
            raise ValueError(f"Safetensors has no {array.dtype}, which is the dtype of {name}.")
    file.write(safetensors.numpy.save(dict(weights), {"format": "pt", **strings}))


def _tensor(name: str, entry: Mapping[str, Any], view: memoryview) -> Stored | Refused:
    if entry["dtype"] not in _DTYPE_NAMES:
        return Refused(f"has the unsupported dtype {entry['dtype']!r}")
    shape, dtype = as_sizes(entry["shape"], "sizes"), DTYPES[_DTYPE_NAMES[entry["dtype"]]]
    if math.prod(shape) * dtype.itemsize != len(view):
        raise CheckpointError(
            f"the file is damaged: {name!r} has shape {shape} and dtype {dtype}, "
            f"but {len(view):,} bytes."
        )
    return Stored.of(np.ndarray(shape, dtype, view))
