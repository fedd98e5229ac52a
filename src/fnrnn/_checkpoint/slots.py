"""The arrays of an NNX model, under every name that a tensor may have for them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from fnrnn._checkpoint import layers, wrappers
from fnrnn._checkpoint.rules import SAME, Form, rule_of
from fnrnn._models.paths import attribute, joined
from fnrnn._models.walk import Leaf, flax_class, index


@dataclass(frozen=True)
class Slot:
    """The place of one tensor. A counter that Flax does without has no leaves."""

    leaves: tuple[Leaf, ...]
    forms: tuple[Form, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        first, *others = self._shapes()
        return (first[0] + sum(other[0] for other in others), *first[1:]) if others else first

    def join(self, arrays: Sequence[ArrayLike]) -> np.ndarray:
        """The tensor, from an array for each leaf."""
        parts = [form.to_torch(np.asarray(a)) for form, a in zip(self.forms, arrays, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        """The inverse of `join`."""
        cuts = np.cumsum([shape[0] for shape in self._shapes()[:-1]], dtype=int)
        parts = np.split(tensor, cuts) if cuts.size else [tensor]
        triples = zip(self.forms, parts, self.leaves, strict=True)
        return [form.to_flax(part).reshape(leaf.value.shape) for form, part, leaf in triples]

    def _shapes(self) -> list[tuple[int, ...]]:
        pairs = zip(self.forms, self.leaves, strict=True)
        return [form.to_torch(np.broadcast_to(0, leaf.value.shape)).shape for form, leaf in pairs]


class Slots:
    """An index of a model.

    Attributes:
        modules: Each module by its path, in which a `Sequential` has no `layers`.
        leaves: Each array by Flax's name.
        usual: The slots of the PyTorch model's state dict. Each leaf is in one.
        ruled: Those that a rule gives, also for a layer inside another that has a rule.
    """

    def __init__(self, model: nnx.Module) -> None:
        if not isinstance(model, nnx.Module):
            raise TypeError(f"model must be an nnx.Module, but got {layers.describe_type(model)}.")
        self.modules, self.leaves = index(model)
        self.ruled = dict(self._ruled())
        self.usual: dict[str, Slot] = {}
        left = dict(self.leaves)
        for name, slot in self.ruled.items():
            if all(left.pop(leaf.name, None) for leaf in slot.leaves):
                self.usual[name] = slot
        self.usual |= {name: self.raw(name) for name in left}
        self._by_plain_name = defaultdict(list)
        for name in self.ruled.keys() | self.leaves.keys():
            self._by_plain_name[wrappers.plain_name(name)].append(name)
        self._twins = {
            (slot.leaves[0].name, attribute(name)): slot
            for name, slot in self.ruled.items()
            if len(slot.leaves) == 1
        }

    def raw(self, name: str) -> Slot:
        """A leaf as Flax lays it out."""
        return Slot((self.leaves[name],), (SAME,))

    def find(self, key: str, name: str) -> list[Slot]:
        """Where a tensor may go that is `key` in its file and `name` after renaming, best first."""
        spellings = self._by_plain_name.get(wrappers.plain_name(name), [])
        name = spellings[0] if len(spellings) == 1 else name
        # PyTorch's `weight` keeps PyTorch's layout when it is renamed to Flax's `kernel`.
        ruled = self.ruled.get(name) or self._twins.get((name, attribute(key)))
        return [*filter(None, [ruled]), *([self.raw(name)] if name in self.leaves else [])]

    def without_rule(self, name: str) -> tuple[str, str] | None:
        """The path of a layer around `name` that has no rule, and a phrase that says so."""
        parts = name.split(".")
        for path in (".".join(parts[:length]) for length in range(len(parts))):
            module = self.modules.get(path)
            if (cls := flax_class(module)) and rule_of(module) is None:
                subject = path or "the model"
                return (
                    path,
                    f"{subject} is an nnx.{cls.__name__}, whose place in PyTorch is unknown",
                )
        return None

    def _ruled(self) -> Iterator[tuple[str, Slot]]:
        for path, module in self.modules.items():
            for name, forms in (rule_of(module) or {}).items():
                names = [joined(path, key) for key in forms]
                if all(key in self.leaves for key in names):
                    leaves = tuple(self.leaves[key] for key in names)
                    yield joined(path, name), Slot(leaves, tuple(forms.values()))
