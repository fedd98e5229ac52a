"""JAX's primitives that work within a row, as nodes of a graph."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh

from fnrnn._base.types import PyTree, PyTreeDef
from fnrnn._base.undocumented import ClosedJaxpr
from fnrnn._program.elementwise import PRIMITIVES, ROUNDINGS
from fnrnn._program.graph import Graph, View
from fnrnn._tracing import halves, reductions, structure
from fnrnn._tracing.equations import Equation, UnsupportedError, Value, flatten, needed
from fnrnn._tracing.primitives import CALLS, CHECKPOINTS, CUSTOM_CALLS, KERNELS
from fnrnn._tracing.tensors import Tensor, dense, gather, mapped

_RENAMED = {"add_any": "add", "and": "min", "or": "max", "xor": "ne"}
_SWAPPED = {"gt": "lt", "ge": "le"}

# Primitives in terms of others, with the same derivatives.
_EXPANDED: dict[str, Callable[..., Array]] = {
    "not": lambda x: x == 0,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "ceil": lambda x: -lax.floor(-x),
    "is_finite": lambda x: lax.abs(x) < math.inf,
    "exp2": lambda x: lax.exp(math.log(2) * x),
    "tan": lambda x: lax.sin(x) / lax.cos(x),
    "atan": lambda x: lax.atan2(x, jnp.ones_like(x)),
    "sinh": lambda x: _half_expm1(x) - _half_expm1(-x),
    "cosh": lambda x: _cosh(x),
    "log2": lambda x: lax.log(x) / math.log(2),
    "clamp": lambda low, x, high: jnp.where(
        ((x > low) & (x < high)) | (x != x),
        x,
        jnp.where(
            high < x,
            high,
            jnp.where(
                (low > x) & (low < high), low, lax.stop_gradient(lax.min(lax.max(low, x), high))
            ),
        ),
    ),
}
ELEMENTWISE = frozenset(
    {*PRIMITIVES, *_RENAMED, *_SWAPPED, *_EXPANDED}
    | {"select_n", "convert_element_type", "integer_pow", "round"}
)


def apply(graph: Graph, equation: Equation, tensors: list[Tensor]) -> list[Tensor]:
    """The results of one equation. A function with a custom derivative gives only its value."""
    name = equation.name
    if name in CUSTOM_CALLS:
        return call(graph, equation.params["call_jaxpr"], tensors)
    if not (name in structure.RULES or name in reductions.NAMES or is_elementwise(equation)):
        raise UnsupportedError(
            f"the operation {equation.params['op'] if name in KERNELS else name}"
        )
    _check_dtypes(graph, equation)
    if name in structure.RULES:
        return structure.move(equation, tensors)
    if name in reductions.NAMES:
        return [halves.rounded(graph, equation, reductions.apply(graph, equation, *tensors))]
    if name == "convert_element_type" and _changes_nothing(equation):
        return tensors
    (result,) = mapped(graph, lambda *views: [_elementwise(graph, equation, *views)], tensors)
    return [halves.rounded(graph, equation, result)]


def is_elementwise(equation: Equation) -> bool:
    return equation.name in ELEMENTWISE or _fnrnn_operation(equation) is not None


def call(
    graph: Graph,
    jaxpr: ClosedJaxpr,
    tensors: Sequence[Tensor],
    apply: Callable[..., list[Tensor]] = apply,
) -> list[Tensor]:
    """The results of a jaxpr with no product in it."""
    arguments = [Value(variable.aval) for variable in jaxpr.jaxpr.invars]
    results = flatten(jaxpr, arguments, CALLS | CHECKPOINTS | CUSTOM_CALLS)
    known = dict(zip(arguments, tensors, strict=True))

    def read(values: Sequence[Value]) -> list[Tensor]:
        return [known.get(value) or constant(graph, value) for value in values]

    for equation in needed(results):
        outputs = apply(graph, equation, read(equation.inputs))
        known.update(zip(equation.outputs, outputs, strict=True))
    return read(results)


def constant(graph: Graph, value: Value) -> Tensor:
    """A literal."""
    if value.aval.shape:
        raise UnsupportedError("a custom derivative that holds an array")
    check_real(value)
    with np.errstate(over="ignore"):
        return dense(graph.constant(graph.dtype.type(value.constant), 1), (), None)


def check_real(value: Value) -> None:
    """Refuse what floats cannot stand in for, such as a key."""
    dtype = value.aval.dtype
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise UnsupportedError(f"an operand of {dtype}")


def inline(
    graph: Graph, function: Callable[..., PyTree], *views: PyTree, **settings: Hashable
) -> PyTree:
    """An elementwise function of pytrees of views, which all have one width."""
    leaves, tree = jax.tree.flatten(views, lambda leaf: isinstance(leaf, View))
    jaxpr, results = _trace(function, tree, graph.dtype, **settings)
    shape = (leaves[0].width,)
    tensors = call(graph, jaxpr, [dense(view, shape, ()) for view in leaves])
    return results.unflatten([gather(graph, np.broadcast_to(t.places, shape)) for t in tensors])


def each(
    graph: Graph, function: Callable[..., PyTree], *tensors: Tensor, **settings: Hashable
) -> list[Tensor]:
    """The results of a function of numbers, for each element of tensors."""

    def on_views(*views: View) -> list[View]:
        results = inline(graph, function, *views, **settings)
        return [results] if isinstance(results, View) else results

    return mapped(graph, on_views, tensors)


@functools.lru_cache(maxsize=256)
def _trace(
    function: Callable[..., PyTree], tree: PyTreeDef, dtype: np.dtype, **settings: Hashable
) -> tuple[ClosedJaxpr, PyTreeDef]:
    scalars = tree.unflatten([jax.ShapeDtypeStruct((), dtype)] * tree.num_leaves)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.disable_jit(False):
        jaxpr, shapes = jax.make_jaxpr(functools.partial(function, **settings), return_shape=True)(
            *scalars
        )
    return jaxpr, jax.tree.structure(shapes)


def _fnrnn_operation(equation: Equation) -> str | None:
    """What one of fnrnn's own primitives computes, if it is elementwise."""
    return getattr(equation.params.get("op"), "elementwise", None)


