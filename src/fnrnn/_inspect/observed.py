"""What the tools need of one call of a layer or a cell.

Sequences are NumPy arrays of shape (T, B, width), and mean nothing in padding.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from fnrnn._base import checks
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._base.undocumented import Tracer
from fnrnn._cells import Cell
from fnrnn._engine.masks import Masks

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
    operands: PyTree
    around: tuple[AnyArray | None, AnyArray | None] = field(default=(None, None), kw_only=True)

    @property
    @abstractmethod
    def axes(self) -> tuple[int, tuple[int, ...]]:
        """The number of steps, and the batch's shape."""

    @property
    @abstractmethod
    def passes(self) -> list[tuple[int, bool]]:
        """Each `(layer, reverse)`, in the order of the state's first axis."""

    @abstractmethod
    def returned(self) -> tuple[PyTree, PyTree]:
        """The output and the final state, as the module has them."""

    @abstractmethod
    def values(self) -> list[Named]:
        """For each pass, its gates and what each step leaves."""

    @abstractmethod
    def gradients(self, d_results: PyTree) -> list[Named]:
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
    def masks(self) -> Masks:
        """The call's own. A single step has none."""
        return getattr(self.operands, "masks", Masks())

    @cached_property
    def valid(self) -> np.ndarray:
        """(T, B) booleans, false in padding. An unbatched call counts as one row."""
        steps = self.axes[0]
        valid = self.masks.normalised(steps).valid(steps, self.time_axis)
        return self._flags(valid, self.around[0], default=True)

    @property
    def resets(self) -> np.ndarray:
        """(T, B) booleans, true where a new sequence begins."""
        return self._flags(self.masks.resets, self.around[1], default=False) & self.valid

    def on_host(self, sequence: ArrayLike) -> np.ndarray:
        """An array that starts with time and the batch's axes, as (T, B, width)."""
        steps, batch = self.axes
        return np.asarray(sequence).reshape(steps, int(np.prod(batch)), -1)

    def time_first(self, sequence: ArrayLike) -> np.ndarray:
        """`on_host`, from the user's layout."""
        return self.on_host(np.moveaxis(np.asarray(sequence), self.time_axis, 0))

    def _flags(
        self, of_call: AnyArray | None, of_scan: AnyArray | None, default: bool
    ) -> np.ndarray:
        steps, batch = self.axes
        if of_call is not None:
            return self.time_first(of_call)[..., 0].astype(bool)
        rows = np.ravel(default if of_scan is None else of_scan)
        count = int(np.prod(batch))
        # The masks of a scan may lack the batch's last axes. Others cannot be told row by row.
        rows = np.repeat(rows, count // rows.size) if count % rows.size == 0 else rows.any()
        return np.broadcast_to(rows, (steps, count))


def check_concrete(tool: str, *trees: Any) -> None:
    if any(isinstance(array, Tracer) for array in jax.tree.leaves(trees)):
        raise TypeError(f"{tool} needs concrete arrays: call it outside jit, grad and vmap.")


def position(name: str, index: object, count: int) -> int:
    """`index` as a position among `count`, where a negative one counts from the end."""
    index = checks.integer(name, index, minimum=-count)
    if index >= count:
        raise ValueError(f"{name} must be less than {count}, but got {index}.")
    return index % count


def pass_name(layer: int, reverse: bool) -> str:
    return f"layer {layer}{' reverse' if reverse else ''}"
