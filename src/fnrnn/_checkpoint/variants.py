"""Layers that PyTorch cannot express, as a `Recurrent` of variant cells and in our own files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from fnrnn import _ops
from fnrnn._base import checks
from fnrnn._cells.cell import state_dtype
from fnrnn._checkpoint import layers
from fnrnn._checkpoint.contents import (
    LayerInfo,
    Order,
    Record,
    Stored,
    StoredLayer,
    Tensors,
    weight_shapes,
)
from fnrnn._models.paths import joined
from fnrnn._modules.any_cell import cells_of
from fnrnn._modules.arguments import check_merge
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


def computing(layer: StoredLayer, equations: Sequence[Equations], order: Order) -> StoredLayer:
    """`layer` with these equations for its directions. It stays one of ours if it can."""
    if order != Order() or len(set(equations)) > 1 or equations[0].differences():
        return replace(layer, equations=tuple(equations), order=order)
    settings = {"nonlinearity": equations[0].activations[0].name}
    return replace(layer, settings={**layer.settings, **settings})


def build(stored: StoredLayer, weights: Mapping[str, np.ndarray], arguments: Record) -> Recurrent:
    """Make the layer. `arguments` are among `OPTIONS`."""
    dtype = arguments.get("param_dtype") or layers.storage_dtype(weights)
    dtype = checks.float_dtype("param_dtype", dtype)
    precision, cells = _ops.check_precision(arguments.get("precision")), []
    for equations, suffix in zip(stored.equations, _DIRECTIONS.values(), strict=False):
        names = {new: old + suffix for old, new in _ATTRIBUTES.items() if old + suffix in weights}
        arrays = {new: layers.rounded(old, weights[old], dtype) for new, old in names.items()}
        cells.append(VariantCell(equations, arrays, precision))
    options = arguments.keys() & {"batch_first", "implementation", "checkpoint_every"}
    layer = Recurrent(*cells, **stored.order._asdict(), **{key: arguments[key] for key in options})
    layers.set_default_state(layer, weights, state_dtype(dtype))
    return layer


def is_variant(layer: object) -> TypeGuard[Recurrent]:
    cells = cells_of(layer) if isinstance(layer, Recurrent) else [None]
    return all(isinstance(cell, VariantCell) for cell in cells)


def describe(layer: Recurrent) -> str:
    """Its kind, and what sets it apart from PyTorch's."""
    directions = [cell.equations for cell in cells_of(layer)]
    kind = directions[0].kind
    phrases = [phrase for equations in directions for phrase in equations.differences()]
    if layer.reverse:
        phrases.append("only the reverse direction")
    if layer.merge != "concat":
        phrases.append(f"merge={layer.merge!r}")
    phrases = dict.fromkeys(phrases or ["other activations in each direction"])
    return f"{'a' if kind == 'GRU' else 'an'} {kind} with {' and '.join(phrases)}"


def refuse(layer: object, action: str, advice: str) -> None:
    """Raise if `layer` is a variant."""
    if is_variant(layer):
        raise ValueError(
            f"This layer cannot be {action}: it is {describe(layer)}, which PyTorch's layers "
            f"cannot express. {advice}"
        )


def from_record(name: str, record: Record, tensors: Tensors) -> StoredLayer:
    """The layer that one of our files describes. It raises whatever a damaged record causes."""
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
    (kind,), is_both = (
        {direction.kind for direction in equations},
        {1: False, 2: True}[len(equations)],
    )
    info = LayerInfo(name, kind, *sizes, bidirectional=is_both, bias="bias_ih_l0" in weights)
    expected = weight_shapes(info) | {
        f"peepholes{suffix}": (3, info.hidden_size)
        for direction, suffix in zip(equations, _DIRECTIONS.values(), strict=False)
        if direction.has_peepholes
    }
    order = Order(
        checks.flag("reverse", record["reverse"]),
        check_merge(record.get("merge", "concat")),
        checks.flag("keep_order", record.get("keep_order", True)),
    )
    is_lone = order.reverse or not order.keep_order
    if expected != {key: weight.shape for key, weight in weights.items()} or (is_lone and is_both):
        raise ValueError("its weights do not fit its equations")
    settings = {"batch_first": record["batch_first"]}
    return StoredLayer(name, info, weights, settings, equations=equations, order=order)


def tensor_names(name: str) -> set[str]:
    """All that the cells of a layer of this name may have in one of our files."""
    return {
        joined(name, cell, attribute) for cell in _DIRECTIONS for attribute in _ATTRIBUTES.values()
    }


def _equations(record: Record) -> Equations:
    activations = tuple(
        Activation(checks.choice("an activation", name, ACTIVATIONS), float(alpha), float(beta))
        for (name, alpha, beta), _ in zip(record["activations"], USUAL[record["kind"]], strict=True)
    )
    clip = None if record["clip"] is None else float(record["clip"])
    flags = ("resets_first", "couples_gates", "has_peepholes")
    settings = {flag: checks.flag(flag, record[flag]) for flag in flags}
    return Equations(record["kind"], activations, clip=clip, **settings)
