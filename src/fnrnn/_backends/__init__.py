"""The table of back ends, fastest first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnrnn._backends import native, reference, xla
from fnrnn._backends.problem import Inputs, Layer, Outputs


class Backend(NamedTuple):
    """One way to run a layer.

    Attributes:
        run: Runs it, differentiably.
        declines: Given a mode and a dtype, says why it cannot run them, or returns None.
        run_anywhere: What `auto` calls, if `run` refuses some platforms or transforms.
    """

    run: Callable[[Layer, Inputs], Outputs]
    declines: Callable[[str, np.dtype], str | None] = lambda mode, dtype: None
    run_anywhere: Callable[[Layer, Inputs], Outputs] | None = None


BACKENDS: dict[str, Backend] = {
    "native": Backend(native.run, native.declines, native.run_anywhere),
    "xla": Backend(xla.run),  # pyright: ignore[reportArgumentType]
    "reference": Backend(reference.run),
}
IMPLEMENTATIONS = ("auto", *BACKENDS)
