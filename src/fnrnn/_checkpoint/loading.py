"""Reading tensors and single layers from files. None of it needs PyTorch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fnrnn._base import checks
from fnrnn._base.warning import warn
from fnrnn._checkpoint import layers, variants, wrappers
from fnrnn._checkpoint.arguments import arguments_of, with_keywords
from fnrnn._checkpoint.contents import Contents, LayerInfo, Record, Refused, Stored, StoredLayer
from fnrnn._checkpoint.discovery import find_layers, other_tensors, shown_names
from fnrnn._checkpoint.formats import Source, open_checkpoint, title
from fnrnn._errors import CheckpointError
from fnrnn._nnx.base import Weighted
from fnrnn._nnx.recurrent import Recurrent

_MOST_LISTED = 50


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
        warn(f"Some tensors of {title(path)} are left out: {_join(refused, '; ')}.")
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
            warn(f"{title(path)}: {_cannot_load(name, layer)}")
    for remark in _remarks(contents, found):
        warn(f"{title(path)}: {remark}")
    return infos


def load(path: Source, name: str | None = None, *, strict: bool = True, **overrides: Any) -> Any:
    """Load one recurrent layer or cell from a checkpoint, in eval mode.

    The layer computes what the stored one computed, or the error says what to pass. A layer of
    Keras or ONNX that PyTorch's layers cannot express comes as a `Recurrent`.

    Args:
        path: A file that `read_tensors` can read. Only this layer's weights are read.
        name: A name from `list_layers`, or a unique ending of one: "lstm" finds "model.lstm".
            It may be left out if the file has one layer, or one stack of ONNX nodes.
        strict: Whether to refuse a module that holds more than the layer, such as a cell with a
            norm, or a subclass. False takes the standard layer's weights out of it.
        **overrides: Constructor arguments, which win over what the file records. A state dict
            needs `batch_first` for a layer, and `nonlinearity` for a plain RNN. Its `dropout` is
            0 unless given. Keras's weights need `activation` if they have no configuration, and
            take `recurrent_activation`, `go_backwards` and `merge_mode`.

    Raises:
        CheckpointError: If the file or the layer cannot be read, `name` does not pick out one, or
            a setting is missing.

    >>> import os, tempfile, torch
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "gru.pt")
    ...     torch.save(torch.nn.GRU(3, 5, batch_first=True).state_dict(), path)
    ...     gru = fnrnn.load(path, batch_first=True)
    >>> gru.hidden_size, gru.batch_first
    (5, True)
    """
    return load_layer(path, name, overrides | {"strict": strict}).layer


class Loaded(NamedTuple):
    """A layer, and the settings that neither the file nor the caller gave."""

    layer: Weighted | Recurrent
    info: LayerInfo
    assumed: list[str]


def load_layer(
    path: Source, name: str | None, keywords: Record, any_layout: bool = False
) -> Loaded:
    """The body of `load`. A caller that makes its own inputs can take `any_layout`."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, but got {layers.describe_type(name)}.")
    overrides = dict(keywords)
    strict = checks.flag("strict", overrides.pop("strict", True))
    source = repr(title(path)) if isinstance(path, str | os.PathLike) else "file"
    with open_checkpoint(path) as contents:
        if contents.problem:
            raise CheckpointError(contents.problem)
        name, stored = _choose(contents, name)
        label = _title(name, stored.info.kind if stored.info else "layer")
        stored, overrides = with_keywords(label, stored, overrides, f"{source}, {name!r}")
        if stored.problem or not stored.info:
            raise CheckpointError(_cannot_load(name, stored))
        if strict:
            _refuse_surplus(label, contents, stored)
        defaults = {"batch_first": False} if any_layout else {}
        arguments = arguments_of(label, stored.info, stored, overrides, defaults)
        weights = {key: weight.read() for key, weight in stored.weights.items()}
        if stored.equations:
            layer, assumed = variants.build(stored, weights, arguments), []
        else:
            layer = layers.build(stored.info.kind, weights, arguments)
            assumed = [k for k in layers.TORCH_ARGUMENTS[stored.info.kind] if k not in arguments]
    for note in stored.notes:
        warn(f"{title(path)}: {label} {note}")
    return Loaded(layer.eval(), stored.info, assumed)


def _refuse_surplus(label: str, contents: Contents, stored: StoredLayer) -> None:
    surplus = stored.surplus
    if others := other_tensors(contents, stored):
        surplus = f"lies in a module that also holds {_join(sorted(map(repr, others)), ', ')}"
    if surplus:
        raise CheckpointError(
            f"{label} {surplus}. To take the standard layer alone, pass strict=False "
            "(--no-strict on the command line). To keep it all, write its class in Flax and fill "
            "that with fnrnn.load_into."
        )


def _remarks(contents: Contents, found: list[StoredLayer]) -> list[str]:
    if_empty = None if any(layer.info for layer in found) else contents.if_empty
    return [*contents.remarks, *filter(None, [if_empty, contents.problem])]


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


def _title(name: str, kind: str = "layer") -> str:
    return f"the {kind} {name!r}" if name else f"the {kind}"


def _cannot_load(name: str, layer: StoredLayer) -> str:
    return f"{_title(name)} cannot be loaded: {layer.problem}."


def _join(phrases: Sequence[str], separator: str) -> str:
    if len(phrases) > _MOST_LISTED:
        phrases = [*phrases[:_MOST_LISTED], f"and {len(phrases) - _MOST_LISTED} more"]
    return separator.join(phrases)
