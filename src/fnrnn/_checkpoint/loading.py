"""Reading tensors and single layers from files. None of it needs PyTorch."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fnrnn import _checks
from fnrnn._checkpoint import layers, wrappers
from fnrnn._checkpoint.contents import DTYPES, FLOATS, LayerInfo, Refused, Stored, StoredLayer
from fnrnn._checkpoint.discovery import find_layers, shown_names
from fnrnn._checkpoint.formats import PathLike, open_checkpoint
from fnrnn._errors import CheckpointError

_RUN_OPTIONS = ("rngs", "dtype", "param_dtype", "precision", "implementation")
_MOST_LISTED = 50
_FLAGS = {0: False, 1: True}  # older PyTorch took integers for flags


def read_tensors(path: PathLike) -> dict[str, np.ndarray]:
    """Read every tensor of a checkpoint, under flat, dotted names, as it is stored.

    The file may come from `torch.save`, or be TorchScript, safetensors, `.npz` or ONNX. Nothing
    that it names is imported or run. A tensor with no NumPy form, such as a sparse one, is left
    out with a warning.

    Raises:
        CheckpointError: If the file is damaged or is none of these.
    """
    with open_checkpoint(path) as contents:
        tensors = contents.tensors.items()
        arrays = {name: tensor.read() for name, tensor in tensors if isinstance(tensor, Stored)}
    if refused := [f"{name!r} {t.reason}" for name, t in tensors if isinstance(t, Refused)]:
        warnings.warn(f"Some tensors of {path} are left out: {_join(refused, '; ')}.", stacklevel=2)
    return arrays


def list_layers(path: PathLike) -> list[LayerInfo]:
    """List the recurrent layers and cells of a checkpoint, in the file's order.

    Their weights are not read. Each node of an ONNX file is one layer. A layer whose sizes cannot
    be told, such as a quantised one, is left out with a warning that says why.
    """
    with open_checkpoint(path) as contents:
        found = find_layers(contents)
    infos = []
    for name, layer in zip(shown_names(found), found, strict=True):
        if layer.info:
            infos.append(replace(layer.info, name=name))
        else:
            warnings.warn(f"{path}: {_cannot_load(name, layer)}", stacklevel=2)
    return infos


def load(path: PathLike, name: str | None = None, **overrides: Any) -> Any:
    """Load one recurrent layer or cell from a checkpoint, in eval mode.

    Args:
        path: A file that `read_tensors` can read. Only this layer's weights are read.
        name: A name from `list_layers`, or a unique ending of one: "lstm" finds "model.lstm".
            It may be left out if the file has one layer.
        **overrides: Constructor arguments, which win over what the file records. A state dict
            does not record `nonlinearity`, which a plain RNN needs, nor `batch_first` and
            `dropout`, which default to PyTorch's False and 0.

    Raises:
        CheckpointError: If the file cannot be read, `name` does not pick out one layer, or
            PyTorch's layers cannot express it.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "gru.safetensors")
    ...     fnrnn.save(fnrnn.GRU(3, 5, rngs=nnx.Rngs(0)), path)
    ...     gru = fnrnn.load(path, batch_first=True)
    >>> gru.hidden_size, gru.batch_first
    (5, True)
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, but got {layers.describe_type(name)}.")
    with open_checkpoint(path) as contents:
        name, stored = _choose(find_layers(contents), name)
        if stored.problem or not stored.info:
            raise CheckpointError(_cannot_load(name, stored))
        arguments = _arguments(name, stored.info, stored.settings, overrides)
        weights = {key: weight.read() for key, weight in stored.weights.items()}
    layer = layers.build(stored.info.kind, weights, arguments)
    layer.eval()
    return layer


def _choose(found: list[StoredLayer], name: str | None) -> tuple[str, StoredLayer]:
    if not found:
        raise CheckpointError(
            "the file has no recurrent layer: no tensor is named like weight_hh_l0 or weight_hh, "
            "and no ONNX node is an RNN, GRU or LSTM. fnrnn.read_tensors shows what it holds."
        )
    matches = named = list(zip(shown_names(found), found, strict=True))
    if name is not None:
        plain = wrappers.plain_name(name)
        matches = (
            [pair for pair in named if name in (pair[0], pair[1].name)]
            or [pair for pair in named if plain == pair[0]]
            or [pair for pair in named if plain and pair[0].endswith((f".{plain}", f"/{plain}"))]
        )
    if len(matches) == 1:
        return matches[0]
    if name is None:
        problem = f"the file has {len(found)} layers, so give the name of one"
    else:
        problem = f"{len(matches) or 'no'} layers match the name {name!r}"
    there = [
        f"{n!r} ({layer.info.kind if layer.info else 'cannot be loaded'})" for n, layer in named
    ]
    raise CheckpointError(f"{problem}. It has {_join(there, ', ')}.")


def _arguments(
    name: str, info: LayerInfo, recorded: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The constructor's arguments: what the shapes say, what the file records, then overrides."""
    fields = asdict(info)
    accepted = [*layers.TORCH_ARGUMENTS[info.kind], *_RUN_OPTIONS]
    accepted += ["cell_clip"] * info.kind.startswith("LSTM")
    accepted += ["checkpoint_every"] * (not info.kind.endswith("Cell"))
    free = [key for key in accepted if key not in fields]
    for key, value in overrides.items():
        if key not in accepted:
            raise CheckpointError(
                f"{_title(name, info.kind)} takes no {key}. Its overrides are {', '.join(free)}."
            )
        if key in fields and value != fields[key]:
            raise CheckpointError(
                f"the weights of {_title(name, info.kind)} say {key}={fields[key]}, not {value!r}."
            )
    arguments = {key: fields[key] for key in accepted if key in fields}
    for key, check in _RECORDED.items():
        if key in recorded and key in free and key not in overrides:
            try:
                arguments[key] = check(recorded[key])
            except (TypeError, ValueError, OverflowError) as error:
                raise CheckpointError(f"the file records a wrong setting: {error}") from error
    arguments |= {key: value for key, value in overrides.items() if key in free}
    if "nonlinearity" in accepted and "nonlinearity" not in arguments:
        raise CheckpointError(
            f"the file does not record whether {_title(name, info.kind)} uses tanh or ReLU. "
            "Give nonlinearity='tanh' or nonlinearity='relu' (--nonlinearity on the command line)."
        )
    return arguments


def _recorded_clip(value: Any) -> Any:
    _checks.clip_bounds(value)
    return value


_RECORDED = {
    "batch_first": lambda value: _checks.flag("batch_first", _FLAGS.get(value, value)),
    "dropout": lambda value: _checks.probability("dropout", value),
    "nonlinearity": lambda value: _checks.choice("nonlinearity", value, ("tanh", "relu")),
    "dtype": lambda value: DTYPES[_checks.choice("dtype", value, [d.name for d in FLOATS])],
    "cell_clip": _recorded_clip,
}


def _title(name: str, kind: str = "layer") -> str:
    return f"the {kind} {name!r}" if name else f"the {kind}"


def _cannot_load(name: str, layer: StoredLayer) -> str:
    return f"{_title(name)} cannot be loaded: {layer.problem}."


def _join(phrases: Sequence[str], separator: str) -> str:
    more = [f"and {len(phrases) - _MOST_LISTED} more"] * (len(phrases) > _MOST_LISTED)
    return separator.join([*phrases[:_MOST_LISTED], *more])
