"""Where PyTorch keeps the arrays of each of Flax's layers, for loading, saving and parity."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from fnrnn._models.walk import flax_class


class Form(NamedTuple):
    """How one of Flax's arrays lies in PyTorch. What `to_flax` gives may still need a reshape."""

    to_torch: Callable[[np.ndarray], np.ndarray]
    to_flax: Callable[[np.ndarray], np.ndarray]


Rule = dict[str, dict[str, Form]]
"""For each of PyTorch's tensors, the attributes that it holds one below the other."""


def _mirrored(kernel: np.ndarray) -> np.ndarray:
    return np.flip(kernel, tuple(range(2, kernel.ndim)))


SAME = Form(np.asarray, np.asarray)
_FLAT = Form(lambda a: a.reshape(-1), np.asarray)
# Flax's (*window, in, out) is PyTorch's (out, in, *window).
_KERNEL = Form(
    lambda a: np.moveaxis(a, (-1, -2), (0, 1)), lambda a: np.moveaxis(a, (0, 1), (-1, -2))
)
# PyTorch's transposed convolution has (in, out, *window), and slides it the other way.
_MIRRORED = Form(
    lambda a: _mirrored(np.moveaxis(a, (-2, -1), (0, 1))),
    lambda a: np.moveaxis(_mirrored(a), (0, 1), (-2, -1)),
)


def _matrix(layer: nnx.LinearGeneral) -> Form:
    inputs = math.prod(layer.in_features)
    return Form(lambda a: a.reshape(inputs, -1).T, np.transpose)


def _linear_general(layer: nnx.LinearGeneral) -> Rule | None:
    rule = {"weight": {"kernel": _matrix(layer)}, "bias": {"bias": _FLAT}}
    return None if layer.batch_axis else rule


def _attention(layer: nnx.MultiHeadAttention) -> Rule:
    names = ("query", "key", "value")
    kernels = {f"{name}.kernel": _matrix(getattr(layer, name)) for name in names}
    apart = {f"{name[0]}_proj_weight": {name: form} for name, form in kernels.items()}
    return {
        **({"in_proj_weight": kernels} if layer.in_kv_features == layer.in_features else apart),
        "in_proj_bias": {f"{name}.bias": _FLAT for name in names},
        "out_proj.weight": {"out.kernel": _matrix(layer.out)},
        "out_proj.bias": {"out.bias": _FLAT},
    }


_SCALE: Rule = {"weight": {"scale": SAME}}
_STATISTICS: Rule = {
    "running_mean": {"mean": SAME},
    "running_var": {"var": SAME},
    "num_batches_tracked": {},  # Flax does not count.
}

# What a rule leaves out, such as most biases, has one name and one layout in both libraries.
_RULES: dict[type, Callable[[Any], Rule | None]] = {
    nnx.Linear: lambda _: {"weight": {"kernel": _KERNEL}},
    nnx.LinearGeneral: _linear_general,
    nnx.Conv: lambda _: {"weight": {"kernel": _KERNEL}},
    nnx.ConvTranspose: lambda layer: {
        "weight": {"kernel": _KERNEL if layer.transpose_kernel else _MIRRORED}
    },
    nnx.Embed: lambda _: {"weight": {"embedding": SAME}},
    nnx.BatchNorm: lambda _: _SCALE | _STATISTICS,
    nnx.LayerNorm: lambda _: _SCALE,
    nnx.GroupNorm: lambda _: _SCALE,
    nnx.InstanceNorm: lambda _: _SCALE,
    nnx.RMSNorm: lambda _: _SCALE,
    nnx.PReLU: lambda _: {"weight": {"negative_slope": _FLAT}},
    nnx.MultiHeadAttention: _attention,
}


def rule_of(module: object) -> Rule | None:
    """None for a layer of Flax's whose arrays have no known place in PyTorch."""
    for cls, rule in _RULES.items():
        if isinstance(module, cls):
            return rule(module)
    return None if flax_class(module) else {}
