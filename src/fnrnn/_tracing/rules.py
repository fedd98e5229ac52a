"""Which rule translates an equation, by its primitive and by the kinds of its numbers."""

import numpy as np

from fnrnn._program.graph import Graph
from fnrnn._tracing import (
    complexes,
    components,
    contractions,
    halves,
    indexing,
    integers,
    reductions,
    rowwise,
    structure,
)
from fnrnn._tracing.components import Components, is_complex, is_integer
from fnrnn._tracing.equations import Equation, UnsupportedError
from fnrnn._tracing.products import Products, operand_index
from fnrnn._tracing.tensors import Tensor, dense, nodes_of, numbers_at, row_shape


def is_elementwise(equation: Equation) -> bool:
    return rowwise.is_elementwise(equation) or equation.name in ("complex", "real", "imag", "conj")


def apply(graph: Graph, equation: Equation, operands: list[Components]) -> list[Components]:
    """The results of an equation whose operands all have the batch in the same place."""
    name = equation.name
    if name in structure.RULES and name != "dynamic_slice":
        bounds = components.union([operand.bounds for operand in operands])
        columns = zip(*(operand.tensors for operand in operands), strict=True)
        moved = [structure.move(equation, list(tensors)) for tensors in columns]
        return [Components(tensors, bounds) for tensors in zip(*moved, strict=True)]
    dtypes = [value.aval.dtype for value in (*equation.inputs, *equation.outputs)]
    is_known = is_elementwise(equation) or name in reductions.NAMES
    if is_known and name != "pow" and any(map(is_integer, dtypes)):
        _check_dtypes(graph, equation)
        return [integers.apply(graph, equation, operands)]
    if is_known and any(map(is_complex, dtypes)):
        _check_dtypes(graph, equation)
        return [complexes.apply(graph, equation, operands)]
    results = rowwise.apply(graph, equation, [operand.first for operand in operands])
    return [Components([tensor]) for tensor in results]


def multiply(
    graph: Graph, products: Products, equation: Equation, operand: Components
) -> Components:
    """The product of an operand with a matrix that no step changes, and that all rows share."""
    _check_factors(graph, equation)
    parts = components.indices(equation.inputs[1 - operand_index(equation)].aval.dtype)

    def product(i: int, j: int) -> Tensor | None:
        tensor = operand.tensors[i]
        return (
            None if i and _is_zero(graph, tensor) else products.add(equation, tensor, (i, parts[j]))
        )

    found = complexes.bilinear(graph, product, (len(operand.tensors), len(parts)))
    return Components([halves.rounded(graph, equation, tensor) for tensor in found])


def contract(
    graph: Graph, equation: Equation, factors: list[Components], batch_axes: tuple[int, ...]
) -> Components:
    """The product of two arrays of a row."""
    _check_factors(graph, equation)
    left, right = (factor.tensors for factor in factors)

    def product(i: int, j: int) -> Tensor:
        return contractions.contract(graph, equation, (left[i], right[j]), batch_axes)

    found = complexes.bilinear(graph, product, (len(left), len(right)))
    return Components([halves.rounded(graph, equation, tensor) for tensor in found])


def index(
    graph: Graph,
    equation: Equation,
    operands: list[Components],
    batch_axes: tuple[int, ...],
    products: Products | None,
) -> Components:
    """The result of reading or writing by index. With `products`, it looks up a shared table."""
    _check_dtypes(graph, equation)
    if not all(value.aval.size for value in (*equation.inputs, *equation.outputs)):
        raise UnsupportedError("an array with no elements")
    operand, dtype = operands[0], equation.outputs[0].aval.dtype
    shape = row_shape(equation.outputs[0].aval.shape, batch_axes)
    if equation.name in indexing.WRITES:
        return _write(graph, equation, operands, batch_axes)
    access = indexing.Access(graph, equation, operands, operand.first.places.shape, shape)
    if products and numbers_at(graph, access.index.places) is None:
        entries = (
            products.look_up(equation, component, access.indices(), access.entry)
            for component in components.indices(dtype)
        )
        windows = list(map(access.windows, entries))
    else:
        windows = [access.read(tensor.places) for tensor in operand.tensors]
    fill = indexing.fill_of(equation) if access.is_inside else None
    filler = None if fill is None else _literal(graph, np.asarray(fill).astype(dtype))
    results = [
        Tensor(access.as_result(tensor, filler and filler.tensors[number]), batch_axes)
        for number, tensor in enumerate(windows)
    ]
    return Components(results, components.union([operand.bounds, (filler or operand).bounds]))


def _write(
    graph: Graph, equation: Equation, operands: list[Components], batch_axes: tuple[int, ...]
) -> Components:
    aval, operand = equation.outputs[0].aval, operands[0]
    update = operands[1 if equation.name == "dynamic_update_slice" else 2]
    if equation.name in indexing.ADDING and aval.dtype == np.bool_:
        raise UnsupportedError(f"{equation.name} in bool")
    shape = row_shape(aval.shape, batch_axes)
    access = indexing.Access(graph, equation, operands, shape, update.first.places.shape)
    pairs = zip(operand.tensors, update.tensors, strict=True)
    results = [Tensor(access.write(old.places, new.places), batch_axes) for old, new in pairs]
    if equation.name not in indexing.ADDING:
        return Components(results, components.union([operand.bounds, update.bounds]))
    if is_integer(aval.dtype):
        return integers.summed(graph, equation, results[1:], terms=1 + access.count)
    return Components([halves.rounded(graph, equation, tensor) for tensor in results])


def _literal(graph: Graph, number: np.ndarray) -> Components:
    if is_integer(number.dtype):
        return integers.known(graph, number)
    parts = (np.real(number), np.imag(number)) if is_complex(number.dtype) else (number,)
    return Components([dense(graph.constant(float(part), 1), (), None) for part in parts])


def _is_zero(graph: Graph, tensor: Tensor) -> bool:
    return all(graph.nodes[n].whole.equals(0) for n in np.unique(nodes_of(tensor.places)))


def _check_dtypes(graph: Graph, equation: Equation) -> None:
    for value in (*equation.inputs, *equation.outputs):
        if not components.can_hold(graph, value.aval.dtype):
            raise UnsupportedError(f"{equation.name} in {value.aval.dtype}")


def _check_factors(graph: Graph, equation: Equation) -> None:
    for dtype in (value.aval.dtype for value in (*equation.inputs, *equation.outputs)):
        if is_integer(dtype) or dtype == np.bool_ or not components.can_hold(graph, dtype):
            raise UnsupportedError(f"a product in {dtype}")
    result = equation.outputs[0].aval.dtype
    if is_complex(result) != any(is_complex(value.aval.dtype) for value in equation.inputs):
        raise UnsupportedError(f"a product that is cast to {result}")
