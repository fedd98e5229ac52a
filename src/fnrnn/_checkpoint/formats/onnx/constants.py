"""Evaluates the constant expressions that exporters put between a tensor and its node.

ONNX's reference evaluator is not used, because the size of a result must be known and checked
before it is allocated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from fnrnn._checkpoint.formats.onnx.graph import OnnxGraph, Scope, operator
from fnrnn._checkpoint.formats.onnx.tensors import NotConstant
from fnrnn._checkpoint.limits import MAX_DEPTH, check_claim, check_limit

if TYPE_CHECKING:
    from onnx import NodeProto

_MAX_INDICES = 4096  # a larger array is a weight, which no shape depends on
_HIGHEST_RANK = 8
# Operators whose result holds values of their first input and no others.
MOVES = (
    *("Identity", "Cast", "Expand", "Tile", "Slice", "Split", "Gather"),
    *("Squeeze", "Unsqueeze", "Reshape", "Transpose"),
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: np.trunc(a / b) if a.dtype.kind in "iu" else a / b,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


class Constants:
    """The values in a graph that its file fixes.

    With `shapes_only`, every large result is a stand-in of the right shape and dtype, so that
    layers can be listed without reading their weights. With an `unknown_size`, every axis of a
    value that the file does not fix is taken to be that long.
    """

    def __init__(
        self, graph: OnnxGraph, shapes_only: bool, unknown_size: int | None = None
    ) -> None:
        self._unknown_size = unknown_size
        self._graph = graph
        self._file = graph.file
        self._shapes_only = shapes_only
        self._values: dict[tuple[Scope, str], np.ndarray] = {}
        self._allocated = 0

    def get(self, name: str, scope: Scope, depth: int = 0) -> np.ndarray:
        """The value of `name`. Raises `NotConstant` if the file does not fix it."""
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        while name not in scope.sources and scope.parent:
            scope = scope.parent
        source = scope.sources.get(name)
        if source is None:
            raise NotConstant(f"the model's input {name!r}")
        if isinstance(source, tuple):
            return self.get(source[1], source[0], depth + 1)
        if (scope, name) not in self._values and isinstance(source, self._file.onnx.TensorProto):
            self._values[scope, name] = self._file.view(source)
        if (scope, name) not in self._values:
            inputs = [self._input(source, i, scope, depth + 1) for i in range(len(source.input))]
            with np.errstate(all="ignore"):
                outputs = self._run(source, inputs, scope)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            for output, value in zip(source.output, outputs, strict=True):
                check_claim(value.nbytes, self._file.size)
                self._values[scope, output] = np.asarray(value)
        return self._values[scope, name]

    def suppose(self, name: str, scope: Scope, value: np.ndarray) -> None:
        """Give a value to what the file does not fix."""
        self._values[scope, name] = value

    def fill(self, node: NodeProto, scope: Scope) -> np.ndarray:
        """The number that a ConstantOfShape node repeats."""
        value = self._graph.settings(node, scope).get("value")
        return np.zeros((), np.float32) if value is None else self._file.view(value).reshape(())

    def _input(self, node: NodeProto, position: int, scope: Scope, depth: int) -> np.ndarray | None:
        try:
            return self.get(node.input[position], scope, depth) if node.input[position] else None
        except NotConstant:
            if self._unknown_size and node.op_type == "Shape":
                return _stand_in((self._unknown_size,) * _HIGHEST_RANK, np.dtype(bool))
            if self._unknown_size and (node.op_type, position) == ("Expand", 1):
                return np.ones(1, np.int64)
            raise

    def _run(
        self, node: NodeProto, inputs: list[Any], scope: Scope
    ) -> np.ndarray | list[np.ndarray]:
        settings = self._graph.settings(node, scope)

        def argument(position: int, name: str, default: Any = None) -> Any:
            """A list of integers, which older operator sets give as an attribute."""
            if position < len(inputs) and inputs[position] is not None:
                check_limit(inputs[position].size, _MAX_INDICES, "indices for one operator")
                return inputs[position].reshape(-1).tolist()
            return settings.get(name, default)

        op = operator(node)
        x = inputs[0] if inputs else np.empty(0)
        match op:
            case "Constant":
                ((kind, value),) = settings.items()
                if kind == "value":
                    return self._file.view(value)
                if kind.startswith(("value_int", "value_float")):
                    return np.array(value, np.int64 if "int" in kind else np.float32)
            case "Identity":
                return x
            case "Shape":
                return np.array(x.shape[settings.get("start") : settings.get("end")], np.int64)
            case "Unsqueeze":
                return np.expand_dims(x, tuple(argument(1, "axes")))
            case "Squeeze":
                axes = argument(1, "axes")
                return np.squeeze(x, None if axes is None else tuple(axes))
            case "Transpose":
                return np.transpose(x, settings.get("perm"))
            case "Slice":
                starts, ends = argument(1, "starts"), argument(2, "ends")
                axes = argument(3, "axes", range(len(starts)))
                steps = argument(4, "steps", [1] * len(starts))
                index = [slice(None)] * x.ndim
                for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
                    index[axis] = slice(*bounds)
                return x[tuple(index)]
            case "Split":
                axis, parts = settings.get("axis", 0), len(node.output)
                sizes = argument(1, "split", [-(-x.shape[axis] // parts)] * parts)
                return list(np.split(x, np.cumsum(sizes[: parts - 1], dtype=int), axis))
            case "Expand":
                return np.broadcast_to(x, np.broadcast_shapes(x.shape, argument(1, "shape")))
            case "Tile":
                repeats = argument(1, "repeats")
                shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
                return self._compute(shape, x.dtype, lambda: np.tile(x, repeats))
            case "Equal":
                shape = np.broadcast_shapes(x.shape, inputs[1].shape)
                return self._compute(shape, np.dtype(bool), lambda: x == inputs[1])
            case "Where":
                shape = np.broadcast_shapes(*(part.shape for part in inputs))
                return self._compute(shape, inputs[1].dtype, lambda: np.where(*inputs))
            case "ConstantOfShape":
                return np.broadcast_to(self.fill(node, scope), argument(0, "shape"))
            case "Reshape":
                keep = not settings.get("allowzero")
                sizes = enumerate(argument(1, "shape"))
                shape = [x.shape[axis] if n == 0 and keep else n for axis, n in sizes]
                shape = _stand_in(x.shape, x.dtype).reshape(shape).shape
                return self._compute(shape, x.dtype, lambda: x.reshape(shape))
            case "Cast" | "CastLike":
                dtype = self._file.dtype(settings["to"]) if op == "Cast" else inputs[1].dtype
                return self._compute(x.shape, dtype, lambda: x)
            case "DequantizeLinear" if not settings.get("block_size"):
                scale, zero = inputs[1], inputs[2] if len(inputs) > 2 else None
                axes = [
                    -1 if a == settings.get("axis", 1) % max(x.ndim, 1) else 1
                    for a in range(x.ndim)
                ]
                zero = 0 if zero is None else zero.reshape(axes)
                return self._compute(
                    x.shape,
                    scale.dtype,
                    lambda: (x.astype(np.float32) - zero) * scale.reshape(axes),
                )
            case "Concat":
                axis, shape = settings["axis"], list(x.shape)
                shape[axis] = sum(part.shape[axis] for part in inputs)
                return self._compute(shape, x.dtype, lambda: np.concatenate(inputs, axis))
            case "Gather":
                axis = range(x.ndim)[settings.get("axis", 0)]
                shape = (*x.shape[:axis], *inputs[1].shape, *x.shape[axis + 1 :])
                return self._compute(
                    shape, x.dtype, lambda: x[(slice(None),) * axis + (inputs[1],)]
                )
            case "ReduceL2" if not settings.get("noop_with_empty_axes"):
                axes = [range(x.ndim)[axis] for axis in argument(1, "axes") or range(x.ndim)]
                shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
                norm = self._compute(shape, x.dtype, lambda: _norm(x, axes), reads=x.size)
                return norm if settings.get("keepdims", 1) else norm.squeeze(tuple(axes))
            case _ if op in _ELEMENTWISE:
                shape = np.broadcast_shapes(*(part.shape for part in inputs))
                operands = inputs[: 1 if op in ("Neg", "Sqrt", "Tanh") else 2]
                return self._compute(shape, x.dtype, lambda: _ELEMENTWISE[op](*operands))
        raise NotConstant(f"the operator {op!r}, which fnrnn does not evaluate")

    def _compute(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        compute: Callable[[], ArrayLike],
        reads: int = 0,
    ) -> np.ndarray:
        """Run an operator that makes a new array, rather than a view."""
        size = max(math.prod(shape), reads)
        self._allocated += size * dtype.itemsize
        check_claim(self._allocated, self._file.size)
        if self._shapes_only and size > _MAX_INDICES:
            return _stand_in(shape, dtype)
        return np.asarray(compute()).astype(dtype, copy=False)


def _stand_in(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape)


def _norm(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return np.sqrt(np.sum(np.square(x, dtype=np.float64), tuple(axes), keepdims=True))
