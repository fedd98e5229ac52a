"""Layers that feed each other, as one layer with `num_layers`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fnrnn._checkpoint.contents import Stored, StoredLayer, direction_count
from fnrnn._nnx import default_state


def stacked(name: str, layers: Sequence[StoredLayer]) -> StoredLayer | None:
    """None if they are not alike, as the layers of one of PyTorch's modules are."""
    first = layers[0].info
    if first is None or any(layer.problem or layer.equations for layer in layers):
        return None
    above = replace(first, input_size=direction_count(first.bidirectional) * first.hidden_size)
    for layer in layers[1:]:
        if (layer.info, layer.settings) != (replace(above, name=layer.name), layers[0].settings):
            return None
    weights = {
        key.replace("_l0", f"_l{index}"): weight
        for index, layer in enumerate(layers)
        for key, weight in layer.weights.items()
    }
    for key in weights.keys() & default_state.NAMES:
        given = {
            i: part.weights[key].read() for i, part in enumerate(layers) if key in part.weights
        }
        if len({array.shape[1] for array in given.values()} - {1}) > 1:
            return None
        zeros = np.zeros_like(max(given.values(), key=np.size))
        parts = [zeros + given.get(index, zeros) for index in range(len(layers))]
        weights[key] = Stored.of(np.concatenate(parts))
    return StoredLayer(
        name,
        replace(first, name=name, num_layers=len(layers)),
        weights,
        layers[0].settings,
        surplus=next(filter(None, (layer.surplus for layer in layers)), None),
        notes=tuple(dict.fromkeys(note for layer in layers for note in layer.notes)),
    )
