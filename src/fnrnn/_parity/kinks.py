"""The slope of a function exactly at a kink, which PyTorch and JAX choose differently.

Any slope between the left and the right one is correct. At 0, `abs` has a slope of 0 in PyTorch and
1 in JAX, `clamp` 1 and 1/2, and `leaky_relu` its left slope and its right one. Padding with zeros
puts values exactly there. So PyTorch can be made to take each side, to see if the port does that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# The share of the right slope, beside the left one.
SIDES = (1.0, 0.5, 0.0)

_FAMILIES = {
    **dict.fromkeys(("abs", "absolute"), "abs"),
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), "clamp"),
    **{name: name for name in ("relu", "relu6", "leaky_relu", "prelu", "hardtanh", "elu", "selu")},
}
_EXTREMES = {"max": torch.amax, "min": torch.amin}


def family_at_kink(
    func: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """The name of a function with a kink, if some of its input lies exactly there."""
    name, x = _name(func), args[0] if args else None
    if not (isinstance(x, torch.Tensor) and x.requires_grad and x.is_floating_point()):
        return None
    if name in _EXTREMES and (axis := _axis(args, kwargs)) is not None:
        has_ties = ((x == _EXTREMES[name](x, axis, keepdim=True)).sum(axis) > 1).any()
        return name if has_ties else None
    if name not in _FAMILIES:
        return None
    bounds = [b for b in (*args[1:], *kwargs.values()) if type(b) in (int, float)]
    places = (0, 6) if name == "relu6" else (0, *bounds)
    return _FAMILIES[name] if any((x == place).any() for place in places) else None


def with_side(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], side: float
) -> Any:
    """`func(*args, **kwargs)`, with that share of the right slope. Ties share a gradient evenly."""
    x, name = args[0], _name(func)
    if name in _EXTREMES and (axis := _axis(args, kwargs)) is not None:
        result = func(*args, **kwargs)
        even = _EXTREMES[name](x, axis).reshape(result.values.shape)
        return type(result)((even, result.indices))
    is_in_place = func.__name__.endswith("_") or kwargs.get("inplace")

    def at(x: torch.Tensor) -> torch.Tensor:
        return func(x.clone(), *args[1:], **kwargs)

    precision = torch.finfo(x.dtype)
    step = (x.detach().abs() * precision.eps).nan_to_num(0, 0).clamp(min=precision.tiny)
    blend = side * at(x + step) + (1 - side) * at(x - step)
    result = at(x).detach() + (blend - blend.detach()).nan_to_num(0)
    return x.copy_(result) if is_in_place else result


def _name(func: Callable[..., object]) -> str:
    return getattr(func, "__name__", "").strip("_")


def _axis(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    return axis if isinstance(axis, int) else None
