"""A call of one of the built-in layers or cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from fnrnn import _ops, _packing
from fnrnn._backends.loop.reference import Probes, StepRecord
from fnrnn._base.types import PyTree
from fnrnn._cells import Cell
from fnrnn._inspect import recording
from fnrnn._inspect.models import FlaxModule
from fnrnn._inspect.observed import Named, Observed
from fnrnn._inspect.recording import Results
from fnrnn._ops import stack
from fnrnn._ops.route import Route
from fnrnn._ops.stack import StackArrays, StackConfig
from fnrnn._packing import PackedSequence


@dataclass(frozen=True)
class StackCall(Observed):
    """What the stack is given. `packed` is the input if it came packed.

    A cell's call is one step, with the input's leading axes, `front`, as one of rows. `method` is
    the module's `__call__`, and `parameter_bytes` the size of its parameters as it stores them.
    """

    config: StackConfig
    method: Callable[..., PyTree]
    parameter_bytes: int
    packed: PackedSequence | None = None
    front: tuple[int, ...] | None = None

    @classmethod
    def of_layer(cls, module: FlaxModule, **arguments: Any) -> "StackCall":
        config, operands = _ops.prepare(**arguments)
        packed = arguments["input"] if _packing.is_packed(arguments["input"]) else None
        return cls(type(module).__name__, operands, config, *_facts(module), packed)

    @classmethod
    def of_cell(cls, module: FlaxModule, **arguments: Any) -> "StackCall":
        config, x, hx, params = _ops.prepare_cell(**arguments)
        front, rows = x.shape[:-1], (-1,) if x.ndim > 1 else ()
        x, hx = jax.tree.map(lambda a: a.reshape(1, *rows, a.shape[-1]), (x, hx))
        return cls(
            type(module).__name__, StackArrays(x, hx, params), config, *_facts(module), None, front
        )

    @property
    def axes(self) -> tuple[int, tuple[int, ...]]:
        front = list(self.operands.x.shape[:-1])
        return front.pop(self.time_axis), tuple(front)

    @property
    def time_axis(self) -> int:
        return self.config.time_axis

    @property
    def passes(self) -> list[tuple[int, bool]]:
        layout = self.config.layout
        return [(i, reverse) for i in range(layout.num_layers) for reverse in layout.directions]

    @property
    def cell(self) -> Cell:
        return self.config.layout.cell

    @property
    def dtype(self) -> np.dtype:
        """That of the output, and of the operands of every product."""
        arrays = (self.operands.x, *self.operands.params.values())
        return jax.dtypes.result_type(*map(jax.typeof, arrays))

    @property
    def route(self) -> Route:
        """The first layer's. A kernel takes either all of a stack's layers or none."""
        return stack.route(self.config, 0, self.dtype)

    def run(self) -> Results:
        return stack.run(self.config, self.operands)

    def result(self, output: Array, state: PyTree) -> PyTree:
        """The stack's results in the form that the module returns them."""
        if self.front is not None:
            state = tuple(part.reshape(*self.front, part.shape[-1]) for part in state)
        state = state if len(state) > 1 else state[0]
        if self.front is not None:
            return state
        return output if self.packed is None else _packing.pack_like(output, self.packed), state

    @cached_property
    def recorded(self) -> tuple[Results, list[StepRecord]]:
        """The results on the `reference` back end, and what each step of each pass computed."""
        results, steps = recording.forward(self.config, self.operands)
        return results, jax.tree.map(self.on_host, steps)

    def pull_back(self, d_results: Results) -> tuple[list[Probes], StackArrays]:
        """The gradients of each step of each pass, and of the operands."""
        d_steps, d_operands = recording.backward(self.config, self.operands, d_results)
        return jax.tree.map(self.on_host, d_steps), d_operands

    def returned(self) -> tuple[PyTree, PyTree]:
        results = self.result(*self.recorded[0])
        return results if self.front is None else (jax.tree.leaves(results)[0], results)

    def values(self) -> list[Named]:
        return [
            {name: np.asarray(step.values[name]) for name in self.cell.gates}
            | self._named(step.after)
            for step in self.recorded[1]
        ]

    def gradients(self, d_results: Results) -> list[Named]:
        return [self._named(step.after) for step in self.pull_back(d_results)[0]]

    def _named(self, state: PyTree) -> Named:
        return dict(zip(self.cell.states, state, strict=True))

    def __str__(self) -> str:
        layout = self.config.layout
        options = {
            "nonlinearity": layout.mode == "rnn_relu" and "relu",
            "num_layers": layout.num_layers > 1 and layout.num_layers,
            "batch_first": bool(self.config.time_axis),
            "bidirectional": layout.bidirectional,
            "proj_size": layout.proj_size,
        }
        shown = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"{self.kind}({layout.input_size}, {layout.hidden_size}{shown})"

    def describe_input(self) -> str:
        valid = self.valid
        notes = [f"{self.dtype}{list(self.operands.x.shape)}"]
        if self.masks.is_ragged:
            notes.append(f"{valid.sum():,} real steps of {valid.size:,}")
        if self.masks.resets is not None:
            notes.append("resets")
        if self.config.dropout:
            notes.append(f"dropout of {self.config.dropout:g}")
        return ", ".join(notes)


def _facts(module: Any) -> tuple[Callable[..., PyTree], int]:
    stored = module.variables["params"] if hasattr(module, "variables") else module._params()
    return type(module).__call__, sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(stored))
