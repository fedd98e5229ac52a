"""The state that a loaded layer starts from, where its file has one other than zeros.

It is the layer's `initial_h`, and an LSTM's `initial_c`. Each is shaped like its part of `hx`,
with one row for any batch or a row for each sequence of one batch.
"""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from fnrnn import _packing
from fnrnn._base.types import PyTree
from fnrnn._errors import ShapeError
from fnrnn._ops.layers import SequenceInput

NAMES = ("initial_h", "initial_c")
_MARK = "has_default_state"


def has_one(layer: nnx.Module) -> bool:
    return vars(layer).get(_MARK, False)


def set_part(layer: nnx.Module, name: str, value: Array) -> None:
    """Give the layer one of the `NAMES`."""
    setattr(layer, _MARK, True)
    setattr(layer, name, nnx.Param(value))


def for_input(layer: Any, input: SequenceInput) -> PyTree:
    """The `hx` of a call that gives none. None is the layer's usual start."""
    if not has_one(layer):
        return None
    if _packing.is_packed(input):
        return for_batch(layer, int(input.batch_sizes[0]))
    shape = np.shape(cast(Array, input))
    return for_batch(layer, shape[0 if layer.batch_first else 1] if len(shape) > 2 else None)


def for_batch(layer: nnx.Module, batch_size: int | None) -> PyTree:
    """The same for so many sequences. None is unbatched."""
    parts = [getattr(layer, name)[...] for name in NAMES if hasattr(layer, name)]
    count, rows, width = parts[0].shape
    if rows not in (1, batch_size):
        raise ShapeError(
            f"The layer's initial_h is for a batch of {rows}, but the input's batch is "
            f"{batch_size}. Pass hx."
        )
    if batch_size is None:
        parts = [part[:, 0] for part in parts]
    else:
        parts = [jnp.broadcast_to(part, (count, batch_size, width)) for part in parts]
    return parts[0] if len(parts) == 1 else tuple(parts)
