"""Functions with a derivative of their own, from `jax.custom_jvp` or `jax.custom_vjp`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from fnrnn._base.undocumented import Aval, ClosedJaxpr, Tracer, varying_axes
from fnrnn._program.graph import Graph, View
from fnrnn._tracing import linearity, rowwise, shares
from fnrnn._tracing.equations import Equation, UnsupportedError, Value
from fnrnn._tracing.tensors import BatchAxes, Tensor, dense, gather, row_shape


@dataclass(eq=False)
class Custom:
    """The detail of a `custom` node.

    Attributes:
        constants: For each of the equation's inputs, its value if the node does not take it.
        batch_axes: The batch axes of the other inputs, and then of the outputs.
        gradients: Those of the node's inputs, from leaves named "argument" and "cotangent".
    """

    equation: Equation
    batch: tuple[int, ...]
    constants: list[float | None]
    batch_axes: list[BatchAxes]
    gradients: Sequence[View] = ()

    def function(self, *arrays: Array) -> Array:
        """The original function, for JAX to differentiate.

        It was traced for one batch, and `vmap` may since have added more. As it works within rows,
        any way of cutting them into batches gives the same. But an argument that the batch shared
        may now differ between rows, and then each row fills a batch with copies of itself.
        """

        def on_one_batch(*arrays: Array) -> Array:
            given, batch_axes = iter(arrays), iter(self.batch_axes)
            results = self.equation(
                *(
                    from_rows(next(given), value.aval, next(batch_axes))
                    if constant is None
                    else _filled(value.aval, constant)
                    for value, constant in zip(self.equation.inputs, self.constants, strict=True)
                )
            )
            flat = [to_rows(r, next(batch_axes), self.batch, arrays[0].dtype) for r in results]
            return jnp.concatenate(flat, axis=-1)

        def on_one_row(*rows: Array) -> Array:
            copies = (lax.broadcast(row, self.batch) for row in rows)
            return on_one_batch(*copies)[(0,) * len(self.batch)]

        batch_shape = arrays[0].shape[:-1]
        if None in self.batch_axes:
            result = jax.vmap(on_one_row)(*(a.reshape(-1, a.shape[-1]) for a in arrays))
            return result.reshape(*batch_shape, -1)
        if batch_shape == self.batch:
            return on_one_batch(*arrays)
        count = math.prod(batch_shape) // math.prod(self.batch)
        result = jax.vmap(on_one_batch)(*(a.reshape(count, *self.batch, -1) for a in arrays))
        return result.reshape(*batch_shape, -1)


def to_rows(array: Array, batch_axes: BatchAxes, batch: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array as (*batch, features)."""
    array = jnp.asarray(array).astype(dtype)
    if not batch_axes:
        return jnp.broadcast_to(array.ravel(), (*batch, array.size))
    return jnp.moveaxis(array, batch_axes, range(len(batch_axes))).reshape(*batch, -1)


def from_rows(array: Array, aval: Aval, batch_axes: BatchAxes) -> Array:
    """Undo `to_rows`."""
    if batch_axes is None:
        return array[(0,) * (array.ndim - 1)].reshape(aval.shape).astype(aval.dtype)
    features = [size for axis, size in enumerate(aval.shape) if axis not in batch_axes]
    array = array.reshape((*array.shape[:-1], *features))
    return jnp.moveaxis(array, range(len(batch_axes)), batch_axes).astype(aval.dtype)


def apply(
    graph: Graph, batch: tuple[int, ...], equation: Equation, tensors: list[Tensor]
) -> list[Tensor]:
    """The function's results, as parts of one `custom` node."""
    results = rowwise.apply(graph, equation, tensors)
    views = [gather(graph, tensor.places) for tensor in tensors]
    constants = [view.node.detail if view.node.op == "constant" else None for view in views]
    taken = [index for index, constant in enumerate(constants) if constant is None]
    batch_axes = [
        tensor.batch_axes if batch else () for tensor in (*(tensors[i] for i in taken), *results)
    ]
    mesh = equation.outputs[0].aval.sharding.mesh
    if None in batch_axes[len(taken) :] or (
        None in batch_axes and (mesh.explicit_axes or mesh.manual_axes)
    ):
        raise UnsupportedError("a custom derivative of what all rows share")
    # Inside `shard_map` all of a program's arrays vary alike, and the function must accept that.
    varying = {varying_axes(equation.inputs[index].aval) for index in taken}
    if len(varying) > 1:
        raise UnsupportedError("a custom derivative of what all devices share")
    custom = Custom(equation, batch, constants, batch_axes)

    def cut(view: View) -> list[Tensor]:
        starts = np.cumsum([0, *(result.places.size for result in results)]).tolist()
        return [
            dense(
                graph.part(view, start, result.places.size), result.places.shape, result.batch_axes
            )
            for start, result in zip(starts, results, strict=False)
        ]

    value = graph.concat(gather(graph, result.places) for result in results)
    arguments = list(tensors)
    for number, index in enumerate(taken):
        leaf = graph.leaf("argument", number, views[index].width)
        arguments[index] = dense(leaf, tensors[index].places.shape, tensors[index].batch_axes)
    cotangents = cut(graph.leaf("cotangent", 0, value.width))
    pullback = _trace_pullback(equation, taken)
    pulled = rowwise.call(graph, pullback, [*arguments, *cotangents], shares.apply)
    under_gradient, gradients = pulled[: len(results)], pulled[len(results) :]
    # JAX takes the rule's value only where an argument is perturbed, which a program cannot know.
    for plain, other in zip(rowwise.apply(graph, equation, arguments), under_gradient, strict=True):
        if gather(graph, plain.places) != gather(graph, other.along(plain.batch_axes).places):
            raise UnsupportedError(
                "a custom derivative whose rule computes the value in another way"
            )
    custom.gradients = [
        _like(graph, gradient, axes, equation.inputs[index])
        for index, gradient, axes in zip(taken, gradients, batch_axes, strict=False)
    ]
    return cut(graph.node("custom", value.width, value, *(views[i] for i in taken), detail=custom))


def _filled(aval: Aval, constant: float) -> Array:
    array, axes = jnp.full(aval.shape, constant, aval.dtype), varying_axes(aval)
    return lax.pcast(array, tuple(axes), to="varying") if axes else array


def _like(graph: Graph, gradient: Tensor, batch_axes: BatchAxes, value: Value) -> View:
    """One row's gradient of `value`, whose batch axes are `batch_axes`."""
    places = gradient.along(batch_axes).places
    view = gather(graph, np.broadcast_to(places, row_shape(value.aval.shape, batch_axes)))
    if isinstance(gradient, shares.Share) != (batch_axes is None) and not view.equals(0):
        raise UnsupportedError("a custom derivative across the rows of the batch")
    return view


def _trace_pullback(equation: Equation, taken: list[int]) -> ClosedJaxpr:
    """`linearity.trace_pullback`, if a program can take the rule."""
    try:
        jaxpr = linearity.trace_pullback(equation.original, taken)
    # The rule is the user's code, and a program that never differentiates need not have one.
    except Exception as error:
        raise UnsupportedError(f"a custom derivative that raises {error!r}") from error
    if jaxpr.effects or any(isinstance(c, Tracer) for c in jaxpr.consts):
        raise UnsupportedError("a custom derivative with effects, or that closes over a tracer")
    return jaxpr
