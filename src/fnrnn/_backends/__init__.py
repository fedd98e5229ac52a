"""The ways to run a layer: the table of back ends, and what each can run.

A name such as `"native"` goes in, with a dtype and a program. A `Backend` comes out, whose `run`
takes the engine's `Layer` and `Inputs` and can be differentiated. `operations` joins a kernel's two
passes into such a function. `native` is the CPU's kernel and `cuda` the GPU's, which `library`
loads. `xla` is plain JAX with a hand-written backward pass, and `loop` leaves the derivative to
JAX.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
from jax import Array

from fnrnn._backends import cuda, native, operations, xla
from fnrnn._backends.loop import reference
from fnrnn._base import undocumented
from fnrnn._cells import gelu
from fnrnn._engine.kernel import Kernel
from fnrnn._engine.problem import RunLayer


class Backend(NamedTuple):
    """One way to run a layer, and `gelu(x, tanh)`. Both are differentiable."""

    run: RunLayer
    gelu: Callable[[Array, bool], Array]
    kernel: Kernel | None = None
    reads_halves: bool = False


def on_kernels(*kernels: Kernel, required: bool) -> Backend:
    """Runs the kernel for the platform. Unless one is `required`, `xla` serves where none can."""
    return Backend(
        partial(operations.run, kernels, required),
        partial(operations.gelu, kernels, required),
        kernels[0] if required else None,
        reads_halves=True,
    )


BACKENDS: dict[str, Backend] = {
    "native": on_kernels(native.KERNEL, required=True),
    "cuda": on_kernels(cuda.KERNEL, required=True),
    "xla": Backend(xla.run, xla.gelu),  # pyright: ignore[reportArgumentType]
    "reference": Backend(reference.run, gelu.value),
}
IMPLEMENTATIONS = ("auto", *BACKENDS)


@cache
def unsupported_jax() -> str | None:
    """Why no kernel can run on this JAX, if none can. The user is told once."""
    if not (name := undocumented.missing()):
        return None
    reason = f"fnrnn's kernels need {name.replace(':', '.')}, which JAX {jax.__version__} lacks"
    warnings.warn(f"{reason}. Until fnrnn is upgraded, the slower XLA path runs.", stacklevel=2)
    return reason
