"""Finding the first submodule, layer, direction and step at which the two models part."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np
import torch

from fnrnn import _ops
from fnrnn._base.types import PyTree
from fnrnn._checkpoint.contents import direction_count
from fnrnn._checkpoint.layers import arguments_of, find_kind
from fnrnn._engine.masks import Masks
from fnrnn._nnx.layers import Stack
from fnrnn._packing import is_packed
from fnrnn._parity.flax_side import float_arrays
from fnrnn._parity.report import Divergence
from fnrnn._parity.rounding import Precision, Yardstick
from fnrnn._parity.runs import ModuleCall, Run, arrays_in, as_float64, map_arrays
from fnrnn._parity.torch_side import TorchSide

_HIGHEST_PERMUTED_RANK = 5
Permutation = tuple[int, ...]


@dataclass(frozen=True)
class Meeting:
    """The `index`-th call of one submodule: in PyTorch in float64 and in its dtype, and ported."""

    precision: Precision
    index: int
    exact: ModuleCall
    rounded: ModuleCall
    port: ModuleCall
    unpacked: frozenset[int]
    """The numbers of steps that PyTorch's packed sequences have, where the port may keep more."""
    is_result: bool = False
    """Whether its outputs are the model's, and so must match in number, order and layout."""

    def inputs_differ(self) -> bool:
        return self._differ(self.exact.inputs, self.rounded.inputs, self.port.inputs, False)

    def outputs_differ(self) -> bool:
        exact, rounded, port = (
            self.exact.outputs or [],
            self.rounded.outputs or [],
            self.port.outputs,
        )
        return port is None or self._differ(exact, rounded, port, self.is_result)

    def input_layout(self) -> Permutation | None:
        """The order of axes in which the port's first input is PyTorch's, if there is one."""
        if not (self.exact.inputs and self.port.inputs):
            return None
        stick = Yardstick(self.precision, self.exact.inputs[0], self.rounded.inputs[0])
        layouts = self.layouts(self.port.inputs[0], stick.exact)
        return next((axes for axes, x in layouts if stick.judge("", x).status != "differs"), None)

    def _differ(
        self,
        exact: list[np.ndarray],
        rounded: list[np.ndarray],
        port: list[np.ndarray],
        strict: bool,
    ) -> bool:
        for in_float64, in_dtype, ported in zip(exact, rounded, port, strict=False):
            stick = Yardstick(self.precision, in_float64, in_dtype)
            options = [ported] if strict else [x for _, x in self.layouts(ported, stick.exact)]
            if not options and ported.size == stick.exact.size:  # It may have been reshaped.
                stick, options = _sorted(stick), [np.sort(ported, axis=None)]
            if all(stick.judge("", x).status == "differs" for x in options):
                return True
        return False

    def is_shuffled(self) -> bool:
        """Whether the port's first input has PyTorch's shape and values, in another order."""
        if not (self.exact.inputs and self.port.inputs) or self.input_layout() is not None:
            return False
        stick = Yardstick(self.precision, self.exact.inputs[0], self.rounded.inputs[0])
        is_alike = self.port.inputs[0].shape == stick.exact.shape
        return (
            is_alike and _sorted(stick).judge("", np.sort(self.port.inputs[0], None)).status == "ok"
        )

    def layouts(
        self, port: np.ndarray, exact: np.ndarray
    ) -> Iterator[tuple[Permutation, np.ndarray]]:
        """The port's array in each layout that has PyTorch's shape.

        Inside a model, a right port may order axes differently, as Flax's convolutions do. It may
        also keep steps of padding that packing drops.
        """
        if port.ndim != exact.ndim or port.ndim > _HIGHEST_PERMUTED_RANK:
            return
        for axes in permutations(range(port.ndim)):
            sizes = zip(exact.shape, (moved := port.transpose(axes)).shape, strict=True)
            if all(n == size or (n < size and n in self.unpacked) for n, size in sizes):
                yield axes, moved[tuple(map(slice, exact.shape))]


def _sorted(stick: Yardstick) -> Yardstick:
    """With padding, which is NaN, the values have no order and nothing can be told."""
    unknown = np.nan if np.isnan(stick.exact).any() else 0
    exact, rounded = (np.sort(array, None) + unknown for array in (stick.exact, stick.rounded))
    return Yardstick(stick.precision, exact, rounded)


