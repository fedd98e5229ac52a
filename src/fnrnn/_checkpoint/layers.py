"""A layer as its kind, its constructor arguments and its weights, and back again."""

from collections.abc import Mapping
from functools import reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from fnrnn import _nnx
from fnrnn._base import checks
from fnrnn._base.warning import warn
from fnrnn._checkpoint.contents import Record
from fnrnn._errors import CheckpointError, ShapeError
from fnrnn._models.walk import index
from fnrnn._modules.any_cell import is_overridden
from fnrnn._nnx import default_state
from fnrnn._nnx.base import Weighted

_CELL = ("input_size", "hidden_size", "bias")
_STACK = (*_CELL, "num_layers", "batch_first", "dropout", "bidirectional")

# PyTorch's constructor arguments. Its modules and ours both keep each as an attribute.
TORCH_ARGUMENTS = {
    "RNN": (*_STACK, "nonlinearity"),
    "GRU": _STACK,
    "LSTM": (*_STACK, "proj_size"),
    "RNNCell": (*_CELL, "nonlinearity"),
    "GRUCell": _CELL,
    "LSTMCell": _CELL,
    "GELU": ("approximate",),
}


def find_kind(module: object, library: ModuleType = _nnx) -> str | None:
    """Which of the seven classes in `library` a module is an instance of."""
    return next((k for k in TORCH_ARGUMENTS if isinstance(module, getattr(library, k))), None)


def kind_of(layer: object) -> str:
    """The kind of one of our layers."""
    if kind := find_kind(layer):
        return kind
    raise TypeError(
        f"layer must be one of fnrnn's NNX modules ({', '.join(TORCH_ARGUMENTS)}), "
        f"but got {describe_type(layer)}."
    )


def describe_type(value: object) -> str:
    """A class's name with its package, which tells PyTorch's GRU from ours."""
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def arguments_of(module: object, kind: str) -> dict[str, Any]:
    """PyTorch's constructor arguments, from one of its modules or one of ours."""
    return {name: getattr(module, name) for name in TORCH_ARGUMENTS[kind]}


def config_of(layer: Weighted) -> dict[str, Any]:
    """The kind of one of our layers, and the constructor arguments that decide its numbers."""
    kind = kind_of(layer)
    config = {"kind": kind, **arguments_of(layer, kind)}
    if layer.dtype is not None:
        config["dtype"] = np.dtype(layer.dtype).name
    clip = getattr(layer, "cell_clip", None)
    if bounds := checks.clip_bounds(clip):
        config["cell_clip"] = bounds if isinstance(clip, tuple) else bounds[1]
    return config


def additions(layer: nnx.Module) -> str | None:
    """What one of our layers has that PyTorch's class of the same name lacks."""
    if default_state.has_one(layer):
        return "a default state"
    standard = layer._layout.shapes() if isinstance(layer, Weighted) else ()
    leaves = index(layer).leaves.values()
    if others := [
        leaf.name for leaf in leaves if leaf.name not in standard and not leaf.is_transient
    ]:
        return f"the arrays {', '.join(others)}"
    return "its own __call__" if is_overridden(layer) else None


def weights_of(layer: Weighted) -> dict[str, np.ndarray]:
    """A copy of a layer's parameters on the host, in PyTorch's order."""
    return {name: np.array(value, order="C") for name, value in layer.state_dict().items()}


def build(kind: str, weights: Mapping[str, np.ndarray], arguments: Record) -> Weighted:
    """Make a recurrent layer that holds `weights`, without drawing random ones first."""
    arguments = dict(arguments)
    rngs = arguments.pop("rngs", None)
    if rngs is not None and not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs or None, but got {describe_type(rngs)}.")
    if "param_dtype" not in arguments:
        arguments["param_dtype"] = storage_dtype(weights)
    layer = nnx.eval_shape(lambda: getattr(_nnx, kind)(**arguments, rngs=nnx.Rngs(0)))
    set_default_state(layer, weights, layer.param_dtype)
    for name, array in weights.items():
        param = getattr(layer, name)
        if array.shape != param.shape:
            raise ShapeError(
                f"{name} has shape {array.shape}, but this {kind} needs {param.shape}."
            )
        param.set_value(rounded(name, array, layer.param_dtype))
    if getattr(layer, "rngs", None) is not None:
        rngs = nnx.Rngs(0) if rngs is None else rngs
        has_stream = "dropout" in rngs or "default" in rngs
        layer.rngs = rngs["dropout"].fork() if has_stream else nnx.data(None)
    return layer


def set_default_state(
    layer: nnx.Module, weights: Mapping[str, np.ndarray], dtype: DTypeLike
) -> None:
    """Give a layer the state that is among its stored weights, if one is."""
    for name in default_state.NAMES:
        if name in weights:
            default_state.set_part(layer, name, rounded(name, weights[name], dtype))


def rounded(name: str, array: np.ndarray, dtype: DTypeLike) -> jax.Array:
    """A weight on the device."""
    if problem := checks.narrowing_problem(array, jax.dtypes.canonicalize_dtype(dtype)):
        raise CheckpointError(f"{name} {problem}. Give a wider param_dtype.")
    return jnp.array(array, dtype)


def storage_dtype(weights: Mapping[str, np.ndarray]) -> np.dtype:
    """The narrowest dtype that holds every weight exactly."""
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        exact = np.dtype(reduce(jnp.promote_types, {array.dtype for array in weights.values()}))
    available = np.dtype(jax.dtypes.canonicalize_dtype(exact))
    if available != exact:
        warn(
            f"The weights are {exact}, and are rounded to {available} because jax_enable_x64 is "
            'off. To keep them, call jax.config.update("jax_enable_x64", True) first.'
        )
    return available
