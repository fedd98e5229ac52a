"""Pickles: plain, and in the two containers that `torch.save` writes.

A TorchScript archive is the zip container with code.
"""

import io
import mmap

import numpy as np

from fnrnn._checkpoint.contents import Contents, as_sizes, parsing
from fnrnn._checkpoint.formats.archive import Archive, section
from fnrnn._checkpoint.formats.torch.inert_pickle import Pickle, Pickled, unpickle
from fnrnn._checkpoint.formats.torch.objects import flatten
from fnrnn._checkpoint.formats.torch.script import ScriptClasses
from fnrnn._checkpoint.formats.torch.tensors import Storage, TensorBuilder, storage_dtype
from fnrnn._checkpoint.limits import MAX_TENSORS, check_limit
from fnrnn._errors import CheckpointError

_MAGIC = 0x1950A86A20F9469CFC6C


def is_legacy(head: bytes) -> bool:
    """Whether a file starts with PyTorch's magic number, pickled in binary or as text."""
    return _MAGIC.to_bytes(10, "little") in head[:24] or head.startswith(b"L%dL" % _MAGIC)


def is_pickle(head: bytes) -> bool:
    """Whether a file starts by naming a binary protocol."""
    return head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def read_pickle(data: mmap.mmap) -> Contents:
    """Index a pickle that holds its arrays itself."""

    def storage(_: tuple[Pickled, ...]) -> Storage:
        raise CheckpointError("this is only the pickle from a torch.save file, without its data.")

    return flatten(unpickle(data), TensorBuilder(storage, big_endian=False), None)


def find_root(archive: Archive) -> str | None:
    """The folder that holds `data.pkl`, if the zip comes from PyTorch."""
    for name in archive.members:
        if name.count("/") <= 1 and f"/{name}".endswith("/data.pkl"):
            return name.removesuffix("data.pkl")
    return None


def read_zip(archive: Archive, root: str) -> Contents:
    """Index a zip whose folder `root` holds `data.pkl` and a `data/KEY` for each storage."""

    def storage(persistent_id: tuple[Pickled, ...]) -> Storage:
        name = f"{root}data/{_key(persistent_id[2])}"
        return Storage(name, archive.size(name), lambda verify: archive.view(name, verify))

    storages = sum(name.startswith(f"{root}data/") for name in archive.members)
    check_limit(storages, MAX_TENSORS, "tensors")
    order = f"{root}byteorder"
    big_endian = order in archive.members and archive.view(order) == b"big"
    pickle = unpickle(io.BytesIO(archive.view(f"{root}data.pkl")))
    contents = flatten(pickle, TensorBuilder(storage, big_endian), ScriptClasses(archive, root))
    if not contents.tensors and f"{root}constants/0" in archive.members:
        raise CheckpointError(
            "this TorchScript module is frozen, or a traced function, so its weights have no "
            "names. Save the module before torch.jit.freeze, or save its state dict."
        )
    return contents


def read_legacy(data: mmap.mmap) -> Contents:
    """Index five pickles, followed by the element count and the bytes of each storage."""
    *_, pickle, keys = (unpickle(data) for _ in range(5))
    with parsing("the list of storages"):
        views = _locate_storages(data, pickle, keys.value)

    def storage(persistent_id: tuple[Pickled, ...]) -> Storage:
        view, start = views[key := _key(persistent_id[2])], 0
        if persistent_id[5] is not None:  # before PyTorch 0.4, a storage could be part of another
            start, size = as_sizes(persistent_id[5][1:], "offsets")
            width = _element_size(persistent_id)
            view = section(view, start * width, size * width, "a view of a storage")
        return Storage((key, start), len(view), lambda verify: view)

    return flatten(pickle, TensorBuilder(storage, big_endian=False), None)


def _locate_storages(data: mmap.mmap, pickle: Pickle, keys: list[Pickled]) -> dict[str, memoryview]:
    ids = (reference.args for reference in pickle.persistent)
    widths = {_key(id_[2]): _element_size(id_) for id_ in ids if id_ and id_[0] == "storage"}
    views = {}
    position = data.tell()
    for key in map(_key, keys):
        count = int.from_bytes(section(data, position, 8, "the size of a storage"), "little")
        views[key] = section(data, position + 8, count * widths[key], "a storage")
        position += 8 + len(views[key])
    return views


def _element_size(persistent_id: tuple[Pickled, ...]) -> int:
    name = persistent_id[1].name.rpartition(".")[2]
    if name.startswith("Q"):  # quantised
        return 4 if name == "QInt32Storage" else 1
    dtype = storage_dtype(persistent_id)
    if not isinstance(dtype, np.dtype):
        raise CheckpointError(f"the file has a storage of the unknown type {name!r}.")
    return dtype.itemsize


def _key(key: object) -> str:
    if not isinstance(key, str | int):
        raise CheckpointError("the file is damaged: a storage has no name.")
    return str(key)
