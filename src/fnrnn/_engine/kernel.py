"""What a back end gives the engine, if it has a kernel for a platform."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from fnrnn._cells.cell import Arrays
from fnrnn._engine.primitive import Target
from fnrnn._engine.problem import Inputs, Layer, Outputs, Saved
from fnrnn._program.program import Program, Views


class Kernel(NamedTuple):
    """A kernel for one platform.

    Attributes:
        target: Where it runs.
        declines: Why it cannot run a dtype and a program, or None. With none, it is about `gelu`.
        forward: Gives the outputs, and if asked the residuals, as the `xla` back end's does.
        backward: Gives the inputs' gradients, as that back end's does. It first takes a flag for
            each gradient that is wanted.
        gelu: Gives GELU or its gradient, if the kernel can.
        is_automatic: Whether `auto` picks it.
        is_slower: Whether `auto` should leave a pass to `xla`, given what each of its steps
            computes, and whether it computes the weights' gradients.
    """

    target: Target
    declines: Callable[[np.dtype, Program | None], str | None]
    forward: Callable[[Layer, Inputs, bool], tuple[Outputs, Saved]]
    backward: Callable[[Layer, Inputs, Inputs, Arrays, Saved, Outputs], Inputs]
    gelu: Callable[..., Array] | None = None
    is_automatic: bool = True
    is_slower: Callable[[Layer, Inputs, Views, bool], bool] = lambda *_: False
