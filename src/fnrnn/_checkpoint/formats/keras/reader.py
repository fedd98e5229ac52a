"""Keras's files: finds the weights of each recurrent layer, and its configuration if there is one.

A `.h5` file keeps a cell's `kernel`, `recurrent_kernel` and `bias` *by name*, in a group under its
layer's name. A `.weights.h5` file, which is also inside a `.keras` archive, keeps them *by class*:
as `cell/vars/0` to `2`, under the name of the layer's class and a count.
"""

import json
import mmap
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from fnrnn._checkpoint.contents import Contents, StoredLayer, Tensors, parsing, unique
from fnrnn._checkpoint.formats.keras import config as keras_config
from fnrnn._checkpoint.formats.keras import layers as keras_layers
from fnrnn._checkpoint.formats.keras.cells import Version
from fnrnn._checkpoint.formats.keras.config import Described
from fnrnn._checkpoint.formats.keras.hdf5 import Hdf5, Place
from fnrnn._checkpoint.formats.keras.layers import Direction
from fnrnn._checkpoint.limits import MAX_HEADER_BYTES, check_limit

WEIGHTS = "model.weights.h5"
_VARIABLES = {"0": "kernel", "1": "recurrent_kernel", "2": "bias"}
_CONTAINERS = ("layers", "_layer_checkpoint_dependencies")
_CELL = re.compile(r"(.*_)?cell(_\d+)?")
_KERAS_1 = re.compile(r".*_U(_[ifcozrh])?(:0)?")


def read_model(members: Collection[str], view: Callable[[str], mmap.mmap | memoryview]) -> Contents:
    """Index a `.keras` file, or the same as a folder. `view` gives the bytes of a member."""
    documents = {}
    for name in {"config.json", "metadata.json"}.intersection(members):
        check_limit(len(data := view(name)), MAX_HEADER_BYTES, "bytes of header")
        with parsing(repr(name)):
            documents[name] = dict(json.loads(bytes(data)))
    version = documents.get("metadata.json", {}).get("keras_version")
    return _index(Hdf5(view(WEIGHTS)), documents.get("config.json"), version)


def read(*shards: mmap.mmap) -> Contents:
    """Index a `.h5` or `.weights.h5` file, or all the shards of one."""
    file = Hdf5(*shards)
    text = file.text((), "model_config")
    with parsing("the Keras configuration"):
        config = json.loads(text) if text else None
    version = file.text((), "keras_version") or file.text(("model_weights",), "keras_version")
    return _index(file, config, version)


def is_whole(data: mmap.mmap) -> bool:
    """Whether a `.weights.h5` file has its model's own group, which later shards lack."""
    return Hdf5(data).has_group(("vars",))


def _index(file: Hdf5, config: keras_config.Serialised | None, version: object) -> Contents:
    tensors: Tensors = {}
    for place, tensor in file.tensors.items():
        tensors[unique(".".join(place), tensors)] = tensor

    def layers() -> list[StoredLayer]:
        with parsing("the Keras configuration"):
            return _Layers(file, keras_config.describe(config)).read(Version.of(version))

    if any(_cells(file)):
        return Contents(tensors, layers=layers)
    is_old = any(_KERAS_1.fullmatch(place[-1]) for place in file.tensors)
    old = "Its recurrent weights are in the layout of Keras 1. Load and save it with Keras 2."
    return Contents(tensors, remarks=(old,) if is_old else ())


def _cells(file: Hdf5) -> Iterator[tuple[Place, Tensors]]:
    """The group of each cell's weights, and those under the names that a `.h5` file gives them."""
    groups: dict[Place, Tensors] = defaultdict(dict)
    for (*place, name), tensor in file.tensors.items():
        groups[tuple(place)][name.partition(":")[0]] = tensor
    for place, weights in groups.items():
        if place[-1:] == ("vars",) and _CELL.fullmatch("".join(place[-2:-1])) and len(weights) > 1:
            yield (
                place[:-1],
                {_VARIABLES.get(name, name): tensor for name, tensor in weights.items()},
            )
        elif "recurrent_kernel" in weights and place[:1] != ("optimizer_weights",):
            inner = place[1:] if place[:1] == ("model_weights",) else place
            yield inner or ("",), weights


def _without_containers(place: Place) -> Place:
    return tuple(part for part in place if part not in _CONTAINERS)


