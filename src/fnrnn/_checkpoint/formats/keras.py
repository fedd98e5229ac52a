"""Keras's files: finds the weights of each recurrent layer, and its configuration if there is one.

A `.h5` file keeps a cell's `kernel`, `recurrent_kernel` and `bias` in a group under its layer's
name. A `.weights.h5` file, which is also inside a `.keras` archive, keeps them as `cell/vars/0` to
`2`, under the name of the layer's class and a count.
"""

import json
import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fnrnn._checkpoint.contents import Contents, StoredLayer, Tensors, parsing, unique
from fnrnn._checkpoint.formats import keras_cells
from fnrnn._checkpoint.formats.archive import Archive
from fnrnn._checkpoint.formats.hdf5 import Hdf5, Place
from fnrnn._checkpoint.limits import MAX_DEPTH, MAX_HEADER_BYTES, check_limit

WEIGHTS = "model.weights.h5"
_VARIABLES = {"0": "kernel", "1": "recurrent_kernel", "2": "bias"}
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies")
_CELL = re.compile(r"(.*_)?cell(_\d+)?")
_KERAS_1 = re.compile(r".*_U(_[ifcozrh])?(:0)?")


@dataclass(frozen=True)
class _Described:
    """A layer of the configuration: its names from the top, and its place in `.weights.h5`."""

    names: Place
    place: Place
    layer: Any


def read_archive(archive: Archive) -> Contents:
    """Index a `.keras` file."""
    documents = {}
    for name in archive.members.keys() & {"config.json", "metadata.json"}:
        check_limit(archive.size(name), MAX_HEADER_BYTES, "bytes of header")
        with parsing(repr(name)):
            documents[name] = dict(json.loads(bytes(archive.view(name))))
    version = documents.get("metadata.json", {}).get("keras_version")
    return _index(Hdf5(archive.view(WEIGHTS)), documents.get("config.json"), version)


def read(data: mmap.mmap) -> Contents:
    """Index a `.h5` or `.weights.h5` file."""
    file = Hdf5(data)
    text = file.text((), "model_config")
    with parsing("the Keras configuration"):
        config = json.loads(text) if text else None
    version = file.text((), "keras_version") or file.text(("model_weights",), "keras_version")
    return _index(file, config, version)


def _index(file: Hdf5, config: Any, version: Any) -> Contents:
    tensors: Tensors = {}
    for place, tensor in file.tensors.items():
        tensors[unique(".".join(place), tensors)] = tensor

    def layers() -> list[StoredLayer]:
        with parsing("the Keras configuration"):
            return _layers(file, list(_describe(config, (), ())), keras_cells.Version.of(version))

    if any(_cells(file)):
        return Contents(tensors, layers=layers)
    is_old = any(_KERAS_1.fullmatch(place[-1]) for place in file.tensors)
    old = "Its recurrent weights are in the layout of Keras 1. Load and save it with Keras 2."
    return Contents(tensors, remarks=(old,) * is_old)


def _describe(layer: Any, names: Place, place: Place) -> Iterator[_Described]:
    """Each layer of a model that holds no other, with `Bidirectional` as one."""
    check_limit(len(names), MAX_DEPTH, "levels of nesting")
    config = layer.get("config", {}) if layer else {"layers": []}
    if isinstance(config, list) or "layers" in config:  # Before Keras 2.2, `Sequential` had a list.
        counts = Counter[str]()
        for inner in config if isinstance(config, list) else config["layers"]:
            kind = _snake_case(inner["class_name"])
            own = f"{kind}_{counts[kind]}" if counts[kind] else kind
            counts[kind] += 1
            yield from _describe(inner, (*names, inner["config"].get("name", own)), (*place, own))
    elif layer["class_name"] == "TimeDistributed":
        yield from _describe(config["layer"], names, (*place, "layer"))
    elif keras_cells.is_recurrent(layer):
        yield _Described(names, place, layer)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _cells(file: Hdf5) -> Iterator[tuple[Place, Tensors]]:
    """The weights of each cell, under the place of the layer or direction that holds it."""
    groups: dict[Place, Tensors] = defaultdict(dict)
    for (*place, name), tensor in file.tensors.items():
        groups[tuple(place)][name.partition(":")[0]] = tensor
    for place, own in groups.items():
        if place[-1:] == ("vars",) and _CELL.fullmatch("".join(place[-2:-1])) and len(own) > 1:
            place = tuple(part for part in place[:-1] if part not in _CONTAINERS)
            own = {_VARIABLES.get(name, name): tensor for name, tensor in own.items()}
            yield place[:-1] if len(place) > 1 and place[-1] == "cell" else place, own
        elif "recurrent_kernel" in own and place[:1] != ("optimizer_weights",):
            place = place[place[:1] == ("model_weights",) :] or ("",)
            yield place[:-1] if len(place) > 2 and _CELL.fullmatch(place[-1]) else place, own


def _layers(
    file: Hdf5, described: list[_Described], version: keras_cells.Version
) -> list[StoredLayer]:
    found: dict[Place, list[Tensors]] = defaultdict(list)
    for place, weights in _cells(file):
        found[place].append(weights)
    is_by_class = any(place[-2:] == ("vars", "0") for place in file.tensors)
    by_place = {own.place: own for own in described}
    by_top: dict[Place, list[_Described]] = defaultdict(list)
    for own in described:
        by_top[own.names[:1]].append(own)

    def description(place: Place) -> _Described | None:
        if is_by_class:
            return by_place.get(place)
        rivals = by_top[place[:1]]
        rivals = [own for own in rivals if len(own.names) == 1 or own.names[-1] in place[1:]]
        return rivals[0] if len(rivals) == 1 else None

    siblings: dict[Place, list[Place]] = defaultdict(list)
    for place in sorted(found, key=lambda place: not place[-1].startswith("forward_")):
        siblings[place[:-1]].append(place)
    layers: dict[str, tuple[int, StoredLayer]] = {}
    order = {id(own): index for index, own in enumerate(described)}
    for place in found:
        pair, own = siblings[place[:-1]], description(place)
        is_pair = len(place) > 1 and len(pair) == 2 and pair[0][-1].startswith("forward_")
        is_pair &= own is None or own.layer["class_name"] == "Bidirectional"
        if is_pair and place == pair[1]:
            continue
        cells = [found[half] for half in pair] if is_pair else [found[place]]
        place = place[:-1] if is_pair else place
        own = own or description(place)
        name = unique(_name(file, place, own, is_by_class), layers)
        if any(len(stacked) > 1 for stacked in cells):
            layer = StoredLayer(name, problem="it stacks several cells in one layer")
        else:
            weights = [stacked[0] for stacked in cells]
            layer = keras_cells.to_layer(name, weights, own and own.layer, version)
        layers[name] = order.get(id(own), len(order)), layer
    return [layer for _, layer in sorted(layers.values(), key=lambda entry: entry[0])]


def _name(file: Hdf5, place: Place, described: _Described | None, is_by_class: bool) -> str:
    if described:
        return ".".join(described.names)
    if is_by_class:
        group = tuple(part for name in place for part in ("layers", name))
        return file.text((*group, "vars"), "name") or ".".join(place)
    return place[0] if place[-1].startswith(place[0]) else f"{place[0]}.{place[-1]}"
