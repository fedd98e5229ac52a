"""The two programs that `explain` lists and `time_implementations` times."""

import functools
import inspect
import linecache
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
from jax import Array

from fnrnn._base.types import Device, PyTree
from fnrnn._base.undocumented import Aval
from fnrnn._inspect.call import StackCall
from fnrnn._inspect.recording import Results
from fnrnn._ops import stack
from fnrnn._ops.route import Route
from fnrnn._ops.stack import StackArrays


class Programs(NamedTuple):
    """One call as plain functions of its operands.

    Attributes:
        inference: The forward pass.
        linearise: The forward pass, and a pull-back whose leaves are what it saved.
    """

    inference: Callable[[PyTree], PyTree]
    linearise: Callable[[PyTree], tuple[PyTree, PyTree]]

    def training(self, operands: PyTree, d_results: PyTree) -> PyTree:
        """The results, and the gradients of the input, the initial state and the parameters."""
        results, pull_back = self.linearise(operands)
        return results, pull_back(d_results)


class Subject(NamedTuple):
    """What `explain` needs of a call, whatever is called.

    Attributes:
        rows: The first rows of the summary.
        routes: That of a built-in layer, or one for each scan.
        flops: Those of the forward pass.
    """

    title: str
    rows: list[tuple[str, str]]
    routes: list[Route]
    operands: PyTree
    functions: Programs
    flops: int
    checkpoint_every: int | None
    parameter_bytes: int


def programs(call: StackCall, implementation: str) -> Programs:
    config = replace(call.config, implementation=implementation)

    def inference(operands: StackArrays) -> Results:
        return stack.run(config, operands)

    def linearise(operands: StackArrays) -> tuple[Results, PyTree]:
        def run(x: PyTree, hx: PyTree, params: PyTree) -> Results:
            return inference(operands._replace(x=x, hx=hx, params=params))

        return jax.vjp(run, operands.x, operands.hx, operands.params)

    return Programs(inference, linearise)


def home_device(call: StackCall | Subject) -> Device:
    """The device that the call runs on, or the first of several."""
    for array in jax.tree.leaves(call.operands):
        if isinstance(array, jax.Array) and array.committed:
            return min(array.devices(), key=lambda device: device.id)
    (default,) = jax.device_put(0).devices()
    return default


def platform_of(device: Device) -> str:
    """The name under which JAX lowers for a device. A GPU's own `platform` is only "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def flops(call: StackCall, training: bool) -> int:
    """Multiplications and additions in the matrix products of the real steps.

    XLA's own count takes a loop's body once and a custom call as nothing, so it is no use here.
    """
    matrices = [shape for shape in call.config.layout.shapes().values() if len(shape) == 2]
    forward = 2 * sum(map(math.prod, matrices)) * int(call.valid.sum())
    return training_flops(forward, call.config.checkpoint_every) if training else forward


def training_flops(forward: int, checkpoint_every: int | None) -> int:
    """Each product has two more behind it, one for the gradient of each operand."""
    return forward * (3 if checkpoint_every is None else 4)


def size_in_bytes(array: Array | Aval) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def place(function: Callable[..., object]) -> str:
    """A function's file and line. Our own files are named from the package down."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", getattr(type(function).__call__, "__code__", None))
    if code is None:
        return "an unknown place"
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):  # Its decorators.
        line += 1
    path, root = Path(code.co_filename), Path(__file__).parents[2]
    if path.parent.name.startswith("ipykernel_"):
        return f"line {line} of a notebook's cell"
    is_ours = path.is_relative_to(root / "fnrnn")
    return f"{(path.relative_to(root) if is_ours else path).as_posix()}:{line}"
