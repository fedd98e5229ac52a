"""Finding and loading the compiled library: the CPU's kernel, and the launcher of the GPU's.

It is loaded with ctypes, so one build serves every Python.
"""

import ctypes
import itertools
import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

_FILE = "libfnrnn_kernel.so"
# Each target of an FFI call, with its platform and its handler for each of XLA's stages.
_TARGETS = {
    "fnrnn_layer": ("cpu", {"execute": "fnrnn_layer"}),
    "fnrnn_gelu": ("cpu", {"execute": "fnrnn_gelu"}),
    "fnrnn_cuda": ("CUDA", {"prepare": "fnrnn_cuda_prepare", "execute": "fnrnn_cuda"}),
}
_REMEDY = (
    "install a C++17 compiler (GCC or Clang), then install fnrnn again with pip's "
    "--force-reinstall --no-deps --no-cache-dir"
)


class Library(NamedTuple):
    """A loaded kernel.

    Attributes:
        best_set: The instruction set that suits this processor best.
        instruction_sets: Those that it runs and that multiply in float32, best first.
        bfloat16_sets: Those that multiply bfloat16 as it is. In float32, each is one of the above.
    """

    exports: ctypes.CDLL
    path: Path
    best_set: str
    instruction_sets: tuple[str, ...]
    bfloat16_sets: tuple[str, ...]
    opcodes: tuple[str, ...]


@cache
def load() -> Library | str:
    """The kernel, with its handlers registered, or why there is none."""
    if chosen := os.environ.get("FNRNN_KERNEL"):
        path = Path(chosen).absolute()
    else:
        # An editable install keeps the sources and the library in different folders.
        folders = sys.modules[__name__.rpartition(".")[0]].__path__
        path = next((p for folder in folders if (p := Path(folder, _FILE)).exists()), None)
        if path is None:
            return f"fnrnn was installed without its kernels. To get them, {_REMEDY}"
    try:
        exports = ctypes.CDLL(str(path))
        handlers = {
            target: {stage: jax.ffi.pycapsule(exports[name]) for stage, name in names.items()}
            for target, (_, names) in _TARGETS.items()
        }
        lists = (exports.fnrnn_instruction_set, exports.fnrnn_operation)
    except (OSError, AttributeError) as error:
        return f"fnrnn's library of kernels does not load ({error}). To rebuild it, {_REMEDY}"
    for target, (platform, _) in _TARGETS.items():
        jax.ffi.register_ffi_target(target, handlers[target], platform=platform)
    words = np.ctypeslib.ndpointer(np.int64, flags="CONTIGUOUS")
    exports.fnrnn_scratch_floats.argtypes = [ctypes.c_char_p, words, ctypes.c_int64]
    exports.fnrnn_scratch_floats.restype = ctypes.c_int64
    sets, opcodes = map(_listed, lists)
    return Library(exports, path, sets[0], *by_products(sets), opcodes)


def by_products(sets: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The instruction sets that multiply in float32, and the others."""
    others = tuple(name for name in sets if name.endswith("_bf16"))
    return tuple(name for name in sets if name not in others), others


def _listed(query: "ctypes._NamedFuncPointer") -> tuple[str, ...]:
    query.argtypes, query.restype = [ctypes.c_size_t], ctypes.c_char_p
    return tuple(name.decode() for name in itertools.takewhile(bool, map(query, itertools.count())))