def meetings(
    precision: Precision, exact: Run, rounded: Run, port: Run, port_path: Callable[[str], str]
) -> list[Meeting]:
    """The calls that both models make, in the order in which PyTorch's return."""
    found, seen = [], Counter[str]()
    paths = {path: port_path(path) for path in {call.path for call in exact.calls}}
    given = (x for call in exact.calls for x in arrays_in((call.args, call.kwargs)).values())
    unpacked = frozenset(len(x.batch_sizes) for x in given if is_packed(x))
    for call in exact.calls:
        index = seen[call.path]
        seen[call.path] += 1
        in_dtype, ported = rounded.find(call.path, index), port.find(paths[call.path], index)
        if in_dtype and ported:
            is_result = not call.path and not ported.path
            found.append(Meeting(precision, index, call, in_dtype, ported, unpacked, is_result))
    # A bare layer can be paired with a submodule of the port, whose own results then come last.
    root = port.find("", 0)
    if root and paths[""]:
        found.append(
            Meeting(precision, 0, exact.calls[-1], rounded.calls[-1], root, unpacked, True)
        )
    return found


def describe(meeting: Meeting) -> Divergence:
    """Where, in or before the first call that differs, the difference arises."""
    path, module = meeting.exact.path, meeting.exact.module
    step = meeting.index if isinstance(module, torch.nn.RNNCellBase) and path else None
    if meeting.inputs_differ():
        return Divergence(path, "input", step=step)
    return _inside_stack(meeting) or Divergence(path, "output", step=step)


def stack_arguments(call: ModuleCall) -> dict[str, Any] | None:
    """The arguments of a call of one of our layers by name, unless they were traced."""
    if not isinstance(call.module, Stack) or not (call.args or call.kwargs):
        return None
    try:
        bound = inspect.signature(Stack.__call__).bind(call.module, *call.args, **call.kwargs)
    except TypeError:  # A subclass has arguments of its own.
        return None
    bound.apply_defaults()
    return dict(bound.arguments)


def _inside_stack(meeting: Meeting) -> Divergence | None:
    """Run the first layer of both stacks, then the first two, and so on, until they differ."""
    theirs, ours, given = meeting.exact.module, meeting.port.module, stack_arguments(meeting.port)
    if given is None or meeting.port.outputs is None or not isinstance(theirs, torch.nn.RNNBase):
        return None
    if (theirs.num_layers, bool(theirs.bidirectional)) != (ours.num_layers, ours.bidirectional):
        return None
    for layer in range(theirs.num_layers):
        exact, rounded = (
            _first_layers(call, layer + 1) for call in (meeting.exact, meeting.rounded)
        )
        stick = Yardstick(meeting.precision, exact, rounded)
        options = [y for _, y in meeting.layouts(_our_first_layers(ours, given, layer + 1), exact)]
        rows = [stick.judge("", y) for y in options]
        if not rows or any(row.status != "differs" for row in rows):
            continue
        row, y = min(zip(rows, options, strict=True), key=lambda pair: pair[0].error or 0)
        wrong = stick.beyond(y, row.limit or 0)
        wrong = wrong.swapaxes(0, 1) if theirs.batch_first and wrong.ndim == 3 else wrong
        for reverse, half in enumerate(
            np.split(wrong, direction_count(theirs.bidirectional), axis=-1)
        ):
            if (steps := half.nonzero()[0]).size:
                step = int(steps.max() if reverse else steps.min())
                return Divergence(meeting.exact.path, "output", layer, bool(reverse), step)
    return None


def _first_rows(hx: PyTree, stack: Stack | torch.nn.RNNBase, count: int) -> PyTree:
    return map_arrays(lambda _, part: part[: count * direction_count(stack.bidirectional)], hx)


def _first_layers(call: ModuleCall, count: int) -> np.ndarray:
    whole, kind = call.module, find_kind(call.module, torch.nn) or ""
    arguments = arguments_of(whole, kind) | {"num_layers": count, "dropout": 0.0}
    part = getattr(torch.nn, kind)(**arguments, device="meta")
    part.load_state_dict({n: getattr(whole, n).detach() for n in part.state_dict()}, assign=True)
    given = dict(zip(("input", "hx"), call.args, strict=False)) | call.kwargs
    inputs = {"input": given["input"], "hx": _first_rows(given.get("hx"), whole, count)}
    inputs = map_arrays(lambda _, x: x.detach() if hasattr(x, "detach") else x, inputs)
    side = TorchSide(part, inputs, {key: given[key] for key in given.keys() & {"lengths"}})
    return (side.run(None, record=True).calls[-1].outputs or [])[0]


def _our_first_layers(stack: Stack, given: dict[str, Any], count: int) -> np.ndarray:
    hx = _first_rows(given["hx"], stack, count)
    reset_state = _first_rows(given["reset_state"], stack, count)
    masks = Masks.unchecked(given["lengths"], given["mask"], given["resets"], reset_state)
    call = stack._call_arguments(given["input"], hx, masks, deterministic=True, rngs=None)
    names = replace(stack._layout, num_layers=count).shapes()
    call["params"] = {name: call["params"][name] for name in names}
    output, _ = _ops.apply(**call)
    return as_float64(float_arrays(output, stack)[0])
