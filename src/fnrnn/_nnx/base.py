"""What the recurrent layers and cells share: parameters under PyTorch's names."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from fnrnn import _arguments, _checks
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._backends.problem import state_dtype
from fnrnn._errors import ShapeError
from fnrnn._initializers import Initializer, Initializers
from fnrnn._layout import Layout


class Options(TypedDict, total=False):
    """The keyword-only arguments of every recurrent module, besides `rngs`."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
    kernel_init: Initializer | None
    recurrent_kernel_init: Initializer | None
    bias_init: Initializer | None
    implementation: str


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` passed over, as PyTorch reports it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def rnn_mode(nonlinearity: str) -> str:
    """The mode of a plain RNN."""
    return "rnn_" + _checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))


class Recurrent(nnx.Module):
    """Holds the parameters of a layout, each as an attribute with PyTorch's name."""

    def __init__(
        self,
        layout: Layout,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        implementation: str = "auto",
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, but got {type(rngs).__name__}.")
        self._layout = layout
        self.input_size = layout.input_size
        self.hidden_size = layout.hidden_size
        self.bias = layout.bias_ih
        self.dtype = None if dtype is None else _checks.float_dtype("dtype", dtype)
        self.param_dtype = _checks.float_dtype("param_dtype", param_dtype)
        self.precision = _arguments.check_precision(precision)
        self.implementation = _checks.choice("implementation", implementation, IMPLEMENTATIONS)
        self.deterministic = False
        initializers = Initializers(kernel_init, recurrent_kernel_init, bias_init)
        for name in layout.shapes():
            value = initializers.draw(rngs.params(), layout, name, self.param_dtype)
            setattr(self, name, nnx.Param(value))

    def state_dict(self) -> dict[str, Array]:
        """The parameters, under PyTorch's names and in its order."""
        return {name: getattr(self, name)[...] for name in self._layout.shapes()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Take PyTorch, NumPy or JAX values, cast to each parameter's dtype.

        Args:
            state_dict: Values under PyTorch's names.
            strict: Whether a missing or unexpected name is an error. A wrong shape always is.

        Raises:
            ShapeError: Listing every bad key. The module is then unchanged.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, but got {type(state_dict).__name__}.")
        expected = self._layout.shapes()
        missing = [name for name in expected if name not in state_dict]
        unexpected = [name for name in state_dict if name not in expected]
        values, problems = {}, []
        for name in expected.keys() & state_dict.keys():
            try:
                values[name] = _checks.float_array(name, state_dict[name])
            except TypeError as error:
                problems.append(str(error).rstrip("."))
        shapes = expected | {name: value.shape for name, value in values.items()}
        if strict:
            shapes = {name: shapes.get(name, ()) for name in state_dict}
        if problems := self._layout.mismatches(shapes) + sorted(problems):
            raise ShapeError(
                f"state_dict does not fit this {type(self).__name__}: {'; '.join(problems)}."
            )
        placed = {
            name: _place_like(v, getattr(self, name).get_value()) for name, v in values.items()
        }
        for name, value in placed.items():
            getattr(self, name).set_value(value)
        return IncompatibleKeys(missing, unexpected)

    def initial_state(self, batch_size: int | None = None) -> Any:
        """A zero state, of the shape and dtype that a call returns. None is unbatched."""
        layout = self._layout
        rows = () if layout.single_step else (layout.num_layers * len(layout.directions),)
        if batch_size is not None:
            is_symbolic = jax.export.is_symbolic_dim(batch_size)
            rows += (batch_size if is_symbolic else _checks.integer("batch_size", batch_size, 0),)
        stored = getattr(self, layout.name("weight_hh", 0, False)).dtype
        dtype = state_dtype(stored if self.dtype is None else self.dtype)
        parts = tuple(jnp.zeros((*rows, size), dtype) for size in layout.state_sizes)
        return parts if len(parts) > 1 else parts[0]

    def set_view(
        self, deterministic: bool | None = None, implementation: str | None = None
    ) -> None:
        """Used by `nnx.view`.

        Args:
          deterministic: If True, dropout is off.
          implementation: "auto", "native", "xla" or "reference".
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if implementation is not None:
            self.implementation = _checks.choice("implementation", implementation, IMPLEMENTATIONS)

    def _in_dtype(self, input: Any) -> tuple[Any, dict[str, Array]]:
        """The input and the parameters, cast to `dtype` if there is one."""
        return _arguments.cast(self.dtype, input, self.state_dict())


def _place_like(value: Any, old: Any) -> Array:
    """A copy of `value` with the dtype of `old`, and its sharding if it lies on a mesh."""
    new = jnp.array(value, old.dtype)
    is_concrete = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer)
    sharding = old.sharding if is_concrete else None
    return jax.device_put(new, sharding) if isinstance(sharding, jax.NamedSharding) else new
