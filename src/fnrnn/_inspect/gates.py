"""`trace`: every gate and state at every step."""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnrnn import _checks
from fnrnn._cells import Cell
from fnrnn._inspect import plots
from fnrnn._inspect.call import Call, freeze, pass_name, position
from fnrnn._inspect.recording import record
from fnrnn._inspect.report import Page, Report

# A sigmoid or tanh this close to a bound, as a share of its range, has 4% of its steepest slope.
_SATURATED = 0.01
_DEAD = 1e-4


class Trace(Report):
    """The gates and states of one call. `fnrnn.trace` makes it.

    Attributes:
        output: The output of the call.
        state: Its final state.
        names: What `gate` takes: the cell's gates, then the parts of its state.
        valid: (T, B) booleans, false in padding; (T,) for an unbatched call.
    """

    def __init__(self, call: Call) -> None:
        results, steps = record(call)
        self._call, self._cell = call, call.config.layout.cell
        self.output, self.state = call.result(*results)
        self.names = tuple(dict.fromkeys(self._cell.gates + self._cell.states))
        self.valid = call.valid if call.batched else call.valid[:, 0]
        self._values: list[dict[str, Any]] = [
            {name: step.values[name] for name in self._cell.gates}
            | dict(zip(self._cell.states, step.after, strict=True))
            for step in steps
        ]

    def gate(self, name: str, layer: int = 0, reverse: bool = False) -> np.ndarray:
        """A gate after its activation, or a part of the state after each step.

        It is (T, B, H) whatever `batch_first` says, or (T, H) for an unbatched call, in the
        input's order in both directions, and 0 in padding. With `proj_size`, `h` has that width.
        """
        values = np.where(self._call.valid[..., None], self._get(name, layer, reverse), 0)
        return values if self._call.batched else values[:, 0]

    def saturation(self, name: str, layer: int = 0, reverse: bool = False) -> float:
        """The share of a gate's values, padding aside, that lie within 1% of its range's ends.

        For a ReLU that is the share of zeros. It is NaN if every step is padding.
        """
        low, high = _bounds(self._cell)[_checks.choice("name", name, self._cell.gates)]
        values = self._get(name, layer, reverse)[self._call.valid]
        margin = _SATURATED * (high - low) if math.isfinite(high - low) else 0
        saturated = (values <= low + margin) | (values >= high - margin)
        return float(saturated.mean()) if values.size else math.nan

    def dead_units(self, layer: int = 0, reverse: bool = False) -> np.ndarray:
        """The units whose `h` stays within 1e-4 of one value over all real steps of all rows."""
        h = self._get("h", layer, reverse)[self._call.valid]
        if len(h) < 2:
            return np.zeros(0, np.intp)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.flatnonzero(np.ptp(h, axis=0) <= _DEAD)

    def plot(
        self, layer: int = 0, reverse: bool = False, row: int = 0, units: slice = slice(None)
    ) -> Any:
        """Draw one row's gates and states as heat maps, and return the Matplotlib figure.

        Padding is grey, and a black cross marks each NaN or infinity. `units` picks some of a wide
        layer's units.
        """
        valid = self._call.valid
        row = position("row", row, valid.shape[1])
        width = min(self._call.config.layout.state_sizes)
        if not (isinstance(units, slice) and range(width)[units]):
            raise ValueError(
                f"units must be a slice with some of {width} units, but got {units!r}."
            )
        bounds = _bounds(self._cell)
        maps = {
            name: (self._get(name, layer, reverse)[:, row], bounds.get(name, (-np.inf, np.inf)))
            for name in self.names
        }
        where = pass_name(*self._call.passes[self._call.locate(layer, reverse)])
        return plots.heat_maps(f"{self._call.kind}, {where}, row {row}", maps, valid[:, row], units)

    def _get(self, name: str, layer: int, reverse: bool) -> np.ndarray:
        values = self._values[self._call.locate(layer, reverse)]
        return values[_checks.choice("name", name, self.names)]

    def _page(self) -> Page:
        gates, units = self._cell.gates, self._call.config.layout.state_sizes[0]
        rows, any_real = [], self._call.valid.any()
        for where in self._call.passes:
            shares = [f"{self.saturation(n, *where):.1%}" if any_real else "n/a" for n in gates]
            dead = len(self.dead_units(*where))
            rows.append([pass_name(*where), *shares, f"{dead / units:.1%} ({dead} of {units})"])
        values = (value for direction in self._values for value in direction.values())
        finite = all(np.isfinite(value[self._call.valid]).all() for value in values)
        return Page(
            f"Gates of {self._call}",
            rows,
            ["", *(f"{name} saturated" for name in gates), "dead units"],
            "" if finite else "Some values are NaN or infinite: find_nonfinite names the first.",
        )


def trace(
    layer: Any,
    input: Any,
    hx: Any = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    deterministic: bool | None = None,
    rngs: Any = None,
) -> Trace:
    """Record every gate and state of `layer(input, hx, ...)`, in every layer and direction.

    The layer is left as it was. If dropout is active, the mask is that of the layer's next call.

    >>> gru = fnrnn.GRU(3, 5, num_layers=2, rngs=nnx.Rngs(0))
    >>> trace = fnrnn.trace(gru, jnp.ones((7, 4, 3)), lengths=[7, 2, 0, 5])
    >>> trace.names, trace.gate("z", layer=1).shape
    (('r', 'z', 'n', 'h'), (7, 4, 5))
    """
    return Trace(freeze("trace", layer, input, hx, lengths, resets, deterministic, rngs))


@cache
def _bounds(cell: Cell) -> dict[str, tuple[float, float]]:
    """The range of each gate, found by giving the cell infinite inputs."""
    zeros, count = jnp.zeros(2), len(cell.gates)
    with jax.debug_nans(False), jax.debug_infs(False):
        ends = jnp.array([-jnp.inf, jnp.inf])
        values = cell.step((ends,) * count, (zeros,) * count, (zeros,) * len(cell.states), None)
    return {name: tuple(values[name].tolist()) for name in cell.gates}
