"""The file formats, and telling them apart by their first bytes.

A path or a binary file goes in. `Contents` come out: each tensor's name, shape and dtype, with a
function that reads it, and what the file says of its layers. No reader runs anything that a file
names, and each keeps to the limits in `_checkpoint.limits`.
"""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeGuard

from fnrnn._checkpoint.contents import Contents, Record, Stored, Tensors, unique
from fnrnn._checkpoint.formats import npz, safetensors, shards
from fnrnn._checkpoint.formats.archive import Archive, map_file, map_stream
from fnrnn._checkpoint.formats.keras import hdf5
from fnrnn._checkpoint.formats.keras import reader as keras_reader
from fnrnn._checkpoint.formats.onnx import reader as onnx_reader
from fnrnn._checkpoint.formats.torch import reader as torch_save
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit
from fnrnn._errors import CheckpointError
from fnrnn._models.paths import joined

Source = str | os.PathLike[str] | IO[bytes]

_EXPECTED = (
    "Expected a torch.save file, a TorchScript archive, safetensors, .npz, a pickle of arrays, "
    "ONNX or a Keras file."
)
_TENSORFLOW = (
    "which fnrnn does not read. Save the Keras model as .keras or .h5, or convert this one to ONNX "
    "with tf2onnx."
)
_FOREIGN = {
    b"GGUF": "a GGUF file",
    b"\x93NUMPY": "a single .npy array, without names",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"BZh": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"<": "a web page or XML, perhaps from a failed download",
    b"{": "JSON or other text",
}


def is_source(value: object) -> TypeGuard[Source]:
    """Whether it is a path or a binary file."""
    is_file = hasattr(value, "read") and not isinstance(value, io.TextIOBase)
    return is_file or isinstance(value, str | os.PathLike)


def title(source: Source) -> str:
    """What messages call a file."""
    is_path = isinstance(source, str | os.PathLike)
    return os.fspath(source) if is_path else str(getattr(source, "name", type(source).__name__))


@contextmanager
def open_checkpoint(path: Source) -> Iterator[Contents]:
    """Index a file without reading its tensors. A `CheckpointError` inside gains the path."""
    if not is_source(path):
        raise TypeError(f"path must be a path or a binary file, but got {type(path).__name__}.")
    try:
        if isinstance(path, str | os.PathLike):
            yield _index_path(Path(path))
        else:
            data = map_stream(path)
            yield shards.as_named(os.path.basename(title(path)), data, _index(data, None))
    except CheckpointError as error:
        raise CheckpointError(f"{title(path)}: {error}") from error.__cause__


def _index_path(path: Path) -> Contents:
    if (path / keras_reader.WEIGHTS).is_file():  # From Keras's `save(zipped=False)`.
        contents = keras_reader.read_model(os.listdir(path), lambda name: map_file(path / name))
        return _within_limits(contents, (path / keras_reader.WEIGHTS).stat().st_size)
    path = shards.choose_file(path) if path.is_dir() else path
    data = map_file(path)
    is_json = path.suffix.lower() == ".json" or data[:512].lstrip().startswith(b"{")
    if is_json and not safetensors.matches(data[:9]):
        return shards.read_index(path, lambda shard: _index(map_file(shard), None))
    return shards.as_one_of_a_set(path, data, _index(data, path.parent))


def _index(data: mmap.mmap, folder: Path | None) -> Contents:
    head = data[:512]
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError("this is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    # A SavedModel starts as ONNX of version 1 would, which no exporter writes.
    if head.startswith(b"\x08\x01\x12"):
        raise CheckpointError(f"this is a TensorFlow SavedModel, {_TENSORFLOW}")
    if head[4:8] == b"TFL3":
        raise CheckpointError(f"this is a TensorFlow Lite model, {_TENSORFLOW}")
    if safetensors.matches(head):
        contents = safetensors.read(data)
    elif torch_save.is_legacy(head):
        contents = torch_save.read_legacy(data)
    elif torch_save.is_pickle(head):
        contents = torch_save.read_pickle(data)
    elif head.startswith(b"PK"):
        contents = _index_archive(Archive(data))
    elif head.startswith(hdf5.SIGNATURE):
        contents = keras_reader.read(data)
    elif onnx_reader.matches(head):
        # Its tensors may lie in other files, so it checks its own claims.
        return onnx_reader.read(data, folder)
    else:
        raise CheckpointError(f"the file is {_describe_foreign(head)}. {_EXPECTED}")
    return _within_limits(contents, len(data))


def _within_limits(contents: Contents, size: int) -> Contents:
    tensors = [*contents.tensors.values(), *contents.aliases.values()]
    check_limit(len(tensors), MAX_TENSORS, "tensors")
    check_claim(sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Stored)), size)
    return contents


def _index_archive(archive: Archive) -> Contents:
    if any(name.endswith(("archive_format", "exported_program.json")) for name in archive.members):
        raise CheckpointError(
            "this is a .pt2 archive from torch.export, which fnrnn does not read. Save "
            "torch.export.load(path).state_dict with torch.save."
        )
    if (root := torch_save.find_root(archive)) is not None:
        return torch_save.read_zip(archive, root)
    if keras_reader.WEIGHTS in archive.members:
        return keras_reader.read_model(archive.members, archive.view)
    if all(name.endswith(".npy") for name in archive.members):
        return npz.read(archive)
    if inner := [name for name in archive.members if name.endswith((".pth", ".pt"))]:
        return _index_bundle(archive, inner)
    some = ", ".join(map(repr, list(archive.members)[:3]))
    raise CheckpointError(f"the file is a zip of something else ({some}). {_EXPECTED}")


def _index_bundle(archive: Archive, names: list[str]) -> Contents:
    """A zip of `torch.save` files, as Stable-Baselines3 writes. Each one's name is a prefix."""
    tensors: Tensors = {}
    records: dict[str, Record] = {}
    prefixes: set[str] = set()
    for name in names:
        data = map_stream(io.BytesIO(archive.view(name)))
        contents = _index_torch_save(data, name)
        prefixes.add(prefix := unique(name.rpartition(".")[0].replace(".", "_"), prefixes))
        tensors |= {
            # The storages of two files may have one name, and are not tied.
            joined(prefix, key): replace(tensor, origin=tensor.origin and (name, tensor.origin))
            for key, tensor in contents.tensors.items()
        }
        records |= {joined(prefix, key): record for key, record in contents.records.items()}
    return Contents(tensors, records)


def _index_torch_save(data: mmap.mmap, name: str) -> Contents:
    if torch_save.is_legacy(data[:512]):
        return torch_save.read_legacy(data)
    if data[:2] == b"PK" and (root := torch_save.find_root(archive := Archive(data))) is not None:
        return torch_save.read_zip(archive, root)
    raise CheckpointError(f"the zip holds {name!r}, which is no torch.save file.")


def _describe_foreign(head: bytes) -> str:
    if len(head) < 24:
        return "truncated, or too short to be a checkpoint"
    if head[257:262] == b"ustar":
        return "a tar archive: unpack it first"
    for signature, description in _FOREIGN.items():
        if head.lstrip().startswith(signature):
            return description
    return f"in an unknown format, and starts with {head[:16]!r}"
