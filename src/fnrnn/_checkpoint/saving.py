"""Writing a layer or a model to a file, completely or not at all."""

import io
import os
import secrets
import shutil
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from flax import nnx

from fnrnn._base.optional import require
from fnrnn._checkpoint import layers, records, variants
from fnrnn._checkpoint.contents import Record
from fnrnn._checkpoint.formats import Source, metadata, safetensors
from fnrnn._checkpoint.formats.onnx import writer as onnx_writer
from fnrnn._checkpoint.renaming import Rename
from fnrnn._checkpoint.slots import Slots
from fnrnn._checkpoint.state import arrays_of, keyed_slots
from fnrnn._checkpoint.torch_modules import as_tensor
from fnrnn._nnx.base import Weighted

_SUFFIXES = (".safetensors", ".pt", ".pth", ".onnx")


def save(layer: nnx.Module, path: Source, rename: Rename = None) -> None:
    """Write a recurrent layer, a cell or a whole NNX model in the format that the suffix names.

    The file appears whole or not at all, and a failure leaves an existing one as it was.

    Args:
        layer: Any NNX module. Its arrays are written as `state_dict` gives them.
        path: Ends in `.safetensors`, or in `.pt` or `.pth` for a PyTorch state dict. Both have
            PyTorch's keys, and record each recurrent layer's settings. `.onnx` gives a graph that
            runs a single layer or cell. A binary file with no name gets safetensors.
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
    is_layer = isinstance(layer, Weighted) and rename is None
    additions = layers.additions(layer) if is_layer else None
    is_plain = is_layer and not additions
    if suffix == ".onnx" and not is_plain:
        found = layers.describe_type(layer) + (f" with {additions}" if additions else "")
        raise ValueError(
            f"An .onnx file holds one of fnrnn's layers or cells, with no rename, but got {found}. "
            "Save it as .safetensors, .pt or .pth."
        )
    if is_plain and isinstance(layer, Weighted):
        weights, recorded = layers.weights_of(layer), {"": records.record_of(layer)}
    else:
        weights, recorded = _of_model(layer, rename)
    if suffix == ".onnx":
        write = partial(onnx_writer.write, config=recorded[""])
    else:
        writer = safetensors.write if suffix == ".safetensors" else _write_state_dict
        write = partial(writer, strings=metadata.encode(recorded, is_one_layer=is_plain))
    with _replacing(Path(path)) if isinstance(path, str | os.PathLike) else _buffered(path) as file:
        write(file, weights)


def _suffix(path: Source) -> str:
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


def _of_model(model: nnx.Module, rename: Rename) -> tuple[dict[str, np.ndarray], dict[str, Record]]:
    """Its state dict, and the configuration of each recurrent layer under its prefix there."""
    slots = Slots(model)
    keyed = keyed_slots(slots, rename)
    if not keyed:
        raise TypeError(
            f"layer must have arrays, but a {type(model).__name__} has no weights to save."
        )
    modules = records.by_prefix(slots, keyed.items())
    return arrays_of(keyed), {
        prefix: records.record_of(module) for prefix, module in modules.items()
    }


def _write_state_dict(
    file: IO[bytes], weights: Mapping[str, np.ndarray], strings: Mapping[str, str]
) -> None:
    torch = require("torch", "Writing a .pt file")
    tensors = {id(array): as_tensor(array) for array in weights.values()}  # Ties stay.
    state = OrderedDict((name, tensors[id(array)]) for name, array in weights.items())
    # PyTorch keeps its own modules' versions here, and hands each module its entry unread.
    vars(state)["_metadata"] = OrderedDict({"": dict(strings)})
    try:
        torch.save(state, file)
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
