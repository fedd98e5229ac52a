"""Turns one of ONNX's RNN, GRU and LSTM nodes into a layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fnrnn._checkpoint import variants
from fnrnn._checkpoint.contents import (
    LayerInfo,
    Order,
    Stored,
    StoredLayer,
    Unreadable,
    direction_count,
    parsing,
    weight_shapes,
)
from fnrnn._checkpoint.formats.onnx.constants import MOVES, Constants
from fnrnn._checkpoint.formats.onnx.flow import follows_a_swap
from fnrnn._checkpoint.formats.onnx.graph import OnnxGraph, Scope, operator
from fnrnn._checkpoint.formats.onnx.states import constant_state
from fnrnn._checkpoint.formats.onnx.tensors import NotConstant
from fnrnn._nnx import default_state
from fnrnn._nnx.variant import USUAL, Activation, Equations

if TYPE_CHECKING:
    from onnx import NodeProto

# For each of ONNX's gates (z, r, h and i, o, f, c), its place in PyTorch's order.
GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Marks a node of ours whose graph transposes around it.
BATCH_FIRST_NOTE = "fnrnn: batch_first"

_QUANTISED = "com.microsoft.DynamicQuantizeLSTM"
# Positions among a node's inputs. A quantised weight's zero point follows its scale.
_W, _R, _B, LENGTHS, _H, _C, _P = range(1, 8)
_NAMES = {_W: "W", _R: "R", _B: "B", _P: "P"}
_SCALES = {_W: 8, _R: 10}
# The defaults of an activation's alpha and beta. None is where runtimes and the standard disagree.
_PARAMETERS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    "leakyrelu": (0.01,),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "thresholdedrelu": (None,),
    "affine": (None, None),
    "scaledtanh": (None, None),
}


@dataclass(frozen=True)
class RecurrentNode:
    """A recurrent node."""

    name: str
    graph: OnnxGraph
    proto: NodeProto
    scope: Scope
    attributes: dict[str, Any]
    shapes: Constants
    values: Constants

    def to_layer(self) -> StoredLayer:
        info = None
        with parsing(f"the node {self.name!r}"):
            try:
                info = self._info()
                return self._layer(info)
            except NotConstant as error:
                return StoredLayer(self.name, problem=f"its weights depend on {error}")
            except Unreadable as error:
                return StoredLayer(self.name, info, problem=str(error))

    def input(self, position: int) -> str:
        """The name of an input, which is empty if it is left out."""
        return self.proto.input[position] if position < len(self.proto.input) else ""

    @property
    def _kind(self) -> str:
        return "LSTM" if self._is_quantised else operator(self.proto)

    @property
    def _is_quantised(self) -> bool:
        return operator(self.proto) == _QUANTISED

    def _info(self) -> LayerInfo:
        if self._kind not in GATE_ORDER:
            raise Unreadable(f"it is {self._kind!r}; export standard nodes")
        shapes = {i: self._outline(i).shape for i in (_W, _R, _B, _P) if self.input(i)}
        both = self.attributes.get("direction") == b"bidirectional"
        input_size, hidden = shapes[_W][-1], shapes[_R][-1]
        if self.attributes.get("hidden_size", hidden) != hidden:
            raise ValueError(f"R has shape {shapes[_R]}, which contradicts hidden_size")
        rows = len(GATE_ORDER[self._kind]) * hidden
        expected = {_W: (rows, input_size), _R: (rows, hidden), _B: (2 * rows,), _P: (3 * hidden,)}
        for position, shape in shapes.items():
            if shape != (want := (direction_count(both), *expected[position])):
                raise ValueError(f"{_NAMES[position]} has shape {shape}, not {want}")
        if not (input_size and hidden):
            raise Unreadable("it has a size of 0")
        return LayerInfo(self.name, self._kind, input_size, hidden, 1, both, 0, _B in shapes)

    def _layer(self, info: LayerInfo) -> StoredLayer:
        count, order = direction_count(info.bidirectional), GATE_ORDER[info.kind]
        parts = [(_W, 0, 1), (_R, 0, 1)]  # Which input, and which of how many equal parts of it.
        if info.bias:
            parts += [(_B, 0, 2), (_B, 1, 2)]
        weights = [self._weight(d, *part, order) for d in range(count) for part in parts]
        named = dict(zip(weight_shapes(info), weights, strict=True))
        has_peepholes = bool(self.input(_P) and self._array(_P, self.values).any())
        if has_peepholes:
            names = ("peepholes_l0", "peepholes_l0_reverse")
            for name, peepholes in zip(names, self._array(_P, self.values), strict=False):
                named[name] = Stored.of(peepholes.reshape(3, -1)[[0, 2, 1]])  # ONNX has i, o, f.
        direction = self.attributes.get("direction", b"forward").decode()
        if direction not in ("forward", "reverse", "bidirectional"):
            raise Unreadable(f"it has the unknown direction {direction!r}")
        clip = self.attributes.get("clip")
        equations = [
            Equations(
                info.kind,
                activations,
                resets_first=info.kind == "GRU" and not self.attributes.get("linear_before_reset"),
                clip=None if clip is None else float(clip),
                couples_gates=bool(self.attributes.get("input_forget")),
                has_peepholes=has_peepholes,
            )
            for activations in self._activations(count)
        ]
        settings = {}
        if self.proto.doc_string == BATCH_FIRST_NOTE or self.attributes.get("layout"):
            settings["batch_first"] = True
        elif not follows_a_swap(self.graph, self.input(0), self.scope):
            settings["batch_first"] = False
        surplus = None
        try:
            named |= self._default_state(info)
        except NotConstant as error:
            surplus = f"has a constant initial state that depends on {error}"
        notes = tuple(self._notes())
        layer = StoredLayer(self.name, info, named, settings, surplus=surplus, notes=notes)
        return variants.computing(layer, equations, Order(reverse=direction == "reverse"))

    def _default_state(self, info: LayerInfo) -> dict[str, Stored]:
        """Its parts by name, or nothing if it is zeros."""
        shape = (
            direction_count(info.bidirectional),
            info.hidden_size,
            bool(self.attributes.get("layout")),
        )
        parts = [
            constant_state(self.graph, self.input(position), self.scope, *shape)
            for position in ((_H, _C) if info.kind == "LSTM" else (_H,))
        ]
        if not (given := [part for part in parts if part is not None and part.any()]):
            return {}
        zeros = np.zeros_like(max(given, key=np.size))
        arrays = [zeros if part is None else zeros + part for part in parts]
        return dict(zip(default_state.NAMES, map(Stored.of, arrays), strict=False))

    def _activations(self, directions: int) -> list[tuple[Activation, ...]]:
        usual = USUAL[self._kind]
        names = [text.decode().lower() for text in self.attributes.get("activations", [])]
        if not names:
            return [usual] * directions
        given = [list(self.attributes.get(f"activation_{p}", [])) for p in ("alpha", "beta")]
        found = []
        for name in names[: directions if self._kind == "RNN" else None]:  # Its default has two.
            if name not in _PARAMETERS:
                raise Unreadable(f"it has the unknown activation {name!r}")
            # Each activation takes the next of those parameters that it has.
            pairs = zip(given, _PARAMETERS[name], strict=False)
            parameters: list[Any] = [
                values.pop(0) if values else default for values, default in pairs
            ]
            if None in parameters:
                raise Unreadable(f"it gives its activation {name!r} no alpha or no beta")
            found.append(Activation(name, *map(float, parameters)))
        if len(found) != len(usual) * directions:
            raise ValueError(f"it has {len(found)} activations, not {len(usual) * directions}")
        return [tuple(found[d * len(usual) : (d + 1) * len(usual)]) for d in range(directions)]

    def _notes(self) -> Iterator[str]:
        makers = (self.scope.follow(self.input(i), MOVES)[2] for i in (_W, _R))
        if self._is_quantised or "DequantizeLinear" in (getattr(m, "op_type", "") for m in makers):
            yield (
                "has quantised weights, which are loaded as floats. ONNX Runtime may also round "
                "the input and the state, so its results can differ by a few per cent."
            )
        name, scope, _ = self.scope.follow(self.input(LENGTHS), MOVES)
        if name:
            try:
                self.values.get(name, scope)
            except NotConstant:  # It is an input, or follows from the size of one.
                return
            yield (
                f"has a constant sequence_lens, fnrnn.read_tensors(path)[{name!r}]. Pass that to "
                "each call as lengths=."
            )

    def _weight(
        self, direction: int, position: int, part: int, parts: int, order: tuple[int, ...]
    ) -> Stored:
        """One direction of an input, or one half of that for a bias, in PyTorch's gate order."""
        outline = np.split(self._outline(position)[direction], parts)[part]

        def read_array() -> np.ndarray:
            with parsing(f"the node {self.name!r}"):
                array = np.split(self._floats(position)[direction], parts)[part]
                gates = np.split(array.reshape(outline.shape), len(order))
                return np.concatenate([gates[index] for index in np.argsort(order)])

        return Stored(outline.shape, outline.dtype, read_array)

    def _outline(self, position: int) -> np.ndarray:
        """A stand-in for `_floats`."""
        array = self._array(position, self.shapes)
        if self._is_quantised and position in _SCALES:
            return np.broadcast_to(np.float32(0), array.swapaxes(1, 2).shape)
        return array

    def _floats(self, position: int) -> np.ndarray:
        array = self._array(position, self.values)
        if not (self._is_quantised and position in _SCALES):
            return array
        # They lie as (directions, inputs, outputs), with a scale for each direction or output.
        scale, zero = (
            self._array(_SCALES[position] + i, self.values).reshape(len(array), -1, 1)
            for i in (0, 1)
        )
        with np.errstate(all="ignore"):
            return ((array.swapaxes(1, 2).astype(np.float32) - zero) * scale).astype(np.float32)

    def _array(self, position: int, constants: Constants) -> np.ndarray:
        return constants.get(self.input(position), self.scope)
