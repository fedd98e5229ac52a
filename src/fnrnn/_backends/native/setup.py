"""How the CPU's kernel is set up in this process, and what it tells of itself."""

import math
import os
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fnrnn._backends.library import Library, load
from fnrnn._backends.native import threads


class KernelInfo(NamedTuple):
    """The state of the kernel. Without one, `problem` says why and `instruction_set` is None."""

    instruction_set: str | None
    threads: int
    path: Path | None
    problem: str | None


def kernel_info() -> KernelInfo:
    """What a call that is compiled now would use."""
    library = load()
    if isinstance(library, str):
        return KernelInfo(None, threads.count(), None, library)
    names = (*library.instruction_sets, *library.bfloat16_sets)
    name = os.environ.get("FNRNN_INSTRUCTION_SET") or library.best_set
    if name not in names:
        raise ValueError(
            f"FNRNN_INSTRUCTION_SET must be one of {', '.join(names)} "
            f"on this processor, but is {name!r}."
        )
    return KernelInfo(name, threads.count(), library.path, None)


def opcodes() -> tuple[str, ...]:
    """The names of the kernel's instructions."""
    library = load()
    assert isinstance(library, Library)
    return library.opcodes


def scratch_floats(instruction_set: str, program: np.ndarray) -> int:
    """The size of the scratch buffer that a pass needs, for each member."""
    library = load()
    assert isinstance(library, Library)
    size = library.exports.fnrnn_scratch_floats(instruction_set.encode(), program, len(program))
    if size < 0:
        raise ValueError(
            f"The problem is too large for any memory: {math.prod(program[:4].tolist()):,} steps."
        )
    return size


@cache
def warn_if_missing() -> None:
    """Tell a user who computes on a CPU, once, that the fast path is missing."""
    library = load()
    if isinstance(library, str) and jax.default_backend() == "cpu":
        warnings.warn(f"{library}. Until then the slower XLA path runs.", stacklevel=2)
