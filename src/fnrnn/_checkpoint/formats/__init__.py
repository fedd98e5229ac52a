"""One module for each file format, and telling the formats apart by their first bytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fnrnn._checkpoint.contents import Contents, Stored
from fnrnn._checkpoint.formats import npz, onnx_reader, safetensors, torch_save
from fnrnn._checkpoint.formats.archive import Archive, map_file
from fnrnn._checkpoint.limits import MAX_TENSORS, check_claim, check_limit
from fnrnn._errors import CheckpointError

PathLike = str | os.PathLike[str]

_EXPECTED = "Expected a torch.save file, a TorchScript archive, safetensors, .npz or ONNX."
_FOREIGN = {
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x93NUMPY": "a single .npy array, without names",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"BZh": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"<": "a web page or XML, perhaps from a failed download",
    b"{": "JSON or other text",
    **{bytes([0x80, n]): "a pickle that torch.save did not write" for n in range(2, 6)},
}


@contextmanager
def open_checkpoint(path: PathLike) -> Iterator[Contents]:
    """Index a file without reading its tensors. A `CheckpointError` inside gains the path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}.")
    try:
        yield _index(Path(path))
    except CheckpointError as error:
        raise CheckpointError(f"{os.fspath(path)}: {error}") from error.__cause__


def _index(path: Path) -> Contents:
    data = map_file(path)
    head = data[:512]
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError("this is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if safetensors.matches(head):
        contents = safetensors.read(data)
    elif torch_save.is_legacy(head):
        contents = torch_save.read_legacy(data)
    elif head.startswith(b"PK"):
        contents = _index_archive(Archive(data))
    elif onnx_reader.matches(head):
        # Its tensors may lie in other files, so it checks its own claims.
        return onnx_reader.read(data, path.parent)
    else:
        raise CheckpointError(f"the file is {_describe_foreign(head)}. {_EXPECTED}")
    check_limit(len(contents.tensors), MAX_TENSORS, "tensors")
    stored = (tensor for tensor in contents.tensors.values() if isinstance(tensor, Stored))
    check_claim(sum(tensor.nbytes for tensor in stored), len(data))
    return contents


def _index_archive(archive: Archive) -> Contents:
    for name in archive.members:
        if name.count("/") <= 1 and f"/{name}".endswith("/data.pkl"):
            return torch_save.read_zip(archive, root=name.removesuffix("data.pkl"))
    if all(name.endswith(".npy") for name in archive.members):
        return npz.read(archive)
    if any(name.endswith("/archive_format") for name in archive.members):
        raise CheckpointError("this is a torch.export archive. Save the model's state dict.")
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
