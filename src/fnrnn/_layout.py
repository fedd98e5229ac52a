"""PyTorch's parameter names, shapes and order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from jax import Array
from jax.typing import ArrayLike

from fnrnn._base import checks
from fnrnn._base.types import Shape
from fnrnn._cells import CELLS, Cell
from fnrnn._errors import ShapeError

NAME = re.compile(r"(weight_ih|weight_hh|bias_ih|bias_hh|weight_hr)_l(0|[1-9]\d{0,5})(_reverse)?")


class Weights(NamedTuple):
    """The parameters of one direction of one layer, in PyTorch's flat order."""

    weight_ih: Array
    weight_hh: Array
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    weight_hr: Array | None = None


@dataclass(frozen=True)
class Layout:
    """The structure of a stack of layers, or with `single_step` of a cell module."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias_ih: bool = True
    bias_hh: bool = True
    bidirectional: bool = False
    proj_size: int = 0
    single_step: bool = False

    @property
    def cell(self) -> Cell:
        return CELLS[self.mode]

    @property
    def directions(self) -> tuple[bool, ...]:
        """For each direction, whether it runs in reverse."""
        return (False, True) if self.bidirectional else (False,)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The width of each part of the state."""
        return (self.proj_size or self.hidden_size, self.hidden_size)[: len(self.cell.states)]

    def name(self, kind: str, layer: int, reverse: bool) -> str:
        """The name of a parameter, where `kind` is a field of `Weights`."""
        return kind if self.single_step else _name(kind, layer, reverse)

    def layer_shapes(self, layer: int) -> dict[str, Shape]:
        """The shape of each kind of parameter that a direction of `layer` has."""
        rows, width = len(self.cell.gates) * self.hidden_size, self.state_sizes[0]
        inputs = width * len(self.directions) if layer else self.input_size
        shapes = {
            "weight_ih": (rows, inputs),
            "weight_hh": (rows, width),
            "bias_ih": (rows,) if self.bias_ih else None,
            "bias_hh": (rows,) if self.bias_hh else None,
            "weight_hr": (width, self.hidden_size) if self.proj_size else None,
        }
        return {kind: shape for kind, shape in shapes.items() if shape}

    def shapes(self) -> dict[str, Shape]:
        """The shape of every parameter, by name, in PyTorch's order."""
        return dict(_shapes(self))

    def weights(self, params: Mapping[str, Array], layer: int) -> tuple[Weights, ...]:
        """The parameters of each direction of `layer`."""
        kinds = self.layer_shapes(layer)
        return tuple(
            Weights(**{kind: params[self.name(kind, layer, reverse)] for kind in kinds})
            for reverse in self.directions
        )

    def mismatches(self, shapes: Mapping[str, Shape]) -> list[str]:
        """One phrase for each missing, unexpected or misshapen parameter."""
        expected = self.shapes()
        problems = [f"{name} is missing" for name in expected if name not in shapes]
        problems += [f"{name} is unexpected" for name in shapes if name not in expected]
        return problems + [
            f"{name} has shape {tuple(shapes[name])}, expected {shape}"
            for name, shape in expected.items()
            if name in shapes and tuple(shapes[name]) != shape
        ]


# Every eager call asks for the same few layouts, so `_shapes` and `_infer` remember them.
@lru_cache(maxsize=256)
def _shapes(layout: Layout) -> dict[str, Shape]:
    return {
        layout.name(kind, layer, reverse): shape
        for layer in range(layout.num_layers)
        for reverse in layout.directions
        for kind, shape in layout.layer_shapes(layer).items()
    }


def from_sizes(
    mode: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    bias: bool = True,
    bidirectional: bool = False,
    proj_size: int = 0,
    *,
    single_step: bool = False,
) -> Layout:
    """The layout that PyTorch's constructor arguments describe, after checking them."""
    bias = checks.flag("bias", bias)
    layout = Layout(
        checks.choice("mode", mode, CELLS),
        checks.integer("input_size", input_size),
        checks.integer("hidden_size", hidden_size),
        checks.integer("num_layers", num_layers),
        bias,
        bias,
        checks.flag("bidirectional", bidirectional),
        checks.integer("proj_size", proj_size, minimum=0),
        single_step,
    )
    if proj_size and not _can_project(mode):
        raise ValueError(f"proj_size is for an LSTM only, but got {proj_size} for {mode}.")
    if proj_size >= hidden_size:
        raise ValueError(
            f"proj_size must be smaller than hidden_size ({hidden_size}), but got {proj_size}."
        )
    return layout


