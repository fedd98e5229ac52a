"""Modules that users' pickles name, and that have since moved."""

import sys
from importlib import import_module

# Pickles also name `_ops` and `linen` for objects that have moved out, but those import them still.
_MOVED = {
    "_activation": "_ops.gelu",
    "_cell_ops": "_ops.cells",
    "_linen_recurrent": "_linen.recurrent",
    "_params": "_ops.params",
}


def register() -> None:
    """Let each old name import the new module."""
    for old, new in _MOVED.items():
        sys.modules[f"fnrnn.{old}"] = import_module(f"fnrnn.{new}")
