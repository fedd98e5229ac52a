"""Checking the arguments of a recurrent call, and putting them in the form that the stack takes."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from fnrnn import _layout, _packing
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._base.types import AnyArray
from fnrnn._engine.masks import Masks
from fnrnn._errors import ShapeError
from fnrnn._layout import Layout
from fnrnn._ops.stack import StackArrays, StackConfig
from fnrnn._packing import PackedSequence


def prepare(
    mode: str,
    input: object,
    hx: object,
    params: object,
    has_biases: bool | None = None,
    num_layers: int | None = None,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool | None = None,
    batch_first: bool = False,
    *,
    lengths: object = None,
    mask: object = None,
    resets: object = None,
    reset_state: object = None,
    key: object = None,
    precision: PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
    cell_clip: object = None,
) -> tuple[StackConfig, StackArrays]:
    """Check every argument of a call. Packed input is padded, in the user's row order."""
    layout, named = _parameters(mode, params, has_biases, num_layers, bidirectional)
    batch_first, packed = checks.flag("batch_first", batch_first), _packing.is_packed(input)
    masks = Masks.unchecked(lengths, mask, resets, reset_state)
    if _packing.is_packed(input):
        _check_packed(input, layout)
        input, masks = unpack(input, masks)
    x = checks.float_array("input", input)
    time_axis = _check_input(x, layout, batch_first and not packed)
    dropout = checks.probability("dropout", dropout)
    drops = checks.flag("train", train) and dropout > 0 and layout.num_layers > 1
    config = StackConfig(
        layout,
        time_axis,
        dropout if drops else 0.0,
        checks.clip_bounds(cell_clip),
        check_precision(precision),
        check_checkpoint_every(checkpoint_every),
        checks.choice("implementation", implementation, IMPLEMENTATIONS),
    )
    hx = _state("hx", hx, layout, x, time_axis, packed)
    reset_state = _state("reset_state", reset_state, layout, x, time_axis, packed)
    masks = check_masks(masks._replace(reset_state=reset_state), x, x.ndim - 1, time_axis)
    return config, StackArrays(x, hx, named, masks, _key(key, dropout) if drops else None)


def unpack(input: PackedSequence, masks: Masks) -> tuple[Array, Masks]:
    """Packed input and its masks, padded."""
    if masks.lengths is not None:
        raise ValueError("lengths must be None with a PackedSequence, which holds its own.")
    padded, lengths = _packing.pad_packed_sequence(input)
    return padded, masks._replace(
        lengths=lengths,
        mask=_unpack_flags("mask", masks.mask, input, lengths),
        resets=_unpack_flags("resets", masks.resets, input, lengths),
    )


def check_masks(masks: Masks, x: AnyArray, rank: int, time_axis: int) -> Masks:
    """Check all but `reset_state`, for an input whose first `rank` axes are time and the batch."""
    return masks._replace(
        lengths=None if masks.lengths is None else _lengths(masks.lengths, x, rank, time_axis),
        mask=_flags("mask", masks.mask, x, rank, time_axis),
        resets=_flags("resets", masks.resets, x, rank, time_axis),
    )


def check_precision(precision: Any) -> PrecisionLike:
    """`precision`, hashable, if `jnp.matmul` takes it."""
    if precision is None:
        return None
    precision = tuple(precision) if isinstance(precision, list) else precision
    try:
        _try_matmul(precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision must be a value that jnp.matmul takes, such as 'highest', "
            f"but got {precision!r}."
        ) from error
    return precision


@cache
def _try_matmul(precision: PrecisionLike) -> None:
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    jax.eval_shape(lambda a, b: jnp.matmul(a, b, precision=precision), matrix, matrix)


def check_checkpoint_every(steps: object) -> int | None:
    """`checkpoint_every` as a positive integer or None."""
    return None if steps is None else checks.integer("checkpoint_every", steps)


