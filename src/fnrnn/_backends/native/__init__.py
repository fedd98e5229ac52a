"""The `native` back end: the C++ kernel for CPUs."""

import numpy as np

from fnrnn._backends.xla import run

run_anywhere = run


def declines(mode: str, dtype: np.dtype) -> str | None:
    return "the kernel is not built"
