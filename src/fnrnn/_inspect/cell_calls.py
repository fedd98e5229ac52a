"""Calls of any cell: through a `Recurrent`, or one step at a time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnrnn import _packing
from fnrnn._backends.loop import reference
from fnrnn._base.checks import is_float
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._cells import CELLS, Cell
from fnrnn._engine.masks import Masks
from fnrnn._engine.problem import Linear
from fnrnn._inspect.models import FlaxModule
from fnrnn._inspect.observed import Named, Observed
from fnrnn._modules import recurrent
from fnrnn._modules.any_cell import AnyCell, Cells, Variables, is_ours, is_overridden
from fnrnn._modules.arguments import RecurrentArrays, RecurrentConfig
from fnrnn._modules.changing import Advance, run_direction
from fnrnn._modules.compiling import compiled
from fnrnn._ops.layers import SequenceInput
from fnrnn._packing import PackedSequence


class RecordedSteps(NamedTuple):
    """What the steps of one direction read and leave. `gates` are those of a built-in cell."""

    x: PyTree
    before: PyTree
    after: PyTree
    y: PyTree
    gates: dict[str, Array]


@dataclass(frozen=True)
class CellCall(Observed):
    """Its `operands` have the cells' `variables`."""

    cells: Cells

    @abstractmethod
    def steps(self) -> list[RecordedSteps]:
        """For each direction, with time first."""

    @abstractmethod
    def d_steps(self, d_results: PyTree) -> list[PyTree]:
        """For each direction, the gradient of its steps' `after`."""

    def values(self) -> list[Named]:
        return [
            {
                name: self.on_host(direction.gates[name])
                for name in (self.cell.gates if self.cell else ())
            }
            | self.states(direction.after)
            | ({} if self.cell else self.named("output", direction.y))
            for direction in self.steps()
        ]

    def gradients(self, d_results: PyTree) -> list[Named]:
        floats = partial(
            jax.tree.map, lambda leaf: leaf if is_float(leaf) else np.zeros(leaf.shape)
        )
        return [self.states(floats(direction)) for direction in self.d_steps(d_results)]

    def states(self, tree: PyTree) -> Named:
        named = self.named("state", tree)
        return dict(zip(self.cell.states, named.values(), strict=True)) if self.cell else named

    def named(self, label: str, tree: PyTree) -> Named:
        """The leaves that hold numbers. One without the batch's axes is shown for every row."""
        (steps, batch), found = self.axes, {}
        for path, leaf in jax.tree.leaves_with_path(tree):
            if any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.number, bool)):
                if leaf.shape[1 : 1 + len(batch)] != batch:
                    leaf = np.repeat(np.reshape(leaf, (steps, 1, -1)), np.prod(batch), axis=1)
                found[label + jax.tree_util.keystr(path)] = self.on_host(leaf)
        return found


class Sequences(NamedTuple):
    """`_recurrent.Operands`, and the variables."""

    x: AnyArray
    hx: PyTree
    masks: Masks
    variables: Variables

    def split(self) -> tuple[Variables, RecurrentArrays]:
        return self.variables, RecurrentArrays(self.x, self.hx, self.masks)


@dataclass(frozen=True)
class RecurrentCall(CellCall):
    """A call of a `Recurrent`. Its results are the output and the final state."""

    config: RecurrentConfig
    packed: PackedSequence | None

    @classmethod
    def of(
        cls,
        module: FlaxModule,
        cells: Cells,
        config: RecurrentConfig,
        variables: Variables,
        operands: RecurrentArrays,
        input: SequenceInput,
    ) -> "RecurrentCall":
        packed = input if _packing.is_packed(input) else None
        return cls(
            type(module).__name__, Sequences._make((*operands, variables)), cells, config, packed
        )

    @property
    def axes(self) -> tuple[int, tuple[int, ...]]:
        return self.operands.x.shape[self.time_axis], self.config.batch

    @property
    def time_axis(self) -> int:
        return self.config.time_axis

    @property
    def passes(self) -> list[tuple[int, bool]]:
        return [(0, reverse) for reverse in self.config.reverse]

    @cached_property
    def cell(self) -> Cell | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        def kind(cell: AnyCell) -> Cell | None:
            is_plain = is_ours(cell) and not is_overridden(cell)
            return CELLS[cell._step_arguments(self.first_input)["mode"]] if is_plain else None

        first, *others = self.each_cell(kind)
        return first if all(other is first for other in others) else None

    @property
    def first_input(self) -> Array:
        return jnp.take(self.operands.x, 0, self.time_axis)

    def each_cell(self, function: Callable[[AnyCell], PyTree]) -> list[PyTree]:
        directions = range(len(self.config.reverse))
        return [self.cells.apply(d, function, self.operands.variables)[0] for d in directions]

    def result(self, output: PyTree, state: PyTree) -> tuple[PyTree, PyTree]:
        """The results in the form that the layer returns them."""
        if (packed := self.packed) is not None:
            output = jax.tree.map(lambda y: _packing.pack_like(y, packed), output)
        return output, state

    @cached_property
    def recorded(self) -> tuple[PyTree, list[RecordedSteps]]:
        return self._compiled(_probed, differentiates=False)(self.operands, None)

    def _compiled(
        self, function: Callable[..., PyTree], differentiates: bool
    ) -> Callable[..., PyTree]:
        variables, operands = self.operands.split()
        return compiled(function, self.cells, self.config, variables, operands, differentiates)

    def returned(self) -> tuple[PyTree, PyTree]:
        return self.result(*self.recorded[0])

    def steps(self) -> list[RecordedSteps]:
        return self.recorded[1]

    def d_steps(self, d_results: PyTree) -> list[PyTree]:
        return self.pull_back(d_results)[0]

    def pull_back(self, d_results: PyTree) -> tuple[list[PyTree], Array, Variables]:
        """The gradients of each direction's `after`, of the input and of the variables."""
        probes = [jax.tree.map(jnp.zeros_like, direction.after) for direction in self.steps()]
        run = self._compiled(_pull_back, differentiates=True)
        return run(self.operands, probes, d_results)

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(self.each_cell(lambda cell: type(cell).__name__))})"


