"""Layers that PyTorch cannot express, as a `Recurrent` of variant cells and in our own files."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fnrnn import _checks, _ops, _recurrent
from fnrnn._checkpoint import layers
from fnrnn._checkpoint.contents import LayerInfo, Stored, StoredLayer, Tensors, weight_shapes
from fnrnn._checkpoint.slots import joined
from fnrnn._nnx import Recurrent
from fnrnn._nnx.variant import ACTIVATIONS, USUAL, Activation, Equations, VariantCell

OPTIONS = ("batch_first", "param_dtype", "precision", "implementation", "checkpoint_every", "rngs")

# A `StoredLayer` has PyTorch's names for a variant cell's attributes.
_ATTRIBUTES = {
    "weight_ih": "input_weight",
    "weight_hh": "state_weight",
    "bias_ih": "input_bias",
    "bias_hh": "state_bias",
    "peepholes": "peepholes",
}
_DIRECTIONS = {"cell": "_l0", "reverse_cell": "_l0_reverse"}


def computing(layer: StoredLayer, equations: Sequence[Equations], reverse: bool) -> StoredLayer:
    """`layer` with these equations for its directions. It stays one of ours if it can."""
    if reverse or len(set(equations)) > 1 or equations[0].differences():
        return replace(layer, equations=tuple(equations), reverse=reverse)
    settings = {"nonlinearity": equations[0].activations[0].name}
    return replace(layer, settings={**layer.settings, **settings})


def build(stored: StoredLayer, weights: Mapping[str, np.ndarray], arguments: Any) -> Recurrent:
    """Make the layer. `arguments` are among `OPTIONS`."""
    dtype = arguments.get("param_dtype") or layers.storage_dtype(weights)
    dtype = _checks.float_dtype("param_dtype", dtype)
    precision, cells = _ops.check_precision(arguments.get("precision")), []
    for equations, suffix in zip(stored.equations, _DIRECTIONS.values(), strict=False):
        names = {new: old + suffix for old, new in _ATTRIBUTES.items() if old + suffix in weights}
        own = {new: layers.rounded(weights[old], dtype) for new, old in names.items()}
        cells.append(VariantCell(equations, own, precision))
    options = arguments.keys() & {"batch_first", "implementation", "checkpoint_every"}
    return Recurrent(*cells, reverse=stored.reverse, **{key: arguments[key] for key in options})


def is_variant(layer: Any) -> bool:
    cells = _recurrent.cells_of(layer) if isinstance(layer, Recurrent) else [None]
    return all(isinstance(cell, VariantCell) for cell in cells)


def describe(layer: Any) -> str:
    """Its kind, and what sets it apart from PyTorch's."""
    own = [cell.equations for cell in _recurrent.cells_of(layer)]
    phrases = [phrase for equations in own for phrase in equations.differences()]
    phrases += ["only the reverse direction"] * layer.reverse
    phrases = dict.fromkeys(phrases or ["other activations in each direction"])
    return f"{'a' if own[0].kind == 'GRU' else 'an'} {own[0].kind} with {' and '.join(phrases)}"


def refuse(layer: Any, action: str, advice: str) -> None:
    """Raise if `layer` is a variant."""
    if is_variant(layer):
        raise ValueError(
            f"This layer cannot be {action}: it is {describe(layer)}, which PyTorch's layers "
            f"cannot express. {advice}"
        )


def record_of(layer: Any) -> dict[str, Any]:
    """What one of our files says of it."""
    cells = [asdict(cell.equations) for cell in _recurrent.cells_of(layer)]
    options = {"batch_first": bool(layer.batch_first), "reverse": bool(layer.reverse)}
    return {"kind": "Recurrent", "cells": cells, **options}


def from_record(name: str, record: Mapping[str, Any], tensors: Tensors) -> StoredLayer:
    """The inverse of `record_of`. It raises whatever a damaged record causes."""
    equations = tuple(map(_equations, record["cells"]))
    weights = {
        old + suffix: tensor
        for cell, suffix in _DIRECTIONS.items()
        for old, new in _ATTRIBUTES.items()
        if isinstance(tensor := tensors.get(joined(name, cell, new)), Stored)
    }
    if "weight_ih_l0" not in weights:
        return StoredLayer(name, problem="its weights were renamed, so load it with load_into")
    sizes = (weights[f"weight_{side}_l0"].shape[1] for side in ("ih", "hh"))
    (kind,), is_both = {own.kind for own in equations}, {1: False, 2: True}[len(equations)]
    info = LayerInfo(name, kind, *sizes, bidirectional=is_both, bias="bias_ih_l0" in weights)
    expected = weight_shapes(info) | {
        f"peepholes{suffix}": (3, info.hidden_size)
        for own, suffix in zip(equations, _DIRECTIONS.values(), strict=False)
        if own.has_peepholes
    }
    reverse = _checks.flag("reverse", record["reverse"])
    if expected != {key: weight.shape for key, weight in weights.items()} or (reverse and is_both):
        raise ValueError("its weights do not fit its equations")
    settings = {"batch_first": record["batch_first"]}
    return StoredLayer(name, info, weights, settings, equations=equations, reverse=reverse)


def _equations(record: Mapping[str, Any]) -> Equations:
    activations = tuple(
        Activation(_checks.choice("an activation", name, ACTIVATIONS), float(alpha), float(beta))
        for (name, alpha, beta), _ in zip(record["activations"], USUAL[record["kind"]], strict=True)
    )
    clip = None if record["clip"] is None else float(record["clip"])
    flags = ("resets_first", "couples_gates", "has_peepholes")
    own = {flag: _checks.flag(flag, record[flag]) for flag in flags}
    return Equations(record["kind"], activations, clip=clip, **own)
