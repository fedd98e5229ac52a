"""Judging in float32 what a port in mixed precision computes before its first half type."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fnrnn._parity import causes
from fnrnn._parity.mixed import Unrounded
from fnrnn._parity.report import Divergence, Row
from fnrnn._parity.rounding import Precision, Yardstick
from fnrnn._parity.runs import Named
from fnrnn._parity.torch_side import TorchSide

_PRECISION = Precision.of(np.dtype(np.float32))


@dataclass(frozen=True)
class InFloat32:
    """The port's `outputs` and `unrounded` values, beside all of PyTorch's model in float32.

    Attributes:
        nearness: A value that the port is about to round is taken for the input of one of
            PyTorch's submodules if it is this near to it.
    """

    theirs: TorchSide
    outputs: Named
    unrounded: Unrounded
    nearness: float

    def rows(self, **steering: Any) -> Iterator[tuple[Divergence, Row]]:
        """A row for each value, under the name of its output or submodule, and where that is."""
        exact = self.theirs.run(torch.float64, record=True, **steering)
        runs = [
            self.theirs.run(torch.float32, record=True, nudge=nudge, **steering)
            for nudge in (None, *_PRECISION.nudges)
        ]
        for value in self.unrounded.before_casts:
            near = []
            for calls in zip(exact.calls[:-1], *(run.calls for run in runs), strict=False):
                if all(call.inputs and call.inputs[0].shape == value.shape for call in calls):
                    path, arrays = calls[0].path, [call.inputs[0] for call in calls]
                    near.append(
                        (Divergence(path, "input"), _judge(f"input of {path}", value, arrays))
                    )
            nearest = min(near, key=lambda pair: pair[1].error or 0, default=None)
            if nearest and (nearest[1].error or 0) <= self.nearness:
                yield nearest
        for name in sorted(self.unrounded.outputs):
            arrays = [run.outputs[name] for run in (exact, *runs) if name in run.outputs]
            if [array.shape for array in arrays] == [self.outputs[name].shape] * (1 + len(runs)):
                yield Divergence("", "output"), _judge(name, self.outputs[name], arrays)

    def causes(self) -> list[str]:
        """The other GELU, if that would explain all rows."""
        gelus = self.theirs.run(torch.float64, record=True).calls[-1].gelus
        if gelus and all(row.status != "differs" for _, row in self.rows(swap_gelu_from=0)):
            return [causes.other_gelu(gelus[0])]
        return []


def _judge(name: str, value: np.ndarray, arrays: list[np.ndarray]) -> Row:
    exact, rounded, *nudged = arrays
    row = Yardstick(_PRECISION, exact, rounded, nudged).judge(name, value)
    return replace(row, note=row.note or "in float32")
