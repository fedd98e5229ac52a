"""One module for each file format, and telling the formats apart by their first bytes."""

import io
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeGuard

from fnrnn._checkpoint.contents import Contents, Stored
from fnrnn._checkpoint.formats import hdf5, keras, npz, onnx_reader, safetensors, shards, torch_save
from fnrnn._checkpoint.formats.archive import Archive, map_file, map_stream
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit
from fnrnn._errors import CheckpointError

Source = str | os.PathLike[str] | IO[bytes]

_EXPECTED = (
    "Expected a torch.save file, a TorchScript archive, safetensors, .npz, a pickle of arrays, "
    "ONNX or a Keras file."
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


def is_source(value: Any) -> TypeGuard[Source]:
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
        is_path = isinstance(path, str | os.PathLike)
        yield _index_path(Path(path)) if is_path else _index(map_stream(path), None)
    except CheckpointError as error:
        raise CheckpointError(f"{title(path)}: {error}") from error.__cause__


def _index_path(path: Path) -> Contents:
    path = shards.choose_file(path) if path.is_dir() else path
    data = map_file(path)
    is_json = path.suffix.lower() == ".json" or data[:512].lstrip().startswith(b"{")
    if is_json and not safetensors.matches(data[:9]):
        return shards.read_index(path, lambda shard: _index(map_file(shard), None))
    return shards.as_one_of_a_set(path, _index(data, path.parent))


def _index(data: mmap.mmap, folder: Path | None) -> Contents:
    head = data[:512]
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError("this is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if safetensors.matches(head):
        contents = safetensors.read(data)
    elif torch_save.is_legacy(head):
        contents = torch_save.read_legacy(data)
    elif torch_save.is_pickle(head):
        contents = torch_save.read_pickle(data)
    elif head.startswith(b"PK"):
        contents = _index_archive(Archive(data))
    elif head.startswith(hdf5.SIGNATURE):
        contents = keras.read(data)
    elif onnx_reader.matches(head):
        # Its tensors may lie in other files, so it checks its own claims.
        return onnx_reader.read(data, folder)
    else:
        raise CheckpointError(f"the file is {_describe_foreign(head)}. {_EXPECTED}")
    tensors = [*contents.tensors.values(), *contents.aliases.values()]
    check_limit(len(tensors), MAX_TENSORS, "tensors")
    check_claim(sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Stored)), len(data))
    return contents


def _index_archive(archive: Archive) -> Contents:
    if any(name.endswith(("archive_format", "exported_program.json")) for name in archive.members):
        raise CheckpointError(
            "this is a .pt2 archive from torch.export, which fnrnn does not read. Save "
            "torch.export.load(path).state_dict with torch.save."
        )
    for name in archive.members:
        if name.count("/") <= 1 and f"/{name}".endswith("/data.pkl"):
            return torch_save.read_zip(archive, root=name.removesuffix("data.pkl"))
    if keras.WEIGHTS in archive.members:
        return keras.read_archive(archive)
    if all(name.endswith(".npy") for name in archive.members):
        return npz.read(archive)
    some = ", ".join(map(repr, list(archive.members)[:3]))
    raise CheckpointError(f"the file is a zip of something else ({some}). {_EXPECTED}")


def _describe_foreign(head: bytes) -> str:
    if len(head) < 24:
        return "truncated, or too short to be a checkpoint"
    if head[257:262] == b"ustar":
        return "a tar archive: unpack it first"
    for signature, description in _FOREIGN.items():
        if head.lstrip().startswith(signature):
            return description
    return f"in an unknown format, and starts with {head[:16]!r}"
