"""Reading tensors and single layers from files. None of it needs PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from fnrnn import _checks, _flax
from fnrnn._checkpoint import layers, variants, wrappers
from fnrnn._checkpoint.contents import (
    DTYPES,
    FLOATS,
    Contents,
    LayerInfo,
    Refused,
    Stored,
    StoredLayer,
)
from fnrnn._checkpoint.discovery import find_layers, shown_names
from fnrnn._checkpoint.formats import Source, open_checkpoint, title
from fnrnn._errors import CheckpointError

_RUN_OPTIONS = ("rngs", "dtype", "param_dtype", "precision", "implementation")
_MOST_LISTED = 50
_FLAGS = {0: False, 1: True}  # older PyTorch took integers for flags


def read_tensors(path: Source) -> dict[str, np.ndarray]:
    """Read every tensor of a checkpoint, under flat, dotted names, as it is stored.

    The file may come from `torch.save` or Keras, or be TorchScript, safetensors, `.npz`, ONNX or
    a pickle of NumPy arrays. `path` may also be a binary file, or the index or the folder of a
    set of shards. Nothing that the file names is imported or run. A tensor with no NumPy form,
    such as a sparse one, is left out with a warning.

    Raises:
        CheckpointError: If the file is damaged or is none of these.
    """
    with open_checkpoint(path) as contents:
        tensors = contents.tensors.items()
        arrays = {name: tensor.read() for name, tensor in tensors if isinstance(tensor, Stored)}
    if refused := [f"{name!r} {t.reason}" for name, t in tensors if isinstance(t, Refused)]:
        _flax.warn(f"Some tensors of {title(path)} are left out: {_join(refused, '; ')}.")
    return arrays


def list_layers(path: Source) -> list[LayerInfo]:
    """List the recurrent layers and cells of a checkpoint, in the file's order.

    Their weights are not read. Each node of an ONNX file is one layer. A layer whose sizes cannot
    be told, such as an incomplete one, is left out with a warning that says why.
    """
    with open_checkpoint(path) as contents:
        found = find_layers(contents)
    infos = []
    for name, layer in zip(shown_names(found), found, strict=True):
        if layer.info:
            infos.append(replace(layer.info, name=name))
        else:
            _flax.warn(f"{title(path)}: {_cannot_load(name, layer)}")
    for remark in _remarks(contents, found):
        _flax.warn(f"{title(path)}: {remark}")
    return infos


def load(path: Source, name: str | None = None, **overrides: Any) -> Any:
    """Load one recurrent layer or cell from a checkpoint, in eval mode.

    A layer of Keras or ONNX that PyTorch's layers cannot express comes as a `Recurrent`.

    Args:
        path: A file that `read_tensors` can read. Only this layer's weights are read.
        name: A name from `list_layers`, or a unique ending of one: "lstm" finds "model.lstm".
            It may be left out if the file has one layer, or one stack of ONNX nodes.
        **overrides: Constructor arguments, which win over what the file records. A state dict
            does not record `nonlinearity`, which a plain RNN needs, nor `batch_first` and
            `dropout`, which default to PyTorch's False and 0.

    Raises:
        CheckpointError: If the file or the layer cannot be read, or `name` does not pick out one.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "gru.safetensors")
    ...     fnrnn.save(fnrnn.GRU(3, 5, rngs=nnx.Rngs(0)), path)
    ...     gru = fnrnn.load(path, batch_first=True)
    >>> gru.hidden_size, gru.batch_first
    (5, True)
    """
    return load_layer(path, name, overrides).layer


class Loaded(NamedTuple):
    """A layer, and the settings that neither the file nor the caller gave."""

    layer: Any
    info: LayerInfo
    assumed: list[str]


def load_layer(path: Source, name: str | None, overrides: Mapping[str, Any]) -> Loaded:
    """The body of `load`."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, but got {layers.describe_type(name)}.")
    with open_checkpoint(path) as contents:
        name, stored = _choose(contents, name)
        if stored.problem or not stored.info:
            raise CheckpointError(_cannot_load(name, stored))
        arguments = _arguments(name, stored.info, stored, overrides)
        weights = {key: weight.read() for key, weight in stored.weights.items()}
    notes = [f"{_title(name, stored.info.kind)} {note}" for note in stored.notes]
    for note in filter(None, [*notes, contents.caveat]):
        _flax.warn(f"{title(path)}: {note}")
    if stored.equations:
        return Loaded(variants.build(stored, weights, arguments).eval(), stored.info, [])
    layer = layers.build(stored.info.kind, weights, arguments).eval()
    assumed = [key for key in layers.TORCH_ARGUMENTS[stored.info.kind] if key not in arguments]
    return Loaded(layer, stored.info, assumed)


def _remarks(contents: Contents, found: list[StoredLayer]) -> list[str]:
    if_empty = None if any(layer.info for layer in found) else contents.if_empty
    return [*contents.remarks, *filter(None, [if_empty, contents.caveat])]


def _choose(contents: Contents, name: str | None) -> tuple[str, StoredLayer]:
    found = find_layers(contents)
    if not any(layer.info for layer in found) and (contents.remarks or contents.if_empty):
        raise CheckpointError(f"no layer can be loaded. {' '.join(_remarks(contents, found))}")
    if not found:
        raise CheckpointError(
            "the file has no recurrent layer: no tensor is named like weight_hh_l0, weight_hh or "
            "recurrent_kernel, and no ONNX node is an RNN, GRU or LSTM. fnrnn.read_tensors shows "
            "what it holds."
        )
    if name is None and len(found) > 1 and not any(layer.problem for layer in found):
        found = [stack] if (stack := contents.stack()) else found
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
    name: str, info: LayerInfo, stored: StoredLayer, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The constructor's arguments: what the shapes say, what the file records, then overrides."""
    fields, recorded = asdict(info), stored.settings
    accepted = [*layers.TORCH_ARGUMENTS[info.kind], *_RUN_OPTIONS]
    accepted += ["cell_clip"] * info.kind.startswith("LSTM")
    accepted += ["checkpoint_every"] * (not info.kind.endswith("Cell"))
    if stored.equations:
        accepted = [key for key in accepted if key in fields or key in variants.OPTIONS]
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