def _check_dtypes(graph: Graph, equation: Equation) -> None:
    """Integers pass only where floats stand in for them exactly."""
    name, inputs = equation.name, equation.inputs
    if name in structure.RULES:
        return
    results = () if name in ("argmax", "argmin") else equation.outputs
    others = [v for v in (*inputs, *results) if not halves.is_real(graph, v.aval.dtype)]
    if name == "convert_element_type":
        # A wider float is read as the graph's, which is right only if the step casts it to that.
        old, new = inputs[0].aval.dtype, equation.outputs[0].aval.dtype
        is_integer = jnp.issubdtype(old, jnp.integer) and equation.outputs[0] not in others
        is_exact = old == np.bool_ or new == graph.dtype or is_integer
        others = [] if is_exact and not jnp.iscomplexobj(inputs[0].aval) else others
    if name == "select_n" and inputs[0] not in others:
        others = [v for v in others if not jnp.issubdtype(v.aval.dtype, jnp.integer)]
    if name == "pow":
        others = [v for v in others if v is not inputs[1]]
    if others:
        raise UnsupportedError(f"{name} in {others[-1].aval.dtype}")


def _changes_nothing(cast: Equation) -> bool:
    old, new = cast.inputs[0].aval.dtype, cast.params["new_dtype"]
    return old in (new, np.bool_) or not (new == np.bool_ or new in ROUNDINGS)


def _elementwise(graph: Graph, equation: Equation, *views: View) -> View:
    name, params = equation.name, equation.params
    if name in _EXPANDED:
        return inline(graph, _EXPANDED[name], *views)
    if name in _SWAPPED:
        return graph.apply(_SWAPPED[name], *views[::-1])
    if name == "select_n":
        return graph.apply("select", views[0], views[2], views[1])
    if name == "integer_pow":
        return _power(graph, views[0], params["y"])
    if name == "round":
        if params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
            raise UnsupportedError("rounding away from zero")
        return graph.apply("rint", *views)
    if name == "convert_element_type":
        zeros = graph.constant(0, views[0].width)
        return graph.apply("ne", *views, zeros) if params["new_dtype"] == np.bool_ else views[0]
    if name == "pow" and views[1].node.op == "constant":
        exponent = views[1].node.detail
        if exponent.is_integer() and abs(exponent) <= 8:
            return _power(graph, views[0], int(exponent))
    if name == "pow" and jnp.issubdtype(equation.inputs[1].aval.dtype, jnp.integer):
        return inline(graph, _to_an_integer_power, *views)
    if name == "log" and views[0].node.op == "logistic":
        (argument,) = views[0].node.args
        return inline(graph, _log_logistic, graph.part(argument, views[0].start, views[0].width))
    return graph.apply(_fnrnn_operation(equation) or _RENAMED.get(name, name), *views)


def _half_expm1(x: Array) -> Array:
    """By way of a square, since `expm1(x)` overflows before its half does."""
    root = lax.expm1(0.5 * x)
    return root * (0.5 * root + 1)


def _cosh(x: Array) -> Array:
    """From the sinh of half of `x`. The slopes of two exponentials would cancel near 0."""
    half = _half_expm1(0.5 * x) - _half_expm1(-0.5 * x)
    return 1 + 2 * half * half


def _log_logistic(x: Array) -> Array:
    """Without the logistic itself, which is 0 below -87, where its logarithm has a slope of 1."""
    is_negative = x < 0
    return jnp.where(is_negative, x, 0) - lax.log1p(lax.exp(jnp.where(is_negative, x, -x)))


def _to_an_integer_power(x: Array, exponent: Array) -> Array:
    """As in JAX, an exponent of 0 gives a slope of 0, and not 0 times `x**-1`."""
    return lax.pow(jnp.where(exponent == 0, 1, x), lax.stop_gradient(exponent))


def _power(graph: Graph, x: View, exponent: int) -> View:
    one = graph.constant(1, x.width)
    if exponent <= 0:
        # In this order, its slope overflows only where the true slope does.
        return _power(graph, graph.apply("div", one, x), -exponent) if exponent else one
    half = _power(graph, x, exponent // 2)
    return graph.apply("mul", graph.apply("mul", half, half), x if exponent % 2 else one)
