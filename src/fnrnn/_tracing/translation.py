"""From a traced step to a program.

A jaxpr works on whole arrays, batch and all. A program works on one row, as flat vectors. To get
from the one to the other:

1. `equations` flattens the jaxpr, and marks each value with what it varies with: nothing, the
   input, or the state. Only what varies with the state must run step by step.
2. `batches` guesses which axes of each state are the batch.
3. Walk the equations in order, and keep a `Tensor` for each value: which element of which node of
   the graph lies at each of its places. A slice or a reshape only moves places (`structure`).
   Arithmetic makes a node (`rowwise`), and so does a product with a matrix that no step changes
   (`products`). An integer or a complex number has several tensors (`components`), and `rules`
   picks the rule for each equation. One that mixes rows, or that no node can express, ends the
   attempt.
4. A value that reads no state needs no node, since JAX can compute it before the loop. Where the
   walk meets one, it becomes a *feed*: a sequence of the program if it varies with the input, and
   an invariant if it varies with nothing (`feeds`).
5. `assembly` keeps the nodes that the results need, and gives them a backward pass (`derivative`).
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh

from fnrnn._program.graph import Graph, View
from fnrnn._program.program import Program
from fnrnn._tracing import (
    batch_axes,
    components,
    custom,
    indexing,
    integers,
    rules,
    structure,
)
from fnrnn._tracing.assembly import assemble
from fnrnn._tracing.batches import Batch
from fnrnn._tracing.components import Components
from fnrnn._tracing.equations import Equation, UnsupportedError, Value, Varies, needed
from fnrnn._tracing.feeds import Feed, Feeds, axes_of_operands
from fnrnn._tracing.primitives import CUSTOM_CALLS
from fnrnn._tracing.products import (
    Piece,
    Products,
    axes_of,
    groups_by_gradient,
    is_with_matrix,
    operand_index,
)
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.tensors import dense, gather, row_shape, row_width


class Translation(NamedTuple):
    """A step as a program. Each component of a state or of an output is one of the program's.

    Attributes:
        batch: The axes that the program takes as rows. Those of the masks come first.
        batch_axes: Where each state, and then each output, has those that are longer than 1.
        weights: The pieces of each matrix.
    """

    step: TracedStep
    program: Program
    batch: tuple[int, ...]
    batch_axes: list[tuple[int, ...]]
    sequences: list[Feed]
    invariants: list[Feed]
    weights: list[list[Piece]]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes of the program's arrays."""
        return tuple(size for size in self.batch if size != 1)

    @property
    def state_axes(self) -> list[tuple[int, ...]]:
        return self.batch_axes[: len(self.step.states)]

    @property
    def output_axes(self) -> list[tuple[int, ...]]:
        return self.batch_axes[len(self.step.states) :]

    @property
    def traffic(self) -> int:
        """How many floats the program reads from sequences and writes to them, in one step."""
        widths = sum(self.program.sequences) + sum(view.width for view in self.program.outputs)
        return math.prod(self.batch) * widths

    def computes_on_inputs(self) -> bool:
        """Whether JAX does arithmetic on the inputs before the program gets them."""
        equations = needed(feed.value for feed in self.sequences)
        return any(e.varies and e.name not in structure.RULES for e in equations)


class Obstacles(NamedTuple):
    """What no program with some batch can do.

    Attributes:
        errors: One for each equation at fault, in their order.
        states: Those that it cannot hold.
        can_give: Whether it could give a value as an output, or as the new value of a state, were
            there no errors on the way to it.
    """

    errors: list[UnsupportedError]
    states: set[Value]
    can_give: Callable[[Value, Value | None], bool]


def translate(step: TracedStep, batch: Batch, dtype: np.dtype) -> Translation:
    """The program that takes the whole step, and computes in `dtype`.

    Raises:
        UnsupportedError: At the first obstacle.
    """
    translation = _Translator(step, batch, dtype, groups={}).run()
    # Only a program shows which products may not be merged. If any were, translate again.
    groups = groups_by_gradient(translation.program, translation.weights)
    if all(len({groups[p.use] for p in pieces}) == 1 for pieces in translation.weights):
        return translation
    return _Translator(step, batch, dtype, groups).run()


def obstacles(step: TracedStep, batch: Batch, dtype: np.dtype) -> Obstacles:
    """All that `translate` would fail at, and not only the first."""
    return _Translator(step, batch, dtype, groups={}).obstacles()


