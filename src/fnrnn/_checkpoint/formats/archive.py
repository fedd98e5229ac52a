"""Access to parts of a file or a zip archive that leaves the rest unread."""

import io
import mmap
import stat
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from fnrnn._checkpoint.contents import parsing
from fnrnn._checkpoint.limits import check_claim
from fnrnn._errors import CheckpointError

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, length of the name, length of the extras


def map_file(path: Path) -> mmap.mmap:
    """Map a file into memory. The map closes when the last view of it is dropped."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise CheckpointError(f"expected a file, but this is {kind}.")
    if status.st_size == 0:
        raise CheckpointError("the file is empty.")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def map_stream(file: IO[bytes]) -> mmap.mmap:
    """A copy of an open file, from its start if it can seek."""
    if file.seekable():
        file.seek(0)
    if not (content := file.read()):
        raise CheckpointError("the file is empty.")
    data = mmap.mmap(-1, len(content))
    data[:] = content
    return data


def section(data: mmap.mmap | memoryview, start: int, size: int, what: str) -> memoryview:
    """A view of `size` bytes, which must all be there."""
    if start < 0 or size < 0 or start + size > len(data):
        raise CheckpointError(
            f"the file is truncated or damaged: {what} should take {size:,} bytes from byte "
            f"{start:,}, but there are only {len(data):,}."
        )
    return memoryview(data)[start : start + size]


class Archive:
    """A zip file whose uncompressed members are read in place."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        with parsing("the zip archive"):
            self._zip = zipfile.ZipFile(Seekable(data))
            self.members = {i.filename: i for i in self._zip.infolist() if i.filename[-1] != "/"}
        check_claim(sum(info.file_size for info in self.members.values()), len(data))
        self._inflated: tuple[str, memoryview] | None = None

    def size(self, name: str) -> int:
        """The size of a member once it is unpacked."""
        return self._member(name).file_size

    def open(self, name: str) -> IO[bytes]:
        """A stream of a member, for reading only its start."""
        return self._zip.open(self._member(name))

    def view(self, name: str, verify: bool = True) -> memoryview:
        """The bytes of a member. `verify` compares their checksum, which reads them all."""
        info = self._member(name)
        if info.compress_type == zipfile.ZIP_DEFLATED:
            return self._inflate(name)
        header = section(self._data, info.header_offset, _LOCAL_HEADER.size, repr(name))
        signature, name_size, extra_size = _LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise CheckpointError(f"the zip archive is damaged: {name!r} is not where it says.")
        start = info.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        view = section(self._data, start, info.file_size, repr(name))
        # PyTorch can be told to skip checksums, and then writes 0.
        if verify and info.CRC and zlib.crc32(view) != info.CRC:
            raise CheckpointError(f"the zip archive is damaged: {name!r} fails its checksum.")
        return view

    def _inflate(self, name: str) -> memoryview:
        # Tensors that share a storage come one after another, so one member is worth keeping.
        if self._inflated is None or self._inflated[0] != name:
            with parsing(repr(name)), self.open(name) as stream:
                data = memoryview(stream.read(self.size(name)))
            self._inflated = name, section(data, 0, self.size(name), repr(name))
        return self._inflated[1]

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise CheckpointError(f"the zip archive is damaged: {name!r} is missing.")
        info = self.members[name]
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CheckpointError(f"{name!r} is compressed by a method other than deflate.")
        if info.flag_bits & 1:
            raise CheckpointError(f"{name!r} is encrypted.")
        return info


class Seekable(io.RawIOBase):
    """Bytes in memory as a file, with no copy of them."""

    def __init__(self, data: mmap.mmap | memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        content = bytes(self._data[self._position : end])
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer)[: len(content)] = content
        return len(content)
