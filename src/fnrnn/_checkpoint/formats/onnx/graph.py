"""Walks an ONNX graph with its subgraphs and functions, noting where each name is defined."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fnrnn._checkpoint.formats.onnx.tensors import OnnxFile
from fnrnn._checkpoint.limits import MAX_DEPTH, MAX_REVISITS, check_limit

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto, NodeProto, TensorProto


def operator(node: NodeProto) -> str:
    """A node's type, with its domain unless that is the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


@dataclass(eq=False)
class Scope:
    """The names that one graph, or one call of a function, defines."""

    parent: Scope | None = None
    sources: dict[str, Any] = field(default_factory=dict)
    """A TensorProto, a NodeProto, an argument as (scope, name), or None for a graph's input."""
    bound_attributes: dict[str, AttributeProto] = field(default_factory=dict)

    def attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        """A node's AttributeProtos, with references to its function's attributes followed."""
        found = {
            a.name: self.bound_attributes.get(a.ref_attr_name) if a.ref_attr_name else a
            for a in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def follow(self, name: str, through: Container[str]) -> tuple[str, Scope, Any]:
        """Go back along the first inputs of such operators. Give the name, its scope and source."""
        scope = self
        for _ in range(MAX_DEPTH):
            while name not in scope.sources and scope.parent:
                scope = scope.parent
            source: Any = scope.sources.get(name)
            if isinstance(source, tuple):
                scope, name = source
            elif getattr(source, "op_type", "") in through:
                name = source.input[0]
            else:
                return name, scope, source
        return name, scope, None


class OnnxGraph:
    """Every node of a model, each with its scope, and every tensor that the model stores."""

    def __init__(self, file: OnnxFile) -> None:
        self.file = file
        self.tensors: list[tuple[str, TensorProto]] = []
        self._functions = {(f.domain, f.name, f.overload): f for f in file.model.functions}
        self._revisits = 0
        self.nodes = list(self._walk_graph(file.model.graph, Scope(), 0, False))

    def settings(self, node: NodeProto, scope: Scope) -> dict[str, Any]:
        """A node's attributes as Python values."""
        value_of = self.file.onnx.helper.get_attribute_value
        return {name: value_of(attribute) for name, attribute in scope.attributes(node).items()}

    def count_revisits(self, count: int) -> None:
        self._revisits += count
        check_limit(self._revisits, MAX_REVISITS, "repeated references")

    def _walk_graph(
        self, graph: GraphProto, outer: Scope, depth: int, called: bool
    ) -> Iterator[tuple[NodeProto, Scope]]:
        scope = Scope(outer, {value.name: None for value in graph.input}, outer.bound_attributes)
        scope.sources.update((tensor.name, tensor) for tensor in graph.initializer)
        self.tensors += [(tensor.name, tensor) for tensor in graph.initializer]
        return self._walk_nodes(graph.node, scope, depth, called)

    def _walk_nodes(
        self, nodes: Sequence[NodeProto], scope: Scope, depth: int, called: bool
    ) -> Iterator[tuple[NodeProto, Scope]]:
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        if called:
            self.count_revisits(len(nodes) + len(scope.sources) + 10)
        for node in nodes:
            attributes = scope.attributes(node)
            if called:
                self.count_revisits(len(attributes) + len(node.output))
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
