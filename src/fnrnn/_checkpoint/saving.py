"""Writing a layer to a file, completely or not at all."""

import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from fnrnn import _checks
from fnrnn._checkpoint import layers
from fnrnn._checkpoint.formats import PathLike, onnx_writer, safetensors
from fnrnn._checkpoint.torch_modules import as_tensor
from fnrnn._optional import require


def save(layer: Any, path: PathLike) -> None:
    """Write a recurrent layer or cell in the format that the suffix names.

    The file appears whole or not at all, and a failure leaves an existing one as it was.

    Args:
        layer: One of fnrnn's NNX layers or cells.
        path: Ends in `.safetensors` for PyTorch's keys together with the configuration, in `.pt`
            for a PyTorch state dict, or in `.onnx` for a graph that runs the layer.
    """
    kind = layers.kind_of(layer)
    if kind == "GELU":
        raise TypeError("layer must be a recurrent layer or cell: a GELU has no weights to save.")
    write = _WRITERS.get(Path(path).suffix.lower())
    if write is None:
        raise ValueError(f"path must end in {', '.join(_WRITERS)}, but got {os.fspath(path)!r}.")
    config = {"kind": kind, **layers.arguments_of(layer, kind)}
    if layer.dtype is not None:
        config["dtype"] = np.dtype(layer.dtype).name
    if bounds := _checks.clip_bounds(getattr(layer, "cell_clip", None)):
        config["cell_clip"] = bounds if isinstance(layer.cell_clip, tuple) else bounds[1]
    with _replacing(Path(path)) as file:
        write(file, layers.weights_of(layer), config)


def _write_state_dict(
    file: IO[bytes], weights: Mapping[str, np.ndarray], config: Mapping[str, Any]
) -> None:
    torch = require("torch", "Writing a .pt file")
    if "cell_clip" in config:
        warnings.warn(
            f"A .pt file cannot record cell_clip={config['cell_clip']}, and PyTorch has no such "
            "option. A .safetensors file keeps it.",
            stacklevel=3,
        )
    try:
        torch.save({name: as_tensor(array, torch) for name, array in weights.items()}, file)
    except RuntimeError as error:
        # When the disk is full, PyTorch fails again while closing, and hides the first error.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


_WRITERS = {".safetensors": safetensors.write, ".pt": _write_state_dict, ".onnx": onnx_writer.write}


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # a link keeps pointing at the file
    scratch = target.with_name(f".fnrnn-{secrets.token_hex(8)}.tmp")
    try:
        with scratch.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        if scratch.exists():
            scratch.unlink()
