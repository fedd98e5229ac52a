"""Telling rounding from a bug.

PyTorch in float64 stands for the exact result. How far PyTorch itself lands from it in the working
dtype shows what rounding costs on this very problem, and the port is allowed a few times that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from fnrnn._parity import parts
from fnrnn._parity.report import Row

_TIMES_TORCH = 8
_TIMES_NUDGED = 2
# A limit above this would let most bugs through, so the row counts as neither pass nor failure.
_USELESS_LIMIT = 0.25
# In a vector, each slice is one entry. That may lie far out in a function's tail, where two right
# formulas agree to few digits.
_LONE_ENTRY_FLOOR = 0.02


@dataclass(frozen=True)
class Precision:
    """The allowances for one working dtype, as fractions.

    Attributes:
        floor: An error that is always allowed, since PyTorch's own can be small by luck.
        nudge: How far weights and inputs are moved to see how much the model magnifies rounding.
        calm: The error below which rounding has not yet been magnified out of use.
        least_part: The fewest entries whose errors in PyTorch tell what the port's may be.
        tiny: The size below which a value may have been flushed to zero.
    """

    floor: float
    nudge: float
    calm: float
    least_part: int
    tiny: float

    @property
    def nudges(self) -> list[tuple[int, float]]:
        """Seeds and sizes. Each goes both ways, so that a ReLU on its kink falls to both sides."""
        return [(seed, sign * self.nudge) for seed in (1, 2) for sign in (1, -1)]

    @classmethod
    def of(cls, dtype: np.dtype) -> "Precision":
        eps, tiny = float(jnp.finfo(dtype).eps), float(jnp.finfo(dtype).tiny)
        if dtype.itemsize == 2:  # Sums are kept in float32, so few roundings are this coarse.
            return cls(2 * eps, eps, 0.03, 8, tiny / eps)
        return cls(1e-5 if dtype.itemsize == 4 else 1e-13, 16 * eps, 1e-4, 1, tiny / eps**2)


@dataclass(frozen=True)
class Yardstick:
    """One tensor from PyTorch: in float64, in the working dtype, and from nudged runs.

    An output's small rows and features are judged `by_slices` too. A gradient's are not: those of
    saturated units are small, and have lost their digits in each library in another way.
    """

    precision: Precision
    exact: np.ndarray
    rounded: np.ndarray
    nudged: Sequence[np.ndarray] = ()
    by_slices: bool = False

    def judge(self, name: str, port: np.ndarray) -> Row:
        """Whether the port's tensor is as close as rounding explains."""
        if port.shape != self.exact.shape:
            note = f"shape {port.shape}, but PyTorch's is {self.exact.shape}"
            return Row(name, "differs", note=note)
        # Where PyTorch has NaN, or overflows only in the working dtype, nothing is known.
        known = np.isfinite(self.exact) & np.isfinite(self.rounded) | (self.exact == self.rounded)
        if known.size and not known.any():
            return Row(name, "unclear", note="PyTorch's values are not finite")
        note = "" if known.all() else f"{np.sum(~known)} entries are not finite in PyTorch"
        error, torch_error, limit = self._measure(port, known)
        if limit > _USELESS_LIMIT:
            calm = known & self._calm(known)
            if not calm.any():
                return Row(name, "unclear", error, torch_error, limit, "rounding swamps it")
            error, torch_error, limit = self._measure(port, calm)
            known, note = calm, f"rounding swamps all but {calm.sum()} of {calm.size} entries"
        if error <= limit and (row := self._small_part_that_differs(name, port, known)):
            return row
        return Row(name, "ok" if error <= limit else "differs", error, torch_error, limit, note)

    def beyond(self, port: np.ndarray, limit: float) -> np.ndarray:
        """Which entries of the port's tensor are off by more than `limit`."""
        known = ~np.isnan(self.exact)
        return known & (self._errors(port, self._scale(known, port)) > limit)

    def _small_part_that_differs(
        self, name: str, port: np.ndarray, known: np.ndarray
    ) -> Row | None:
        sizes = np.where(known & np.isfinite(self.exact), np.abs(self.exact), 0)
        floor = self.precision.floor
        found = [(*part, floor) for part in parts.smaller_parts(parts.by_magnitude(sizes))]
        if self.by_slices:
            floor = max(floor, _LONE_ENTRY_FLOOR) if np.squeeze(sizes).ndim < 2 else floor
            found += [(*part, floor) for part in parts.smaller_parts(parts.by_slices(sizes))]
        for part, scale, floor in found:
            part = part & known
            if part.sum() < self.precision.least_part or scale < self.precision.tiny:
                continue
            error, *references = (
                float(self._errors(values, scale).max(initial=0, where=part))
                for values in (port, self.rounded, *self.nudged)
            )
            # Among few entries, PyTorch's errors are more often small by luck.
            limit = max(floor, _TIMES_TORCH * max(references))
            if error > limit:
                note = f"in {part.sum()} smaller entries, over their largest value, {scale:.2g}"
                return Row(name, "differs", error, references[0], limit, note)
        return None

    def _measure(self, port: np.ndarray, where: np.ndarray) -> tuple[float, float, float]:
        scale = self._scale(where, port)
        error, rounded, *nudged = (
            float(self._errors(values, scale).max(initial=0, where=where))
            for values in (port, self.rounded, *self.nudged)
        )
        allowed = (_TIMES_TORCH * rounded, _TIMES_NUDGED * max(nudged, default=0))
        return error, rounded, max(self.precision.floor, *allowed)

    def _scale(self, where: np.ndarray, port: np.ndarray) -> float:
        exact, rounded, ported = (
            float(np.abs(values).max(initial=0, where=where & np.isfinite(values)))
            for values in (self.exact, self.rounded, port)
        )
        return max(exact, rounded) or ported or 1.0

    def _errors(self, values: np.ndarray, scale: float) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(values == self.exact, 0, np.abs(values - self.exact) / scale)
        return np.where(np.isnan(errors), np.inf, errors)

    def _calm(self, known: np.ndarray) -> np.ndarray:
        """The steps or rows on which all of PyTorch's runs agree, as before chaos sets in.

        Whole slices, because single entries agree by chance when a unit saturates.
        """
        calm = np.zeros(known.shape, bool)
        scale = self._scale(known, self.rounded)
        runs = [self._errors(values, scale) for values in (self.rounded, *self.nudged)]
        spread = np.where(known, np.max(runs, axis=0), 0)
        for axis in range(known.ndim - 1):
            others = tuple(a for a in range(known.ndim) if a != axis)
            # Against the slice's own size, or those that are merely small would pass for calm.
            size = np.abs(np.where(known, self.exact, 0)).max(others, keepdims=True) / scale
            calm |= spread.max(others, keepdims=True) < self.precision.calm * size
        return calm
