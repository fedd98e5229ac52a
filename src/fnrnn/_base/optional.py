"""Importing the packages that only some features need."""

from importlib import import_module
from types import ModuleType

_EXTRAS = {"torch": "torch", "onnx": "onnx", "h5py": "keras", "matplotlib": "plot"}


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say what to install so that `purpose` works."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ImportError(
            f"{purpose} needs {package}, which is not installed: run `pip install {package}`, "
            f"or install fnrnn with its [{_EXTRAS[package]}] extra."
        ) from error
