"""Recognising the usual mistakes of a port.

A mistake in the weights or settings is read off the two models. One in the port's code is found by
making the same mistake in PyTorch, and seeing whether that gives the port's numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from flax import nnx

from fnrnn._base.types import PyTree
from fnrnn._checkpoint.layers import arguments_of, find_kind
from fnrnn._packing import is_packed
from fnrnn._parity.locate import Meeting, stack_arguments
from fnrnn._parity.report import MOST_NAMED, listed
from fnrnn._parity.runs import ModuleCall, Run, arrays_in, as_float64
from fnrnn._parity.torch_side import TorchSide
from fnrnn._parity.weights import Pairing, same

_GELU_NAMES = {"none": "exact", "tanh": "tanh"}
_LSTMS = (torch.nn.LSTM, torch.nn.LSTMCell)
# A port may transpose its input, dropout is off, and a GELU's form is found by experiment.
_JUDGED_ELSEWHERE = ("batch_first", "dropout", "approximate")


def in_weights(pairing: Pairing, names: Sequence[str]) -> list[str]:
    """What was done to the weights that differ. Those with one fault share a sentence."""
    faults: dict[str, list[str]] = {}
    for name in names:
        faults.setdefault(_weight_fault(pairing, name), []).append(name)
    causes = [fault.replace("{}", listed(found), 1) for fault, found in faults.items()]
    return causes[:MOST_NAMED]


def in_settings(meeting: Meeting, inputs_agree: bool) -> Iterator[str]:
    """How the first submodule that differs is set up or called differently in the port."""
    theirs, ours = meeting.exact.module, meeting.port.module
    title, kind = _title(meeting.exact), find_kind(theirs, torch.nn)
    if kind and find_kind(ours) not in (None, kind):
        yield f"{title} is PyTorch's {kind}, but the port has {find_kind(ours)} there."
    elif kind and find_kind(ours):
        for key, value in arguments_of(theirs, kind).items():
            if key not in _JUDGED_ELSEWHERE and value != getattr(ours, key):
                ported = getattr(ours, key)
                yield f"{title} has {key}={value!r} in PyTorch, but {ported!r} in the port."
        if getattr(ours, "cell_clip", None) is not None:
            yield f"{title} has cell_clip={ours.cell_clip} in the port. PyTorch does not clip."
        if hasattr(ours, "batch_first"):
            yield from _in_sequence_layout(meeting)
    if isinstance(ours, nnx.Conv | nnx.ConvTranspose) and hasattr(theirs, "stride"):
        # With a stride, "SAME" pads the two ends unequally.
        is_shifted = ours.padding == "SAME" and max(theirs.stride) > 1
        is_resized = _sizes(meeting.exact.outputs) != _sizes(meeting.port.outputs)
        if inputs_agree and (is_shifted or is_resized):
            yield (
                f"{title} has stride={theirs.stride} and padding={theirs.padding!r} in PyTorch, "
                f"but strides={ours.strides} and padding={ours.padding!r} in the port."
            )


def in_shapes(meeting: Meeting, between: Sequence[ModuleCall]) -> Iterator[str]:
    """How the arrays of the first call that differs are laid out, if that is what differs.

    `between` are the calls before it that only PyTorch makes, since the last that agrees.
    """
    title, is_before = _title(meeting.exact), meeting.inputs_differ()
    side, verb = ("inputs", "gets") if is_before else ("outputs", "returns")
    arrays = zip(getattr(meeting.exact, side), getattr(meeting.port, side) or [], strict=False)
    for theirs, ours in arrays:
        if theirs.size != ours.size and not any(meeting.layouts(ours, theirs)):
            yield f"{title} {verb} shape {theirs.shape} in PyTorch, but {ours.shape} in the port."
            break
    for call in between if is_before else ():
        if hasattr(call.module, "stride") and hasattr(call.module, "kernel_size"):
            yield (
                f"before {title}, PyTorch runs {call.path}, a {call.module}. Flax's pools default "
                "to a stride of 1, where PyTorch's default to the window."
            )
    if is_before and meeting.is_shuffled():
        yield (
            f"the flatten order: {title} gets the right values in another order. PyTorch has "
            "channels first, so transpose them there before a reshape."
        )


def by_experiment(
    side: TorchSide, dtype: torch.dtype | None, exact: Run, met: Sequence[Meeting]
) -> Iterator[str]:
    """The mistake that reproduces the last of the meetings, which is the first that differs."""
    target = met[-1]
    for cause, change in _experiments(exact, met) if target.port.outputs else ():
        try:
            runs = [side.run(each, record=True, **change) for each in (torch.float64, dtype)]
        except (RuntimeError, ValueError, IndexError):  # The shapes do not allow this mistake.
            continue
        altered, rounded = (run.find(target.exact.path, target.index) for run in runs)
        if (
            altered
            and rounded
            and not replace(target, exact=altered, rounded=rounded).outputs_differ()
        ):
            yield cause
            return


def in_backward(torch_module: torch.nn.Module, wrong: dict[str, np.ndarray]) -> Iterator[str]:
    """Why these gradients of the port differ although its outputs agree."""
    modules = dict(torch_module.named_modules())
    for name in wrong:
        owner = name.rpartition(".")[0]
        row = getattr(modules.get(owner), "padding_idx", None)
        if row is not None and wrong[name][row].any():
            yield (
                f"{owner or 'the model'} has padding_idx={row}, so PyTorch gives that row no "
                "gradient, whereas the port would train it."
            )
    if broken := [name for name, gradient in wrong.items() if not np.isfinite(gradient).all()]:
        yield (
            f"the port's gradient is not finite for {listed(broken)}. jnp.where passes on NaN "
            "from the branch that it does not take."
        )
    if cut := [name for name, gradient in wrong.items() if not gradient.any()]:
        yield f"no gradient reaches {listed(cut)} in the port. Look for a stop_gradient."


def other_gelu(form: str) -> str:
    """The cause, where PyTorch computes this `form`."""
    other = "none" if form == "tanh" else "tanh"
    hint = " jax.nn.gelu and nnx.gelu default to tanh." if other == "tanh" else ""
    return (
        f"the other GELU: PyTorch computes the {_GELU_NAMES[form]} form, but the port the "
        f"{_GELU_NAMES[other]} one. Use fnrnn.gelu(x, approximate={form!r}).{hint}"
    )


def _sizes(arrays: Sequence[np.ndarray] | None) -> list[int]:
    return [array.size for array in arrays or ()]


def _title(call: ModuleCall) -> str:
    return call.path or f"the {type(call.module).__name__}"


def _weight_fault(pairing: Pairing, name: str) -> str:
    """A sentence about one weight, with {} for its name."""
    gates = pairing.partners[name].gates
    theirs, ours = pairing.theirs[name].value, pairing.partners[name].value
    if gates and "weight_hr" not in name:
        blocks = list(zip(gates, np.split(theirs, len(gates)), strict=True))
        order = [
            next((gate for gate, their in blocks if same(their, our)), "")
            for our in np.split(ours, len(gates))
        ]
        if sorted(order) == sorted(gates):
            return (
                f"swapped gates: the port has them in the order {', '.join(order)} in {{}}, "
                f"but PyTorch's order is {', '.join(gates)}."
            )
    if (biases := pairing.biases(name)) and same(biases[0].sum(0), biases[1].sum(0)):
        return (
            "merged GRU biases: {} have the right sums, but the n gate's part of bias_hh is "
            "multiplied by the reset gate, so it cannot move to bias_ih."
        )
    if same(theirs.T, ours):
        return "{} should be transposed."
    for other, weight in pairing.theirs.items():
        if np.ptp(as_float64(ours)) > 0 and same(weight.value, ours):
            return f"{{}} holds the values of PyTorch's {other}."
    gaps = np.nan_to_num(as_float64(ours) - as_float64(theirs), nan=np.inf)
    count = int(np.count_nonzero(gaps))
    if count > max(1, gaps.size // 2):
        return "the port does not have PyTorch's values in {}. Were the weights loaded?"
    worst = np.unravel_index(np.abs(gaps).argmax(), gaps.shape)
    others = f", and {count - 1} more entries differ" if count > 1 else ""
    return f"{{}} is off by {gaps[worst]:.3g} at [{', '.join(map(str, worst))}]{others}."


def _in_sequence_layout(meeting: Meeting) -> Iterator[str]:
    title = _title(meeting.exact)
    theirs, ours = bool(meeting.exact.module.batch_first), meeting.port.module.batch_first
    layout = meeting.input_layout()
    if layout == (0, 1, 2) and theirs != ours:
        yield f"the wrong batch_first: {title} has {theirs} in PyTorch, but {ours} in the port."
    elif layout == (1, 0, 2) and theirs == ours:
        yield f"the wrong batch_first: {title} has {ours}, but the port transposes its input."
    if given := stack_arguments(meeting.port):
        arguments = arrays_in((meeting.exact.args, meeting.exact.kwargs)).values()
        packs = "lengths" in meeting.exact.kwargs or any(map(is_packed, arguments))
        masks = any(given[n] is not None for n in ("lengths", "mask")) or is_packed(given["input"])
        if packs and not masks:
            yield f"PyTorch packs the input of {title}, but the port does not give it lengths."
        elif masks and not packs:
            yield f"PyTorch runs {title} over the padding, but the port gives it lengths."


def _experiments(exact: Run, met: Sequence[Meeting]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each mistake that could lie just before the first difference, and how to make it."""
    target = met[-1].exact
    for meeting in (m for m in met if isinstance(m.exact.module, torch.nn.RNNBase)):
        axis, inputs = 1 if meeting.exact.module.batch_first else 0, meeting.exact.inputs
        layouts = meeting.layouts(meeting.port.inputs[0], inputs[0]) if meeting.port.inputs else ()
        for steps in {meeting.port.inputs[0].shape[axes[axis]] for axes, _ in layouts}:
            if steps > inputs[0].shape[axis]:
                cause = (
                    f"PyTorch unpacks to the longest row, {inputs[0].shape[axis]} steps, but the "
                    f"port keeps all {steps}. Give pad_packed_sequence total_length={steps}, or "
                    "cut the port's output."
                )
                yield cause, {"total_length": steps}
    agreed = len(met[-2].exact.gelus) if len(met) > 1 else 0
    for start in dict.fromkeys((agreed, 0)):
        if start < len(target.gelus):
            yield other_gelu(target.gelus[start]), {"swap_gelu_from": start}
    end = next(index for index, call in enumerate(exact.calls) if call is target)
    lstms = {call.path: call for call in exact.calls[: end + 1] if isinstance(call.module, _LSTMS)}
    for call in list(lstms.values())[:-3:-1]:
        for ends in (("takes",), ("returns",), ("takes", "returns")):
            yield (
                f"swapped (h, c): the port treats the state that {_title(call)} "
                f"{' and '.join(ends)} as (c, h), which is Flax's order. PyTorch's and fnrnn's "
                "is (h, c).",
                {"alter": partial(_swap_state, call.path, ends)},
            )


def _swap_state(path: str, ends: Sequence[str], model: torch.nn.Module) -> None:
    lstm = model.get_submodule(path)
    forward: Callable[..., PyTree] = lstm.forward

    def swapped(input: torch.Tensor, hx: PyTree = None) -> PyTree:
        result = forward(input, hx[::-1] if hx and "takes" in ends else hx)
        if "returns" not in ends:
            return result
        return result[::-1] if isinstance(lstm, torch.nn.LSTMCell) else (result[0], result[1][::-1])

    lstm.forward = swapped
