"""Undoes what PyTorch's wrappers do to a state dict: split weights and lengthened names."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from fnrnn._checkpoint.contents import FLOATS, Refused, Stored, Tensors

# What DataParallel, torch.compile, FSDP and activation checkpointing add to a path.
_TRANSPARENT = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_PARAMETRIZED = re.compile(r"(|.*\.)parametrizations\.([^.]+)\.(.+)", re.DOTALL)
_RAW = re.compile(r"(|.*\.)((?:weight|bias)[^.]*)_raw", re.DOTALL)

_PARAMETRIZATION = Refused(
    "is computed by a parametrization other than weight norm, such as spectral norm; call "
    "torch.nn.utils.parametrize.remove_parametrizations before saving"
)
_SPECTRAL_NORM = Refused(
    "is under spectral norm; call torch.nn.utils.remove_spectral_norm before saving"
)


def plain_name(name: str) -> str:
    """A dotted name without the parts that wrappers of whole modules add."""
    return ".".join(part for part in name.split(".") if part not in _TRANSPARENT)


def weight_of(name: str) -> str:
    """The weight that a tensor of a module stands for, or is a wrapped part of."""
    if match := _PARAMETRIZED.fullmatch(name):
        return match[1] + match[2]
    return re.sub(r"(_(orig|mask|g|u|v))+$", "", name)


def resolve(tensors: Tensors) -> Tensors:
    """Replace the parts of each wrapped weight with the weight, or the reason for refusing it."""
    return merge_parts(without_weight_drop(tensors))


def without_weight_drop(tensors: Tensors, keep: Callable[[str], bool] = lambda _: False) -> Tensors:
    """Put each `W_raw` in the place of `W`, which is a copy under the last mask of dropout.

    The raw weight belongs either to the layer, or to a wrapper whose `module` is the layer.
    """
    raw = {name: match for name in tensors if (match := _RAW.fullmatch(name)) and not keep(name)}
    owners = {name[: name.rfind(".") + 1] for name in tensors if name not in raw}
    resolved = {name: tensor for name, tensor in tensors.items() if name not in raw}
    for name, (prefix, weight) in ((name, match.groups()) for name, match in raw.items()):
        is_outside = prefix not in owners and f"{prefix}module." in owners
        is_outside |= f"{prefix}module.{weight}" in tensors and prefix + weight not in tensors
        resolved[f"{prefix}module.{weight}" if is_outside else prefix + weight] = tensors[name]
    return resolved


def merge_parts(tensors: Tensors) -> Tensors:
    """`resolve`, but for weight drop."""
    # Wrappers stack, as when the `v` of a weight norm is pruned. Each pass undoes one level.
    for _ in range(4):
        merged = _find_suffixed(tensors) or _find_parametrized(tensors)
        if not merged:
            break
        tensors = dict(merged.get(name, (name, tensor)) for name, tensor in tensors.items())
    return tensors


_Merged = dict[str, tuple[str, Stored | Refused]]  # for each part, the weight's name and value


def _find_suffixed(tensors: Tensors) -> _Merged:
    merged: _Merged = {}
    for name, tensor in tensors.items():
        base, _, suffix = name.rpartition("_")
        if suffix not in ("orig", "g") or base in tensors:
            continue
        mask, u, v = (tensors.get(f"{base}_{part}") for part in ("mask", "u", "v"))
        if suffix == "orig" and u:
            parts, weight = ("orig", "u", "v"), _SPECTRAL_NORM
        elif suffix == "orig" and mask:
            parts, weight = ("orig", "mask"), _pruned(tensor, mask)
        elif suffix == "g" and v:
            parts, weight = ("g", "v"), _normed(tensor, v)
        else:
            continue
        if weight:
            merged.update((f"{base}_{part}", (base, weight)) for part in parts)
    return merged


def _find_parametrized(tensors: Tensors) -> _Merged:
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        if "parametrizations." in name and (match := _PARAMETRIZED.fullmatch(name)):
            groups[match[1] + match[2]][match[3]] = name
    merged: _Merged = {}
    for base, parts in groups.items():
        weight = None
        if parts.keys() == {"original0", "original1"} and base not in tensors:
            weight = _normed(tensors[parts["original0"]], tensors[parts["original1"]])
        merged.update((name, (base, weight or _PARAMETRIZATION)) for name in parts.values())
    return merged


def _pruned(weight: Stored | Refused, mask: Stored | Refused) -> Stored | None:
    if isinstance(weight, Refused) or isinstance(mask, Refused) or weight.shape != mask.shape:
        return None
    if weight.dtype not in FLOATS or mask.dtype.kind == "c":
        return None

    def read() -> np.ndarray:
        with np.errstate(all="ignore"):
            return weight.read() * mask.read().astype(weight.dtype)

    return Stored(weight.shape, weight.dtype, read)


def _normed(g: Stored | Refused, v: Stored | Refused) -> Stored | None:
    """`g·v/‖v‖`, or None if the two do not have the shapes of a weight norm."""
    if isinstance(g, Refused) or isinstance(v, Refused) or not {g.dtype, v.dtype} <= set(FLOATS):
        return None
    kept = [axis for axis, size in enumerate(g.shape) if size != 1]
    if g.shape and len(g.shape) != len(v.shape):
        return None
    if len(kept) > 1 or any(g.shape[axis] != v.shape[axis] for axis in kept):
        return None

    def read() -> np.ndarray:
        axes = tuple(axis for axis in range(len(v.shape)) if axis not in kept)
        with np.errstate(all="ignore"):
            direction = v.read().astype(np.float64)
            norm = np.sqrt(np.sum(direction**2, axes, keepdims=True))
            return np.asarray(direction * (g.read().astype(np.float64) / norm), v.dtype)

    return Stored(v.shape, v.dtype, read)
