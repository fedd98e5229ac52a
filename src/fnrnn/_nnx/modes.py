"""PyTorch's `train` and `eval`, over Flax's."""

from typing import Any, Self

from flax import nnx

from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._base.signatures import ClassSignature


class Modes(nnx.Module):
    """A module whose `train` takes a mode, and whose `train` and `eval` return it."""

    __signature__ = ClassSignature()

    def train(self, mode: bool = True, **attributes: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Turn dropout on, or with False off, and return the module. Keywords are as in Flax."""
        (super().train if checks.flag("mode", mode) else super().eval)(**attributes)
        return self

    def eval(self, **attributes: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The same as `train(False)`. A layer's or a cell's `training` tells the mode."""
        return self.train(False, **attributes)


class Viewable(Modes):
    """A module whose dropout and implementation `nnx.view` can set."""

    def set_view(
        self, deterministic: bool | None = None, implementation: str | None = None
    ) -> None:
        """Used by `nnx.view`.

        Args:
          deterministic: If True, dropout is off.
          implementation: "auto", "native", "cuda", "xla" or "reference".
        """
        if deterministic is not None:
            self.deterministic = checks.flag("deterministic", deterministic)
        if implementation is not None:
            self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
