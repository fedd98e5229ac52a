"""The datasets of an HDF5 file. Nothing outside the file is ever read."""

from __future__ import annotations

import math
import mmap
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fnrnn._base.optional import require
from fnrnn._checkpoint.contents import DTYPES, Refused, Stored, as_sizes, parsing
from fnrnn._checkpoint.formats.archive import Seekable
from fnrnn._checkpoint.limits import (
    MAX_DEPTH,
    MAX_NAME_LENGTH,
    MAX_TENSORS,
    check_claim,
    check_limit,
)

if TYPE_CHECKING:
    import h5py

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Deflate, shuffle, Fletcher's checksum and LZF. Any other would make HDF5 load a plug-in.
_FILTERS = (1, 2, 3, 32000)

Place = tuple[str, ...]


class Hdf5:
    """An open file, or the shards of one.

    `tensors` has each dataset under the names of the groups that lead to it.
    """

    def __init__(self, *shards: mmap.mmap | memoryview) -> None:
        self._h5py, self._size = require("h5py", "Reading a Keras file"), sum(map(len, shards))
        self._groups: dict[Place, h5py.Group] = {}
        self._seen: set[Hashable] = set()
        self._links = 0
        self.tensors: dict[Place, Stored | Refused] = {}
        for data in shards:
            with parsing("the HDF5 file"):
                self.tensors.update(self._walk(self._h5py.File(Seekable(data), "r"), ()))

    def has_group(self, place: Place) -> bool:
        return place in self._groups

    def text(self, place: Place, attribute: str) -> str | None:
        """An attribute of a group, if both are there."""
        with parsing("the HDF5 file"):
            value = self._groups[place].attrs.get(attribute) if place in self._groups else None
            return value.decode() if isinstance(value, bytes) else value and str(value)

    def _walk(self, group: Any, place: Place) -> Iterator[tuple[Place, Stored | Refused]]:
        check_limit(len(place), MAX_DEPTH, "levels of nesting")
        self._groups.setdefault(place, group)
        self._seen.add(group.id)
        for name in group:
            self._links += 1
            check_limit(self._links, MAX_TENSORS, "tensors")
            # Keras 2 on Windows put backslashes in the names of groups.
            inner = (*place, *name.split("\\"))
            check_limit(len(".".join(inner)), MAX_NAME_LENGTH, "characters in a name")
            if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                yield inner, Refused("is a link, which fnrnn does not follow")
            elif isinstance(child := group[name], self._h5py.Dataset):
                yield inner, self._tensor(child)
            elif isinstance(child, self._h5py.Group) and child.id not in self._seen:
                yield from self._walk(child, inner)

    def _tensor(self, dataset: h5py.Dataset) -> Stored | Refused:
        # First, since even the shape of a virtual dataset may come from other files.
        storage = dataset.id.get_create_plist()
        if storage.get_external_count() or storage.get_layout() == self._h5py.h5d.VIRTUAL:
            return Refused("is stored in another file, which fnrnn does not read")
        if any(storage.get_filter(i)[0] not in _FILTERS for i in range(storage.get_nfilters())):
            return Refused("is compressed by a method other than gzip or LZF")
        dtype = dataset.dtype.newbyteorder("=")
        # HDF5 has no bfloat16, so Keras writes two opaque bytes. A `.h5` file does not name them.
        if dtype == np.dtype("V2") and dataset.attrs.get("dtype", "bfloat16") == "bfloat16":
            dtype = DTYPES["bfloat16"]
        if dtype.name not in DTYPES or dataset.shape is None:
            return Refused(f"has dtype {dtype}, which is not a type of number")
        check_claim(math.prod(dataset.chunks or ()) * dtype.itemsize, self._size)
        if dataset.size and not dataset.id.get_storage_size():
            return Refused("was never written")

        def read() -> np.ndarray:
            with parsing(f"the dataset {dataset.name!r}"):
                array = np.asarray(dataset[()])
                return array.view(dtype) if array.dtype == "V2" else array.astype(dtype, copy=False)

        return Stored(as_sizes(dataset.shape, "sizes"), dtype, read)
