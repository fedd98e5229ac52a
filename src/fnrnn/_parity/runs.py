"""What one run of either model leaves behind, and the nested values that models take and give."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._packing import is_packed
from fnrnn._parity.outputs import Output

Named = dict[str, np.ndarray]
Arguments = dict[str, Any]
"""The positional inputs of a model, under the names of PyTorch's `forward`."""


@dataclass(frozen=True)
class ModuleCall:
    """One call of a submodule. The model itself has the path "".

    `inputs` and `outputs` are the arrays among its arguments and results. A call that raised has
    no outputs. `gelus` has the form of each GELU that PyTorch had computed by the time it returned.
    """

    path: str
    module: Any
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]
    inputs: list[np.ndarray]
    outputs: list[np.ndarray] | None
    gelus: tuple[str, ...] = ()


@dataclass
class Run:
    """The results of a run, in float64.

    Attributes:
        returned: Every output as it came. Those that are arrays are in `outputs` too.
        calls: In the order in which they returned.
        kinks: The functions that met a kink.
        has_gradient: Whether any output has one.
    """

    outputs: Named = field(default_factory=dict)
    returned: dict[str, Output] = field(default_factory=dict)
    input_gradients: Named = field(default_factory=dict)
    gradients: Named = field(default_factory=dict)
    calls: list[ModuleCall] = field(default_factory=list)
    dropout_rates: set[float] = field(default_factory=set)
    kinks: set[str] = field(default_factory=set)
    has_gradient: bool = True

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each output."""
        return {name: output.shape for name, output in self.outputs.items()}

    def find(self, path: str | None, index: int) -> ModuleCall | None:
        """The `index`-th call of a submodule, if there was one."""
        calls = [call for call in self.calls if call.path == path]
        return calls[index] if index < len(calls) else None


def map_arrays(function: Callable[[str, Any], Any], value: PyTree, name: str = "") -> PyTree:
    """Rebuild a nested value from `function(name, leaf)` of each array and packed sequence."""
    if is_packed(value) or (hasattr(value, "shape") and hasattr(value, "dtype")):
        return function(name, value)
    if isinstance(value, Mapping):
        return {key: map_arrays(function, v, f"{name}[{key!r}]") for key, v in value.items()}
    if isinstance(value, list | tuple):
        items = [map_arrays(function, item, f"{name}[{i}]") for i, item in enumerate(value)]
        kind: Any = type(value)
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for key in (f.name for f in dataclasses.fields(value)):
            item = map_arrays(function, getattr(value, key), f"{name}.{key}")
            object.__setattr__(value, key, item)
    return value


def arrays_in(value: PyTree, name: str = "") -> dict[str, Any]:
    """The arrays and packed sequences in a nested value, by name."""
    found: dict[str, Any] = {}
    map_arrays(found.setdefault, value, name)
    return found


def map_arguments(function: Callable[[str, Any], Any], arguments: Arguments) -> tuple[PyTree, ...]:
    """`map_arrays` over each input, under its own name."""
    return tuple(map_arrays(function, value, name) for name, value in arguments.items())


def as_float64(value: PyTree) -> np.ndarray:
    """A copy of a real PyTorch, JAX or NumPy array. A complex one gains a last axis of two."""
    value = value.resolve_conj().resolve_neg() if hasattr(value, "resolve_conj") else value
    array = np.asarray(checks.array("an output", value))
    if np.iscomplexobj(array):
        array = np.stack([np.real(array), np.imag(array)], axis=-1)
    return array.astype(np.float64)
