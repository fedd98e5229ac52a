"""Complex numbers, as pairs of real ones. Their derivatives follow from those of the pairs."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from fnrnn._program.graph import Graph
from fnrnn._tracing import integers, reductions
from fnrnn._tracing.components import Components, is_complex
from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.rowwise import each
from fnrnn._tracing.tensors import Tensor, mapped

Pair = tuple[Array, Array]


def apply(graph: Graph, equation: Equation, operands: list[Components]) -> Components:
    """The result of an equation that reads or gives complex numbers."""
    name, tensors = equation.name, [tensor for operand in operands for tensor in operand.tensors]
    if name in ("real", "imag"):
        return Components([tensors[name == "imag"]])
    if name == "select_n":
        return integers.select(graph, operands[0], operands[1:])
    if name in ("reduce_sum", "cumsum"):
        return Components([reductions.apply(graph, equation, tensor) for tensor in tensors])
    if name == "convert_element_type":
        return _cast(graph, equation, operands[0])
    if name == "integer_pow":
        return Components(each(graph, _power, *tensors, exponent=equation.params["y"]))
    if name not in _FUNCTIONS:
        raise UnsupportedError(f"{name} of complex numbers")
    return Components(each(graph, _FUNCTIONS[name], *tensors))


def bilinear(
    graph: Graph, multiply: Callable[[int, int], Tensor | None], counts: tuple[int, int]
) -> list[Tensor]:
    """A product of two factors with so many components each, from those of each pair.

    `multiply` gives None for a product with zeros.
    """
    if counts == (1, 1):
        return [product] if (product := multiply(0, 0)) else []
    terms = {(i, j): multiply(i, j) for i in range(counts[0]) for j in range(counts[1])}
    like = next(term for term in terms.values() if term)
    (zeros,) = mapped(graph, lambda view: [graph.constant(0, view.width)], [like])
    parts = (terms.get(pair) or zeros for pair in ((0, 0), (1, 1), (0, 1), (1, 0)))
    return each(graph, _combined, *parts)


def _combined(real: Array, negative: Array, first: Array, second: Array) -> Pair:
    return real - negative, first + second


def _cast(graph: Graph, equation: Equation, operand: Components) -> Components:
    old, new = equation.inputs[0].aval.dtype, equation.outputs[0].aval.dtype
    if not is_complex(old):
        return Components(mapped(graph, lambda v: [v, graph.constant(0, v.width)], operand.tensors))
    if new not in (old, graph.dtype):
        raise UnsupportedError(f"a cast from {old} to {new}")
    return operand if new == old else Components(operand.tensors[:1])


def _product(a: Array, b: Array, c: Array, d: Array) -> Pair:
    return a * c - b * d, a * d + b * c


def _scale(a: Array, b: Array) -> Array:
    """A number to divide both parts by, so that their squares neither overflow nor vanish."""
    size = lax.stop_gradient(jnp.maximum(abs(a), abs(b)))
    return jnp.where((size > 0) & (size < jnp.inf), size, 1)


def _quotient(a: Array, b: Array, c: Array, d: Array) -> Pair:
    is_infinite = jnp.isinf(c) | jnp.isinf(d)  # Only its direction then counts.
    scale = jnp.where(is_infinite, jnp.inf, _scale(c, d))
    c, d = (jnp.where(jnp.isinf(part), jnp.sign(part), part / scale) for part in (c, d))
    real, imaginary = _product(a, b, c, -d)
    return real / (c * c + d * d) / scale, imaginary / (c * c + d * d) / scale


def _magnitude(a: Array, b: Array) -> Array:
    """As in JAX, its slope at 0 is 0."""
    scale, is_zero = _scale(a, b), (a == 0) & (b == 0)
    square = jnp.where(is_zero, 1, (a / scale) ** 2 + (b / scale) ** 2)
    return jnp.where(is_zero, 0, scale * jnp.sqrt(square))


def _exponential(a: Array, b: Array) -> Pair:
    size = jnp.exp(a)
    return size * jnp.cos(b), jnp.where(jnp.isinf(size) & (b == 0), b, size * jnp.sin(b))


def _power(a: Array, b: Array, exponent: int) -> Pair:
    one = jnp.ones_like(a), jnp.zeros_like(a)
    if exponent < 0:
        return _power(*_quotient(*one, a, b), -exponent)
    if exponent < 2:
        return (a, b) if exponent else one
    half = _power(a, b, exponent // 2)
    square = _product(*half, *half)
    return _product(*square, a, b) if exponent % 2 else square


_FUNCTIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    "complex": lambda a, b: (a, b),
    "conj": lambda a, b: (a, -b),
    "neg": lambda a, b: (-a, -b),
    "stop_gradient": lambda a, b: lax.stop_gradient((a, b)),
    **dict.fromkeys(("add", "add_any"), lambda a, b, c, d: (a + c, b + d)),
    "sub": lambda a, b, c, d: (a - c, b - d),
    "mul": _product,
    "div": _quotient,
    "square": lambda a, b: _product(a, b, a, b),
    "abs": _magnitude,
    "exp": _exponential,
    "log": lambda a, b: (jnp.log(_magnitude(a, b)), jnp.arctan2(b, a)),
    "eq": lambda a, b, c, d: (a == c) & (b == d),
    "ne": lambda a, b, c, d: (a != c) | (b != d),
}
