"""The `native` back end: the C++ kernel for CPUs.

A layer's program goes in, and one FFI call for each pass comes out. `selection` picks the kernel's
instructions for the program's graph, `staging` groups them between the matrix products, and `code`
writes them as integers. `passes` does that for the forward and the backward pass, and `ffi` makes
the calls. The interpreter of those instructions is in `csrc`.
"""

import numpy as np

from fnrnn._backends.native import cost, ffi, setup
from fnrnn._backends.native.setup import kernel_info
from fnrnn._engine.kernel import Kernel
from fnrnn._engine.primitive import Target
from fnrnn._program.program import Program

__all__ = ["KERNEL", "kernel_info"]


def _declines(dtype: np.dtype, _: Program | None) -> str | None:
    if dtype == np.float64:
        return "the kernel computes in float32, but the arrays are float64"
    setup.warn_if_missing()
    return kernel_info().problem


KERNEL = Kernel(
    Target("native", "cpu", "CPUs"),
    _declines,
    ffi.forward,
    ffi.backward,
    ffi.gelu,
    is_slower=cost.is_slower,
)
