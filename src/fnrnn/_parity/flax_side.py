"""Running the Flax port, always on a fresh clone in eval mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from fnrnn._base import checks
from fnrnn._base.checks import is_float
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._base.undocumented import Tracer
from fnrnn._checkpoint.slots import Slots
from fnrnn._models.interception import intercept
from fnrnn._models.walk import index
from fnrnn._packing import PackedSequence, is_packed, pad_packed_sequence
from fnrnn._parity import mixed
from fnrnn._parity.outputs import Output, outputs_in, pair
from fnrnn._parity.runs import (
    Arguments,
    ModuleCall,
    Named,
    Run,
    arrays_in,
    as_float64,
    map_arguments,
)

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class FlaxSide:
    """A port, with PyTorch's tensors to call it on. It is not jitted, so it may read its data."""

    module: nnx.Module
    arguments: Arguments
    keywords: dict[str, torch.Tensor]

    def run(self, exact: Run, cotangents: Named) -> Run:
        """The outputs and, if they line up with PyTorch's, the gradients in Flax's layout."""
        run = Run()

        def forward(params: dict[str, Array], sources: dict[str, Array]) -> dict[str, Array]:
            model = self._clone()
            leaves = Slots(model).leaves
            for name, value in params.items():
                leaves[name].set(value)
            run.returned = self._outputs(exact, model, sources)
            return _computed(run.returned)

        leaves = [a for a in Slots(self.module).leaves.values() if a.is_param]
        unique = {leaf.identity: leaf for leaf in leaves if is_float(leaf.stored)}
        params = {leaf.name: leaf.value for leaf in unique.values()}
        if not exact.has_gradient:
            outputs, vjp = forward(params, self._sources()), None
        else:
            outputs, vjp = jax.vjp(forward, params, self._sources())
        run.outputs = {
            name: as_float64(outputs.get(name, output.value))
            for name, output in run.returned.items()
            if output.is_array
        }
        if vjp and run.shapes() == exact.shapes():
            gradients = vjp({name: _cotangent(y, cotangents[name]) for name, y in outputs.items()})
            by_name, run.input_gradients = jax.tree.map(as_float64, gradients)
            run.gradients = {
                a.name: by_name[unique[a.identity].name] for a in leaves if a.identity in unique
            }
        return run

    def unrounded(self, exact: Run) -> mixed.Unrounded:
        """What it computes before any half type. It is traced for this, which may raise."""
        return mixed.unrounded(
            lambda: _computed(self._outputs(exact, self._clone(), self._sources()))
        )

    def record(self, calls: list[ModuleCall]) -> None:
        """Run forward, adding each call of a submodule to `calls`, even one that raises."""
        model = self._clone()
        first_names = {id(m): (m, path) for path, m in reversed(index(model).modules.items())}
        for module, path in first_names.values():
            if callable(module):
                _record_calls(module, path, calls)
        try:
            self._call(model, self._sources())
        finally:
            jax.effects_barrier()

    def _clone(self) -> nnx.Module:
        model = nnx.clone(self.module)
        model.eval()
        return model

    def _outputs(
        self, exact: Run, model: nnx.Module, sources: dict[str, Array]
    ) -> dict[str, Output]:
        """Under the names that PyTorch's have."""
        outputs = outputs_in(self._call(model, sources))
        return {new: outputs[old] for old, new in pair(exact.returned, outputs).items()}

    def _sources(self) -> dict[str, Array]:
        """The inputs that have a gradient."""
        found = {}
        for argument, value in self.arguments.items():
            for name, tensor in arrays_in(value, argument).items():
                if (data := tensor.data).is_floating_point():
                    found[name] = jnp.asarray(checks.array(name, data))
        return found

    def _call(self, model: nnx.Module, sources: dict[str, Array]) -> PyTree:
        def convert(name: str, tensor: object) -> PyTree:
            value = port_value(name, tensor)
            return jax.tree.map(lambda array: sources.get(name, jnp.asarray(array)), value)

        keywords = {name: convert(name, tensor) for name, tensor in self.keywords.items()}
        return model(*map_arguments(convert, self.arguments), **keywords)


def port_value(name: str, tensor: object) -> AnyArray | PackedSequence:
    """PyTorch's tensor as an array, or its packed sequence as ours."""
    return PackedSequence(*tensor) if is_packed(tensor) else checks.array(name, tensor)


def dtypes_of(slots: Slots) -> set[np.dtype]:
    """The floating dtypes that a port stores its parameters in, or is told to compute in."""
    stored = [a.value.dtype for a in slots.leaves.values() if a.is_param]
    stated = [getattr(module, "dtype", None) for module in slots.modules.values()]
    dtypes = {jnp.dtype(dtype) for dtype in stored + stated if dtype is not None}
    return {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}


def float_arrays(value: PyTree, module: nnx.Module) -> list[Array]:
    """The floats in a value, with packed sequences padded as `module` lays out its input."""
    first = getattr(module, "batch_first", False)
    arrays = (_padded(x, first) for x in arrays_in(value).values())
    return [x for x in arrays if is_float(x)]


def _padded(value: PyTree, batch_first: bool = False) -> PyTree:
    return pad_packed_sequence(value, batch_first)[0] if is_packed(value) else value


def _computed(outputs: dict[str, Output]) -> dict[str, Array]:
    """The outputs that are JAX's arrays. A complex one gains a last axis of two."""
    arrays = {name: _padded(output.value) for name, output in outputs.items()}
    return {
        name: jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y
        for name, y in arrays.items()
        if isinstance(y, jax.Array)
    }


def _cotangent(output: Array, weights: np.ndarray) -> np.ndarray:
    if is_float(output):
        return weights.astype(output.dtype)
    return np.zeros(output.shape, jax.dtypes.float0)


def _record_calls(module: nnx.Module, path: str, calls: list[ModuleCall]) -> None:
    def keep(
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        inputs: Sequence[Array],
        outputs: Sequence[Array] | None,
    ) -> None:
        results = None if outputs is None else [as_float64(y) for y in outputs]
        calls.append(
            ModuleCall(path, module, args, kwargs, [as_float64(x) for x in inputs], results)
        )

    def recorded(
        self: nnx.Module,
        proceed: Callable[..., PyTree],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> PyTree:
        inputs, outputs = float_arrays((args, kwargs), self), None
        try:
            result = proceed(*args, **kwargs)
            outputs = float_arrays(result, self)
            return result
        finally:
            if not any(isinstance(x, Tracer) for x in inputs + (outputs or [])):
                keep(args, kwargs, inputs, outputs)
            elif outputs is not None:  # under `nnx.jit` or `nnx.scan`
                jax.debug.callback(partial(keep, (), {}), inputs, outputs)

    intercept(module, recorded)
