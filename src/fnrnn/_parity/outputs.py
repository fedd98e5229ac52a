"""Everything that a model returns, and which of the port's outputs is which of PyTorch's."""

import dataclasses
import enum
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fnrnn._packing import is_packed


class Output(NamedTuple):
    """One array, packed sequence, text or other object.

    Attributes:
        keys: The dictionary keys and attribute names on the way to it.
    """

    value: Any
    keys: frozenset[str]

    @property
    def is_array(self) -> bool:
        return is_array(self.value)

    @property
    def is_text(self) -> bool:
        return isinstance(self.value, str | bytes)


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSU":
        return False
    return is_packed(value) or (hasattr(value, "shape") and hasattr(value, "dtype"))


def outputs_in(result: object) -> dict[str, Output]:
    """Python's numbers, and lists of them, become arrays. None is no output."""
    return dict(_walk(result, "output", frozenset(), ()))


def pair(theirs: Mapping[str, Output], ours: Mapping[str, Output]) -> dict[str, str]:
    """For each of the port's outputs, the name of PyTorch's, or a name that PyTorch lacks.

    A port may nest its outputs in another way. A key that both models use says which is which, and
    the order decides only among outputs with the same such keys.
    """
    shared = frozenset.intersection(
        *(frozenset().union(*(output.keys for output in side.values())) for side in (theirs, ours))
    )
    groups: dict[frozenset[str], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, outputs in enumerate((theirs, ours)):
        for name, output in outputs.items():
            groups[output.keys & shared][side].append(name)
    names = {}
    for their_names, our_names in groups.values():
        if len(their_names) == len(our_names) and (shared or set(their_names) != set(our_names)):
            names |= zip(our_names, their_names, strict=True)
        else:
            names |= {name: name for name in our_names if name in their_names}
    return {
        name: names.get(name, f"the port's {name}" if name in theirs else name) for name in ours
    }


def _walk(
    value: object, name: str, keys: frozenset[str], above: tuple[int, ...]
) -> Iterator[tuple[str, Output]]:
    if isinstance(value, enum.Enum):
        value = value.name
    elif isinstance(value, np.ndarray | np.generic) and not is_array(value):
        value = value.tolist()
    if value is None or id(value) in above:
        return
    if _is_numbers(value):
        yield name, Output(np.asarray(value), keys)
    elif (members := None if is_array(value) else _members(value)) is None:
        yield name, Output(value, keys)
    else:
        for label, key, member in members:
            inner_keys = keys if key is None else keys | {key}
            yield from _walk(member, name + label, inner_keys, (*above, id(value)))


def _is_numbers(value: object) -> bool:
    """Whether it is one of Python's numbers, or a rectangular list of them."""
    return _shape_of_numbers(value) is not None


def _shape_of_numbers(value: object) -> tuple[int, ...] | None:
    if isinstance(value, numbers.Complex):
        return ()
    if not isinstance(value, list):
        return None
    shapes = set(map(_shape_of_numbers, value))
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(value), *shape)


def _members(value: object) -> list[tuple[str, str | None, object]] | None:
    """Each member's label, key and value. None if the object cannot be looked into."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", str(key), member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        fields = getattr(value, "_fields", [None] * len(value))
        return [(f"[{index}]", fields[index], member) for index, member in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif hasattr(value, "arg_constraints") and hasattr(value, "log_prob"):
        names = _parameters_of_distribution(value)
    else:
        names = [] if callable(value) else list(getattr(value, "__dict__", ()))
    return [(f".{name}", name.lstrip("_"), getattr(value, name)) for name in names] or None


def _parameters_of_distribution(distribution: Any) -> list[str]:
    """Those that it was made from. It computes the others, such as `probs`, when asked."""
    names = [name for name in vars(distribution) if not name.startswith("_")]
    given = [
        name for name in names if getattr(distribution, name) is vars(distribution).get("_param")
    ]
    return [
        name for name in names if name not in ("probs", "logits") or name in (given or names)
    ] or list(distribution.arg_constraints)
