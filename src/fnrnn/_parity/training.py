"""How the two models would differ in training, which one run in eval mode does not show."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from flax import nnx

from fnrnn._checkpoint.slots import Slots
from fnrnn._nnx.layers import Stack
from fnrnn._parity.report import listed
from fnrnn._parity.runs import Named
from fnrnn._parity.weights import Pairing, gradient_of


class _Moded(NamedTuple):
    """A module that acts otherwise in training. Its dropout `rate` is None for a BatchNorm."""

    rate: float | None
    is_training: bool


def in_weights(pairing: Pairing, gradients: Named) -> Iterator[str]:
    """The weights that only one of the models trains, or that only one has."""
    keys = {weight.key: weight for weight in pairing.theirs.values()}
    copies = {key: pairing.copies(key) for key in keys}
    if lone := [key for key, weight in keys.items() if weight.trains and not copies[key]]:
        yield (
            f"PyTorch trains {listed(lone)}, for which the port has no partner, so no gradient "
            "was compared. If the port has another name for it, pass rename."
        )
    moving = (key for key in keys if any(gradient_of(o, gradients).any() for o in copies[key]))
    if frozen := [key for key in moving if not keys[key].trains]:
        yield f"PyTorch keeps {listed(frozen)} frozen, but the port would train it."
    if extra := [our.name for our in pairing.unpaired if gradient_of(our, gradients).any()]:
        yield f"The port would train {listed(extra)}, for which PyTorch has no partner."


def in_modules(
    original: torch.nn.Module, slots: Slots, pairing: Pairing, functional_rates: Collection[float]
) -> Iterator[str]:
    """The settings that differ. `functional_rates` are those that `F.dropout` was called with."""
    modules = dict(original.named_modules())
    paths = {path: pairing.port_path(path) for path in modules}
    for path, module in modules.items():
        yield from _in_settings(path or "the model", module, slots.modules.get(paths[path]))
    theirs = {path: moded for path, module in modules.items() if (moded := _in_torch(module))}
    ours = {path: moded for path, module in slots.modules.items() if (moded := _in_flax(module))}
    pairs = [(path, theirs[path], ours[paths[path]]) for path in theirs if paths[path] in ours]
    for path, their, our in pairs:
        if their.rate != our.rate and None not in (their.rate, our.rate):
            rates = f"{their.rate:g} in PyTorch, but {our.rate:g} in the port"
            yield f"{path or 'the model'} has a dropout of {rates}."
    # What has no partner by name is matched by its rate alone.
    lone = {moded.rate for path, moded in theirs.items() if paths[path] not in ours}
    lone |= set(functional_rates) - {moded.rate for moded in theirs.values()}
    others = {moded.rate for path, moded in ours.items() if path not in paths.values()}
    for side, rates in (("PyTorch", lone - others), ("the port", others - lone)):
        if shown := [f"{rate:g}" for rate in sorted(filter(None, rates))]:
            yield f"Only {side} has a dropout of {listed(shown)}."
    modes = [
        {moded.is_training for moded in side.values() if moded.rate != 0} for side in (theirs, ours)
    ]
    apart = [path for path, a, b in pairs if a.is_training != b.is_training and a.rate != 0]
    if all(modes) and modes[0].isdisjoint(modes[1]):
        words = ("training", "eval") if True in modes[0] else ("eval", "training")
        yield "PyTorch's model is in {} mode, but the port is in {} mode.".format(*words)
    elif apart:
        yield f"Only one of the models has {listed(apart)} in eval mode."


def _in_settings(title: str, theirs: Any, ours: nnx.Module | None) -> Iterator[str]:
    if isinstance(ours, nnx.BatchNorm) and hasattr(theirs, "momentum"):
        if theirs.momentum is None:
            yield f"{title} has momentum=None in PyTorch, a plain average that Flax lacks."
        elif not np.isclose(1 - theirs.momentum, ours.momentum):
            yield (
                f"{title} has momentum={theirs.momentum:g} in PyTorch, which is Flax's "
                f"{1 - theirs.momentum:g}, but the port has {ours.momentum:g}."
            )
    eps, epsilon = getattr(theirs, "eps", None), getattr(ours, "epsilon", None)
    if None not in (eps, epsilon) and eps != epsilon:
        yield f"{title} has eps={eps:g} in PyTorch, but epsilon={epsilon:g} in the port."
    if type(ours) is nnx.Embed and getattr(theirs, "padding_idx", None) is not None:
        yield (
            f"{title} has padding_idx={theirs.padding_idx}, so PyTorch never trains that row. "
            "The port does, wherever a gradient reaches it."
        )


def _in_torch(module: torch.nn.Module) -> _Moded | None:
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        return _Moded(None, module.training)
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return _Moded(module.p, module.training)
    if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
        return _Moded(
            module.dropout if getattr(module, "num_layers", 2) > 1 else 0.0, module.training
        )
    return None


def _in_flax(module: nnx.Module) -> _Moded | None:
    if isinstance(module, nnx.BatchNorm):
        return _Moded(None, not module.use_running_average)
    if isinstance(module, nnx.Dropout):
        return _Moded(module.rate, not module.deterministic)
    if isinstance(module, nnx.MultiHeadAttention):
        return _Moded(module.dropout_rate, not module.deterministic)
    if isinstance(module, Stack):
        return _Moded(module.dropout if module.num_layers > 1 else 0.0, module.training)
    return None
