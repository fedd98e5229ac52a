"""A whole NNX model as the state dict of its PyTorch original."""

from collections.abc import Hashable

import jax
import numpy as np
from flax import nnx

from fnrnn._checkpoint.renaming import Inverse, Rename
from fnrnn._checkpoint.slots import Slot, Slots


def state_dict(model: nnx.Module, rename: Rename = None) -> dict[str, np.ndarray]:
    """Copy an NNX model's arrays, under PyTorch's names and in its layouts.

    It is the inverse of `load_into`. A shared variable appears under each of its names, and a
    `BatchNorm` gains a `num_batches_tracked` of 0. Random streams, caches and sown values are
    left out.

    Args:
        model: The model.
        rename: The mapping that `load_into` was given. Its None entries are ignored.

    Raises:
        ValueError: If `rename` cannot be inverted, or one of Flax's layers has no rule.

    >>> model = nnx.Dict(head=nnx.Linear(5, 2, rngs=nnx.Rngs(0)))
    >>> jax.tree.map(np.shape, fnrnn.state_dict(model, rename={"fc": "head"}))
    {'fc.bias': (2,), 'fc.weight': (2, 5)}
    """
    return arrays_of(keyed_slots(Slots(model), rename))


def keyed_slots(slots: Slots, rename: Rename) -> dict[str, Slot]:
    """Each leaf's slot, under the name that `rename` reaches furthest into."""
    inverse = Inverse(rename)
    spellings = [*slots.usual.items(), *slots.ruled.items()]
    spellings += [(name, slots.raw(name)) for name in slots.leaves]
    left = {leaf.name: i for i, leaf in enumerate(slots.leaves.values()) if not leaf.is_transient}
    keyed: dict[str, tuple[int, Slot]] = {}
    for name, slot in sorted(spellings, key=lambda spelling: -inverse.reach(spelling[0])):
        if all(leaf.name in left for leaf in slot.leaves):
            around = slots.without_rule(name)
            if around and inverse.reach(name) <= len(around[0]):
                raise ValueError(f"There is no rule for {name}: {around[1]}.")
            place = min((left.pop(leaf.name) for leaf in slot.leaves), default=len(slots.leaves))
            key = inverse(name)
            keyed[key] = place, slots.find(key, name)[0]
    return {key: keyed[key][1] for key in sorted(keyed, key=lambda key: keyed[key][0])}


def arrays_of(slots: dict[str, Slot]) -> dict[str, np.ndarray]:
    """A copy of each slot's tensor. The names of a shared variable share one."""
    made: dict[Hashable, np.ndarray] = {}
    arrays = {}
    for key, slot in slots.items():
        values = [leaf.value for leaf in slot.leaves]
        if any(isinstance(value, jax.ShapeDtypeStruct) for value in values):
            raise ValueError(f"The model has only a shape for {key}: fill it with fnrnn.load_into.")
        same = (*(leaf.identity for leaf in slot.leaves), slot.forms) if values else key
        if same not in made:
            made[same] = np.array(slot.join(values), order="C") if values else np.zeros((), "i8")
        arrays[key] = made[same]
    return arrays
