"""The four single-step functions. Each is a call of the stack with one layer and one step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from fnrnn import _layout
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._errors import ShapeError
from fnrnn._ops import arguments, eager, stack
from fnrnn._ops.layers import CellClip
from fnrnn._ops.meanings import documented_cell


@eager.checked_once
def apply_cell(
    mode: str, input: ArrayLike, hx: PyTree, params: Mapping[str, ArrayLike], **options: Any
) -> PyTree:
    """Check the arguments and take one step. The cell functions and modules all end here."""
    state = _step(*prepare_cell(mode, input, hx, params, **options))
    return state if len(state) > 1 else state[0]


def prepare_cell(
    mode: str,
    input: object,
    hx: object,
    params: Mapping[str, ArrayLike],
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
    cell_clip: CellClip = None,
) -> tuple[stack.StackConfig, AnyArray, tuple[AnyArray, ...] | None, dict[str, AnyArray]]:
    """Check every argument of a step. Give its config, input, state and parameters."""
    params = arguments.named_arrays(params)
    shapes = {kind: value.shape for kind, value in params.items()}
    layout = _layout.infer(shapes, mode, single_step=True)
    x = checks.float_array("input", input)
    if x.shape[-1:] != (layout.input_size,):
        raise ShapeError(f"input must have shape (..., {layout.input_size}), but has {x.shape}.")
    parts = {} if hx is None else arguments.state_parts(hx, layout)
    expected = (*x.shape[:-1], layout.hidden_size)
    for name, part in parts.items():
        if part.shape != expected:
            raise ShapeError(
                f"{name} must have shape {expected} for an input of shape {x.shape}, "
                f"but has shape {part.shape}."
            )
    config = stack.StackConfig(
        layout,
        time_axis=0,
        dropout=0.0,
        clip=checks.clip_bounds(cell_clip),
        precision=arguments.check_precision(precision),
        checkpoint_every=None,
        implementation=checks.choice("implementation", implementation, IMPLEMENTATIONS),
    )
    return config, x, tuple(parts.values()) or None, params


def _apply_listed(
    mode: str,
    input: ArrayLike,
    hx: PyTree,
    w_ih: ArrayLike | Mapping[str, ArrayLike],
    w_hh: ArrayLike | None,
    b_ih: ArrayLike | None,
    b_hh: ArrayLike | None,
    **options: Any,
) -> PyTree:
    listed = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    params = {kind: value for kind, value in listed.items() if value is not None}
    if isinstance(w_ih, Mapping):
        if len(params) > 1:
            raise TypeError("w_hh, b_ih and b_hh must be None when w_ih is a mapping of them all.")
        # A layer's names serve too. Any second layer or direction is then reported as unexpected.
        params = {str(name).removesuffix("_l0"): value for name, value in w_ih.items()}
        if len(params) < len(w_ih):
            raise ShapeError(f"w_ih must name each parameter once, but its names are {list(w_ih)}.")
    return apply_cell(mode, input, hx, params, **options)


@partial(jax.jit, static_argnums=0)
def _step(
    config: stack.StackConfig, x: Array, hx: Arrays | None, params: dict[str, Array]
) -> Arrays:
    x, hx = jax.tree.map(lambda array: array[None], (x, hx))
    _, state = stack.run(config, stack.StackArrays(x, hx, params))
    return tuple(part[0] for part in state)


@documented_cell
def rnn_tanh_cell(
    input: ArrayLike,
    hx: ArrayLike | None,
    w_ih: ArrayLike | Mapping[str, ArrayLike],
    w_hh: ArrayLike | None = None,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
) -> Array:
    """One step of `rnn_tanh`, as `torch.rnn_tanh_cell` computes it. Returns the new state."""
    return _apply_listed(
        "rnn_tanh",
        input,
        hx,
        w_ih,
        w_hh,
        b_ih,
        b_hh,
        precision=precision,
        implementation=implementation,
    )


@documented_cell
def rnn_relu_cell(
    input: ArrayLike,
    hx: ArrayLike | None,
    w_ih: ArrayLike | Mapping[str, ArrayLike],
    w_hh: ArrayLike | None = None,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
) -> Array:
    """One step of `rnn_relu`, as `torch.rnn_relu_cell` computes it. Returns the new state."""
    return _apply_listed(
        "rnn_relu",
        input,
        hx,
        w_ih,
        w_hh,
        b_ih,
        b_hh,
        precision=precision,
        implementation=implementation,
    )


@documented_cell
def gru_cell(
    input: ArrayLike,
    hx: ArrayLike | None,
    w_ih: ArrayLike | Mapping[str, ArrayLike],
    w_hh: ArrayLike | None = None,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
) -> Array:
    """One step of `gru`, as `torch.gru_cell` computes it. Returns the new state."""
    return _apply_listed(
        "gru", input, hx, w_ih, w_hh, b_ih, b_hh, precision=precision, implementation=implementation
    )


@documented_cell
def lstm_cell(
    input: ArrayLike,
    hx: Sequence[ArrayLike] | None,
    w_ih: ArrayLike | Mapping[str, ArrayLike],
    w_hh: ArrayLike | None = None,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
    cell_clip: CellClip = None,
) -> tuple[Array, Array]:
    """One step of `lstm`, as `torch.lstm_cell` computes it. Returns the new state."""
    return _apply_listed(
        "lstm",
        input,
        hx,
        w_ih,
        w_hh,
        b_ih,
        b_hh,
        precision=precision,
        implementation=implementation,
        cell_clip=cell_clip,
    )
