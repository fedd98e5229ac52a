"""Turns one of Keras's recurrent layers into ours, with its directions and stacked cells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fnrnn._base import checks
from fnrnn._checkpoint import variants
from fnrnn._checkpoint.contents import (
    Keywords,
    LayerInfo,
    Order,
    StoredLayer,
    Tensors,
    Unreadable,
    weight_shapes,
)
from fnrnn._checkpoint.formats.keras import config as keras_config
from fnrnn._checkpoint.formats.keras.cells import KerasCell, Version
from fnrnn._checkpoint.formats.keras.config import Described, Serialised
from fnrnn._checkpoint.stacking import stacked
from fnrnn._modules.arguments import check_merge

# The weights of each cell of one direction, under the name of the cell's group.
Direction = dict[str, Tensors]
# One cell's configuration with its class and its layer's, or nothing if the file does not say.
Settings = Mapping[str, Any]

KEYWORDS = (
    *("activation", "recurrent_activation", "reset_after"),
    *("go_backwards", "merge_mode", "keras_version"),
)


def keywords_of(info: LayerInfo) -> list[str]:
    """Those of the `KEYWORDS` that decide something which the layer's weights cannot tell."""
    keywords = ["activation"]
    if info.kind != "RNN":
        keywords.append("recurrent_activation")
    if info.kind == "GRU" and not info.bias:
        keywords.append("reset_after")
    return [*keywords, "merge_mode" if info.bidirectional else "go_backwards", "keras_version"]


def to_layers(
    name: str, directions: Sequence[Direction], described: Described | None, version: Version
) -> list[StoredLayer]:
    """One layer, or where it stacks cells that are not alike, a layer for each."""
    try:
        levels = _levels(directions, described)
    except Unreadable as error:
        return [StoredLayer(name, problem=str(error))]
    notes = tuple(_notes(described)) if described else ()
    if len(levels) == 1:
        return [_layer(name, next(iter(levels.values())), version, notes, {})]

    def each(given: Settings) -> list[StoredLayer]:
        return [_layer(f"{name}.{c}", level, version, notes, given) for c, level in levels.items()]

    def whole(given: Settings) -> StoredLayer:
        unlike = StoredLayer(name, problem="PyTorch has no stack of cells with those settings")
        return stacked(name, each(given)) or unlike

    # Only the configuration tells the order of the cells.
    layers = each({})
    if described and (stack := stacked(name, layers)) and (keywords := layers[0].keywords):
        return [replace(stack, keywords=keywords._replace(apply=whole))]
    return layers


def _levels(
    directions: Sequence[Direction], described: Described | None
) -> dict[str, list[tuple[Tensors, Settings]]]:
    """For each cell of the stack, from the input up, its weights and settings in each direction."""
    if len(directions) > 1 and any(len(direction) > 1 for direction in directions):
        raise Unreadable("it stacks several cells in each of two directions")
    if described is None:
        if len(directions) > 1:
            return {"": [(weights, {}) for cells in directions for weights in cells.values()]}
        return {group: [(weights, {})] for group, weights in directions[0].items()}
    layers = keras_config.directions_of(described.layer)
    if len(layers) != len(directions):
        raise Unreadable(f"it has {len(layers)} directions, but weights for {len(directions)}")
    merge = {"merge_mode": described.layer["config"].get("merge_mode", "concat")}
    levels: dict[str, list[tuple[Tensors, Settings]]] = {}
    for layer, direction in zip(layers, directions, strict=True):
        for level, (cell, weights) in enumerate(_paired(keras_config.cells_of(layer), direction)):
            settings = layer["config"] | cell["config"] | merge | {"class_name": cell["class_name"]}
            if level:  # The first cell's output is already in the order of the steps taken.
                settings["go_backwards"] = False
            levels.setdefault(str(level), []).append((weights, settings))
    return levels


def _paired(cells: list[Serialised], direction: Direction) -> list[tuple[Serialised, Tensors]]:
    """Each cell with its weights, whose group is named after the cell or after its class."""
    if len(cells) == len(direction) == 1:
        return list(zip(cells, direction.values(), strict=True))
    by_name, by_class = (
        [cell["config"].get("name") for cell in cells],
        keras_config.groups_of(cells),
    )
    for groups in by_name, by_class:
        if len(groups) == len(direction) and set(groups) == direction.keys():
            return [(cell, direction[group]) for cell, group in zip(cells, groups, strict=True)]
    raise Unreadable(f"it stacks the cells {by_name}, but has weights for {list(direction)}")


def _notes(described: Described) -> Iterator[str]:
    """What Keras does that is an argument of the call here."""
    if described.is_masked:
        yield (
            "gets a mask in Keras, from Masking or mask_zero. Pass that to each call as mask=. "
            "The output at a masked step is then 0, where Keras may repeat the one before."
        )
    if any(
        layer["config"].get("stateful") for layer in keras_config.directions_of(described.layer)
    ):
        yield "is stateful in Keras. Pass the state that each call returns to the next as hx=."


def _layer(
    name: str,
    directions: Sequence[tuple[Tensors, Settings]],
    version: Version,
    notes: tuple[str, ...],
    given: Settings,
) -> StoredLayer:
    """One cell in each direction. The `given` keywords win over the file."""
    reread = partial(_layer, name, directions, version, notes)
    version = Version.of(given["keras_version"]) if "keras_version" in given else version
    try:
        cells = [KerasCell(weights, settings, version, given) for weights, settings in directions]
        if len({(cell.kind, cell.sizes, cell.has_bias) for cell in cells}) > 1:
            raise Unreadable("its directions differ in kind or size")
    except Unreadable as error:
        return StoredLayer(name, problem=str(error))
    first, is_both = cells[0], len(cells) > 1
    info = LayerInfo(name, first.kind, *first.sizes, 1, is_both, 0, first.has_bias)
    taken = tuple(keywords_of(info))
    usual = {key: first.settings[key] for key in taken if key in first.settings}
    keywords = Keywords(taken, {} if directions[0][1] else usual, reread)
    try:
        order = _order(first.settings, is_both)
        equations = [cell.equations() for cell in cells]
    except Unreadable as error:
        return StoredLayer(name, problem=str(error), keywords=keywords)
    weights = zip(weight_shapes(info), (w for cell in cells for w in cell.weights()), strict=True)
    settings = {"batch_first": not first.settings.get("time_major")}
    stored = StoredLayer(name, info, dict(weights), settings, keywords=keywords, notes=notes)
    return variants.computing(stored, equations, order)


def _order(settings: Settings, is_both: bool) -> Order:
    backwards = checks.flag("go_backwards", settings["go_backwards"])
    if not is_both:
        return Order(reverse=backwards, keep_order=not backwards)
    if backwards:
        raise Unreadable("the first of its two directions goes backwards")
    return Order(merge=check_merge(settings["merge_mode"], "merge_mode"))
