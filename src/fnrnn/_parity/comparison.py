"""One comparison: the runs of both models, the rows, and on failure the diagnosis."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product

import jax
import numpy as np
import torch

from fnrnn._checkpoint.layers import find_kind
from fnrnn._models.paths import owner
from fnrnn._parity import causes, kinks, locate, parts, training
from fnrnn._parity.flax_side import FlaxSide
from fnrnn._parity.in_float32 import InFloat32
from fnrnn._parity.outputs import Output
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
_NOT_TRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_RANDOM = (
    "PyTorch's model is random, even in eval mode: two runs on the same inputs differ. Turn its "
    "noise off, or give both models the noise as an input."
)


class Comparison:
    """Compares the two sides in `dtype`. With `recast`, PyTorch has to be cast down to it."""

    def __init__(
        self, theirs: TorchSide, ours: FlaxSide, pairing: Pairing, dtype: np.dtype, recast: bool
    ) -> None:
        self.theirs, self.ours, self.pairing, self.dtype = theirs, ours, pairing, dtype
        self.precision, self.recast = Precision.of(dtype), recast
        self.torch_dtype = getattr(torch, dtype.name) if recast else None
        self.exact = theirs.run(torch.float64, cotangents=_draw_cotangents)
        if not self.exact.outputs:
            raise ValueError("torch_module must return at least one tensor, but returned none.")
        self.cotangents = _draw_cotangents(self.exact.outputs)
        self.rounded = self._run_rounded()

    def report(self, settings: list[str], is_mixed: bool) -> ParityReport:
        """Run the port, and judge it.

        Args:
            settings: The warnings that need no run.
            is_mixed: Whether the models hold float32 beside the half type that they are judged in.
        """
        if random := self._random_results():
            rows = tuple(Row(name, "unclear", note="it is random in PyTorch") for name in random)
            return ParityReport(False, rows, self.dtype.name, causes=(_RANDOM,))
        weights, raised, warnings = self.pairing.differences(), [], list(settings)
        try:
            port = self.ours.run(self.exact, self.cotangents)
        except Exception as error:  # Whatever stops the port where PyTorch runs is a finding.
            port, raised = Run(), [f"the port raised {type(error).__name__}: {error}"]
        outputs, gradients = self._judged(port)
        agree = not _any_differs(outputs)
        if agree and _any_differs(gradients.values()) and (sides := self._sides_at_kinks(port)):
            theirs = replace(self.theirs, sides=sides)
            steered = Comparison(theirs, self.ours, self.pairing, self.dtype, self.recast)
            gradients = steered._judged(port)[1]
            warnings.append(
                f"Some values lie exactly at the kink of {listed(list(sides))}, where any slope "
                "between the two sides is right. The gradients are compared with the port's choice."
            )
        finer, places = None, []
        if agree and is_mixed:
            try:
                unrounded = self.ours.unrounded(self.exact)
            except _NOT_TRACEABLE:
                warnings.append(f"The port cannot be traced, so all is judged in {self.dtype}.")
            else:
                finer = InFloat32(self.theirs, port.outputs, unrounded, self.precision.floor)
                outputs, places = self._with_rows(outputs, finer.rows())
        rows = (*outputs, *gradients.values(), *weights.values())
        warnings = [*training.in_weights(self.pairing, port.gradients), *warnings]
        if not self.exact.has_gradient:
            warnings.append(
                "PyTorch's outputs have no gradient, so only their values are compared."
            )
        if unclear := [row.name for row in rows if row.status == "unclear"]:
            warnings.append(f"Rounding or NaN in PyTorch hides whether {listed(unclear)} agree.")
        if not _any_differs(rows):
            found = tuple(f"{row.name}: {row.note}." for row in outputs if row.status == "skipped")
            ok = any(row.status == "ok" for row in outputs) and not found
            return ParityReport(ok, rows, self.dtype.name, None, found, tuple(warnings))
        if finer and places:
            divergence, found = places[0], finer.causes()
        elif _any_differs(outputs):
            divergence, found = self._diagnose_forward(settings)
        elif weights:
            divergence, found = Divergence(owner(next(iter(weights))), "weights"), []
        else:
            divergence, found = self._diagnose_backward(port, gradients)
        found = (*causes.in_weights(self.pairing, list(weights)), *found, *raised)
        others = tuple(warning for warning in warnings if warning not in found)
        return ParityReport(False, rows, self.dtype.name, divergence, found, others)

    def _random_results(self) -> list[str]:
        """What changes when PyTorch runs again. Its noise would be taken for rounding."""
        again = self.theirs.run(torch.float64, cotangents=_draw_cotangents)

        def changed(group: str) -> list[str]:
            first, second = getattr(self.exact, group), getattr(again, group)
            return [name for name in first if not _repeats(first[name], second.get(name))]

        gradients = (*changed("input_gradients"), *changed("gradients"))
        return list(map(self._label, changed("outputs"))) or [f"grad {name}" for name in gradients]

    def _sides_at_kinks(self, port: Run) -> dict[str, float]:
        """The slopes at kinks that bring PyTorch's gradients nearest to the port's."""

        def distance(run: Run) -> float:
            pairs = [(y, port.input_gradients[name]) for name, y in run.input_gradients.items()]
            pairs += [(y, self._gradient(name, port)) for name, y in run.gradients.items()]
            return sum(float(np.nansum(np.square(a - b))) for a, b in pairs if np.ndim(b))

        best, least = {}, distance(self.exact)
        # Twice, since one function's best slope can depend on another's.
        for family, side in 2 * list(product(sorted(self.exact.kinks), kinks.SIDES)):
            theirs = replace(self.theirs, sides=best | {family: side})
            if (found := distance(theirs.run(torch.float64, cotangents=_draw_cotangents))) < least:
                best, least = dict(theirs.sides), found
        return best

    def _with_rows(
        self, outputs: list[Row], finer: Iterable[tuple[Divergence, Row]]
    ) -> tuple[list[Row], list[Divergence]]:
        """The rows of the `outputs` with `finer` ones in their place, and where those differ."""
        rows, places = {row.name: row for row in outputs}, []
        for place, row in finer:
            label = self._label(row.name)
            if label not in rows or rows[label].status != "differs":
                rows[label] = replace(row, name=label)
            if row.status == "differs":
                places.append(place)
        return list(rows.values()), places

    def _run_rounded(self, nudge: tuple[int, float] | None = None) -> Run:
        return self.theirs.run(self.torch_dtype, cotangents=lambda _: self.cotangents, nudge=nudge)

    @cached_property
    def _nudged(self) -> list[Run]:
        return list(map(self._run_rounded, self.precision.nudges))

    def _judged(self, port: Run) -> tuple[list[Row], dict[str, Row]]:
        """`_rows`, with the nudged runs if there is any doubt without them."""
        outputs, gradients = self._rows(port, [])
        rows = (*outputs, *gradients.values())
        if port.outputs and any(row.status in ("differs", "unclear") or row.note for row in rows):
            return self._rows(port, self._nudged)
        return outputs, gradients

    def _label(self, output: str) -> str:
        kind = find_kind(self.theirs.module, torch.nn)
        if kind in (None, "GELU"):
            return output
        return (_CELL_OUTPUTS if kind.endswith("Cell") else _LAYER_OUTPUTS).get(output, output)

    def _rows(self, port: Run, nudged: list[Run]) -> tuple[list[Row], dict[str, Row]]:
        """The rows of the outputs, and those of the gradients by name, an input's in brackets."""

        def judge(
            group: str,
            name: str,
            label: str,
            value: np.ndarray,
            precision: Precision = self.precision,
        ) -> Row:
            exact, rounded, *others = (
                getattr(r, group).get(name) for r in (self.exact, self.rounded, *nudged)
            )
            if rounded is None or rounded.shape != exact.shape:
                return Row(label, "unclear", note="its shape in PyTorch depends on rounding")
            others = [other for other in others if other is not None and other.shape == exact.shape]
            return Yardstick(precision, exact, rounded, others, group == "outputs").judge(
                label, value
            )

        def output_row(name: str, theirs: Output) -> Row:
            label, ours = self._label(name), port.returned.get(name)
            if ours is None:
                return Row(label, "differs", note="the port does not return it")
            if not (theirs.is_array and ours.is_array):
                return _other_row(label, theirs, ours)
            precision = replace(self.precision, floor=0) if _is_whole(theirs) else self.precision
            return judge("outputs", name, label, port.outputs[name], precision)

        outputs = [output_row(*pair) for pair in self.exact.returned.items()]
        outputs += [
            Row(name, "differs", note="only the port returns it")
            for name in port.returned
            if name not in self.exact.returned
        ]
        gradients = {}
        if port.shapes() != self.exact.shapes() or not self.exact.has_gradient:
            return outputs, gradients  # The port then had no backward pass.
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
        exact, rounded = (
            self.theirs.run(d, record=True) for d in (torch.float64, self.torch_dtype)
        )
        port = Run()
        with suppress(Exception):  # It is in the report already.
            self.ours.record(port.calls)
        met = locate.meetings(self.precision, exact, rounded, port, self.pairing.port_path)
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


