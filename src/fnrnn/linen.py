"""The modules for Flax Linen.

They take the arguments of the NNX modules, without `input_size` and `rngs`. The `params`
collection is the mapping with PyTorch's names, so it can also be passed to `fnrnn.gru` and the
other functions.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from fnrnn import _checks, _flax, _ops, _packing
from fnrnn._arguments import documented
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._errors import ShapeError
from fnrnn._layout import NAME, Layout, Weights, from_sizes
from fnrnn._linen_recurrent import Recurrent
from fnrnn._ops.initializers import Initializer, Initializers

__all__ = ["GELU", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Recurrent"]


def __dir__() -> list[str]:
    return __all__


class _Recurrent(nn.Module, kw_only=True):
    """Holds the parameters of a layout. A subclass gives the layout and the positional fields."""

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    kernel_init: Initializer | None = None
    recurrent_kernel_init: Initializer | None = None
    bias_init: Initializer | None = None
    implementation: str = "auto"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.__init__ = _flax.public_errors(cls.__init__)

    def __post_init__(self) -> None:
        self._layout(input_size=1)
        self._initializers()
        if self.dtype is not None:
            _checks.float_dtype("dtype", self.dtype)
        _checks.float_dtype("param_dtype", self.param_dtype)
        _ops.check_precision(self.precision)
        _checks.choice("implementation", self.implementation, IMPLEMENTATIONS)
        _checks.clip_bounds(getattr(self, "cell_clip", None))
        super().__post_init__()

    @nn.nowrap
    def initial_state(self, batch_size: int | None = None) -> Any:
        """A zero state, of the shape and dtype that a call returns. None is unbatched.

        It needs no parameters, so it can be called without `apply`.
        """
        dtype = self.param_dtype if self.dtype is None else self.dtype
        return _flax.zero_state(self._layout(input_size=1), batch_size, dtype)

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        raise NotImplementedError

    @nn.nowrap
    def _initializers(self) -> Initializers:
        return Initializers(self.kernel_init, self.recurrent_kernel_init, self.bias_init)

    @nn.nowrap
    def _call_arguments(self, input: Any) -> dict[str, Any]:
        """What a layer and a cell both pass on, with the input and parameters in `dtype`."""
        shape = _checks.array("input", input.data if _packing.is_packed(input) else input).shape
        if shape[-1:] in ((), (0,)):
            raise ShapeError(f"input must have features on its last axis, but has shape {shape}.")
        layout = self._layout(shape[-1])
        own = self.variables.get("params", {}).items()  # A subclass may keep others here too.
        if stored := {n: v for n, v in own if NAME.fullmatch(n) or n in Weights._fields}:
            params = self._read(stored, layout)
        else:
            draw = self._initializers().draw
            params = {n: self.param(n, draw, layout, n, self.param_dtype) for n in layout.shapes()}
        input, params = _flax.cast(self.dtype, input, params)
        return {
            "mode": layout.mode,
            "input": input,
            "params": params,
            "precision": self.precision,
            "implementation": self.implementation,
            "cell_clip": getattr(self, "cell_clip", None),
        }

    @nn.nowrap
    def _read(self, stored: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
        """The stored parameters, which must fit this module exactly.

        `self.param` would trace every initialiser on each call, and pass over a surplus layer.
        """
        params = {n: _checks.float_array(n, v) for n, v in nn.meta.unbox(stored).items()}
        shapes = {name: value.shape for name, value in params.items()}
        first = shapes.get(layout.name("weight_ih", 0, False), ())
        if len(first) == 2 and first[1]:
            # If the widths differ, the call's own check blames the input.
            layout = self._layout(first[1])
        if problems := layout.mismatches(shapes):
            raise ShapeError(
                f"params do not fit this {type(self).__name__}: {'; '.join(problems)}."
            )
        return {name: params[name] for name in layout.shapes()}


class _Stack(_Recurrent, kw_only=True):
    """Layers of one cell."""

    deterministic: bool | None = None
    checkpoint_every: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.flag("batch_first", self.batch_first)
        _flax.dropout_rate(self.dropout, self.num_layers)
        _ops.check_checkpoint_every(self.checkpoint_every)

    @nn.compact
    @_flax.public_errors
    def __call__(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        reset_state: Any = None,
        deterministic: bool | None = None,
    ) -> tuple[Any, Any]:
        """Return the output and the final state, as the function of the same name does.

        Args:
            input: (T, B, I); (B, T, I) with `batch_first`; (T, I); or a `PackedSequence`.
            hx: The initial state. None is zeros.
            lengths: The number of real steps in each row.
            mask: False or 0 where a step does not exist.
            resets: True or nonzero where a new sequence begins.
            reset_state: What a reset restarts from, shaped like `hx`. None is zeros.
            deterministic: Whether dropout is off. As with `nn.Dropout`, a module with dropout
                needs it either here or in its constructor, and draws from the `dropout` stream.
        """
        drops = self.dropout > 0 and self.num_layers > 1
        if drops:
            deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
            drops = not _checks.flag("deterministic", deterministic)
        arguments = dict(
            self._call_arguments(input),
            hx=hx,
            dropout=self.dropout,
            train=drops,
            batch_first=self.batch_first,
            lengths=lengths,
            mask=mask,
            resets=resets,
            reset_state=reset_state,
            key=self.make_rng("dropout") if drops else None,
            checkpoint_every=self.checkpoint_every,
        )
        return _ops.watched(self, _ops.apply, arguments)

    @nn.nowrap
    def _stack_layout(self, mode: str, input_size: int, proj_size: int = 0) -> Layout:
        sizes = (input_size, self.hidden_size, self.num_layers)
        return from_sizes(mode, *sizes, self.bias, self.bidirectional, proj_size)


@documented
class RNN(_Stack):
    """`torch.nn.RNN`, with the input size inferred."""

    hidden_size: int
    num_layers: int = 1
    nonlinearity: str = "tanh"
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._stack_layout(_flax.rnn_mode(self.nonlinearity), input_size)


@documented
class GRU(_Stack):
    """`torch.nn.GRU`, with the input size inferred.

    >>> gru, x = fnrnn.linen.GRU(hidden_size=5, bias=False), jnp.ones((7, 4, 3))
    >>> variables = gru.init(jax.random.key(0), x)
    >>> jax.tree.map(jnp.shape, variables)
    {'params': {'weight_hh_l0': (15, 5), 'weight_ih_l0': (15, 3)}}
    >>> output, h = gru.apply(variables, x, lengths=[7, 2, 0, 5])
    """

    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._stack_layout("gru", input_size)


@documented
class LSTM(_Stack):
    """`torch.nn.LSTM`, whose state is `(h, c)`, with the input size inferred."""

    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    proj_size: int = 0
    cell_clip: _ops.CellClip = field(default=None, kw_only=True)

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._stack_layout("lstm", input_size, self.proj_size)


class _Step(_Recurrent):
    """One step of one cell."""

    hidden_size: int
    bias: bool = True

    @nn.compact
    @_flax.public_errors
    def __call__(self, input: ArrayLike, hx: Any = None) -> Any:
        """Return the new state, given an input of shape (..., I). No `hx` is zeros."""
        return _ops.watched(self, _ops.apply_cell, self._step_arguments(input) | {"hx": hx})

    @nn.nowrap
    def _step_arguments(self, input: ArrayLike) -> dict[str, Any]:
        """The arguments of `apply_cell`, but for the state. `Recurrent` knows a cell by this."""
        return self._call_arguments(input)

    @nn.nowrap
    def _step_layout(self, mode: str, input_size: int) -> Layout:
        bias = _flax.cell_bias(self.bias)
        return from_sizes(mode, input_size, self.hidden_size, 1, bias, single_step=True)


@documented
class RNNCell(_Step):
    """`torch.nn.RNNCell`, with the input size inferred."""

    nonlinearity: str = "tanh"

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._step_layout(_flax.rnn_mode(self.nonlinearity), input_size)


@documented
class GRUCell(_Step):
    """`torch.nn.GRUCell`, with the input size inferred."""

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._step_layout("gru", input_size)


@documented
class LSTMCell(_Step):
    """`torch.nn.LSTMCell`, whose state is `(h, c)`, with the input size inferred."""

    cell_clip: _ops.CellClip = field(default=None, kw_only=True)

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        return self._step_layout("lstm", input_size)


@documented
class GELU(nn.Module):
    """`torch.nn.GELU`: a module that calls `fnrnn.gelu` with these arguments."""

    approximate: str | bool = "none"
    implementation: str = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        _ops.check_approximate(self.approximate)
        _checks.choice("implementation", self.implementation, IMPLEMENTATIONS)
        super().__post_init__()

    def __call__(self, input: ArrayLike) -> Array:
        return _ops.gelu(input, self.approximate, implementation=self.implementation)
