"""Live PyTorch modules to ours and back."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flax import nnx

from fnrnn import _nnx
from fnrnn._base import checks
from fnrnn._base.optional import require
from fnrnn._checkpoint import layers, variants, wrappers
from fnrnn._checkpoint.contents import DTYPES, LayerInfo, Refused, Stored, Tensors, weight_shapes
from fnrnn._errors import CheckpointError
from fnrnn._models.walk import index
from fnrnn._nnx.base import Weighted

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def from_torch(module: Module, rngs: nnx.Rngs | None = None) -> Any:
    """Copy a PyTorch `RNN`, `GRU`, `LSTM`, one of their cells, or `GELU`.

    The configuration, dtype and training mode carry over. A weight under weight norm, pruning or
    a parametrization becomes a plain one with its present value. `module` is not changed.

    A subclass, or a module with hooks, is copied only if it computes what its base class does. To
    tell, one with its own `forward` or with hooks is run on a few small inputs.

    Args:
        module: The PyTorch module, which may be inside `DataParallel` or `torch.compile`.
        rngs: Seeds dropout. None is `nnx.Rngs(0)`.

    Raises:
        TypeError: If the module is of another class, or has parameters or code that would be lost.

    >>> import torch
    >>> gru = fnrnn.from_torch(torch.nn.GRU(3, 5, batch_first=True).eval())
    >>> gru.hidden_size, gru.batch_first, gru.deterministic
    (5, True, True)
    """
    torch = require("torch", "from_torch")
    from fnrnn._checkpoint import torch_subclasses  # It imports torch.

    wrapper, module = module, unwrap(module)
    kind = layers.find_kind(module, torch.nn)
    if kind is None:
        raise TypeError(
            f"module must be one of torch.nn's {', '.join(layers.TORCH_ARGUMENTS)}, but got "
            f"{layers.describe_type(module)}. For a whole model, see fnrnn.load_into; for a "
            "TorchScript module, fnrnn.load."
        )
    layer = standard_copy(module, kind, rngs)
    code = torch_subclasses.added_code(module, kind)
    if others := torch_subclasses.other_tensors(module, index(layer).leaves):
        lost = f"also holds {', '.join(others)}"
    elif wrapper is not module and torch_subclasses.has_hooks(wrapper):
        lost = "has hooks on its wrapper"
    elif code and not torch_subclasses.acts_like(module, to_torch(layer)):
        lost = f"has {code}, and does not compute what torch.nn.{kind} does"
    else:
        return layer
    raise TypeError(
        f"module must be a plain torch.nn.{kind}, but this {type(module).__name__} {lost}. Write "
        "the rest in Flax, as a subclass of fnrnn's layer, and fill that with "
        "fnrnn.load_into(port, module.state_dict())."
    )


def standard_copy(module: Module, kind: str, rngs: nnx.Rngs | None = None) -> Weighted | _nnx.GELU:
    """Our layer with the settings and weights of the module's base class, whatever else it has."""
    arguments = layers.arguments_of(module, kind)
    if kind == "GELU":
        return _nnx.GELU(**arguments)
    # PyTorch takes any truth value for these.
    arguments |= {k: bool(arguments[k]) for k in ("bidirectional", "batch_first") if k in arguments}
    sizes = {key: value for key, value in arguments.items() if key in LayerInfo.__annotations__}
    weights = _weights(module, list(weight_shapes(LayerInfo("", kind, **sizes))))
    layer = layers.build(kind, weights, {**arguments, "rngs": rngs})
    layer.deterministic = not module.training
    return layer


def to_torch(layer: nnx.Module) -> Any:
    """Copy one of fnrnn's NNX modules to a PyTorch module on the CPU.

    The configuration, the parameters' dtype and the training mode carry over.

    >>> fnrnn.to_torch(fnrnn.LSTM(3, 5, num_layers=2, rngs=nnx.Rngs(0)))
    LSTM(3, 5, num_layers=2)
    """
    variants.refuse(layer, "copied to PyTorch", "fnrnn.state_dict gives its weights.")
    kind = layers.kind_of(layer)
    if additions := layers.additions(layer):
        raise ValueError(
            f"This layer cannot be copied to PyTorch: it has {additions}, which torch.nn.{kind} "
            "lacks. fnrnn.state_dict gives its weights."
        )
    torch = require("torch", "to_torch")
    arguments = layers.arguments_of(layer, kind)
    if not isinstance(layer, Weighted):
        return torch.nn.GELU(**arguments)
    if (clip := getattr(layer, "cell_clip", None)) is not None:
        raise ValueError(
            f"PyTorch's {kind} has no cell_clip, but the layer has cell_clip={clip}. "
            "Set layer.cell_clip = None to convert it without."
        )
    # On the meta device nothing is drawn, so PyTorch's random state stays as it was.
    module = getattr(torch.nn, kind)(**arguments, device="meta")
    weights = {name: as_tensor(array) for name, array in layers.weights_of(layer).items()}
    module.load_state_dict(weights, assign=True)
    return module.train(not layer.deterministic)


def as_tensor(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory."""
    torch = require("torch", "Making a tensor")
    if array.dtype == DTYPES["bfloat16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_stored(value: Any) -> Stored | Refused:
    """A PyTorch, NumPy or JAX value, as if it came from a file."""
    if getattr(value, "is_meta", False):
        return Refused("is on the meta device, so it has no values")
    try:
        stored = Stored.of(np.asarray(checks.array("it", value)))
    except TypeError:
        return Refused(f"must be a dense, unquantised array, but is {layers.describe_type(value)}")
    if hasattr(value, "data_ptr") and stored.nbytes:
        return replace(
            stored, origin=(value.device, value.data_ptr(), stored.shape, value.stride())
        )
    return stored


def unwrap(
    module: Module,
) -> Module:
    """The module inside `DataParallel` and `torch.compile`."""
    torch = require("torch", "Unwrapping a module")
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(module, parallel) or hasattr(module, "_orig_mod"):
        module = module.get_submodule("module" if isinstance(module, parallel) else "_orig_mod")
    return module


def _weights(module: Module, names: list[str]) -> dict[str, np.ndarray]:
    torch = require("torch", "from_torch")
    # Pruning and the older weight norm refresh a weight's attribute only in a forward pass, so it
    # is stale after an optimiser step. Their parts are not.
    direct = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
    tensors: Tensors = wrappers.resolve({name: as_stored(value) for name, value in direct})
    weights = {}
    for name in names:
        if torch.nn.utils.parametrize.is_parametrized(module, name):
            # A copy in eval mode, because spectral norm updates itself whenever it is read.
            tensor = as_stored(
                copy.deepcopy(module.get_submodule(f"parametrizations.{name}")).eval()()
            )
        else:
            tensor = tensors.get(name) or as_stored(getattr(module, name, None))
        if isinstance(tensor, Refused):
            raise CheckpointError(f"The module's {name} {tensor.reason}.")
        weights[name] = checks.float_array(name, tensor.read())
    return weights
