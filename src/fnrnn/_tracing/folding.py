"""The integers that a step computes from literals alone, such as indices, in NumPy."""

from collections.abc import Callable

import numpy as np

from fnrnn._tracing import structure
from fnrnn._tracing.components import is_integer
from fnrnn._tracing.equations import Equation, Value, Varies, needed

_LARGEST = 1 << 16  # A larger array is left to JAX.
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": np.asarray,
}


def folded(value: Value) -> np.ndarray | None:
    """Its array, if it is such an integer or such a boolean."""
    if value.varies is not Varies.NEVER or not _is_foldable(value):
        return None
    arrays: dict[Value, np.ndarray] = {}

    def read(value: Value) -> np.ndarray | None:
        if value.constant is None or not _is_foldable(value):
            return arrays.get(value)
        return np.asarray(value.constant, value.aval.dtype)

    for equation in needed([value]):
        operands = [array for array in map(read, equation.inputs) if array is not None]
        if len(operands) < len(equation.inputs) or not all(map(_is_foldable, equation.outputs)):
            return None
        if not (results := _results(equation, operands)):
            return None
        for output, result in zip(equation.outputs, results, strict=True):
            arrays[output] = np.broadcast_to(result, output.aval.shape).astype(output.aval.dtype)
    return read(value)


def _is_foldable(value: Value) -> bool:
    dtype = value.aval.dtype
    return (dtype == np.bool_ or is_integer(dtype)) and 0 < value.aval.size <= _LARGEST


def _results(equation: Equation, operands: list[np.ndarray]) -> list[np.ndarray]:
    name = equation.name
    if name == "iota":
        return [
            np.indices(equation.outputs[0].aval.shape, sparse=True)[equation.params["dimension"]]
        ]
    if name in _FUNCTIONS:
        with np.errstate(over="ignore"):
            return [_FUNCTIONS[name](*operands)]
    if name not in structure.RULES or name in ("dynamic_slice", "pad"):
        return []
    moved, _ = structure.RULES[name](equation, None, *operands)
    return moved if isinstance(moved, list) else [moved]
