"""The four single-step functions. Each is a call of the stack with one layer and one step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from fnrnn import _checks, _layout
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._cells.cell import Arrays
from fnrnn._errors import ShapeError
from fnrnn._ops import arguments, eager, stack
from fnrnn._ops.layers import CellClip


@eager.checked_once
def apply_cell(mode: str, input: Any, hx: Any, params: Mapping[str, Any], **options: Any) -> Any:
    """Check the arguments and take one step. The cell functions and modules all end here."""
    state = _step(*prepare_cell(mode, input, hx, params, **options))
    return state if len(state) > 1 else state[0]


def prepare_cell(
    mode: str,
    input: Any,
    hx: Any,
    params: Mapping[str, Any],
    *,
    precision: PrecisionLike = None,
    implementation: str = "auto",
    cell_clip: CellClip = None,
) -> tuple[stack.Config, Any, Any, dict[str, Any]]:
    """Check every argument of a step. Give its config, input, state and parameters."""
    params = arguments.named_arrays(params)
    shapes = {kind: value.shape for kind, value in params.items()}
    layout = _layout.infer(shapes, mode, single_step=True)
    x = _checks.float_array("input", input)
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
    config = stack.Config(
        layout,
        time_axis=0,
        dropout=0.0,
        clip=_checks.clip_bounds(cell_clip),
        precision=arguments.check_precision(precision),
        checkpoint_every=None,
        implementation=_checks.choice("implementation", implementation, IMPLEMENTATIONS),
    )
    return config, x, tuple(parts.values()) or None, params


def _apply_listed(mode: str, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any, **options: Any) -> Any:
    listed = _layout.Weights(w_ih, w_hh, b_ih, b_hh)._asdict()
    params = {kind: value for kind, value in listed.items() if value is not None}
    if isinstance(w_ih, Mapping):
        if len(params) > 1:
            raise TypeError("w_hh, b_ih and b_hh must be None when w_ih is a mapping of them all.")
        # A layer's names serve too. Any second layer or direction is then reported as unexpected.
        params = {str(name).removesuffix("_l0"): value for name, value in w_ih.items()}
        if len(params) < len(w_ih):
            raise ShapeError(f"w_ih must name each parameter once, but its names are {list(w_ih)}.")
    return apply_cell(mode, params=params, **options)


@partial(jax.jit, static_argnums=0)
def _step(config: stack.Config, x: Array, hx: Arrays | None, params: dict[str, Array]) -> Arrays:
    x, hx = jax.tree.map(lambda array: array[None], (x, hx))
    _, state = stack.run(config, stack.Operands(x, hx, params))
    return tuple(part[0] for part in state)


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
    """One step of `rnn_tanh`, as `torch.rnn_tanh_cell` computes it. Returns the new state.

    `input` is (..., I), with any leading axes. `hx` is (..., H), or for an LSTM a pair `(h, c)` of
    those, and None is zeros. `w_ih` may instead be a mapping of all the parameters, under a cell's
    names or those of a single layer. The keywords are those of the layer's function: every
    `implementation` but `"xla"` has forward mode (`jax.jvp`).
    """
    return _apply_listed("rnn_tanh", **locals())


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
    """One step of `rnn_relu`, as `torch.rnn_relu_cell` computes it. Returns the new state.

    `input` is (..., I), with any leading axes. `hx` is (..., H), or for an LSTM a pair `(h, c)` of
    those, and None is zeros. `w_ih` may instead be a mapping of all the parameters, under a cell's
    names or those of a single layer. The keywords are those of the layer's function: every
    `implementation` but `"xla"` has forward mode (`jax.jvp`).
    """
    return _apply_listed("rnn_relu", **locals())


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
    """One step of `gru`, as `torch.gru_cell` computes it. Returns the new state.

    `input` is (..., I), with any leading axes. `hx` is (..., H), or for an LSTM a pair `(h, c)` of
    those, and None is zeros. `w_ih` may instead be a mapping of all the parameters, under a cell's
    names or those of a single layer. The keywords are those of the layer's function: every
    `implementation` but `"xla"` has forward mode (`jax.jvp`).
    """
    return _apply_listed("gru", **locals())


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
    """One step of `lstm`, as `torch.lstm_cell` computes it. Returns the new state.

    `input` is (..., I), with any leading axes. `hx` is (..., H), or for an LSTM a pair `(h, c)` of
    those, and None is zeros. `w_ih` may instead be a mapping of all the parameters, under a cell's
    names or those of a single layer. The keywords are those of the layer's function: every
    `implementation` but `"xla"` has forward mode (`jax.jvp`).
    """
    return _apply_listed("lstm", **locals())