def state_parts(hx: object, layout: Layout, label: str = "hx") -> dict[str, AnyArray]:
    """The arrays in a state, under the names that errors use for them."""
    if len(layout.cell.states) == 1:
        if isinstance(hx, tuple):
            raise ShapeError(f"{label} must be one array for {layout.mode}, but got a tuple.")
        parts = {label: hx}
    elif isinstance(hx, Sequence) and len(hx) == 2:
        parts = {f"{label}[0]": hx[0], f"{label}[1]": hx[1]}
    else:
        got = f"{len(hx)} items" if isinstance(hx, Sequence) else type(hx).__name__
        raise ShapeError(f"{label} must be a pair (h, c) for {layout.mode}, but got {got}.")
    arrays = {name: checks.array(name, part) for name, part in parts.items()}
    for name, part in arrays.items():
        if not jnp.issubdtype(part.dtype, jnp.integer):
            checks.float_dtype(name, part.dtype)
    return arrays


def named_arrays(params: Mapping[str, object]) -> dict[str, AnyArray]:
    """The parameters in a mapping, as arrays of floats."""
    for name, value in params.items():
        if isinstance(value, Mapping):
            raise TypeError(
                f"params must map PyTorch's names to arrays, but holds a mapping under {name!r}. "
                f"Pass params[{name!r}], or the part of it that belongs to this layer."
            )
    return {name: checks.float_array(name, value) for name, value in params.items()}


def _parameters(
    mode: str, params: object, has_biases: object, num_layers: object, bidirectional: object
) -> tuple[Layout, dict[str, AnyArray]]:
    stated: dict[str, Any] = {}
    if has_biases is not None:
        stated["has_biases"] = checks.flag("has_biases", has_biases)
    if num_layers is not None:
        stated["num_layers"] = checks.integer("num_layers", num_layers)
    if bidirectional is not None:
        stated["bidirectional"] = checks.flag("bidirectional", bidirectional)
    if isinstance(params, list | tuple):
        defaults = {"has_biases": True, "num_layers": 1, "bidirectional": False}
        params = _layout.name_list(params, mode, **(defaults | stated))
    elif not isinstance(params, Mapping):
        raise TypeError(
            "params must be a list in PyTorch's flat order or a mapping with its names, "
            f"but got {type(params).__name__}."
        )
    named = named_arrays(params)
    layout = _layout.infer({name: value.shape for name, value in named.items()}, mode)
    found = {
        "has_biases": layout.bias_ih or layout.bias_hh,
        "num_layers": layout.num_layers,
        "bidirectional": layout.bidirectional,
    }
    for name, value in stated.items():
        if value != found[name]:
            raise ShapeError(f"{name}={value} was given, but params has {name}={found[name]}.")
    return layout, named


def _check_packed(input: PackedSequence, layout: Layout) -> None:
    data = checks.float_array("input.data", input.data)
    if data.shape[1:] != (layout.input_size,):
        raise ShapeError(
            f"input.data must have shape (N, {layout.input_size}), where the second is "
            f"input_size, but has shape {data.shape}."
        )


def _unpack_flags(
    name: str, flags: object, input: PackedSequence, lengths: np.ndarray
) -> Array | None:
    """The `mask` or `resets` of packed input, padded."""
    if flags is None:
        return None
    if not _packing.is_packed(flags):
        flags = input._replace(data=_flags(name, flags, checks.array("input", input.data), 1, 0))
    # It may have been sorted differently, which padding undoes.
    flags, flag_lengths = _packing.pad_packed_sequence(flags)
    if not np.array_equal(flag_lengths, lengths):
        raise ShapeError(f"{name} must have the lengths {lengths}, but has {flag_lengths}.")
    return flags