def infer(
    shapes: Mapping[str, Shape], mode: str | None = None, *, single_step: bool = False
) -> Layout:
    """The layout of parameters with these names and shapes.

    With no `mode`, it is the first cell with the right number of gates, so `rnn_tanh` stands for
    both plain RNNs. Raises `ShapeError` unless the parameters fit together exactly.
    """
    return _infer(tuple((name, tuple(shape)) for name, shape in shapes.items()), mode, single_step)


@lru_cache(maxsize=256)
def _infer(items: tuple[tuple[str, Shape], ...], mode: str | None, single_step: bool) -> Layout:
    shapes = dict(items)
    first = {kind: kind if single_step else _name(kind, 0, False) for kind in Weights._fields}
    matrices = [first["weight_ih"], first["weight_hh"]]
    projected = first["weight_hr"] in shapes and (mode is None or _can_project(mode))
    if projected:
        matrices.append(first["weight_hr"])
    for name in matrices:
        if name not in shapes:
            raise ShapeError(f"params must hold {name}, but its names are {list(shapes)}.")
        if len(shapes[name]) != 2 or 0 in shapes[name]:
            raise ShapeError(f"{name} must be a non-empty matrix, but has shape {shapes[name]}.")
    rows, width = shapes[first["weight_hh"]]
    hidden_size = shapes[first["weight_hr"]][1] if projected else width
    fitting = [name for name, cell in CELLS.items() if len(cell.gates) * hidden_size == rows]
    if mode is None and not fitting:
        raise ShapeError(
            f"{first['weight_hh']} has {rows} rows, which fits no cell of size {hidden_size}."
        )
    mode = mode or fitting[0]
    found = [] if single_step else [m for name in shapes if (m := NAME.fullmatch(str(name)))]
    kinds = set(shapes) if single_step else {match[1] for match in found}
    layout = Layout(
        mode,
        shapes[first["weight_ih"]][1],
        hidden_size,
        len({match[2] for match in found}) or 1,
        "bias_ih" in kinds,
        "bias_hh" in kinds,
        any(match[3] for match in found),
        width if projected and _can_project(mode) else 0,
        single_step,
    )
    if problems := layout.mismatches(shapes):
        hint = f" The shapes suit {fitting[0]}." if fitting and mode not in fitting else ""
        raise ShapeError(
            f"params do not fit {mode} with input_size={layout.input_size} and "
            f"hidden_size={hidden_size}: {'; '.join(problems)}.{hint}"
        )
    return layout


def name_list(
    params: Sequence[ArrayLike], mode: str, has_biases: bool, num_layers: int, bidirectional: bool
) -> dict[str, ArrayLike]:
    """Give PyTorch's names to parameters that come in its flat order."""
    kinds = list(Weights._fields[: 4 if has_biases else 2])
    directions = (False, True) if bidirectional else (False,)
    groups = num_layers * len(directions)
    if _can_project(mode) and len(params) == groups * (len(kinds) + 1):
        kinds.append("weight_hr")
    if len(params) != groups * len(kinds):
        raise ShapeError(
            f"params must hold {groups * len(kinds)} arrays for has_biases={has_biases}, "
            f"num_layers={num_layers} and bidirectional={bidirectional}, but holds {len(params)}."
        )
    names = [_name(k, layer, d) for layer in range(num_layers) for d in directions for k in kinds]
    return dict(zip(names, params, strict=True))


def _name(kind: str, layer: int, reverse: bool) -> str:
    return f"{kind}_l{layer}{'_reverse' if reverse else ''}"


def _can_project(mode: str) -> bool:
    """A projection narrows `h`, so the cell needs another state to hold the full width."""
    return len(CELLS[mode].states) > 1
