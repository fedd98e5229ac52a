"""What the tools need of one call of a layer or a cell.

Sequences are NumPy arrays of shape (T, B, width), and mean nothing in padding.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from fnrnn import _checks
from fnrnn._cells import Cell
from fnrnn._undocumented import Tracer

Named = dict[str, np.ndarray]


@dataclass(frozen=True)
class Observed(ABC):
    """A call, frozen so that it can be studied without changing the module.

    Attributes:
        kind: The name of the module's class.
        operands: Its arrays.
        around: For a cell that `fnrnn.scan` calls, which rows have that step and which restart.
    """

    kind: str
    operands: Any
    around: tuple[Any, Any] = field(default=(None, None), kw_only=True)

    @property
    @abstractmethod
    def axes(self) -> tuple[int, tuple[int, ...]]:
        """The number of steps, and the batch's shape."""

    @property
    @abstractmethod
    def passes(self) -> list[tuple[int, bool]]:
        """Each `(layer, reverse)`, in the order of the state's first axis."""

    @abstractmethod
    def returned(self) -> tuple[Any, Any]:
        """The output and the final state, as the module has them."""

    @abstractmethod
    def values(self) -> list[Named]:
        """For each pass, its gates and what each step leaves."""

    @abstractmethod
    def gradients(self, d_results: Any) -> list[Named]:
        """For each pass, the gradient of each part of the state that each step leaves."""

    @property
    def cell(self) -> Cell | None:
        """The built-in cell, whose gates are known."""
        return None

    @property
    def time_axis(self) -> int:
        return 0

    @property
    def batched(self) -> bool:
        return bool(self.axes[1])

    @property
    def valid(self) -> np.ndarray:
        """(T, B) booleans, false in padding. An unbatched call counts as one row."""
        valid, lengths = self._flags("mask", 0, True), getattr(self.operands, "lengths", None)
        return (
            valid
            if lengths is None
            else valid & (np.arange(len(valid))[:, None] < np.ravel(lengths))
        )

    @property
    def resets(self) -> np.ndarray:
        """(T, B) booleans, true where a new sequence begins."""
        return self._flags("resets", 1, False) & self.valid

    def on_host(self, sequence: Any) -> np.ndarray:
        """An array that starts with time and the batch's axes, as (T, B, width)."""
        steps, batch = self.axes
        return np.asarray(sequence).reshape(steps, int(np.prod(batch)), -1)

    def time_first(self, sequence: Any) -> np.ndarray:
        """`on_host`, from the user's layout."""
        return self.on_host(np.moveaxis(np.asarray(sequence), self.time_axis, 0))

    def _flags(self, name: str, index: int, default: bool) -> np.ndarray:
        steps, batch = self.axes
        if (own := getattr(self.operands, name, None)) is not None:
            return self.time_first(own)[..., 0].astype(bool)
        rows = np.ravel(default if self.around[index] is None else self.around[index])
        count = int(np.prod(batch))
        # The masks of a scan may lack the batch's last axes. Others cannot be told row by row.
        rows = np.repeat(rows, count // rows.size) if count % rows.size == 0 else rows.any()
        return np.broadcast_to(rows, (steps, count))


def check_concrete(tool: str, *trees: Any) -> None:
    if any(isinstance(array, Tracer) for array in jax.tree.leaves(trees)):
        raise TypeError(f"{tool} needs concrete arrays: call it outside jit, grad and vmap.")


def position(name: str, index: Any, count: int) -> int:
    """`index` as a position among `count`, where a negative one counts from the end."""
    index = _checks.integer(name, index, minimum=-count)
    if index >= count:
        raise ValueError(f"{name} must be less than {count}, but got {index}.")
    return index % count


def pass_name(layer: int, reverse: bool) -> str:
    return f"layer {layer}{' reverse' if reverse else ''}"
