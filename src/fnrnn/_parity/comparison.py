"""One comparison: the runs of both models, the rows, and on failure the diagnosis."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch

from fnrnn._checkpoint.layers import find_kind
from fnrnn._checkpoint.slots import owner
from fnrnn._parity import causes, locate, training
from fnrnn._parity.flax_side import FlaxSide
from fnrnn._parity.report import Divergence, ParityReport, Row, listed
from fnrnn._parity.rounding import Precision, Yardstick
from fnrnn._parity.runs import Named, Run
from fnrnn._parity.torch_side import TorchSide
from fnrnn._parity.weights import Pairing, gradient_of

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

    def __init__(
        self, theirs: TorchSide, ours: FlaxSide, pairing: Pairing, dtype: np.dtype, recast: bool
    ) -> None:
        self.theirs, self.ours, self.pairing, self.dtype = theirs, ours, pairing, dtype
        self.precision = Precision.of(dtype)
        self.torch_dtype = getattr(torch, dtype.name) if recast else None
        self.exact = theirs.run(torch.float64, cotangents=_draw_cotangents)
        if not self.exact.outputs:
            raise ValueError("torch_module must return at least one tensor, but returned none.")
        self.cotangents = _draw_cotangents(self.exact.outputs)
        self.own = self._run_rounded()

    def report(self, settings: list[str]) -> ParityReport:
        """Run the port, and judge it. `settings` are the warnings that need no run."""
        weights, raised = self.pairing.differences(), []
        try:
            port = self.ours.run(self.exact, self.cotangents)
        except Exception as error:  # Whatever stops the port where PyTorch runs is a finding.
            port, raised = Run(), [f"the port raised {type(error).__name__}: {error}"]
        outputs, gradients = self._rows(port, [])
        if any(
            r.status in ("differs", "unclear") or r.note for r in [*outputs, *gradients.values()]
        ):
            outputs, gradients = self._rows(port, [] if raised else self._nudged)
        rows = (*outputs, *gradients.values(), *weights.values())
        warnings = [*training.in_weights(self.pairing, port.gradients), *settings]
        if unclear := [row.name for row in rows if row.status == "unclear"]:
            warnings.append(f"Rounding or NaN in PyTorch hides whether {listed(unclear)} agree.")
        if not any(row.status == "differs" for row in rows):
            ok = any(row.status == "ok" for row in outputs)
            return ParityReport(ok, rows, self.dtype.name, warnings=tuple(warnings))
        if any(row.status == "differs" for row in outputs):
            divergence, found = self._diagnose_forward(settings)
        elif weights:
            divergence, found = Divergence(owner(next(iter(weights))), "weights"), []
        else:
            divergence, found = self._diagnose_backward(port, gradients)
        found = (*causes.in_weights(self.pairing, list(weights)), *found, *raised)
        others = tuple(warning for warning in warnings if warning not in found)
        return ParityReport(False, rows, self.dtype.name, divergence, found, others)

    def _run_rounded(self, nudge: tuple[int, float] | None = None) -> Run:
        return self.theirs.run(self.torch_dtype, cotangents=lambda _: self.cotangents, nudge=nudge)

    @cached_property
    def _nudged(self) -> list[Run]:
        """Each nudge goes both ways, so that a ReLU which sits on its kink falls to both sides."""
        size = self.precision.nudge
        return [self._run_rounded((seed, sign * size)) for seed in _NUDGE_SEEDS for sign in (1, -1)]

    def _rows(self, port: Run, nudged: list[Run]) -> tuple[list[Row], dict[str, Row]]:
        """The rows of the outputs, and those of the gradients by name, an input's in brackets."""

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
        gradients = {}
        if port.shapes() != self.exact.shapes():  # It then had no backward pass.
            return outputs, gradients
        for name in self.exact.input_gradients:
            value = port.input_gradients[name]
            gradients[f"({name})"] = judge("input_gradients", name, f"grad {name}", value)
        for name in self.exact.gradients:
            label, value = f"grad {name}", self._gradient(name, port)
            if not self.pairing.theirs[name].trains and not value.any():
                continue  # It is frozen in both.
            if not self.pairing.copies(name):
                gradients[name] = Row(label, "skipped", note="it has no partner in the port")
            elif fault := self._lost(name):
                gradients[name] = Row(label, "differs", note=fault[0])
            else:
                gradients[name] = judge("gradients", name, label, value)
        return outputs, gradients

    def _gradient(self, key: str, port: Run) -> np.ndarray:
        return np.sum(
            [gradient_of(our, port.gradients) for our in self.pairing.copies(key)], axis=0
        )

    def _lost(self, key: str) -> tuple[str, str] | None:
        """A note and a cause, if the port cannot train a weight as PyTorch does."""
        if key not in self.pairing.theirs or not self.pairing.theirs[key].trains:
            return None
        copies = self.pairing.copies(key)
        if fixed := [our.name for our in copies if not our.trains]:
            cause = f"PyTorch trains {key}, but the port's {listed(fixed)} is no nnx.Param."
            return "the port does not train it", cause
        if len(copies) > 1:
            tied = [name for name, weight in self.pairing.theirs.items() if weight.key == key]
            return "the port does not tie it", (
                f"a lost tie: PyTorch ties {listed(tied)}, but the port has {len(copies)} "
                "parameters for them, which training would move apart. Share one variable."
            )
        return None

    def _diagnose_forward(self, settings: list[str]) -> tuple[Divergence, list[str]]:
        exact, own = (self.theirs.run(d, record=True) for d in (torch.float64, self.torch_dtype))
        port = Run()
        with suppress(Exception):  # It is in the report already.
            self.ours.record(port.calls)
        met = locate.meetings(self.precision, exact, own, port, self.pairing.port_path)
        first = next((i for i, meeting in enumerate(met) if meeting.outputs_differ()), None)
        if first is None:
            return Divergence("", "output"), []
        meeting, places = met[first], {id(call): i for i, call in enumerate(exact.calls)}
        start = places[id(met[first - 1].exact)] + 1 if first else 0
        place = locate.describe(meeting)
        found = [*causes.in_settings(meeting, place.where == "output")]
        found += [s for s in settings if s.startswith(f"{place.submodule or 'the model'} has eps")]
        tried = [*causes.by_experiment(self.theirs, self.torch_dtype, exact, met[: first + 1])]
        between = exact.calls[start : places[id(meeting.exact)]]
        return place, found + (tried or [*causes.in_shapes(meeting, between)])

    def _diagnose_backward(self, port: Run, rows: dict[str, Row]) -> tuple[Divergence, list[str]]:
        """The backward pass meets the submodules in the opposite order to the forward one."""
        names = [name for name, row in rows.items() if row.status == "differs"]
        lost = {name: fault[1] for name in names if (fault := self._lost(name))}
        wrong = {
            name.strip("()"): port.input_gradients.get(name[1:-1], self._gradient(name, port))
            for name in names
            if name not in lost
        }
        owners = {owner(name) for name in names if name in self.exact.gradients}
        calls = self.theirs.run(torch.float64, record=True).calls
        last = next((call.path for call in reversed(calls[:-1]) if call.path in owners), "")
        found = [*lost.values(), *causes.in_backward(self.theirs.module, wrong)]
        return Divergence(last, "gradient"), found


def _draw_cotangents(outputs: Named) -> Named:
    """Random weights for the outputs: a plain sum has no gradient through a softmax or a norm.

    They are exact in every dtype, and zero where PyTorch's output is not finite.
    """
    rng = np.random.default_rng(0)
    drawn = {name: np.round(16 * rng.uniform(-2, 2, y.shape)) / 16 for name, y in outputs.items()}
    return {name: np.where(np.isfinite(y), drawn[name] + 1 / 32, 0) for name, y in outputs.items()}
