"""Warnings that point at the user's line."""

import inspect
import warnings


def warn(message: str) -> None:
    """Warn at the user's line, however many frames Flax has put in between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("fnrnn", "flax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
