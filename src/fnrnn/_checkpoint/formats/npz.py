"""NumPy's `.npz`: a zip of `.npy` arrays."""

import numpy as np
from numpy.lib import format as npy

from fnrnn._checkpoint.contents import Contents, Refused, Stored, as_sizes, parsing
from fnrnn._checkpoint.formats.archive import Archive
from fnrnn._checkpoint.limits import MAX_TENSORS, check_limit
from fnrnn._errors import CheckpointError


def read(archive: Archive) -> Contents:
    """Index the arrays from their headers."""
    check_limit(len(archive.members), MAX_TENSORS, "tensors")
    return Contents({name.removesuffix(".npy"): _index(archive, name) for name in archive.members})


def _index(archive: Archive, name: str) -> Stored | Refused:
    with parsing(repr(name)), archive.open(name) as stream:
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        start = stream.tell()
    if dtype.kind not in "biufc":
        hint = " (NumPy writes bfloat16 so; save it as float32)" if dtype == "V2" else ""
        return Refused(f"has dtype {dtype}, which is not a type of number{hint}")

    def read_array() -> np.ndarray:
        with parsing(repr(name)):
            view = np.ndarray(
                shape, dtype, archive.view(name), start, order="F" if fortran else "C"
            )
        return Stored.of(view).read()

    stored = Stored(as_sizes(shape, "sizes"), dtype.newbyteorder("="), read_array)
    if start + stored.nbytes != archive.size(name):
        raise CheckpointError(
            f"{name!r} is truncated or damaged: shape {shape} takes {stored.nbytes:,} bytes, "
            f"but there are {archive.size(name) - start:,}."
        )
    return stored
