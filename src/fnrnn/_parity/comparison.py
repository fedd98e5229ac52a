"""One comparison: the runs of both models, the rows, and on failure the diagnosis."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fnrnn._checkpoint.layers import find_kind
from fnrnn._parity import causes, locate
from fnrnn._parity.flax_side import FlaxSide
from fnrnn._parity.report import Divergence, ParityReport, Row
from fnrnn._parity.rounding import Precision, Yardstick
from fnrnn._parity.runs import Named, Run
from fnrnn._parity.torch_side import TorchSide
from fnrnn._parity.weights import Pairing

_LAYER_OUTPUTS = {
    "output[0]": "output",
    "output[1]": "h_n",
    "output[1][0]": "h_n",
    "output[1][1]": "c_n",
}
_CELL_OUTPUTS = {"output": "h_1", "output[0]": "h_1", "output[1]": "c_1"}
_NUDGE_SEEDS = (1, 2)


class Comparison:
    """Compares the two sides in `dtype`. With `recast`, PyTorch has to be cast down to it."""

    def __init__(self, theirs: TorchSide, ours: FlaxSide, dtype: np.dtype, recast: bool) -> None:
        self.theirs, self.ours, self.dtype = theirs, ours, dtype
        self.precision = Precision.of(dtype)
        self.torch_dtype = getattr(torch, dtype.name) if recast else None
        self.pairing = Pairing.of(theirs.module, ours.module)
        self.exact = theirs.run(torch.float64, cotangents=_draw_cotangents)
        if not self.exact.outputs:
            raise ValueError("torch_module must return at least one tensor, but returned none.")
        self.cotangents = _draw_cotangents(self.exact.outputs)
        self.own = self._run_rounded()

    def report(self) -> ParityReport:
        """Run the port, and judge it."""
        weights = self.pairing.differences()
        try:
            port = self.ours.run(self.exact, self.cotangents)
        except Exception as error:  # Whatever stops the port where PyTorch runs is a finding.
            port, raised = Run(), f"the port raised {type(error).__name__}: {error}"
        else:
            raised = None
        outputs, gradients = self._rows(port, [])
        if not raised and any(row.status != "ok" or row.note for row in outputs + gradients):
            outputs, gradients = self._rows(port, self._nudged)
        rows = (*outputs, *gradients, *weights.values())
        if not any(row.status == "differs" for row in rows):
            return ParityReport(any(row.status == "ok" for row in outputs), rows, self.dtype.name)
        found = causes.in_weights(self.pairing, list(weights))
        if any(row.status == "differs" for row in outputs):
            divergence, more = self._diagnose_forward()
        elif weights:
            divergence, more = (
                Divergence(self.pairing.theirs[next(iter(weights))].owner, "weights"),
                [],
            )
        else:
            divergence, more = self._diagnose_backward(port, gradients)
        found += more + ([raised] if raised else [])
        return ParityReport(False, rows, self.dtype.name, divergence, tuple(found))

    def _run_rounded(self, nudge: tuple[int, float] | None = None) -> Run:
        return self.theirs.run(self.torch_dtype, cotangents=lambda _: self.cotangents, nudge=nudge)

    @cached_property
    def _nudged(self) -> list[Run]:
        """Each nudge goes both ways, so that a ReLU which sits on its kink falls to both sides."""
        size = self.precision.nudge
        return [self._run_rounded((seed, sign * size)) for seed in _NUDGE_SEEDS for sign in (1, -1)]

    def _rows(self, port: Run, nudged: list[Run]) -> tuple[list[Row], list[Row]]:
        """The rows of the outputs, and those of the gradients."""

        def judge(group: str, name: str, label: str, value: np.ndarray) -> Row:
            exact, own, *others = (
                getattr(r, group).get(name) for r in (self.exact, self.own, *nudged)
            )
            if own is None or own.shape != exact.shape:
                return Row(label, "unclear", note="its shape in PyTorch depends on rounding")
            others = [other for other in others if other is not None and other.shape == exact.shape]
            return Yardstick(self.precision, exact, own, others).judge(label, value)

        kind = find_kind(self.theirs.module, torch.nn) or "GELU"
        labels = (
            {} if kind == "GELU" else _CELL_OUTPUTS if kind.endswith("Cell") else _LAYER_OUTPUTS
        )
        outputs = [
            judge("outputs", name, labels.get(name, name), port.outputs[name])
            if name in port.outputs
            else Row(labels.get(name, name), "differs", note="the port does not return it")
            for name in self.exact.outputs
        ]
        outputs += [
            Row(name, "differs", note="only the port returns it")
            for name in port.outputs
            if name not in self.exact.outputs
        ]
        gradients = []
        for (group, name), value in self._port_gradients(port).items():
            label = f"grad {name}"
            if value is None:
                gradients.append(Row(label, "skipped", note="it has no partner in the port"))
            else:
                gradients.append(judge(group, name, label, value))
        return outputs, gradients

    def _port_gradients(self, port: Run) -> dict[tuple[str, str], np.ndarray | None]:
        """The port's answer to each of PyTorch's gradients, if it had a backward pass."""
        if port.shapes() != self.exact.shapes():
            return {}
        return {
            ("input_gradients", n): port.input_gradients[n] for n in self.exact.input_gradients
        } | {
            ("gradients", n): self.pairing.gradient(n, port.gradients) for n in self.exact.gradients
        }

    def _diagnose_forward(self) -> tuple[Divergence, list[str]]:
        exact, own = (self.theirs.run(d, record=True) for d in (torch.float64, self.torch_dtype))
        port = Run()
        with suppress(Exception):  # It is in the report already.
            self.ours.record(port.calls)
        met = locate.meetings(self.precision, exact, own, port, self.pairing.port_path)
        first = next((i for i, meeting in enumerate(met) if meeting.outputs_differ()), None)
        if first is None:
            return Divergence("", "output"), []
        found = [*causes.in_settings(met[first])]
        found += causes.by_experiment(self.theirs, exact, met[: first + 1])
        return locate.describe(met[first]), found

    def _diagnose_backward(self, port: Run, rows: list[Row]) -> tuple[Divergence, list[str]]:
        """The backward pass meets the submodules in the opposite order to the forward one."""
        gradients = zip(self._port_gradients(port).items(), rows, strict=True)
        wrong: dict[str, Any] = {n: g for ((_, n), g), row in gradients if row.status == "differs"}
        owners = {name.rpartition(".")[0] for name in wrong if name in self.exact.gradients}
        calls = self.theirs.run(torch.float64, record=True).calls
        last = next((call.path for call in reversed(calls[:-1]) if call.path in owners), "")
        return Divergence(last, "gradient"), list(causes.in_backward(self.theirs.module, wrong))


def _draw_cotangents(outputs: Named) -> Named:
    """Random weights for the outputs: a plain sum has no gradient through a softmax or a norm.

    They are exact in every dtype, and zero where PyTorch's output is not finite.
    """
    rng = np.random.default_rng(0)
    drawn = {name: np.round(16 * rng.uniform(-2, 2, y.shape)) / 16 for name, y in outputs.items()}
    return {name: np.where(np.isfinite(y), drawn[name] + 1 / 32, 0) for name, y in outputs.items()}
