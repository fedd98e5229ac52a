"""Finds recurrent layers among named tensors, and infers each one's structure from its shapes."""

import re
from collections import Counter, defaultdict
from dataclasses import asdict, replace

import numpy as np

from fnrnn import _layout
from fnrnn._checkpoint import variants, wrappers
from fnrnn._checkpoint.contents import (
    FLOATS,
    Contents,
    LayerInfo,
    Record,
    Refused,
    Stored,
    StoredLayer,
    Tensors,
    direction_count,
    parsing,
    weight_shapes,
)
from fnrnn._errors import ShapeError
from fnrnn._models.paths import joined
from fnrnn._nnx import default_state

_PARAMETER = re.compile(
    r"(?:(?P<prefix>.*)[._/])??"
    r"(?P<type>weight|w|bias|b)(?P<rest>_(?:ih|hh|hr)(?P<layer>_l\d+(?:_reverse)?)?)"
    r"(?P<part>_(?:orig|raw|mask|g|u|v))?",  # what is left of a wrapper that was not resolved
    re.DOTALL,
)
_SPELLED_OUT = {"w": "weight", "b": "bias"}  # as in the signatures of PyTorch's cell functions
_QUANTISED = re.compile(r"(?:(.*?)\.)??_(?:all_weight_values|packed_weight_[ih]h).*", re.DOTALL)
_STRUCTURE = (
    "kind",
    "input_size",
    "hidden_size",
    "num_layers",
    "bidirectional",
    "proj_size",
    "bias",
)


def find_layers(contents: Contents) -> list[StoredLayer]:
    """Every layer in a file, in the file's order, under its name in the file."""
    found = contents.layers() if contents.layers else _group_tensors(contents)
    return [_check_dtypes(layer) for layer in found]


def other_tensors(contents: Contents, layer: StoredLayer) -> list[str]:
    """The tensors under a layer's prefix that are not its weights, such as those of a norm."""
    if contents.layers:
        return []
    expected = {joined(layer.name, key) for key in layer.weights} | set(contents.constants)
    if layer.equations:
        expected |= variants.tensor_names(layer.name)
    absent = {key: Refused(reason) for key, reason in contents.elsewhere.items()}
    return [
        key
        for key in wrappers.resolve(contents.tensors | contents.aliases | absent)
        if key not in expected
        and (not layer.name or key.startswith(f"{layer.name}."))
        and not ((match := _PARAMETER.fullmatch(key)) and (match["prefix"] or "") == layer.name)
    ]


def shown_names(layers: list[StoredLayer]) -> list[str]:
    """Each layer's name without its wrappers, unless two layers would then share one."""
    plain = [wrappers.plain_name(layer.name) for layer in layers]
    counts = Counter(plain)
    return [p if counts[p] == 1 else layer.name for p, layer in zip(plain, layers, strict=True)]


def _group_tensors(contents: Contents) -> list[StoredLayer]:
    groups = _groups(contents.tensors | contents.aliases)
    absent = _groups({key: Refused(reason) for key, reason in contents.elsewhere.items()})
    absent = {wrappers.plain_name(name): group for name, group in absent.items()}
    found = [
        _assemble(
            name, group | absent.get(wrappers.plain_name(name), {}), contents.records.get(name, {})
        )
        for name, group in groups.items()
    ]
    for name, record in contents.records.items():
        if record.get("kind") == "Recurrent":
            with parsing(f"the record of {name!r}"):
                found.append(variants.from_record(name, record, contents.tensors))
    return [_with_record(layer, contents) for layer in found]


def _with_record(layer: StoredLayer, contents: Contents) -> StoredLayer:
    """With the default state and the code of its own that the file records for it."""
    record, info = contents.records.get(layer.name, {}), layer.info
    if "class" in record:
        layer = replace(layer, surplus=f"is a {record['class']}, whose call may compute more")
    elif record.get("hooks"):
        layer = replace(layer, surplus="has hooks, which may change what it computes")
    if not (record.get("default_state") and info):
        return layer
    count, weights = info.num_layers * direction_count(info.bidirectional), dict(layer.weights)
    for key in default_state.NAMES[: 2 if info.kind == "LSTM" else 1]:
        tensor = contents.tensors.get(joined(layer.name, key))
        if not isinstance(tensor, Stored) or len(tensor.shape) != 3:
            return replace(layer, problem=f"its {key} is missing")
        weights[key] = tensor
        if tensor.shape != (count, weights["initial_h"].shape[1], info.hidden_size):
            return replace(layer, problem=f"its {key} has the wrong shape, {tensor.shape}")
    return replace(layer, weights=weights)


def _groups(tensors: Tensors) -> dict[str, Tensors]:
    """The tensors of each layer, under PyTorch's names."""
    groups: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in wrappers.resolve(tensors).items():
        if isinstance(tensor, Refused) and (match := _QUANTISED.fullmatch(key)):
            groups[match[1] or ""]["weight_hh"] = tensor
        elif match := _PARAMETER.fullmatch(key):
            group = groups[match["prefix"] or ""]
            name = _SPELLED_OUT.get(match["type"], match["type"]) + match["rest"]
            if match["part"]:
                only = Refused(f"is missing; there is only {key!r}")
                group.setdefault(name, tensor if isinstance(tensor, Refused) else only)
            elif isinstance(group.get(name), Stored):
                group[name] = Refused("is there under two spellings")
            else:
                group[name] = tensor
    return groups


def _assemble(name: str, tensors: Tensors, record: Record) -> StoredLayer:
    weights = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, Refused):
            return StoredLayer(name, problem=f"its {key} {tensor.reason}")
        weights[key] = tensor
    is_cell = not any(_layout.NAME.fullmatch(key) for key in weights)
    try:
        layout = _layout.infer({key: w.shape for key, w in weights.items()}, single_step=is_cell)
    except ShapeError as error:
        return StoredLayer(name, problem=str(error).rstrip("."))
    if layout.proj_size and (is_cell or layout.proj_size >= layout.hidden_size):
        return StoredLayer(name, problem="PyTorch has no layer with such a weight_hr")
    info = LayerInfo(
        name,
        layout.mode.partition("_")[0].upper() + ("Cell" if is_cell else ""),
        layout.input_size,
        layout.hidden_size,
        layout.num_layers,
        layout.bidirectional,
        layout.proj_size,
        layout.bias_ih or layout.bias_hh,
    )
    inferred = asdict(info)
    for key in _STRUCTURE:
        if key in record and record[key] != inferred[key]:
            problem = f"the file says {key}={record[key]!r}, but its weights {inferred[key]!r}"
            return StoredLayer(name, problem=problem)
    # A lone bias gets zeros for its partner.
    dtype = next(iter(weights.values())).dtype
    weights = {
        key: weights.get(key) or Stored.of(np.broadcast_to(np.zeros((), dtype), shape))
        for key, shape in weight_shapes(info).items()
    }
    return StoredLayer(name, info, weights, {k: v for k, v in record.items() if k not in inferred})


def _check_dtypes(layer: StoredLayer) -> StoredLayer:
    for name, weight in layer.weights.items():
        if weight.dtype not in FLOATS:
            expected = ", ".join(dtype.name for dtype in FLOATS)
            return replace(layer, problem=f"its {name} is {weight.dtype}, not one of {expected}")
    return layer