def _any_differs(rows: Iterable[Row]) -> bool:
    return any(row.status == "differs" for row in rows)


def _is_whole(output: Output) -> bool:
    """Whether it holds integers or booleans, which rounding does not move a little."""
    dtype = str(getattr(output.value, "dtype", "float"))
    return "int" in dtype or "bool" in dtype


def _other_row(label: str, theirs: Output, ours: Output) -> Row:
    """For an output that is no array in one of the models."""
    if theirs.is_text and ours.is_text:
        note = f"{ours.value!r}, but PyTorch's is {theirs.value!r}"
        return Row(label, "ok") if theirs.value == ours.value else Row(label, "differs", note=note)
    kinds = (type(output.value).__name__ for output in (theirs, ours))
    note = "PyTorch's {} cannot be compared with the port's {}. Return arrays".format(*kinds)
    return Row(label, "skipped", note=note)


def _repeats(first: np.ndarray, second: np.ndarray | None) -> bool:
    """Whether two results in float64 differ by no more than the order of a sum explains."""
    if second is None or first.shape != second.shape:
        return False
    sizes = parts.by_magnitude(np.where(np.isfinite(first), np.abs(first), 0))
    return np.allclose(first, second, 0, 1e-9 * np.maximum(sizes, 1e-3), equal_nan=True)


def _draw_cotangents(outputs: Named) -> Named:
    """Random weights for the outputs: a plain sum has no gradient through a softmax or a norm.

    They are exact in every dtype, and zero where PyTorch's output is not finite. They are small
    where it is huge, so that the gradient of the other outputs is not lost beside its own.
    """
    rng, cotangents = np.random.default_rng(0), {}
    for name, y in outputs.items():
        drawn = np.round(16 * rng.uniform(-2, 2, y.shape)) / 16 + 1 / 32
        sizes = np.where(np.isfinite(y), np.abs(y), 0)
        cotangents[name] = np.where(np.isfinite(y), drawn * parts.evening_out(sizes), 0)
    return cotangents