class _Layers:
    """Matches the cells of a file with the layers of its configuration."""

    def __init__(self, file: Hdf5, described: list[Described]) -> None:
        self._file, self._described = file, described
        self._is_by_class = any(place[-2:] == ("vars", "0") for place in file.tensors)
        self._by_top: dict[Place, list[Described]] = defaultdict(list)
        self._cell_names: set[str] = set()
        for description in described:
            self._by_top[
                (description.place if self._is_by_class else description.names)[:1]
            ].append(description)
            for direction in keras_config.directions_of(description.layer):
                if direction["class_name"] == "RNN":
                    cells = (direction["config"]["cell"], *keras_config.cells_of(direction))
                    self._cell_names.update(cell["config"].get("name") for cell in cells)

    def read(self, version: Version) -> list[StoredLayer]:
        """In the configuration's order."""
        ranks = {id(description): rank for rank, description in enumerate(self._described)}
        found: list[tuple[int, StoredLayer]] = []
        names: set[str] = set()
        for place, directions in self._layers():
            description = self._description(place, directions)
            names.add(name := unique(self._name(place, description), names))
            layers = keras_layers.to_layers(name, directions, description, version)
            found += [(ranks.get(id(description), len(ranks)), layer) for layer in layers]
        return [layer for _, layer in sorted(found, key=lambda entry: entry[0])]

    def _layers(self) -> Iterator[tuple[Place, list[Direction]]]:
        """Each layer's group, and its one or two directions."""
        found: dict[Place, Direction] = defaultdict(dict)
        for place, weights in _cells(self._file):
            found[self._holder(place)][place[-1]] = weights
        siblings: dict[Place, list[Place]] = defaultdict(list)
        for place in sorted(found, key=lambda place: not place[-1].startswith("forward_")):
            siblings[place[:-1]].append(place)
        for place, direction in found.items():
            pair, description = siblings[place[:-1]], self._description(place, [direction])
            is_pair = len(place) > 1 and len(pair) == 2 and pair[0][-1].startswith("forward_")
            if not is_pair or (description and description.layer["class_name"] != "Bidirectional"):
                yield place, [direction]
            elif place == pair[0]:
                yield place[:-1], [found[half] for half in pair]

    def _holder(self, cell: Place) -> Place:
        """The group of the layer or the direction that a cell belongs to."""
        if self._is_by_class:
            if len(cell) > 3 and cell[-3:-1] == ("cell", "cells"):
                return cell[:-3]
            return cell[:-1] if len(cell) > 1 and cell[-1] == "cell" else cell
        if len(cell) > 2 and (self._is_cell(cell[-1]) or re.match("(for|back)ward_", cell[-2])):
            cell = cell[:-1]
            is_stack = cell[-1].startswith("stacked_rnn_cells") or cell[-1] in self._cell_names
            return cell[:-1] if len(cell) > 2 and is_stack else cell
        return cell

    def _is_cell(self, name: str) -> bool:
        return name in self._cell_names or bool(_CELL.fullmatch(name))

    def _description(self, place: Place, directions: list[Direction]) -> Described | None:
        """None unless just one layer of the configuration can be the one at `place`."""
        if self._is_by_class:
            plain = _without_containers(place)
            cells = [(*place, cell) for cell in directions[0]]
            names = {self._stored_name(group) for group in (place, *cells)}
            rivals = [
                description
                for description in (*self._by_top[plain[:1]], *self._by_top[()])
                if (
                    plain[: len(description.place)] == description.place
                    and description.names[-1] in names
                    if description.is_in_custom
                    else plain == description.place
                )
            ]
        else:
            parts = {*place[1:], *directions[0]}
            rivals = [
                description
                for description in self._by_top[place[:1]]
                if len(description.names) == 1 or description.names[-1] in parts
            ]
        return rivals[0] if len(rivals) == 1 else None

    def _stored_name(self, place: Place) -> str | None:
        return self._file.text((*place, "vars"), "name")

    def _name(self, place: Place, described: Described | None) -> str:
        if described:
            return ".".join(described.names)
        if not self._is_by_class:
            return place[0] if place[-1].startswith(place[0]) else f"{place[0]}.{place[-1]}"
        plain = _without_containers(place)
        is_in_models = place == tuple(part for name in plain for part in ("layers", name))
        return (is_in_models and self._stored_name(place)) or ".".join(plain)