class _Translator:
    def __init__(
        self, step: TracedStep, batch: Batch, dtype: np.dtype, groups: Mapping[Hashable, Hashable]
    ) -> None:
        self.step, self.batch, self.graph = step, batch, Graph(dtype)
        self.mesh = next(filter(None, map(_mesh_of, (*step.states, *step.xs, *step.consts))), None)
        self.known: dict[Value, Components] = {}
        self.feeds = Feeds(self.graph, batch.sizes, self.known)
        self.products = Products(self.graph, self.feeds.private_sequence, groups, bool(batch.sizes))
        self.state_count = 0
        self.unheld = {state for state in step.states if not self._hold(state)}

    def run(self) -> Translation:
        step = self.step
        if self.unheld:
            raise UnsupportedError("a state that is no array of numbers with the batch's axes")
        for equation in step.equations:
            self._try(equation)
        results = [*map(self._result, step.after, step.states), *map(self._result, step.ys)]
        views, count = [view for views, _ in results for view in views], self.state_count
        matrices = [product.matrix() for product in self.products.all]
        kept = assemble(self.graph, views[:count], views[count:], matrices)
        return Translation(
            step,
            kept.program,
            self.batch.shape,
            batch_axes=[axes for _, axes in results],
            sequences=[self.feeds.all[index] for index in kept.sequences],
            invariants=[self.feeds.all[index] for index in kept.invariants],
            weights=[self.products.all[index].pieces for index in kept.matrices],
        )

    def obstacles(self) -> Obstacles:
        """Go on past each error. What follows from one is not blamed, until it fits a row again."""
        errors, lost = [], set(self.unheld)
        for equation in self.step.equations:
            if lost.isdisjoint(equation.inputs):
                try:
                    self._try(equation)
                    continue
                except UnsupportedError as error:
                    errors.append(error)
            lost.update(value for value in equation.outputs if not self._hold(value))

        def can_give(value: Value, state: Value | None) -> bool:
            try:
                return value not in lost and state not in lost and bool(self._result(value, state))
            except UnsupportedError:
                return False

        return Obstacles(errors, self.unheld, can_give)

    def _hold(self, value: Value) -> bool:
        """Read a value from the program's next states, if those can hold it."""
        axes, (shape, dtype) = self.batch.axes_of(value), (value.aval.shape, value.aval.dtype)
        if axes is None or not value.aval.size or not components.can_hold(self.graph, dtype):
            return False
        first, self.state_count = self.state_count, self.state_count + components.count(dtype)
        width = row_width(shape, axes)
        leaves = (self.graph.leaf("state", i, width) for i in range(first, self.state_count))
        tensors = [dense(leaf, shape, axes) for leaf in leaves]
        is_integer = components.is_integer(dtype)
        self.known[value] = (
            integers.stored(self.graph, tensors, dtype) if is_integer else Components(tensors)
        )
        return True

    def _try(self, equation: Equation) -> None:
        try:
            if results := self._results(equation):
                self.known.update(zip(equation.outputs, results, strict=True))
        except UnsupportedError as error:
            # JAX can compute what depends on no state before the loop.
            if equation.varies is Varies.WITH_STATE:
                error.equation = equation
                raise

    def _results(self, equation: Equation) -> list[Components] | None:
        """None leaves the equation to JAX."""
        name, known = equation.name, [self.known[v] for v in equation.inputs if v in self.known]
        if equation.varies is Varies.WITH_INPUT and not equation.is_linear:
            # JAX may need it too, and two copies of the rule would each get a part of the gradient.
            return None
        # As inside `auto_axes`, where JAX gives arrays the type of another mesh.
        if self.mesh and any(_mesh_of(v) not in (None, self.mesh) for v in equation.outputs):
            raise UnsupportedError("an operation that changes the types of the mesh's axes")
        if not known and equation.varies is Varies.WITH_STATE:
            raise UnsupportedError(equation.why_it_stays or f"the operation {name}")
        if not known:
            return self._product_of_input(equation) if is_with_matrix(equation) else None
        if name == "dot_general":
            return [self._product(equation)]
        if name in (*indexing.READS, *indexing.WRITES):
            return [self._indexed(equation)]
        axes, looks_into = known[0].first.batch_axes, rules.is_elementwise(equation)
        operands = [self.feeds.read(value, axes, looks_into) for value in equation.inputs]
        if name not in CUSTOM_CALLS:
            return rules.apply(self.graph, equation, operands)
        for dtype in (value.aval.dtype for value in (*equation.inputs, *equation.outputs)):
            if components.is_complex(dtype):
                raise UnsupportedError(f"a custom derivative in {dtype}")
        if any(components.is_integer(value.aval.dtype) for value in equation.outputs):
            raise UnsupportedError("a custom derivative that gives integers")
        tensors = [operand.first for operand in operands]
        results = custom.apply(self.graph, self.batch.sizes, equation, tensors)
        return [Components([tensor]) for tensor in results]

    def _product_of_input(self, equation: Equation) -> list[Components] | None:
        """The input is taken to have the batch in the first of its axes that the product keeps."""
        side = operand_index(equation)
        value, (_, _, free) = equation.inputs[side], axes_of(equation, side)
        long_axes = [axis for axis in free if value.aval.shape[axis] != 1]
        axes = self.feeds.fitting(value, tuple(long_axes[: len(self.batch.sizes)]))
        if axes is None:
            return None
        operand = self.feeds.read(value, axes, looks_into=False)
        return [rules.multiply(self.graph, self.products, equation, operand)]

    def _product(self, equation: Equation) -> Components:
        axes = self._batch_axes_of_result(equation)
        if is_with_matrix(equation):
            side = operand_index(equation)
            operand, (_, _, free) = self.known[equation.inputs[side]], axes_of(equation, side)
            is_shared = not axes_of_operands(equation, axes)[1 - side]
            vectors = math.prod(operand.first.places.shape[axis] for axis in free)
            # Many vectors times one are better taken as a matrix times a vector.
            if is_shared and (vectors == 1 or _has_several_outputs(equation, 1 - side)):
                return rules.multiply(self.graph, self.products, equation, operand)
        return rules.contract(self.graph, equation, self.feeds.operands(equation, axes), axes)

    def _indexed(self, equation: Equation) -> Components:
        axes, table = self._batch_axes_of_result(equation), equation.inputs[0]
        is_embedding = (
            table.varies is Varies.NEVER
            and not axes_of_operands(equation, axes)[0]
            and equation.name in indexing.READS
        )
        operands = self.feeds.operands(equation, axes)
        return rules.index(
            self.graph, equation, operands, axes, self.products if is_embedding else None
        )

    def _batch_axes_of_result(self, equation: Equation) -> tuple[int, ...]:
        """The axes of its result that come from the batch's in each operand that is known."""
        (result,), found = equation.outputs, []
        known = {
            i: self.known[v].first.batch_axes
            for i, v in enumerate(equation.inputs)
            if v in self.known
        }
        uses = [batch_axes.of_axis(equation, result, axis) for axis in range(result.aval.ndim)]
        for number in range(len(self.batch.sizes)):
            found += [
                axis
                for axis, each in enumerate(uses)
                if all(each[i] == {axes[number]} for i, axes in known.items() if axes)
            ][:1]
        if len(found) < len(self.batch.sizes) or (not all(known.values()) and self.batch.sizes):
            raise UnsupportedError(f"{equation.name} across the rows of the batch")
        return tuple(found)

    def _result(
        self, value: Value, state: Value | None = None
    ) -> tuple[list[View], tuple[int, ...]]:
        """The components and the batch axes of an output, or of what a `state` becomes."""
        graph, dtype = self.graph, value.aval.dtype
        axes = self.batch.axes_of(state or value)
        if state is None and value in self.known:
            axes = self.known[value].first.batch_axes
        if (
            axes is None
            or not self.batch.fits_masks(value, axes)
            or not components.can_hold(graph, dtype)
        ):
            raise UnsupportedError(f"a result of {dtype} with shape {value.aval.shape}")
        tensors = self.feeds.read(value, axes, looks_into=False).tensors[-components.count(dtype) :]
        shape = row_shape(value.aval.shape, axes)
        return [gather(graph, np.broadcast_to(t.along(axes).places, shape)) for t in tensors], axes


def _mesh_of(value: Value) -> AbstractMesh | None:
    mesh = value.aval.sharding.mesh
    return None if mesh.empty else mesh


def _has_several_outputs(equation: Equation, side: int) -> bool:
    return any(equation.inputs[side].aval.shape[axis] > 1 for axis in axes_of(equation, side)[2])
