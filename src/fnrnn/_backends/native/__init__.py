"""The `native` back end: the C++ kernel for CPUs."""

from functools import partial

import numpy as np

from fnrnn._backends.native import library, operations
from fnrnn._backends.native.library import kernel_info
from fnrnn._backends.native.operations import gelu

__all__ = ["declines", "gelu", "kernel_info", "run", "run_anywhere"]

_MODES = ("rnn_tanh", "rnn_relu", "gru", "lstm", "gelu")

run = partial(operations.run, required=True)
run_anywhere = partial(operations.run, required=False)


def declines(mode: str, dtype: np.dtype) -> str | None:
    """Why the kernel cannot run this, as far as that is known before lowering."""
    if mode not in _MODES:
        return f"the kernel has no {mode} cell"
    if dtype == np.float64:
        return "the kernel computes in float32, but the arrays are float64"
    library.warn_if_missing()
    return kernel_info().problem
