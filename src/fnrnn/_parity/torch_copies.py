"""Copies of a PyTorch module that can be run, cast and altered while the original is untouched."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from fnrnn._base.types import PyTree
from fnrnn._parity import kinks
from fnrnn._parity.runs import arrays_in

_CASTS = (torch.Tensor.float, torch.Tensor.double, torch.Tensor.half, torch.Tensor.bfloat16)
_DROPOUTS = [getattr(torch.nn.functional, f"dropout{rank}") for rank in ("", "1d", "2d", "3d")]


def duplicate(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy, with no gradients."""
    # `deepcopy` alone refuses computed tensors, such as a pruned weight.
    held = arrays_in([vars(submodule) for submodule in module.modules()]).values()
    computed = [t for t in held if isinstance(t, torch.Tensor) and not t.is_leaf]
    with torch.no_grad():  # or TorchScript's copies would pass their gradients to the original
        module = copy.deepcopy(module, {id(tensor): tensor.clone() for tensor in computed})
    for parameter in module.parameters():
        parameter.grad = None
    return module


def plain_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU, in eval mode, in which each wrapped weight is an ordinary parameter.

    A port holds the weight itself, so that is what its gradient is compared with. The CPU, because
    cuDNN has no backward pass in eval mode.
    """
    module = duplicate(module).cpu().eval()
    for submodule in list(module.modules()):
        for key, hook in list(submodule._forward_pre_hooks.items()):
            if isinstance(hook, WeightNorm | SpectralNorm | prune.BasePruningMethod):
                parts = dict(submodule.named_parameters(recurse=False))
                hook.remove(submodule)
                now = dict(submodule.named_parameters(recurse=False))
                trains = any(parts[name].requires_grad for name in parts.keys() - now.keys())
                for name in now.keys() - parts.keys():
                    now[name].requires_grad_(trains)
                del submodule._forward_pre_hooks[key]
        if parametrize.is_parametrized(submodule):
            # Not `remove_parametrizations`, which edits a class that the original shares.
            names = dict(submodule.get_submodule("parametrizations").named_children())
            weights = {name: getattr(submodule, name) for name in names}
            submodule.__class__ = parametrize.type_before_parametrizations(submodule)
            del submodule.parametrizations
            for name, weight in weights.items():
                setattr(
                    submodule,
                    name,
                    torch.nn.Parameter(weight.detach().clone(), weight.requires_grad),
                )
    return module


def cast(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters and buffers, and tensors that are held as plain attributes too."""
    module.to(dtype)
    for submodule in module.modules():
        for name, value in vars(submodule).items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                setattr(submodule, name, value.to("cpu", dtype))


def cast_value(value: PyTree, dtype: torch.dtype | None) -> PyTree:
    """A tensor or packed sequence in `dtype`, if it holds floats and there is one."""
    data = value if isinstance(value, torch.Tensor) else value.data
    return value.to(dtype) if dtype and data.is_floating_point() else value


class Intercept(TorchFunctionMode):
    """Steers the operations of a `forward` that cannot be edited.

    Every float that it makes is given `dtype`, so that a model which writes `torch.zeros(...)` or
    `.float()` still runs in float64. GELUs are noted in `gelus`, and from the `swap_gelu_from`-th
    on are computed in the other form. Packed sequences are unpacked to at least `total_length`
    steps. The rates of dropout are noted in `rates`. Functions that meet a kink are noted in
    `kinks`, and take the slope there that `sides` gives them.
    """

    def __init__(
        self,
        dtype: torch.dtype | None,
        sides: Mapping[str, float],
        swap_gelu_from: int | None = None,
        total_length: int = 0,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.sides = sides
        self.swap_gelu_from = swap_gelu_from
        self.total_length = total_length
        self.gelus: list[str] = []
        self.rates: set[float] = set()
        self.kinks: set[str] = set()
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For our own operations on the model's tensors."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if self._is_paused:
            return func(*args, **kwargs)
        if func is torch.nn.functional.gelu:
            form = kwargs.get("approximate", "none")
            if self.swap_gelu_from is not None and len(self.gelus) >= self.swap_gelu_from:
                kwargs["approximate"] = "tanh" if form == "none" else "none"
            self.gelus.append(form)
        elif func in _DROPOUTS:
            self.rates.add(kwargs["p"])
        elif getattr(func, "__name__", "") == "_pad_packed_sequence":
            args = (*args[:-1], max(args[-1], self.total_length))
        elif family := kinks.family_at_kink(func, args, kwargs):
            self.kinks.add(family)
            if family in self.sides:
                return kinks.with_side(func, args, kwargs, self.sides[family])
        if self.dtype is None:
            return func(*args, **kwargs)
        if func in _CASTS:
            return args[0].to(self.dtype)
        args = [self._replace_dtype(value) for value in args]
        result = func(*args, **{key: self._replace_dtype(value) for key, value in kwargs.items()})
        return cast_value(result, self.dtype) if isinstance(result, torch.Tensor) else result

    def _replace_dtype(self, value: object) -> object:
        return self.dtype if isinstance(value, torch.dtype) and value.is_floating_point else value
