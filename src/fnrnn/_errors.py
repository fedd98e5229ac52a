"""The exceptions that fnrnn defines."""


class ShapeError(ValueError, RuntimeError):
    """An argument has the wrong shape or rank, or the parameters do not fit together.

    JAX raises `ValueError` for such mistakes and PyTorch `RuntimeError`. This is both, so a
    handler written for either framework catches it.
    """


class CheckpointError(ValueError):
    """A file or a set of tensors cannot be read, or does not fit the model."""
