"""Filling a whole NNX model from a PyTorch model's tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fnrnn._base import checks
from fnrnn._base.tables import printable
from fnrnn._base.warning import warn
from fnrnn._checkpoint import layers, records, wrappers
from fnrnn._checkpoint.contents import Contents, Record, Refused, Stored, Tensors, parsing
from fnrnn._checkpoint.formats import Source, is_source, metadata, open_checkpoint
from fnrnn._checkpoint.renaming import Rename, renamer, suggestion
from fnrnn._checkpoint.rules import rule_of
from fnrnn._checkpoint.slots import Slot, Slots
from fnrnn._checkpoint.torch_modules import as_stored
from fnrnn._errors import CheckpointError
from fnrnn._models.paths import attribute, owner
from fnrnn._models.walk import Leaf
from fnrnn._nnx.base import place_like


def load_into(
    model: nnx.Module, path_or_tensors: Source | Mapping[str, object], rename: Rename = None
) -> None:
    """Fill an NNX model whose attributes are named like those of a PyTorch model.

    It fills fnrnn's layers, bare variables and arrays, and Flax's linear layers, convolutions,
    embeddings, norms, `PReLU` and `MultiHeadAttention`, each in Flax's layout. Values take the
    model's dtypes and sharding. Every `Param` and `BatchStat` must be filled. It warns of any other
    array that stays as it was, and of tied tensors that go to separate parameters.

    Args:
        model: The model. If it comes from `nnx.eval_shape`, its random streams get fixed seeds.
        path_or_tensors: A file that `read_tensors` can read, or a mapping such as a state dict.
        rename: Maps the checkpoint's names to the model's, or to None to drop them. Either a
            function of the whole name, or a mapping of dotted prefixes, of which the longest
            that matches applies: `{"model_state": "", "optimizer_state": None}`.

    Raises:
        CheckpointError: Listing every missing, unused and misshapen key, and each recorded setting
            of a recurrent layer that is not the model's. The model is then unchanged.

    >>> import torch
    >>> model = nnx.Dict(head=nnx.Linear(5, 2, rngs=nnx.Rngs(0)))
    >>> trained = torch.nn.ModuleDict({"fc": torch.nn.Linear(5, 2)})
    >>> fnrnn.load_into(model, trained.state_dict(), rename={"fc": "head"})
    >>> bool((model["head"].kernel[...] == trained["fc"].weight.detach().numpy().T).all())
    True
    """
    matching = _Matching(Slots(model), rename)
    if isinstance(path_or_tensors, Mapping):
        contents = Contents(dict(_flatten(path_or_tensors, "")), _records_in(path_or_tensors, ""))
        values = matching.values(contents)
    elif is_source(path_or_tensors):
        with open_checkpoint(path_or_tensors) as contents:
            values = matching.values(contents)
    else:
        raise TypeError(
            "path_or_tensors must be a path, a binary file or a mapping such as "
            f"module.state_dict(), but got {layers.describe_type(path_or_tensors)}."
        )
    for labels in matching.broken_ties():
        warn(
            f"The checkpoint ties {printable(' and '.join(labels))}, but the model has separate "
            "parameters for them, which training will move apart. Share one variable."
        )
    if unfilled := matching.unfilled():
        warn(
            f"The checkpoint has nothing for {printable(', '.join(unfilled))}, which the model "
            "keeps unchanged. If that is a constant, wrap it in nnx.Cache."
        )
    for leaf, value in [(leaf, place_like(array, leaf.value)) for leaf, array in values]:
        leaf.set(value)
    _seed_abstract_streams(model)


def _flatten(tensors: Mapping[str, object], prefix: str) -> Iterator[tuple[str, Stored | Refused]]:
    for key, value in tensors.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif hasattr(value, "shape"):  # as from a file, where an epoch number is not a tensor
            yield f"{prefix}{key}", as_stored(value)


def _records_in(tensors: Mapping[str, object], prefix: str) -> dict[str, Record]:
    """Those of a `.pt` file of ours that `torch.load` has read."""
    with parsing("the state dict's metadata"):
        found = metadata.decode(getattr(tensors, "_metadata", {}).get("", {}), prefix)
    for key, value in tensors.items():
        if isinstance(value, Mapping):
            found |= _records_in(value, f"{prefix}.{key}" if prefix else str(key))
    return found


class _Matching:
    """Finds each tensor its slot, and collects everything that is wrong."""

    def __init__(self, slots: Slots, rename: Rename) -> None:
        self._slots, self._rename, self._renamed = slots, rename, renamer(rename)
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._offered: set[Hashable] = set()
        self._keyed: list[tuple[str, Slot]] = []
        self._fitting: list[tuple[str, Slot, Stored]] = []

    def values(self, contents: Contents) -> list[tuple[Leaf, np.ndarray]]:
        """Each leaf's new value, in Flax's layout, if everything fits."""
        unused, used = {}, set()
        for key, tensor in self._unwrapped(contents.tensors | contents.aliases):
            if (name := self._renamed(key)) is None:
                continue
            label = key if name == key else f"{key} (as {name})"
            if candidates := self._slots.find(key, name):
                self._offer(key, label, tensor, candidates)
                used.add(tensor.origin)
            elif key not in contents.aliases:
                unused[key] = label, tensor.origin
        # A model may hold a tied tensor under only one of its names.
        unused = {k: label for k, (label, tie) in unused.items() if tie is None or tie not in used}
        missing = [name for name, slot in self._slots.usual.items() if self._is_missing(slot)]
        values = self._read()
        self._problems["unused"] += unused.values()
        self._problems["missing"] += missing
        self._problems["no rule"] += self._without_rule(
            [*missing, *filter(None, map(self._renamed, unused))]
        )
        lines = [f"  {k}: {item}" for k in sorted(self._problems) for item in self._problems[k]]
        if self._rename is None and (mapping := suggestion(unused, missing)):
            lines.insert(0, f"They lie under a prefix: try rename={mapping!r}.")
        if missing and contents.records:
            lines.append(
                "To keep the model's own values for what is missing, pass "
                "fnrnn.state_dict(model) | fnrnn.read_tensors(path)."
            )
        if settings := list(self._other_settings(contents.records)):
            lines += [f"  another setting: {setting}" for setting in settings]
            lines.append("To take the weights all the same, pass fnrnn.read_tensors(path).")
        if lines:
            lines.insert(0, "the tensors do not fit the model, which is unchanged.")
            raise CheckpointError("\n".join(map(printable, lines)))
        return values

    def unfilled(self) -> list[str]:
        """The arrays that got no tensor, though they last from one call to the next."""
        leaves = self._slots.leaves.values()
        return [a.name for a in leaves if a.identity not in self._offered and not a.is_transient]

    def broken_ties(self) -> list[list[str]]:
        """The names of each tensor that fills several parameters."""
        ties: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
        for label, slot, tensor in self._fitting:
            if tensor.origin is not None and slot.leaves[0].is_param:
                ties[tensor.origin].setdefault(slot.leaves[0].identity, label)
        return [list(labels.values()) for labels in ties.values() if len(labels) > 1]

    def _other_settings(self, recorded: Mapping[str, Record]) -> Iterator[str]:
        for prefix, module in records.by_prefix(self._slots, self._keyed).items():
            for difference in records.differences(recorded.get(prefix, {}), module):
                yield f"{prefix or 'the layer'} has {difference}"

    def _unwrapped(self, tensors: Tensors) -> list[tuple[str, Stored | Refused]]:
        # A model may have variables of its own called w_g and w_v, which are then no weight norm.
        attributes = set(map(attribute, self._slots.usual))

        def is_placed(key: str) -> bool:
            name = self._renamed(key)
            return name is None or attribute(name) in attributes

        tensors = wrappers.without_weight_drop(tensors, keep=is_placed)
        plain = {key: tensor for key, tensor in tensors.items() if attribute(key) in attributes}
        rest = wrappers.merge_parts({k: tensor for k, tensor in tensors.items() if k not in plain})
        return [*plain.items(), *rest.items()]

    def _offer(self, key: str, label: str, tensor: Stored | Refused, slots: list[Slot]) -> None:
        self._offered.update(leaf.identity for leaf in slots[0].leaves)
        if not slots[0].leaves:
            return
        if isinstance(tensor, Refused):
            return self._problems["unreadable"].append(f"{label} {tensor.reason}")
        slot = next((slot for slot in slots if slot.shape == tensor.shape), slots[0])
        name, dtype = slot.leaves[0].name, slot.leaves[0].value.dtype
        sizes = [size for size in tensor.shape if size > 1]
        is_renamed_weight = attribute(key) == "weight" and attribute(name) != "weight"
        if slot.shape != tensor.shape:
            self._problems["misshapen"].append(f"{label} is {tensor.shape}, expected {slot.shape}")
        elif _family(tensor.dtype) != _family(dtype):
            problem = f"{label} is {tensor.dtype}, expected {dtype}"
            self._problems["of the wrong type"].append(problem)
        elif is_renamed_weight and len(set(sizes)) < len(sizes) and self._is_unruled(name):
            problem = f"{label} fits in more than one way, and {self._without_rule([name])[0]}"
            self._problems["no rule"].append(problem)
        else:
            self._fitting.append((label, slot, tensor))
            self._keyed.append((key, slot))

    def _is_unruled(self, name: str) -> bool:
        return rule_of(self._slots.modules.get(owner(name))) is None

    def _is_missing(self, slot: Slot) -> bool:
        needed = (
            leaf for leaf in slot.leaves if isinstance(leaf.holder, nnx.Param | nnx.BatchStat)
        )
        return any(leaf.identity not in self._offered for leaf in needed)

    def _without_rule(self, names: Sequence[str]) -> list[str]:
        return list(dict(filter(None, map(self._slots.without_rule, names))).values())

    def _read(self) -> list[tuple[Leaf, np.ndarray]]:
        found: dict[Hashable, tuple[str, Leaf, np.ndarray]] = {}
        for label, slot, tensor in self._fitting:
            for leaf, array in zip(slot.leaves, slot.split(tensor.read()), strict=True):
                first, _, earlier = found.setdefault(leaf.identity, (label, leaf, array))
                if earlier is not array and not np.array_equal(earlier, array, equal_nan=True):
                    self._problems["different, but for one variable"].append(f"{first} and {label}")
                elif problem := checks.narrowing_problem(array, leaf.value.dtype):
                    self._problems["out of range"].append(f"{label} {problem}")
        return [(leaf, array) for _, leaf, array in found.values()]


def _family(dtype: np.dtype) -> tuple[bool, bool]:
    """Casting within a family rounds at worst. Across them, it misreads quantised weights."""
    return jnp.issubdtype(dtype, jnp.floating), jnp.issubdtype(dtype, jnp.complexfloating)


def _seed_abstract_streams(model: nnx.Module) -> None:
    """`nnx.eval_shape` leaves only the shapes of dropout's keys, and no checkpoint has them."""
    streams = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngState)]
    for seed, variable in enumerate(streams):
        if isinstance(old := variable.get_value(), jax.ShapeDtypeStruct):
            is_key = isinstance(variable, nnx.RngKey)
            keys = jax.random.split(jax.random.key(seed), old.shape) if is_key else None
            variable.set_value(jnp.zeros(old.shape, old.dtype) if keys is None else keys)
