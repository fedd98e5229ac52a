"""`trace`: every gate and state at every step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._cells import Cell
from fnrnn._inspect import plots
from fnrnn._inspect.observed import pass_name, position
from fnrnn._inspect.report import Page, Report
from fnrnn._inspect.study import Study
from fnrnn._inspect.visits import gathers_arguments
from fnrnn._ops.layers import Flags, Lengths

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A sigmoid or tanh this close to a bound, as a share of its range, has 4% of its steepest slope.
_SATURATED = 0.01
_DEAD = 1e-4


class Trace(Report):
    """The gates and states of one run. `fnrnn.trace` makes it.

    Attributes:
        path: The layer's or the cell's place in the model.
        names: What `gate` takes: the gates, then the parts of the state. A cell of your own has
            the leaves of its state and of its output, such as `"state[0]"` and `"output"`.
        valid: (T, B) booleans, false in padding; (T,) for an unbatched call.
    """

    def __init__(self, call: Study) -> None:
        self._study, self._cell = call, call.call.cell
        self._valid, self._resets = call.valid, call.resets
        self._values = call.join(lambda each, _: each.values())
        self.path, self.names = call.path, tuple(self._values[0])
        self.valid = self._valid if call.batched else self._valid[:, 0]
        self._output = next((n for n in self.names if n.startswith(("h", "output"))), self.names[0])

    @cached_property
    def output(self) -> PyTree:
        """The output of the layer's or the cell's last call."""
        return self._study.call.returned()[0]

    @cached_property
    def state(self) -> PyTree:
        """The state that its last call leaves."""
        return self._study.call.returned()[1]

    def gate(self, name: str, layer: int = 0, reverse: bool = False) -> np.ndarray:
        """A gate after its activation, or a part of the state after each step.

        It is (T, B, H) whatever `batch_first` says, or (T, H) for an unbatched call, in the
        input's order in both directions, and 0 in padding. With `proj_size`, `h` has that width.
        """
        values = self._get(name, layer, reverse)
        values = np.where(self._valid[..., None], values, np.zeros((), values.dtype))
        return values if self._study.batched else values[:, 0]

    def saturation(self, name: str, layer: int = 0, reverse: bool = False) -> float:
        """The share of a gate's values, padding aside, that lie within 1% of its range's ends.

        For a ReLU that is the share of zeros. It is NaN if every step is padding.
        """
        if self._cell is None:
            raise ValueError(f"saturation needs the gates of a built-in cell, not {self.names}.")
        low, high = _bounds(self._cell)[checks.choice("name", name, self._cell.gates)]
        values = self._get(name, layer, reverse)[self._valid]
        margin = _SATURATED * (high - low) if math.isfinite(high - low) else 0
        saturated = (values <= low + margin) | (values >= high - margin)
        return float(saturated.mean()) if values.size else math.nan

    def dead_units(self, layer: int = 0, reverse: bool = False, *, skip: int = 0) -> np.ndarray:
        """The units whose output stays within 1e-4 of one value over all real steps of all rows.

        `skip` leaves out so many steps wherever the direction starts: in each row, and at a reset.
        """
        is_late = self._ages(layer, reverse) >= checks.integer("skip", skip, minimum=0)
        h = self._get(self._output, layer, reverse)[self._valid & is_late].astype(np.float64)
        if len(h) < 2:
            return np.zeros(0, np.intp)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.flatnonzero(np.ptp(h, axis=0) <= _DEAD)

    def plot(
        self,
        layer: int = 0,
        reverse: bool = False,
        row: int = 0,
        units: slice = slice(None),
        *,
        ax: Axes | Sequence[Axes] | None = None,
        labels: Sequence[object] | None = None,
    ) -> Figure:
        """Draw one row's gates and states as heat maps, and return the Matplotlib figure.

        Masked steps and padding are grey, a dashed line marks each reset, and a black cross each
        NaN or infinity.

        Args:
            layer: Which layer.
            reverse: Which direction.
            row: Which row of the batch.
            units: Some of a wide layer's units.
            ax: Where to draw: one `Axes`, which is divided, or one for each of `names`.
            labels: A label for each step, such as its token.
        """
        row = position("row", row, self._valid.shape[1])
        width = self._get(self._output, layer, reverse).shape[-1]
        if not (isinstance(units, slice) and range(width)[units]):
            raise ValueError(
                f"units must be a slice with some of {width} units, but got {units!r}."
            )
        bounds = _bounds(self._cell) if self._cell else {}
        maps = {
            name: (self._get(name, layer, reverse)[:, row], bounds.get(name, (-np.inf, np.inf)))
            for name in self.names
        }
        call = self._study.call
        where = pass_name(*call.passes[self._study.locate(layer, reverse)])
        steps = plots.timeline(self._valid[:, [row]], self._resets[:, [row]], labels)
        title = f"{self._study.title(call.kind)}, {where}, row {row}"
        return plots.heat_maps(title, maps, steps, units, ax)

    def _get(self, name: str, layer: int, reverse: bool) -> np.ndarray:
        values = self._values[self._study.locate(layer, reverse)]
        return values[checks.choice("name", name, values)]

    def _ages(self, layer: int, reverse: bool) -> np.ndarray:
        """(T, B): how many real steps the direction has taken since it last started."""
        _, reverse = self._study.call.passes[self._study.locate(layer, reverse)]
        ages, age = np.zeros(self._valid.shape, int), np.zeros(self._valid.shape[1], int)
        for step in range(len(ages))[:: -1 if reverse else 1]:
            is_first = self._resets[step]
            ages[step] = np.where(is_first & (not reverse), 0, age)
            age = np.where(is_first & reverse, 0, ages[step] + self._valid[step])
        return ages

    def _page(self) -> Page:
        gates, rows, any_real = self._cell.gates if self._cell else (), [], self._valid.any()
        for where in self._study.call.passes:
            shares = [f"{self.saturation(n, *where):.1%}" if any_real else "n/a" for n in gates]
            units, dead = self._get(self._output, *where).shape[-1], self.dead_units(*where)
            half = (self._ages(*where).max(where=self._valid, initial=0) + 1) // 2
            settled = np.setdiff1d(self.dead_units(*where, skip=half), dead)
            counts = [f"{n / units:.1%} ({n} of {units})" for n in (len(dead), len(settled))]
            if settled.size:
                counts[1] += f" by step {half}"
            rows.append([pass_name(*where), *shares, *counts])
        values = (value for direction in self._values for value in direction.values())
        finite = all(np.isfinite(value[self._valid]).all() for value in values)
        return Page(
            f"{'Gates' if gates else 'States'} of {self._study.title(self._study.call)}",
            rows,
            ["", *(f"{name} saturated" for name in gates), "dead units", "settled units"],
            "" if finite else "Some values are NaN or infinite: find_nonfinite names the first.",
        )


@gathers_arguments
def trace(
    layer: Any,
    input: PyTree,
    hx: PyTree = None,
    *args: Any,
    at: str | None = None,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: PyTree = None,
    deterministic: bool | None = None,
    rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    **kwargs: Any,
) -> Trace:
    """Record every gate and state of `layer(input, hx, ...)`, in every layer and direction.

    `layer` is an NNX or a bound Linen module: a recurrent layer, a `Recurrent`, or a whole model,
    which gets just the arguments that you give. `at` is the path of a layer or a cell in the model,
    such as `"blocks.1"`, and may be left out if there is one. Its calls follow each other in time.

    The module is left as it was. If dropout is active, the mask is that of its next call.

    >>> gru = fnrnn.GRU(3, 5, num_layers=2, rngs=nnx.Rngs(0))
    >>> trace = fnrnn.trace(gru, jnp.ones((7, 4, 3)), lengths=[7, 2, 0, 5])
    >>> trace.names, trace.gate("z", layer=1).shape
    (('r', 'z', 'n', 'h'), (7, 4, 5))
    """
    return Trace(Study(layer, at))


@cache
def _bounds(cell: Cell) -> dict[str, tuple[float, float]]:
    """The range of each gate, found by giving the cell infinite inputs."""
    zeros, count = jnp.zeros(2), len(cell.gates)
    with jax.debug_nans(False), jax.debug_infs(False):
        ends = jnp.array([-jnp.inf, jnp.inf])
        values = cell.step((ends,) * count, (zeros,) * count, (zeros,) * len(cell.states), None)
    return {name: tuple(values[name].tolist()) for name in cell.gates}
