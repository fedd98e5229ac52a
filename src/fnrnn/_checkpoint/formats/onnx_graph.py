"""Walks an ONNX graph with its subgraphs and functions, and evaluates constant expressions.

ONNX's reference evaluator is not used, because the size of a result must be known and checked
before it is allocated.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fnrnn._checkpoint.formats.onnx_tensors import NotConstant, OnnxFile
from fnrnn._checkpoint.limits import MAX_DEPTH, MAX_REVISITS, check_claim, check_limit

STANDARD_DOMAINS = ("", "ai.onnx")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: np.trunc(a / b) if a.dtype.kind in "iu" else a / b,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
}


@dataclass(eq=False)
class Scope:
    """The names that one graph, or one call of a function, defines."""

    parent: "Scope | None" = None
    sources: dict[str, Any] = field(default_factory=dict)
    """A TensorProto, a NodeProto, an argument as (scope, name), or None for a graph's input."""
    bound_attributes: dict[str, Any] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def attributes(self, node: Any) -> dict[str, Any]:
        """A node's AttributeProtos, with references to its function's attributes followed."""
        found = {
            a.name: self.bound_attributes.get(a.ref_attr_name) if a.ref_attr_name else a
            for a in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}


class Graph:
    """Every node of a model, each with its scope, and every tensor that the model stores."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.tensors: list[tuple[str, Any]] = []
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._revisits = 0
        self._allocated = 0
        self.nodes = list(self._walk_graph(file.model.graph, Scope(), 0, False))

    def settings(self, node: Any, scope: Scope) -> dict[str, Any]:
        """A node's attributes as Python values."""
        value_of = self.file.onnx.helper.get_attribute_value
        return {name: value_of(attribute) for name, attribute in scope.attributes(node).items()}

    def constant(self, name: str, scope: Scope, depth: int = 0) -> np.ndarray:
        """The value of `name`. Raises `NotConstant` if the file does not fix it."""
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        while name not in scope.sources and scope.parent:
            scope = scope.parent
        source = scope.sources.get(name)
        if source is None:
            raise NotConstant(f"the model's input {name!r}")
        if isinstance(source, tuple):
            return self.constant(source[1], source[0], depth + 1)
        if name not in scope.values:
            if isinstance(source, self.file.onnx.TensorProto):
                scope.values[name] = self.file.view(source)
            else:
                inputs = [self.constant(i, scope, depth + 1) if i else None for i in source.input]
                with np.errstate(all="ignore"):
                    outputs = self._run(source, inputs, self.settings(source, scope))
                outputs = outputs if isinstance(outputs, list) else [outputs]
                scope.values.update(zip(source.output, map(np.asarray, outputs), strict=True))
        return scope.values[name]

    def reserve(self, count: int, width: int = 8) -> None:
        """Account for an array that is about to be made."""
        self._allocated += count * width
        check_claim(self._allocated, self.file.size)

    def _walk_graph(self, graph: Any, outer: Scope, depth: int, called: bool) -> Iterator[Any]:
        scope = Scope(outer, {value.name: None for value in graph.input}, outer.bound_attributes)
        scope.sources.update((tensor.name, tensor) for tensor in graph.initializer)
        self.tensors += [(tensor.name, tensor) for tensor in graph.initializer]
        return self._walk_nodes(graph.node, scope, depth, called)

    def _walk_nodes(self, nodes: Any, scope: Scope, depth: int, called: bool) -> Iterator[Any]:
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        self._revisits += called * (len(nodes) + len(scope.sources) + 10)
        check_limit(self._revisits, MAX_REVISITS, "repeated references")
        for node in nodes:
            attributes = scope.attributes(node)
            self._revisits += called * (len(attributes) + len(node.output))
            scope.sources.update((name, node) for name in node.output)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                arguments = zip(function.input, node.input, strict=False)
                inner = Scope(None, {formal: (scope, name) for formal, name in arguments if name})
                inner.bound_attributes = {a.name: a for a in function.attribute_proto} | attributes
                results = zip(node.output, function.output, strict=False)
                scope.sources.update((name, (inner, formal)) for name, formal in results)
                yield from self._walk_nodes(function.node, inner, depth + 1, True)
                continue
            yield node, scope
            if node.op_type == "Constant" and "value" in attributes:
                self.tensors.append((node.output[0], attributes["value"].t))
            for attribute in attributes.values():
                if attribute.HasField("g"):
                    yield from self._walk_graph(attribute.g, scope, depth + 1, called)

    def _run(self, node: Any, inputs: list[Any], settings: dict[str, Any]) -> Any:
        def argument(position: int, name: str, default: Any = None) -> Any:
            """A list of integers, which older operator sets give as an attribute."""
            if position < len(inputs) and inputs[position] is not None:
                check_limit(inputs[position].size, MAX_REVISITS, "indices in an operator")
                return inputs[position].reshape(-1).tolist()
            return settings.get(name, default)

        op = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        x = inputs[0] if inputs else np.empty(0)
        match op:
            case "Constant":
                ((kind, value),) = settings.items()
                if kind == "value":
                    return self.file.view(value)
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
            case "ConstantOfShape":
                value = self.file.view(settings["value"]) if settings else np.float32(0)
                return np.broadcast_to(value.reshape(()), argument(0, "shape"))
            case "Reshape":
                self.reserve(x.size, x.itemsize)
                keep = not settings.get("allowzero")
                shape = enumerate(argument(1, "shape"))
                return x.reshape([x.shape[i] if n == 0 and keep else n for i, n in shape])
            case "Cast" | "CastLike":
                dtype = self.file.dtype(settings["to"]) if op == "Cast" else inputs[1].dtype
                self.reserve(x.size, dtype.itemsize)
                return x.astype(dtype)
            case "Concat":
                self.reserve(sum(part.size for part in inputs), max(p.itemsize for p in inputs))
                return np.concatenate(inputs, settings["axis"])
            case "Gather":
                axis, indices = settings.get("axis", 0), inputs[1]
                self.reserve(x.size + indices.size * (1 + x.size // max(x.shape[axis], 1)))
                return np.take(x, indices, axis)
            case "ReduceL2" | "ReduceSum":
                self.reserve(x.size)
                axes = argument(1, "axes")
                if not settings.get("noop_with_empty_axes"):
                    return _reduce(op, x, axes, bool(settings.get("keepdims", 1)))
            case _ if op in _ELEMENTWISE:
                self.reserve(math.prod(np.broadcast_shapes(*(part.shape for part in inputs))))
                return _ELEMENTWISE[op](*inputs[:2]).astype(x.dtype)
        raise NotConstant(f"the operator {op}, which fnrnn does not evaluate")


def _reduce(op: str, x: np.ndarray, axes: Sequence[int] | None, keepdims: bool) -> np.ndarray:
    wide = x.astype(np.float64) ** (2 if op == "ReduceL2" else 1)
    total = np.sum(wide, tuple(axes) if axes else None, keepdims=keepdims)
    return (np.sqrt(total) if op == "ReduceL2" else total).astype(x.dtype)
