import gzip
import os
import zipfile

import numpy as np
import pytest

import fnrnn
from tests.checkpoint.models import to_bytes


def zip_of(name, file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "no weights here")


# Its schema's version, and then a meta graph.
SAVED_MODEL = b"\x08\x01\x12\x63" + bytes(99)
FOREIGN = {
    "is empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "failed download": b"\n<!DOCTYPE html><html><body>404 Not Found</body></html>",
    "HDF5 file is truncated or damaged": b"\x89HDF\r\n\x1a\n" + bytes(99),
    "gzip": gzip.compress(bytes(range(99)), mtime=0),
    r"single \.npy": to_bytes(lambda file: np.save(file, np.ones(3))),
    r"zip of something else \('notes.txt'\)": to_bytes(zip_of, "notes.txt"),
    r"torch\.export": to_bytes(zip_of, "model/archive_format"),
    "TensorFlow Lite.*tf2onnx": b"\x1c\0\0\0TFL3" + bytes(99),
    r"SavedModel.*\.keras": SAVED_MODEL,
    r"holds 'policy\.pth', which is no torch\.save": to_bytes(zip_of, "policy.pth"),
    "unknown format": bytes(range(99)),
}


@pytest.mark.parametrize("read", [fnrnn.read_tensors, fnrnn.list_layers, fnrnn.load])
@pytest.mark.parametrize("cause", FOREIGN)
def test_foreign_file_is_named(cause, read, write):
    with pytest.raises(fnrnn.CheckpointError, match=rf"model\.pt: .*{cause}"):
        read(write(FOREIGN[cause], "model.pt"))


def test_folder_and_pipe(tmp_path):
    with pytest.raises(fnrnn.CheckpointError, match="a folder"):
        fnrnn.load(tmp_path)
    (tmp_path / "saved_model.pb").write_bytes(SAVED_MODEL)
    with pytest.raises(fnrnn.CheckpointError, match="a TensorFlow SavedModel"):
        fnrnn.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fnrnn.CheckpointError, match="a pipe"):
        fnrnn.load(tmp_path / "pipe")
