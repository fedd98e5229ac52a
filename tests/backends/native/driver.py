"""Sending the kernel's calls to a build of driver.cc."""

import contextlib
import subprocess
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnrnn._backends import library
from fnrnn._backends.native import ffi

ROOT = Path(__file__).parents[3]
TYPES = [
    np.float32,
    jnp.bfloat16,
    np.float16,
    np.int32,
    np.bool_,
]  # As `Type` in problem.h numbers them.
HANG_SECONDS = 600


def build(name, flags, *options):
    """The command that runs a new build."""
    folder = ROOT / "build" / name
    options = [
        "-DFNRNN_DRIVER=ON",
        "-DCMAKE_BUILD_TYPE=None",
        f"-DCMAKE_CXX_FLAGS={flags}",
        *options,
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return [folder / "kernel"]


def build_sanitized():
    """Under AddressSanitizer, with one variant of 16 lanes."""
    flags = "-Og -fsanitize=address -fno-sanitize-address-use-after-scope"
    return build(
        "sanitized", flags, f"-DFNRNN_LANES16={'avx512' not in library.load().instruction_sets}"
    )


class Driver:
    """Set the attributes between calls. `helpers` lists how many each call asked its pool for.

    It has -1 for a call that the kernel refused. Those results are NaN.
    """

    def __init__(self, process):
        self._process = process
        self._turn = threading.Lock()  # XLA runs independent calls side by side.
        names = process.stdout.readline().decode().split()
        self.instruction_sets, self.bfloat16_sets = library.by_products(names)
        self.instruction_set, self.habit, self.pool = self.instruction_sets[0], "threads", 4096
        self.helpers = []

    def invoke(self, handler, arguments, types, **a):
        fields = [int(a["tanh"]), a["threads"]] if handler == "fnrnn_gelu" else a["program"]
        header = [handler, len(fields), *fields]
        types = {name: t for name, t in types.items() if name != "scratch"}

        # As lists, since JAX would sort a dictionary, and a program counts its buffers in order.
        def exchange(*arrays):
            given = dict(zip(arguments, arrays, strict=True))
            members = arrays[-1].shape[: arrays[-1].ndim - [*arguments.values()][-1].ndim]
            mapped = {name: t.update(shape=(*members, *t.shape)) for name, t in types.items()}
            with self._turn:
                return list(self._exchange(header, given, mapped).values())

        results = jax.pure_callback(
            exchange, list(types.values()), *arguments.values(), vmap_method="expand_dims"
        )
        return dict(zip(types, results, strict=True))

    def _exchange(self, header, arguments, types):
        words = [self.instruction_set, self.habit, self.pool, *header]
        for buffers in arguments, types:
            words.append(len(buffers))
            words += [
                w for name, b in buffers.items() for w in (name, TYPES.index(b.dtype), b.size)
            ]
        send, receive = self._process.stdin, self._process.stdout
        with watched(self._process):
            send.write(" ".join(map(str, words)).encode() + b"\n")
            send.writelines(np.asarray(argument).tobytes() for argument in arguments.values())
            send.flush()
            self.helpers.append(int(receive.readline()))
        return {
            name: np.frombuffer(receive.read(t.size * t.dtype.itemsize), t.dtype).reshape(t.shape)
            for name, t in types.items()
        }


@contextlib.contextmanager
def watched(process):
    """Kill the process if what is done within this hangs."""
    watchdog = threading.Timer(HANG_SECONDS, process.kill)
    watchdog.start()
    try:
        yield
    finally:
        watchdog.cancel()


@contextlib.contextmanager
def serving(command):
    """Within this, a call of the kernel that is compiled goes to the driver."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver = Driver(process)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ffi, "invoke", driver.invoke)
            yield driver
        with watched(process):
            process.communicate()
    assert process.returncode == 0