def _pull_back(
    cells: Cells, config: RecurrentConfig, operands: Sequences, probes: PyTree, d_results: PyTree
) -> PyTree:
    def run(probes: PyTree, x: PyTree, variables: Variables) -> PyTree:
        return _probed(cells, config, operands._replace(x=x, variables=variables), probes)[0]

    return jax.vjp(run, probes, operands.x, operands.variables)[1](d_results)


def _probed(
    cells: Cells, config: RecurrentConfig, operands: Sequences, probes: PyTree
) -> tuple[PyTree, list[RecordedSteps]]:
    """The results and every step. A probe is zeros to add to `after`, and has its gradient."""
    kept: list[RecordedSteps] = []

    def direction(
        scan: Callable[..., PyTree],
        advance: Advance,
        variables: Variables,
        state: PyTree,
        xs: PyTree,
        *rest: Any,
    ) -> PyTree:
        index = len(kept)

        def step(variables: Variables, before: PyTree, now: tuple[Array, PyTree]) -> PyTree:
            x, probe = now
            (after, y), changed = advance(variables, before, x)
            if probe is not None:
                # An output that is also a part of the state sends its gradient through the probe.
                pairs = zip(jax.tree.leaves(after), jax.tree.leaves(probe), strict=True)
                moved = {id(leaf): leaf + zero for leaf, zero in pairs if is_float(leaf)}
                after, y = jax.tree.map(lambda leaf: moved.get(id(leaf), leaf), (after, y))
            gates = cells.apply(index, _gates, variables, before, x)[0]
            return (after, RecordedSteps(x, before, after, y, gates)), changed

        now = (xs, probes and probes[index])
        (final, steps), changed = run_direction(scan, step, variables, state, now, *rest)
        kept.append(steps)
        return (final, steps.y), changed

    config = config._replace(implementation="reference", checkpoint_every=None)
    return recurrent.run(cells, config, *operands.split(), direction=direction)[:2], kept


def _gates(cell: AnyCell, state: PyTree, x: Array) -> dict[str, Array]:
    if not is_ours(cell) or is_overridden(cell):
        return {}
    arguments, state = cell._step_arguments(x), tuple(jax.tree.leaves(state))
    kind, dtype = CELLS[arguments["mode"]], state[0].dtype
    params = jax.tree.map(lambda array: array.astype(dtype), arguments["params"])
    weights = [Linear(params[f"weight_{s}"], params.get(f"bias_{s}")) for s in ("ih", "hh")]
    a, u = (reference.linear(v, w, None) for v, w in zip((x, state[0]), weights, strict=True))
    by_gate = partial(jnp.split, indices_or_sections=len(kind.gates), axis=-1)
    values = kind.step(tuple(by_gate(a)), tuple(by_gate(u)), state, None)
    return {name: values[name] for name in kind.gates}


class StepArrays(NamedTuple):
    x: PyTree
    before: PyTree
    after: PyTree
    y: PyTree
    variables: Variables


@dataclass(frozen=True)
class StepCall(CellCall):
    """A call of a user's cell, whose results are `(after, y)`."""

    batch: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, tuple[int, ...]]:
        return 1, self.batch

    @property
    def passes(self) -> list[tuple[int, bool]]:
        return [(0, False)]

    def returned(self) -> tuple[PyTree, PyTree]:
        return self.operands.y, self.operands.after

    def steps(self) -> list[RecordedSteps]:
        return [RecordedSteps._make((*_one_step(self.operands[:4]), {}))]

    def d_steps(self, d_results: PyTree) -> list[PyTree]:
        return [_one_step(d_results[0])]

    def __str__(self) -> str:
        return self.kind


def _one_step(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: (leaf if hasattr(leaf, "dtype") else np.asarray(leaf))[None], tree
    )
