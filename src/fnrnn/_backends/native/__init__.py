"""The `native` back end: the C++ kernel for CPUs.

A layer's program goes in, and one FFI call for each pass comes out. `selection` picks the kernel's
instructions for the program's graph, `staging` groups them between the matrix products, and `code`
writes them as integers. `passes` does that for the forward and the backward pass, and `ffi` makes
the calls. The interpreter of those instructions is in `csrc`.
"""

import math

import numpy as np

from fnrnn._backends.native import ffi, setup
from fnrnn._backends.native.setup import kernel_info
from fnrnn._engine.kernel import Kernel
from fnrnn._engine.primitive import Target
from fnrnn._engine.problem import Inputs, Layer
from fnrnn._program.program import Program

__all__ = ["KERNEL", "kernel_info"]

# With one row, the kernel gains only on weights that outgrow one core's L2 cache.
_CACHED_WEIGHTS = 256 << 10
# To check a program and set it up takes about as long as XLA takes for so many multiply-adds.
_CALL_COST = 16 << 10


def _declines(dtype: np.dtype, _: Program | None) -> str | None:
    if dtype == np.float64:
        return "the kernel computes in float32, but the arrays are float64"
    setup.warn_if_missing()
    return kernel_info().problem


def _is_slower(layer: Layer, inputs: Inputs, learns: bool) -> bool:
    """Whether a single step is too little work for a call.

    XLA multiplies one row as fast as the kernel does, and in a user's loop it adds that row's outer
    product straight into the weights' gradient. For more rows, or half types, it copies a weight.
    """
    weights = [linear.weight for linears in inputs.weights for linear in linears]
    if inputs.leading_shape[layer.time_axis] > 1 or any(w.dtype != np.float32 for w in weights):
        return False
    rows, size = math.prod(inputs.leading_shape), layer.members * sum(w.size for w in weights)
    if rows > 1:
        return rows * size < _CALL_COST
    return size < _CACHED_WEIGHTS or (learns and layer.members == 1)


KERNEL = Kernel(
    Target("native", "cpu", "CPUs"),
    _declines,
    ffi.forward,
    ffi.backward,
    ffi.gelu,
    is_slower=_is_slower,
)
