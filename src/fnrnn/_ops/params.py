"""Making parameters, and moving them to and from cuDNN's single buffer."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike, DTypeLike

from fnrnn import _layout
from fnrnn._base import checks
from fnrnn._base.types import Shape
from fnrnn._errors import ShapeError
from fnrnn._ops.initializers import Initializers


def init_params(
    key: Array,
    mode: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool = True,
    bidirectional: bool = False,
    proj_size: int = 0,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, Array]:
    """Draw a stack's parameters from U(±1/√hidden_size), under PyTorch's names and in its order.

    Args:
        key: A random key. The values that it gives may change between releases.
        mode: `"rnn_tanh"`, `"rnn_relu"`, `"gru"` or `"lstm"`.
        input_size: The width of the input.
        hidden_size: The width of the state.
        num_layers: How many layers are stacked.
        bias: Whether there are biases.
        bidirectional: Whether each layer also runs in reverse.
        proj_size: For an LSTM, the width that `h` is projected to; 0 for no projection.
        dtype: The parameters' dtype.

    >>> params = fnrnn.init_params(jax.random.key(0), "gru", 3, 5, bias=False)
    >>> {name: value.shape for name, value in params.items()}
    {'weight_ih_l0': (15, 3), 'weight_hh_l0': (15, 5)}
    """
    layout = _layout.from_sizes(
        mode, input_size, hidden_size, num_layers, bias, bidirectional, proj_size
    )
    key, dtype = checks.random_key("key", key), checks.float_dtype("dtype", dtype)
    return {
        name: Initializers().draw(jax.random.fold_in(key, index), layout, name, dtype)
        for index, name in enumerate(layout.shapes())
    }


def flatten_params(params: Mapping[str, ArrayLike]) -> Array:
    """Join named parameters into cuDNN's weight buffer: all the matrices, then all the biases.

    A lone bias gets zeros for its partner. With no biases, the buffer has only the matrices.

    >>> fnrnn.flatten_params(fnrnn.init_params(jax.random.key(0), "gru", 3, 5)).shape
    (150,)
    """
    slots = _buffer_slots("params", params)
    arrays = {name: checks.float_array(name, value) for name, value in params.items()}
    dtype = jnp.result_type(*arrays.values())
    return jnp.concatenate(
        [
            jnp.ravel(arrays[name]).astype(dtype) if name in arrays else jnp.zeros(shape, dtype)
            for name, shape in slots.items()
        ]
    )


def unflatten_params(
    buffer: ArrayLike, like: Mapping[str, ArrayLike | ShapeDtypeStruct]
) -> dict[str, Array]:
    """Undo `flatten_params`. `like` gives the names and shapes, and `buffer` the dtype.

    If `like` has a lone bias, its partner's place in the buffer must hold zeros. That is checked
    unless the buffer is traced.

    >>> params = fnrnn.init_params(jax.random.key(0), "gru", 3, 5)
    >>> list(fnrnn.unflatten_params(jnp.zeros(150), like=params))
    ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
    """
    slots = _buffer_slots("like", like)
    flat = checks.float_array("buffer", buffer)
    size = sum(math.prod(shape) for shape in slots.values())
    if flat.shape != (size,):
        raise ShapeError(f"buffer must have shape ({size},) to fit `like`, but has {flat.shape}.")
    known = checks.concrete(flat) if len(slots) > len(like) else None
    parts, start = {}, 0
    for name, shape in slots.items():
        place = slice(start, start + math.prod(shape))
        if name in like:
            parts[name] = jnp.reshape(flat[place], shape)
        elif known is not None and known[place].any():
            raise ValueError(f"buffer holds a non-zero {name}, but `like` has no place for it.")
        start = place.stop
    return {name: parts[name] for name in like}


def _buffer_slots(
    argument: str, params: Mapping[str, ArrayLike | ShapeDtypeStruct]
) -> dict[str, Shape]:
    """The name and shape of each part of the buffer, in order."""
    if not isinstance(params, Mapping):
        raise TypeError(
            f"{argument} must be a mapping with PyTorch's names, but got {type(params).__name__}."
        )
    layout = _layout.infer({name: np.shape(value) for name, value in params.items()})
    biased = layout.bias_ih or layout.bias_hh
    shapes = replace(layout, bias_ih=biased, bias_hh=biased).shapes()
    return dict(sorted(shapes.items(), key=lambda item: -len(item[1])))
