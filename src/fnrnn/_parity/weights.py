"""Pairing each of PyTorch's weights with the port's, and saying how the two of a pair differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnrnn._base import checks
from fnrnn._base.checks import is_float
from fnrnn._checkpoint import wrappers
from fnrnn._checkpoint.rules import SAME, Form
from fnrnn._checkpoint.slots import Slot, Slots
from fnrnn._models.paths import attribute, joined, owner
from fnrnn._nnx.base import Weighted
from fnrnn._parity.report import Row
from fnrnn._parity.runs import Named, as_float64

if TYPE_CHECKING:
    import torch

_TRANSPOSED = Form(np.transpose, np.transpose)


class TorchWeight(NamedTuple):
    """A parameter or buffer of PyTorch's. The names of a tied one share the `key`."""

    name: str
    key: str
    value: np.ndarray
    trains: bool


class PortWeight(NamedTuple):
    """An array of the port, in PyTorch's layout. One of a recurrent module has `gates`."""

    name: str
    slot: Slot
    value: np.ndarray
    gates: tuple[str, ...]

    @property
    def identity(self) -> tuple[Hashable, ...]:
        return tuple(leaf.identity for leaf in self.slot.leaves)

    @property
    def trains(self) -> bool:
        return all(leaf.is_param for leaf in self.slot.leaves)


