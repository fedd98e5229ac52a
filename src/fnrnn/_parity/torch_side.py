"""Running the PyTorch module: in any dtype, nudged or altered, and always on a fresh copy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._checkpoint.torch_modules import as_tensor
from fnrnn._packing import is_packed
from fnrnn._parity.outputs import outputs_in
from fnrnn._parity.runs import (
    Arguments,
    ModuleCall,
    Named,
    Run,
    arrays_in,
    as_float64,
    map_arguments,
    map_arrays,
)
from fnrnn._parity.torch_copies import Intercept, cast, cast_value, duplicate


@dataclass(frozen=True)
class TorchSide:
    """A module from `plain_copy`, with the tensors to call it on, and its `sides` at kinks."""

    module: torch.nn.Module
    arguments: Arguments
    keywords: dict[str, torch.Tensor]
    sides: Mapping[str, float] = field(default_factory=dict)

    def run(
        self,
        dtype: torch.dtype | None,
        *,
        cotangents: Callable[[Named], Named] | None = None,
        nudge: tuple[int, float] | None = None,
        record: bool = False,
        alter: Callable[[torch.nn.Module], None] | None = None,
        **steering: Any,
    ) -> Run:
        """Run a copy of the module.

        Args:
            dtype: What to compute in. None leaves the module's dtypes alone.
            cotangents: Given the outputs, their weights in the loss. None is no backward pass.
            nudge: A seed, and the largest fraction by which to move every weight and input.
            record: Whether to keep the calls of submodules.
            alter: Changes the copy before it runs.
            **steering: For `Intercept`.
        """
        model, run = duplicate(self.module), Run()
        if dtype:
            cast(model, dtype)
        if alter:
            alter(model)
        sources: dict[str, torch.Tensor] = {}
        moved = _nudger(*nudge) if nudge else torch.clone

        def fresh(name: str, value: PyTree) -> PyTree:
            if is_packed(value):
                return value._replace(data=fresh(name, value.data))
            if not value.is_floating_point():
                return value.clone()
            sources[name] = moved(cast_value(value, dtype)).requires_grad_()
            return sources[name].clone()  # which the model may write into

        args = map_arguments(fresh, self.arguments)
        parameters = {
            n: p.requires_grad_() for n, p in model.named_parameters() if p.is_floating_point()
        }
        for parameter in parameters.values() if nudge else ():
            parameter.data = moved(parameter.data)
        intercept = Intercept(dtype, self.sides, **steering)
        if record:
            _record_calls(model, run.calls, intercept)
        with intercept:
            result = call(model, args, self.keywords)
        run.returned = outputs_in(result)
        outputs = {
            name: _padded(output.value) for name, output in run.returned.items() if output.is_array
        }
        run.outputs = {name: as_float64(value) for name, value in outputs.items()}
        run.dropout_rates, run.kinks = intercept.rates, intercept.kinks
        if record:
            arrays = (_arrays(args, model), _arrays(result, model))
            run.calls.append(
                ModuleCall("", model, args, self.keywords, *arrays, tuple(intercept.gelus))
            )
        if cotangents:
            run.has_gradient = _backward(outputs, cotangents(run.outputs))
            run.input_gradients = {name: _gradient(x) for name, x in sources.items()}
            run.gradients = {name: _gradient(p) for name, p in parameters.items()}
        return run


def name_arguments(module: torch.nn.Module, inputs: Sequence[PyTree]) -> Arguments:
    """The inputs as tensors on the CPU, with floats in the module's dtype if it has just one."""
    dtypes = {p.dtype for p in module.parameters() if p.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    names = [n for n, p in _parameters(module).items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    names += [f"inputs[{index}]" for index in range(len(names), len(inputs))]
    return {
        name: map_arrays(lambda name, x: cast_value(to_tensor(name, x), dtype), value, name)
        for name, value in zip(names, inputs, strict=False)
    }


def to_tensor(name: str, value: PyTree) -> PyTree:
    """A copy of an array or packed sequence of any library, as PyTorch's."""
    if not is_packed(value):
        return as_tensor(np.array(checks.array(name, value), order="C"))
    indices = (value.batch_sizes, value.sorted_indices, value.unsorted_indices)
    copied = [
        None if i is None else torch.tensor(np.asarray(checks.array(name, i))) for i in indices
    ]
    return PackedSequence(
        to_tensor(name, value.data), *(i if i is None else i.long() for i in copied)
    )


def takes_lengths(module: torch.nn.Module) -> bool:
    """Whether `forward` accepts a keyword named `lengths`."""
    parameters = _parameters(module)
    return "lengths" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def call(module: torch.nn.Module, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> PyTree:
    """Call a module. A recurrent layer is given `lengths` by packing its input."""
    if "lengths" in kwargs and isinstance(module, torch.nn.RNNBase) and not takes_lengths(module):
        return _call_packed(module, *args, **kwargs)
    return module(*args, **kwargs)


def _parameters(module: torch.nn.Module) -> dict[str, inspect.Parameter]:
    if schema := getattr(module.forward, "schema", None):  # TorchScript has no signature.
        names = [argument.name for argument in schema.arguments[1:]]
        return {n: inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names}
    return dict(inspect.signature(module.forward).parameters)


def _call_packed(
    layer: torch.nn.RNNBase, x: torch.Tensor, hx: PyTree = None, *, lengths: torch.Tensor
) -> tuple[torch.Tensor, PyTree]:
    if x.ndim == 2:
        axis = 0 if layer.batch_first else 1
        hx = map_arrays(lambda _, part: part[:, None], hx)
        y, state = _call_packed(layer, x.unsqueeze(axis), hx, lengths=lengths.reshape(1))
        return y.squeeze(axis), map_arrays(lambda _, part: part[:, 0], state)
    # PyTorch cannot pack an empty row, so that takes one step on zeros, which is then undone.
    first, empty = layer.batch_first, lengths == 0
    rows = empty[:, None, None] if first else empty[:, None]
    packed = pack_padded_sequence(x.masked_fill(rows, 0), lengths.clamp(min=1), first, False)
    y, state = layer(packed, hx)
    y = pad_packed_sequence(y, first, total_length=x.shape[1 if first else 0])[0].masked_fill(
        rows, 0
    )
    before = arrays_in(hx)
    return y, map_arrays(lambda n, h: torch.where(empty[:, None], before.get(n, 0.0), h), state)


def _nudger(seed: int, fraction: float) -> Callable[[torch.Tensor], torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        noise = 2 * torch.rand(tensor.shape, generator=generator, dtype=torch.float64) - 1
        return (tensor.double() * (1 + fraction * noise)).to(tensor.dtype)

    return moved


def _padded(value: PyTree) -> torch.Tensor:
    """Packed sequences are compared unpacked, since rows of one length may be in any order."""
    return pad_packed_sequence(value)[0] if isinstance(value, PackedSequence) else value


def _arrays(value: PyTree, module: torch.nn.Module) -> list[np.ndarray]:
    """The floats in a value. Padding is NaN, which no comparison looks at."""
    first = getattr(module, "batch_first", False)
    tensors = [x for x in arrays_in(value).values() if isinstance(x, torch.Tensor | PackedSequence)]
    return [
        as_float64(x if isinstance(x, torch.Tensor) else pad_packed_sequence(x, first, np.nan)[0])
        for x in tensors
        if x.data.is_floating_point()
    ]


def _record_calls(model: torch.nn.Module, calls: list[ModuleCall], intercept: Intercept) -> None:
    entered: list[list[np.ndarray]] = []

    @intercept.paused()
    def before(
        module: torch.nn.Module, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
    ) -> None:
        entered.append(_arrays((args, kwargs), module))

    @intercept.paused()
    def after(
        path: str,
        module: torch.nn.Module,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        result: PyTree,
    ) -> None:
        arrays = (entered.pop(), _arrays(result, module))
        calls.append(ModuleCall(path, module, args, kwargs, *arrays, tuple(intercept.gelus)))

    for path, module in model.named_modules():
        if path and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            module.register_forward_pre_hook(before, with_kwargs=True)
            module.register_forward_hook(partial(after, path), with_kwargs=True)


def _backward(outputs: dict[str, torch.Tensor], cotangents: Named) -> bool:
    """Returns whether any output has a gradient."""
    live = {
        name: torch.stack([y.real, y.imag], -1) if y.is_complex() else y
        for name, y in outputs.items()
        if getattr(y, "requires_grad", False)
    }
    weights = [torch.from_numpy(cotangents[name]).to(y.dtype) for name, y in live.items()]
    torch.autograd.backward(list(live.values()), weights)
    return bool(live)


def _gradient(tensor: torch.Tensor) -> np.ndarray:
    return np.zeros(tensor.shape) if tensor.grad is None else as_float64(tensor.grad.to_dense())
