"""Finds the recurrent layers in a Keras model's configuration, and where their weights lie."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fnrnn._checkpoint.formats.keras.hdf5 import Place
from fnrnn._checkpoint.limits import MAX_DEPTH, check_limit

# A layer as Keras serialises it: its "class_name" and its "config".
Serialised = Mapping[str, Any]


@dataclass(frozen=True)
class Described:
    """A recurrent layer, with `Bidirectional` as one.

    Attributes:
        names: Its own and those of the layers around it, from the top.
        place: Its group in a `.weights.h5` file, or that of the custom layer that holds it.
        is_in_custom: Whether a custom layer holds it, under an attribute that is not recorded.
        is_masked: Whether a layer before it makes a mask.
    """

    names: Place
    place: Place
    layer: Serialised
    is_in_custom: bool
    is_masked: bool


def describe(model: Serialised | None) -> list[Described]:
    """In the order of the model's layers."""
    return list(_describe(model, (), (), is_in_custom=False, is_masked=False)) if model else []


def cells_of(layer: Serialised) -> list[Serialised]:
    """The cells that one direction stacks. A `GRU` or an `LSTM` is its own cell."""
    cell = layer["config"]["cell"] if layer["class_name"] == "RNN" else layer
    return cell["config"]["cells"] if cell["class_name"] == "StackedRNNCells" else [cell]


def directions_of(layer: Serialised) -> list[Serialised]:
    config = layer["config"]
    if layer["class_name"] != "Bidirectional":
        return [layer]
    return [config["layer"], config.get("backward_layer") or config["layer"]]


def groups_of(layers: Sequence[Serialised]) -> list[str]:
    """A `.weights.h5` file names the items of a list by their class and a count."""
    counts, groups = Counter[str](), []
    for layer in layers:
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        groups.append(f"{kind}_{counts[kind]}" if counts[kind] else kind)
        counts[kind] += 1
    return groups


def _describe(
    layer: Serialised, names: Place, place: Place, is_in_custom: bool, is_masked: bool
) -> Iterator[Described]:
    check_limit(len(names), MAX_DEPTH, "levels of nesting")
    config = layer.get("config", {})
    if inner_layers := _layers_of_model(layer):
        masked: set[str] = set()
        for inner, group in zip(inner_layers, groups_of(inner_layers), strict=True):
            name = inner["config"].get("name", group)
            # A `Sequential` has no connections. Each of its layers follows all earlier ones.
            sources = set(_strings(inner["inbound_nodes"])) if "inbound_nodes" in inner else masked
            gets_mask = is_masked or not masked.isdisjoint(sources)
            inner_place = place if is_in_custom else (*place, group)
            yield from _describe(inner, (*names, name), inner_place, is_in_custom, gets_mask)
            if _makes_mask(inner) or (gets_mask and not _is_pooling(inner)):
                masked.add(name)
    elif layer["class_name"] == "TimeDistributed":
        inner_place = place if is_in_custom else (*place, "layer")
        yield from _describe(config["layer"], names, inner_place, is_in_custom, is_masked)
    elif _is_recurrent(layer):
        yield Described(names, place, layer, is_in_custom, is_masked)
    else:
        for inner in _serialised_in(config):
            name = inner["config"].get("name", "")
            yield from _describe(inner, (*names, name), place, True, is_masked)


def _layers_of_model(layer: Serialised) -> list[Serialised]:
    """Those of a `Sequential` or a functional model. A custom layer's "layers" may be anything."""
    config = layer.get("config", {})
    if isinstance(config, list):  # `Sequential`, before Keras 2.2
        return config
    is_model = layer["class_name"] == "Sequential" or "input_layers" in config
    return config["layers"] if is_model else []


def _is_recurrent(layer: Serialised) -> bool:
    """Whether its weights may be a cell's, under any class."""
    keys = {"go_backwards", "recurrent_initializer"}
    return layer["class_name"] == "Bidirectional" or not keys.isdisjoint(layer.get("config", {}))


def _makes_mask(layer: Serialised) -> bool:
    config = layer["config"]
    if layer["class_name"] == "Masking" or (isinstance(config, dict) and config.get("mask_zero")):
        return True
    return any(map(_makes_mask, _serialised_in(config)))


def _is_pooling(layer: Serialised) -> bool:
    """Whether it gives one vector for each sequence, and so ends a mask."""
    return any(
        direction["config"].get("return_sequences") is False for direction in directions_of(layer)
    )


def _serialised_in(value: object) -> Iterator[Serialised]:
    """The outermost objects in a configuration."""
    if isinstance(value, dict) and "class_name" in value and isinstance(value.get("config"), dict):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _serialised_in(item)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