@dataclass(frozen=True)
class Pairing:
    """PyTorch's weights by name, and for those that have one, the partner in the port."""

    theirs: dict[str, TorchWeight]
    partners: dict[str, PortWeight]
    unpaired: list[PortWeight]
    rename: Callable[[str], str | None]

    @classmethod
    def of(
        cls, module: torch.nn.Module, slots: Slots, rename: Callable[[str], str | None]
    ) -> Pairing:
        """Pair by name as `load_into` does, and what is left by its values and neighbours."""
        theirs = {weight.name: weight for weight in _torch_weights(module)}
        names = {key: name for key in theirs if (name := rename(key)) is not None}
        partners: dict[str, PortWeight] = {}
        for key, name in names.items():
            options = (_ours(slots, name, slot) for slot in slots.find(key, name))
            if found := [
                facing for our in options if our and (facing := _facing(our, theirs[key]))
            ]:
                partners[key] = found[0]
        ours = [our for item in slots.usual.items() if (our := _ours(slots, *item))]

        def free() -> list[PortWeight]:
            taken = {leaf.name for our in partners.values() for leaf in our.slot.leaves}
            return [our for our in ours if taken.isdisjoint(a.name for a in our.slot.leaves)]

        def pair(fits: Callable[[TorchWeight, PortWeight], bool]) -> None:
            """Pair the weights that are left, where each fits one other and no more."""
            by_size, claims = defaultdict(list), defaultdict(list)
            for our in free():
                by_size[our.value.size].append(our)
            for their in (theirs[key] for key in names if key not in partners):
                options = (_facing(our, their) for our in by_size[their.value.size])
                found = {our.identity: our for our in options if our and fits(their, our)}
                for identity, our in found.items() if len(found) == 1 else ():
                    claims[identity].append((their, our))
            for rivals in claims.values():
                if len({their.key for their, _ in rivals}) == 1:
                    partners[rivals[0][0].name] = rivals[0][1]

        pair(lambda their, our: same(their.value, our.value))
        owners = {owner(name): owner(our.name) for name, our in partners.items()}
        pair(lambda t, our: our.name == joined(owners.get(owner(t.name), "?"), attribute(t.name)))
        pair(lambda their, our: attribute(their.name) == attribute(our.name))
        paired = {identity for our in partners.values() for identity in our.identity}
        unpaired = [our for our in free() if paired.isdisjoint(our.identity)]
        ordered = {name: partners[name] for name in theirs if name in partners}
        return cls(theirs, ordered, unpaired, rename)

    def port_path(self, path: str) -> str:
        """The port's name for one of PyTorch's submodules."""
        owners = (owner(our.name) for name, our in self.partners.items() if owner(name) == path)
        return next(owners, wrappers.plain_name(path and (self.rename(path) or path)))

    def copies(self, key: str) -> list[PortWeight]:
        """The port's separate arrays for one of PyTorch's, of which a right port has one."""
        ours = (our for name, our in self.partners.items() if self.theirs[name].key == key)
        return list({our.identity: our for our in ours}.values())

    def differences(self) -> dict[str, Row]:
        """A row for each weight that differs in a way that changes the function."""
        rows = {}
        for name, our in self.partners.items():
            their = self.theirs[name]
            if not same(their.value, our.value) and not self._same_bias_sum(name):
                error, limit = _distance(their.value, our.value)
                rows[name] = Row(f"value of {name}", "differs", error, None, limit)
        return rows

    def biases(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """For either bias of a recurrent module, both: PyTorch's and the port's, as (2, G, H)."""
        names = [joined(owner(name), f"bias_{side}{attribute(name)[7:]}") for side in ("ih", "hh")]
        gates = len(self.partners[name].gates)
        if not gates or name not in names or not all(n in self.partners for n in names):
            return None
        theirs, ours = ([side[n].value for n in names] for side in (self.theirs, self.partners))
        return np.reshape(theirs, (2, gates, -1)), np.reshape(ours, (2, gates, -1))

    def _same_bias_sum(self, name: str) -> bool:
        """Only the sum of the two biases matters, except in a GRU's n gate."""
        if not (biases := self.biases(name)):
            return False
        theirs, ours = biases
        apart = [index for index, gate in enumerate(self.partners[name].gates) if gate == "n"]
        return same(theirs.sum(0), ours.sum(0)) and same(theirs[:, apart], ours[:, apart])


def gradient_of(our: PortWeight, gradients: Named) -> np.ndarray:
    """A weight's gradient in PyTorch's layout. Only a parameter has one."""
    leaves = our.slot.leaves
    return our.slot.join([gradients.get(a.name, np.zeros(a.value.shape)) for a in leaves])


def same(theirs: np.ndarray, ours: np.ndarray) -> bool:
    """Whether two weights are equal, but for the rounding of a cast or of resolving weight norm."""
    if theirs.shape != ours.shape:
        return False
    error, limit = _distance(theirs, ours)
    return error <= limit


def _distance(theirs: np.ndarray, ours: np.ndarray) -> tuple[float, float]:
    limit = 4 * max(float(jnp.finfo(array.dtype).eps) for array in (theirs, ours))
    theirs, ours = as_float64(theirs), as_float64(ours)
    apart = (theirs != ours) & ~(np.isnan(theirs) & np.isnan(ours))
    scale = np.abs(theirs).max(initial=0, where=np.isfinite(theirs)) or 1.0
    errors = np.nan_to_num(np.abs(theirs[apart] - ours[apart]), nan=np.inf, posinf=np.inf)
    return float(errors.max(initial=0) / scale), limit


def _facing(our: PortWeight, their: TorchWeight) -> PortWeight | None:
    """The port's weight in the layout that gives it PyTorch's shape, if there is one."""
    # A matrix in a layer that `load_into` does not know may have been transposed by hand.
    is_bare = our.slot.forms == (SAME,) and not our.gates and our.value.ndim == 2
    if is_bare and not same(their.value, our.value) and same(their.value, our.value.T):
        return our._replace(slot=Slot(our.slot.leaves, (_TRANSPOSED,)), value=our.value.T)
    return our if our.value.shape == their.value.shape else None


def _torch_weights(module: torch.nn.Module) -> Iterator[TorchWeight]:
    keys: dict[int, str] = {}
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, tensor in (*parameters.items(), *module.named_buffers(remove_duplicate=False)):
        if tensor.is_floating_point():
            key, value = keys.setdefault(id(tensor), name), np.asarray(checks.array(name, tensor))
            yield TorchWeight(name, key, value, name in parameters and tensor.requires_grad)


def _ours(slots: Slots, name: str, slot: Slot) -> PortWeight | None:
    if not slot.leaves or not all(is_float(leaf.stored) for leaf in slot.leaves):
        return None
    module = slots.modules.get(owner(name))
    gates = module._layout.cell.gates if isinstance(module, Weighted) else ()
    return PortWeight(name, slot, slot.join([leaf.value for leaf in slot.leaves]), gates)
