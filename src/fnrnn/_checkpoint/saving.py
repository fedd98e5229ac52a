"""Writing a layer or a model to a file, completely or not at all."""

import io
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from flax import nnx

from fnrnn._checkpoint import layers, variants
from fnrnn._checkpoint.formats import Source, onnx_writer, safetensors
from fnrnn._checkpoint.renaming import Rename
from fnrnn._checkpoint.slots import Slots, owner
from fnrnn._checkpoint.state import arrays_of, keyed_slots
from fnrnn._checkpoint.torch_modules import as_tensor
from fnrnn._optional import require

_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")
_Records = Mapping[str, Mapping[str, Any]]


def save(layer: Any, path: Source, rename: Rename = None) -> None:
    """Write a recurrent layer, a cell or a whole NNX model in the format that the suffix names.

    The file appears whole or not at all, and a failure leaves an existing one as it was.

    Args:
        layer: Any NNX module. A model is written as `state_dict` gives it.
        path: Ends in `.safetensors` for PyTorch's keys together with each recurrent layer's
            configuration, in `.pt` or `.pth` for a PyTorch state dict, or in `.onnx` for a graph
            that runs a single layer or cell. A binary file with no name gets safetensors.
        rename: The mapping that `load_into` was given.
    """
    if not isinstance(layer, nnx.Module):
        raise TypeError(
            f"layer must be one of fnrnn's NNX modules, or any NNX model, but got "
            f"{layers.describe_type(layer)}."
        )
    suffix = _suffix(path)
    if suffix != ".safetensors":
        variants.refuse(layer, f"written as {suffix}", "Save it as .safetensors.")
    if layers.find_kind(layer) in (None, "GELU") or rename is not None:
        weights, records = _of_model(layer, rename)
        if suffix == ".onnx":
            raise ValueError(
                "An .onnx file holds one of fnrnn's layers or cells, with no rename, but got "
                f"{layers.describe_type(layer)}. Save a model as .safetensors, .pt or .pth."
            )
        write = partial(safetensors.write_model, records=records)
    else:
        weights, records = layers.weights_of(layer), {"": layers.config_of(layer)}
        writer = onnx_writer.write if suffix == ".onnx" else safetensors.write
        write = partial(writer, config=records[""])
    if suffix in (".pt", ".pth"):
        write = partial(_write_state_dict, records=records)
    with _replacing(Path(path)) if isinstance(path, str | os.PathLike) else _buffered(path) as file:
        write(file, weights)


def _suffix(path: Any) -> str:
    if isinstance(path, str | os.PathLike):
        name = os.fspath(path)
    elif hasattr(path, "write") and not isinstance(path, io.TextIOBase):
        name = str(getattr(path, "name", ""))
        name = name if Path(name).suffix else "unnamed.safetensors"
    else:
        raise TypeError(f"path must be a path or a binary file, but got {type(path).__name__}.")
    if (suffix := Path(name).suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"path must end in {', '.join(_SUFFIXES)}, but got {name!r}.")
    return suffix


def _of_model(model: nnx.Module, rename: Rename) -> tuple[dict[str, np.ndarray], _Records]:
    """Its state dict, and the configuration of each recurrent layer under its prefix there."""
    slots = Slots(model)
    keyed = keyed_slots(slots, rename)
    if not keyed:
        raise TypeError(
            f"layer must have arrays, but a {type(model).__name__} has no weights to save."
        )
    records = {}
    for key, slot in keyed.items():
        path = owner(slot.leaves[0].name) if slot.leaves else None
        if path is not None and layers.find_kind(module := slots.modules.get(path)):
            records[owner(key)] = layers.config_of(module)
        elif path and variants.is_variant(module := slots.modules.get(owner(path))):
            records[owner(owner(key))] = variants.record_of(module)
    return arrays_of(keyed), records


def _write_state_dict(
    file: IO[bytes], weights: Mapping[str, np.ndarray], records: _Records
) -> None:
    torch = require("torch", "Writing a .pt file")
    for clip in (config["cell_clip"] for config in records.values() if "cell_clip" in config):
        warnings.warn(
            f"A .pt file cannot record cell_clip={clip}, and PyTorch has no such option. "
            "A .safetensors file keeps it.",
            stacklevel=3,
        )
    tensors = {id(array): as_tensor(array, torch) for array in weights.values()}  # Ties stay.
    try:
        torch.save({name: tensors[id(array)] for name, array in weights.items()}, file)
    except RuntimeError as error:
        # After a full disk or Ctrl-C, PyTorch fails again while closing, and hides the first error.
        if isinstance(error.__context__, OSError | KeyboardInterrupt):
            raise error.__context__ from None
        raise


@contextmanager
def _buffered(target: IO[bytes]) -> Iterator[IO[bytes]]:
    """A buffer that is written to `target` if the block succeeds."""
    yield (buffer := io.BytesIO())
    target.write(buffer.getvalue())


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