def _check_input(x: AnyArray, layout: Layout, batch_first: bool) -> int:
    """Check the input's shape, and return its time axis."""
    if x.ndim not in (2, 3):
        batched = "(B, T, I)" if batch_first else "(T, B, I)"
        raise ShapeError(f"input must have shape {batched} or (T, I), but has shape {x.shape}.")
    if x.shape[-1] != layout.input_size:
        raise ShapeError(
            f"input must have {layout.input_size} features (input_size) on its last axis, "
            f"but has shape {x.shape}."
        )
    time_axis = 1 if batch_first and x.ndim == 3 else 0
    if x.shape[time_axis] == 0:
        raise ShapeError(f"input must have at least one step, but has shape {x.shape}.")
    return time_axis


def _batch_shape(leading_shape: tuple[int, ...], time_axis: int) -> tuple[int, ...]:
    return leading_shape[:time_axis] + leading_shape[time_axis + 1 :]


def _layout_hint(batch: tuple[int, ...], leading_shape: tuple[int, ...], time_axis: int) -> str:
    """A hint for a batch size that is the input's number of steps."""
    if (
        len(leading_shape) == 2
        and batch == (leading_shape[time_axis],)
        and leading_shape[0] != leading_shape[1]
    ):
        return f" Did you mean batch_first={not time_axis}?"
    return ""


def _state(
    label: str, hx: object, layout: Layout, x: AnyArray, time_axis: int, packed: bool
) -> tuple[AnyArray, ...] | None:
    if hx is None:
        return None
    parts = state_parts(hx, layout, label)
    rows = (layout.num_layers * len(layout.directions), *_batch_shape(x.shape[:-1], time_axis))
    for (name, part), size in zip(parts.items(), layout.state_sizes, strict=True):
        if part.shape != (*rows, size):
            legend = f"(layers × directions, {'batch, ' if x.ndim == 3 else ''}size)"
            source = f"{rows[1]} packed rows" if packed else f"an input of shape {x.shape}"
            hint = "" if packed else _layout_hint(part.shape[1:-1], x.shape[:-1], time_axis)
            raise ShapeError(
                f"{name} must have shape {(*rows, size)}, which is {legend} for {source}, "
                f"but has shape {part.shape}.{hint}"
            )
    return tuple(parts.values())


def _lengths(lengths: object, x: AnyArray, rank: int, time_axis: int) -> AnyArray:
    lengths, leading_shape = checks.integers("lengths", lengths), x.shape[:rank]
    batch, steps = _batch_shape(leading_shape, time_axis), leading_shape[time_axis]
    if lengths.shape not in (batch, batch or (1,)):
        raise ShapeError(
            f"lengths must have shape {batch} for an input of shape {x.shape}, "
            f"but has shape {lengths.shape}."
            + _layout_hint(lengths.shape, leading_shape, time_axis)
        )
    return check_lengths(lengths, steps).reshape(batch)


def check_lengths(lengths: AnyArray, steps: int) -> AnyArray:
    """`lengths`, which must be from 0 to `steps` if they are known."""
    known = checks.concrete(lengths) if isinstance(steps, int) else None
    if known is not None and (outside := known[(known < 0) | (known > steps)]).size:
        raise ValueError(f"lengths must be from 0 to T = {steps}, but got {outside[0]}.")
    return lengths


def _flags(name: str, flags: object, x: AnyArray, rank: int, time_axis: int) -> AnyArray | None:
    if flags is None:
        return None
    flags = checks.flags(name, flags)
    if flags.shape != x.shape[:rank]:
        is_swapped = rank == 2 and flags.shape == x.shape[1::-1]
        hint = f" Transpose it, or did you mean batch_first={not time_axis}?" if is_swapped else ""
        raise ShapeError(
            f"{name} must have shape {x.shape[:rank]}, the input's without its features, "
            f"but has shape {flags.shape}.{hint}"
        )
    return flags


def _key(key: object, dropout: float) -> Array:
    if key is None:
        raise ValueError(f"key is required with train=True and dropout={dropout}, but got None.")
    return checks.random_key("key", key)
