"""What the Linen layers and cells share: parameters under PyTorch's names."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from fnrnn import _ops, _packing
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._errors import ShapeError
from fnrnn._layout import NAME, Layout, Weights
from fnrnn._modules import common
from fnrnn._ops.initializers import Boxed, Initializer, Initializers
from fnrnn._ops.layers import SequenceInput


class LinenWeighted(nn.Module, kw_only=True):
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
        cls.__init__ = common.public_errors(cls.__init__)

    def __post_init__(self) -> None:
        self._layout(input_size=1)
        self._initializers()
        if self.dtype is not None:
            checks.float_dtype("dtype", self.dtype)
        checks.float_dtype("param_dtype", self.param_dtype)
        _ops.check_precision(self.precision)
        checks.choice("implementation", self.implementation, IMPLEMENTATIONS)
        checks.clip_bounds(getattr(self, "cell_clip", None))
        super().__post_init__()

    @nn.nowrap
    def initial_state(self, batch_size: int | None = None) -> PyTree:
        """A zero state, of the shape and dtype that a call returns. None is unbatched.

        It needs no parameters, so it can be called without `apply`.
        """
        dtype = self.param_dtype if self.dtype is None else self.dtype
        return common.zero_state(self._layout(input_size=1), batch_size, dtype)

    @nn.nowrap
    def _layout(self, input_size: int) -> Layout:
        raise NotImplementedError

    @nn.nowrap
    def _initializers(self) -> Initializers:
        return Initializers(self.kernel_init, self.recurrent_kernel_init, self.bias_init)

    @nn.nowrap
    def _call_arguments(self, input: SequenceInput) -> dict[str, Any]:
        """What a layer and a cell both pass on, with the input and parameters in `dtype`."""
        shape = checks.array("input", input.data if _packing.is_packed(input) else input).shape
        if shape[-1:] in ((), (0,)):
            raise ShapeError(f"input must have features on its last axis, but has shape {shape}.")
        layout = self._layout(shape[-1])
        held = self.variables.get("params", {}).items()  # A subclass may keep others here too.
        if stored := {n: v for n, v in held if NAME.fullmatch(n) or n in Weights._fields}:
            params = self._read(stored, layout)
        else:
            draw = self._initializers().draw
            params = {n: self.param(n, draw, layout, n, self.param_dtype) for n in layout.shapes()}
        input, params = common.cast(self.dtype, input, params)
        return {
            "mode": layout.mode,
            "input": input,
            "params": params,
            "precision": self.precision,
            "implementation": self.implementation,
            "cell_clip": getattr(self, "cell_clip", None),
        }

    @nn.nowrap
    def _read(self, stored: Mapping[str, Boxed], layout: Layout) -> dict[str, AnyArray]:
        """The stored parameters, which must fit this module exactly.

        `self.param` would trace every initialiser on each call, and pass over a surplus layer.
        """
        params = {n: checks.float_array(n, v) for n, v in nn.meta.unbox(stored).items()}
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
