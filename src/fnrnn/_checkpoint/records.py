"""What our own files say of each recurrent layer: the settings that its weights cannot tell."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from fnrnn._checkpoint import layers, variants
from fnrnn._checkpoint.contents import Record
from fnrnn._checkpoint.slots import Slot, Slots
from fnrnn._models.paths import attribute, owner
from fnrnn._modules.any_cell import cells_of, is_overridden
from fnrnn._nnx import Recurrent, default_state
from fnrnn._nnx.base import Weighted

# A `Recurrent`'s record leaves these out.
_USUAL = {"merge": "concat", "keep_order": True, "default_state": False}
# Another value for one of these makes the same weights compute something else.
_DECISIVE = ("nonlinearity", "batch_first", "cell_clip", "cells", "reverse", *_USUAL)


def record_of(module: Weighted | Recurrent) -> dict[str, Any]:
    """That of one of our layers, or of a `Recurrent`."""
    if isinstance(module, Recurrent):
        record: dict[str, Any] = {"kind": "AnyCell"}
        if variants.is_variant(module):
            cells = [asdict(cell.equations) for cell in cells_of(module)]
            record = {"kind": "Recurrent", "cells": cells}
        record |= {"batch_first": bool(module.batch_first), "reverse": bool(module.reverse)}
        unusual = {"merge": module.merge, "keep_order": bool(module.keep_order)}
    else:
        record, unusual = layers.config_of(module), {}
    unusual["default_state"] = default_state.has_one(module)
    record |= {key: value for key, value in unusual.items() if value != _USUAL[key]}
    if is_overridden(module):
        record["class"] = layers.describe_type(module)
    return record


def by_prefix(slots: Slots, keyed: Iterable[tuple[str, Slot]]) -> dict[str, Weighted | Recurrent]:
    """The model's recurrent modules, under the prefix that their tensors have in a file."""
    found: dict[str, Weighted | Recurrent] = {}
    for key, slot in keyed:
        name = slot.leaves[0].name if slot.leaves else ""
        while name:
            is_aligned = attribute(name) == attribute(key)
            name, key = owner(name), owner(key)
            module = slots.modules.get(name)
            if isinstance(module, Recurrent) or (is_aligned and isinstance(module, Weighted)):
                found.setdefault(key, module)
    return found


def differences(stored: Record, module: Weighted | Recurrent) -> Iterator[str]:
    """A phrase for each setting in which a file's record and the module differ."""
    ours = _comparable(record_of(module))
    if "kind" in stored and stored["kind"] != ours["kind"]:
        return
    # PyTorch's pickles record less, and have no "kind".
    theirs = _comparable(stored) if "kind" in stored else stored
    for key in _DECISIVE:
        if key in theirs and key in ours and theirs[key] != ours[key]:
            if key == "cells" and variants.is_variant(module):
                yield f"other equations in the file than the model's, {variants.describe(module)}"
            else:
                yield f"{key}={theirs[key]!r} in the file, but {key}={ours[key]!r} in the model"


def _comparable(record: Record) -> dict[str, Any]:
    """As JSON gives it back, with every setting spelled out in one way."""
    spelled = _USUAL | {"cell_clip": None} | json.loads(json.dumps(record))
    match spelled["cell_clip"]:
        case [int() | float() as low, high] if -low == high:
            spelled["cell_clip"] = high
    return spelled
