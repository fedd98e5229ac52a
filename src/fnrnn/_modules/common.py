"""What the NNX and the Linen modules do alike."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fnrnn import _packing
from fnrnn._base import checks
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._base.warning import warn
from fnrnn._cells.cell import state_dtype
from fnrnn._layout import Layout
from fnrnn._ops.layers import SequenceInput

_Method = TypeVar("_Method", bound=Callable[..., Any])

# Keywords of PyTorch, Flax and Keras, and ours for the same thing.
_OUR_KEYWORDS = {
    "seq_lengths": "lengths",
    "initial_carry": "hx",
    "initial_state": "hx",
    "carry": "hx",
    "inputs": "input",
    "x": "input",
    "key": "rngs",
    "in_features": "input_size",
    "features": "hidden_size",
    "hidden_features": "hidden_size",
    "use_bias": "bias",
}
_ADVICE = {
    "device": "JAX places arrays: use `with jax.default_device(...)`, or jax.device_put.",
    "time_major": "Time comes first, unless the module is built with batch_first=True.",
    "return_carry": "The final state is always returned.",
}


def public_errors(method: _Method) -> _Method:
    """When a call does not fit, name the user's class, and our keyword for theirs."""

    @wraps(method)
    def checked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except TypeError:
            if (problem := _misfit(method, self, args, kwargs)) is None:
                raise
        raise TypeError(f"{type(self).__name__}.{method.__name__}() {problem}")

    return checked  # pyright: ignore[reportReturnType]


def _misfit(
    method: Callable[..., object],
    module: object,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> str | None:
    """Why the arguments do not fit the method's signature, or None if they do."""
    signature = inspect.signature(method)
    try:
        signature.bind(module, *args, **kwargs)
    except TypeError as error:
        unknown = next((name for name in kwargs if name not in signature.parameters), None)
        if unknown is None:
            return f"cannot take these arguments: {error}."
        # A subclass hands on the keywords that it does not know itself.
        of_subclass = inspect.signature(getattr(type(module), method.__name__)).parameters
        known = [*signature.parameters, *of_subclass]
        close = difflib.get_close_matches(_OUR_KEYWORDS.get(unknown, unknown), known, 1, 0.7)
        advice = _ADVICE.get(unknown) or (f"Did you mean {close[0]!r}?" if close else "")
        return f"got an unexpected keyword argument {unknown!r}. {advice}".rstrip()
    return None


def rnn_mode(nonlinearity: str) -> str:
    """The mode of a plain RNN."""
    return "rnn_" + checks.choice("nonlinearity", nonlinearity, ("tanh", "relu"))


def cell_bias(bias: object) -> bool:
    """A cell's `bias`. PyTorch's cells take any truth value, unlike its layers."""
    if bias in ("tanh", "relu"):
        warn(f"bias={bias!r} counts as True. A cell's nonlinearity comes after its bias.")
    return bool(bias)


def dropout_rate(dropout: object, num_layers: int) -> float:
    """A layer's `dropout`, with PyTorch's warning if it can have no effect."""
    rate = checks.probability("dropout", dropout)
    if rate and num_layers == 1:
        warn(f"dropout acts between layers, so dropout={dropout} does nothing with num_layers=1.")
    return rate


def zero_state(layout: Layout, batch_size: int | None, dtype: DTypeLike) -> PyTree:
    """A zero state for a module that computes in `dtype`. No `batch_size` is unbatched."""
    rows = () if layout.single_step else (layout.num_layers * len(layout.directions),)
    if batch_size is not None:
        is_symbolic = jax.export.is_symbolic_dim(batch_size)
        rows += (batch_size if is_symbolic else checks.integer("batch_size", batch_size, 0),)
    parts = tuple(jnp.zeros((*rows, size), state_dtype(dtype)) for size in layout.state_sizes)
    return parts[0] if len(parts) == 1 else parts


def cast(
    dtype: DTypeLike | None, input: SequenceInput, params: Mapping[str, AnyArray]
) -> tuple[SequenceInput, Mapping[str, AnyArray]]:
    """The input, packed or not, and the parameters, in `dtype` unless that is None."""
    if dtype is None:
        return input, params
    dtype = checks.float_dtype("dtype", dtype)
    packed = _packing.is_packed(input)
    arrays = [checks.float_array("input", input.data if packed else input), *params.values()]
    if any(array.dtype != dtype for array in arrays):
        arrays = _cast_all(arrays, dtype)
    x = _packing.PackedSequence(arrays[0], *input[1:]) if packed else arrays[0]
    return x, dict(zip(params, arrays[1:], strict=True))


@partial(jax.jit, static_argnums=1)
def _cast_all(arrays: list[Array], dtype: np.dtype) -> list[Array]:
    """One program, so that an eager call does not dispatch once for each parameter."""
    return [array.astype(dtype) for array in arrays]
