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

from fnrnn import _packing, _recurrent
from fnrnn._backends import reference
from fnrnn._backends.problem import Linear
from fnrnn._cells import CELLS, Cell
from fnrnn._checks import is_float
from fnrnn._inspect.observed import Named, Observed
from fnrnn._recurrent import Cells, Variables


class Steps(NamedTuple):
    """What the steps of one direction read and leave. `gates` are those of a built-in cell."""

    x: Any
    before: Any
    after: Any
    y: Any
    gates: dict[str, Any]


@dataclass(frozen=True)
class CellCall(Observed):
    """Its `operands` have the cells' `variables`."""

    cells: Cells

    @abstractmethod
    def steps(self) -> list[Steps]:
        """For each direction, with time first."""

    @abstractmethod
    def d_steps(self, d_results: Any) -> list[Any]:
        """For each direction, the gradient of its steps' `after`."""

    def values(self) -> list[Named]:
        return [
            {name: self.on_host(own.gates[name]) for name in (self.cell.gates if self.cell else ())}
            | self.states(own.after)
            | ({} if self.cell else self.named("output", own.y))
            for own in self.steps()
        ]

    def gradients(self, d_results: Any) -> list[Named]:
        floats = partial(
            jax.tree.map, lambda leaf: leaf if is_float(leaf) else np.zeros(leaf.shape)
        )
        return [self.states(floats(own)) for own in self.d_steps(d_results)]

    def states(self, tree: Any) -> Named:
        named = self.named("state", tree)
        return dict(zip(self.cell.states, named.values(), strict=True)) if self.cell else named

    def named(self, label: str, tree: Any) -> Named:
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

    x: Any
    hx: Any
    reset_state: Any
    lengths: Any
    mask: Any
    resets: Any
    variables: Variables

    def split(self) -> tuple[Variables, _recurrent.Operands]:
        return self.variables, _recurrent.Operands(*self[:-1])


@dataclass(frozen=True)
class RecurrentCall(CellCall):
    """A call of a `Recurrent`. Its results are the output and the final state."""

    config: _recurrent.Config
    packed: Any

    @classmethod
    def of(
        cls, module: Any, cells: Cells, config: Any, variables: Variables, operands: Any, input: Any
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
        def kind(cell: Any) -> Cell | None:
            is_plain = _recurrent.is_ours(cell) and not _recurrent.is_overridden(cell)
            return CELLS[cell._step_arguments(self.first_input)["mode"]] if is_plain else None

        first, *others = self.each_cell(kind)
        return first if all(other is first for other in others) else None

    @property
    def first_input(self) -> Array:
        return jnp.take(self.operands.x, 0, self.time_axis)

    def each_cell(self, function: Callable[[Any], Any]) -> list[Any]:
        directions = range(len(self.config.reverse))
        return [self.cells.apply(d, function, self.operands.variables)[0] for d in directions]

    def result(self, output: Any, state: Any) -> tuple[Any, Any]:
        """The results in the form that the layer returns them."""
        if self.packed is not None:
            output = jax.tree.map(lambda y: _packing.pack_like(y, self.packed), output)
        return output, state

    @cached_property
    def recorded(self) -> tuple[Any, list[Steps]]:
        return self._compiled(_probed, differentiates=False)(self.operands, None)

    def _compiled(self, function: Callable[..., Any], differentiates: bool) -> Callable[..., Any]:
        variables, operands = self.operands.split()
        return _recurrent.compiled(
            function, self.cells, self.config, variables, operands, differentiates
        )

    def returned(self) -> tuple[Any, Any]:
        return self.result(*self.recorded[0])

    def steps(self) -> list[Steps]:
        return self.recorded[1]

    def d_steps(self, d_results: Any) -> list[Any]:
        return self.pull_back(d_results)[0]

    def pull_back(self, d_results: Any) -> tuple[list[Any], Any, Variables]:
        """The gradients of each direction's `after`, of the input and of the variables."""
        probes = [jax.tree.map(jnp.zeros_like, own.after) for own in self.steps()]
        run = self._compiled(_pull_back, differentiates=True)
        return run(self.operands, probes, d_results)

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(self.each_cell(lambda cell: type(cell).__name__))})"


def _pull_back(cells: Cells, config: Any, operands: Sequences, probes: Any, d_results: Any) -> Any:
    def run(probes: Any, x: Any, variables: Variables) -> Any:
        return _probed(cells, config, operands._replace(x=x, variables=variables), probes)[0]

    return jax.vjp(run, probes, operands.x, operands.variables)[1](d_results)


def _probed(cells: Cells, config: Any, operands: Sequences, probes: Any) -> tuple[Any, list[Steps]]:
    """The results and every step. A probe is zeros to add to `after`, and has its gradient."""
    kept: list[Steps] = []

    def direction(scan: Any, advance: Any, variables: Any, state: Any, xs: Any, *rest: Any) -> Any:
        index = len(kept)

        def step(variables: Variables, before: Any, now: tuple[Array, Any]) -> Any:
            x, probe = now
            (after, y), changed = advance(variables, before, x)
            if probe is not None:
                # An output that is also a part of the state sends its gradient through the probe.
                pairs = zip(jax.tree.leaves(after), jax.tree.leaves(probe), strict=True)
                moved = {id(leaf): leaf + zero for leaf, zero in pairs if is_float(leaf)}
                after, y = jax.tree.map(lambda leaf: moved.get(id(leaf), leaf), (after, y))
            gates = cells.apply(index, _gates, variables, before, x)[0]
            return (after, Steps(x, before, after, y, gates)), changed

        now = (xs, probes and probes[index])
        (final, steps), changed = _recurrent.run_direction(scan, step, variables, state, now, *rest)
        kept.append(steps)
        return (final, steps.y), changed

    config = config._replace(implementation="reference", checkpoint_every=None)
    return _recurrent.run(cells, config, *operands.split(), direction=direction)[:2], kept


def _gates(cell: Any, state: Any, x: Array) -> dict[str, Array]:
    if not _recurrent.is_ours(cell) or _recurrent.is_overridden(cell):
        return {}
    own, state = cell._step_arguments(x), tuple(jax.tree.leaves(state))
    kind, dtype = CELLS[own["mode"]], state[0].dtype
    params = jax.tree.map(lambda array: array.astype(dtype), own["params"])
    weights = [Linear(params[f"weight_{s}"], params.get(f"bias_{s}")) for s in ("ih", "hh")]
    a, u = (reference.linear(v, w, None) for v, w in zip((x, state[0]), weights, strict=True))
    by_gate = partial(jnp.split, indices_or_sections=len(kind.gates), axis=-1)
    values = kind.step(tuple(by_gate(a)), tuple(by_gate(u)), state, None)
    return {name: values[name] for name in kind.gates}


class OneStep(NamedTuple):
    x: Any
    before: Any
    after: Any
    y: Any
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

    def returned(self) -> tuple[Any, Any]:
        return self.operands.y, self.operands.after

    def steps(self) -> list[Steps]:
        return [Steps._make((*_one_step(self.operands[:4]), {}))]

    def d_steps(self, d_results: Any) -> list[Any]:
        return [_one_step(d_results[0])]

    def __str__(self) -> str:
        return self.kind


def _one_step(tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: (leaf if hasattr(leaf, "dtype") else np.asarray(leaf))[None], tree
    )
