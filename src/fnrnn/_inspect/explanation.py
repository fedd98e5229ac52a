"""`explain`: one call, followed from Python to the machine."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax import Array

from fnrnn import _ops, _packing
from fnrnn._backends import BACKENDS, native, operations, unsupported_jax
from fnrnn._backends.cuda import compiler
from fnrnn._backends.loop import reference
from fnrnn._backends.xla.passes import run_backward
from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import is_literal
from fnrnn._inspect import scans
from fnrnn._inspect.call import StackCall
from fnrnn._inspect.cell_calls import RecurrentCall
from fnrnn._inspect.programs import (
    Subject,
    flops,
    home_device,
    place,
    platform_of,
    programs,
    size_in_bytes,
    training_flops,
)
from fnrnn._inspect.report import Page, Report, quantity
from fnrnn._inspect.study import Study
from fnrnn._inspect.visits import Given, gathers_arguments
from fnrnn._ops.layers import Flags, Lengths
from fnrnn._ops.route import Route
from fnrnn._tracing.cells import BuiltIn

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_SCAN_OPTIONS = {"length", "reverse", "unroll", "checkpoint_every", "implementation"}
_SCAN_OPTIONS |= {"lengths", "mask", "resets", "reset_state"}

# Tables of the caller's files and stack frames, which are longer than many whole programs.
_STACK_FRAMES = re.compile(
    r"^(?:FileNames|FunctionNames|FileLocations|StackFrames)\n(?:\d+ .*\n)*\n*| stack_frame_id=\d+",
    re.MULTILINE,
)
_KERNEL_CALL = re.compile(r'custom_call(?: @|_target=")(fnrnn\w+)')


@dataclass(frozen=True)
class Program:
    """Inference or training at each stage of compilation. What needs a device is None without one.

    Attributes:
        jaxpr: What JAX traced.
        stablehlo: What it hands to the compiler.
        hlo: What the compiler made of it.
        flops: Multiplications and additions in the matrix products of the real steps.
        workspace_bytes: The compiled program's temporary buffers, the kernel's scratch included.
        saved_bytes: What the forward pass keeps for the backward, besides the call's arguments.
    """

    jaxpr: str = field(repr=False)
    stablehlo: str = field(repr=False)
    hlo: str | None = field(repr=False)
    flops: int
    workspace_bytes: int | None
    saved_bytes: int


class Explanation(Report):
    """How one call runs. `fnrnn.explain` makes it.

    Attributes:
        platform: What the call was lowered for.
        implementation: The one that runs: `"native"`, `"cuda"`, `"xla"` or `"reference"`. If
            the two cells of a `Recurrent` differ in this, both, as in `"native and xla"`.
        declined: For each of the others, why it does not.
        parameter_bytes: The size of the parameters as the layer stores them. A step's are the
            floats that it closes over.
        inference: The `Program` of the forward pass.
        training: That of the forward pass and the gradients of the input, `hx` and the parameters.
    """

    def __init__(self, subject: Subject, platform: str | None) -> None:
        self._subject = subject
        self.platform = platform or platform_of(home_device(subject))
        self.parameter_bytes = subject.parameter_bytes
        choices = [route.choice(self.platform) for route in subject.routes]
        self._running = [choice.implementation for choice in choices]
        self.implementation = " and ".join(dict.fromkeys(self._running))
        # The choice that came furthest down the table knows why those above it could not run.
        choices.sort(key=lambda choice: list(BACKENDS).index(choice.implementation))
        self.declined = choices[-1].declined
        self.inference, self.training = _stages(subject, self.platform)
        self._kernel = _describe_kernel(self._running, self.hlo or self.stablehlo)

    @property
    def jaxpr(self) -> str:
        """The jaxpr of inference."""
        return self.inference.jaxpr

    @property
    def stablehlo(self) -> str:
        """The StableHLO of inference."""
        return self.inference.stablehlo

    @property
    def hlo(self) -> str | None:
        """The optimised HLO of inference, or None if `platform` has no device here."""
        return self.inference.hlo

    def _page(self) -> Page:
        subject, both = self._subject, {"inference": self.inference, "training": self.training}

        def each(describe: Callable[[Program], str]) -> str:
            return ", ".join(f"{describe(program)} for {name}" for name, program in both.items())

        workspace = f"unknown without a {self.platform} device"
        if self.hlo is not None:
            workspace = each(lambda program: quantity(program.workspace_bytes or 0, "B"))
        saved = f"{quantity(self.training.saved_bytes, 'B')} for the backward pass"
        if subject.checkpoint_every is not None:
            saved += f", with checkpoint_every={subject.checkpoint_every}"
        gradients = dict.fromkeys(
            _describe_gradient(route, name)
            for route, name in zip(subject.routes, self._running, strict=True)
        )
        rows = [
            *subject.rows,
            ("implementation", self.implementation),
            *((f"not {name}", reason) for name, reason in self.declined.items()),
            *(("gradient", text) for text in gradients),
            ("kernel", self._kernel),
            ("parameters", quantity(self.parameter_bytes, "B")),
            ("workspace", workspace),
            ("saved", saved),
            ("products", each(lambda program: quantity(program.flops, "FLOP"))),
        ]
        listings = {
            f"{stage} of {name}": text
            for name, p in both.items()
            for stage, text in (("jaxpr", p.jaxpr), ("StableHLO", p.stablehlo), ("HLO", p.hlo))
            if text is not None
        }
        return Page(f"{subject.title} on {self.platform}", rows, listings=listings)


@gathers_arguments
def explain(
    layer: Any,
    input: PyTree,
    hx: PyTree = None,
    *args: Any,
    at: str | None = None,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: PyTree = None,
    deterministic: bool | None = None,
    rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    platform: str | None = None,
    **options: Any,
) -> Explanation:
    """Follow `layer(input, hx, ...)` from Python to the machine, without running it.

    `layer` is a recurrent layer or a `Recurrent`. It may be a whole model, with `at` as in `trace`,
    which is run once to find that layer's arguments. It may also be a step for `fnrnn.scan`, as in
    `explain(f, xs, init)`, and `options` are then the other keywords of `scan`.

    `input` may be a `jax.ShapeDtypeStruct`. `platform` is `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`,
    and defaults to where the call would run. With no such device, the account ends at StableHLO.
    The layer is left as it was.

    >>> gru = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    >>> explanation = fnrnn.explain(gru, jnp.ones((7, 4, 3)), platform="tpu")
    >>> explanation.implementation, explanation.parameter_bytes, explanation.inference.flops
    ('xla', 600, 6720)
    """
    if platform is not None:
        checks.choice("platform", platform, PLATFORMS)
    given = layer._replace(args=_with_stand_ins(layer.args), kwargs=_with_stand_ins(layer.kwargs))
    is_module = isinstance(given.model, nnx.Module | linen.Module) or hasattr(
        given.model, "state_dict"
    )
    is_step = callable(given.model) and not is_module
    return Explanation(_of_step(given, at) if is_step else _of_module(Study(given, at)), platform)


def _of_step(given: Given, at: str | None) -> Subject:
    options = {
        name: value for name, value in (given.kwargs | {"at": at}).items() if value is not None
    }
    xs, init, *more = (*given.args, options.pop("hx", None))
    if unknown := sorted(options.keys() - _SCAN_OPTIONS) or (
        ["more arguments"] if more[1:] else []
    ):
        raise TypeError(f"explain cannot take {unknown[0]} with a {type(given.model).__name__}.")
    return scans.of_step(given.model, xs, init, **options)


def _of_module(study: Study) -> Subject:
    call, count = study.call, len(study.visits)
    if isinstance(call, StackCall | RecurrentCall):
        subject = _of_stack(call) if isinstance(call, StackCall) else scans.of_layer(call)
        if count > 1:
            subject.rows.append(("calls", f"{count}, of which this is the last"))
    else:
        subject = scans.of_cell([visit.calls[0] for visit in study.visits])
    if (members := len(study.visits[-1].calls)) > 1:
        subject.rows.append(("vmap", f"{members} members, of which this is one"))
    return subject._replace(title=study.title(subject.title))


def _with_stand_ins(arguments: PyTree) -> PyTree:
    def is_whole(value: object) -> bool:
        return _packing.is_packed(value) or isinstance(value, nnx.Pytree)

    return jax.tree.map(_stand_in, arguments, is_leaf=is_whole)


def _stand_in(leaf: PyTree) -> PyTree:
    """An array that takes no memory, in place of a shape."""
    is_shape = isinstance(leaf, jax.ShapeDtypeStruct)
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape) if is_shape else leaf


def _of_stack(call: StackCall) -> Subject:
    config = call.config
    if call.front is None:
        name, body = config.layout.mode, _ops.apply
    else:
        name, body = f"{config.layout.mode}_cell", _ops.apply_cell
    rows = [
        ("input", call.describe_input()),
        ("module", f"{call.kind}.__call__ at {place(call.method)}"),
        ("function", f"fnrnn.{name}, whose body is {body.__name__} at {place(body)}"),
        ("cell", place(config.layout.cell.step)),
    ]
    return Subject(
        title=str(call),
        rows=rows,
        routes=[call.route],
        operands=call.operands,
        functions=programs(call, config.implementation),
        flops=flops(call, training=False),
        checkpoint_every=config.checkpoint_every,
        parameter_bytes=call.parameter_bytes,
    )


def _stages(subject: Subject, platform: str) -> tuple[Program, Program]:
    """Take inference and training as far towards `platform` as this machine can."""
    functions, forward = subject.functions, subject.flops
    operands, has_device = _place_on(subject, platform)

    def program(function: Callable[..., PyTree], *arguments: PyTree, training: bool) -> Program:
        traced = jax.jit(function).trace(*arguments)
        lowered = traced.lower(lowering_platforms=(platform,))
        compiled = lowered.compile() if has_device else None
        memory = compiled and compiled.memory_analysis()
        return Program(
            str(traced.jaxpr),
            lowered.as_text(),
            compiled and _STACK_FRAMES.sub("", compiled.as_text() or ""),
            training_flops(forward, subject.checkpoint_every) if training else forward,
            memory and memory.temp_size_in_bytes,
            _saved_bytes(functions.linearise, operands) if training else 0,
        )

    d_results = jax.eval_shape(functions.inference, operands)
    return (
        program(functions.inference, operands, training=False),
        program(functions.training, operands, d_results, training=True),
    )


def _place_on(subject: Subject, platform: str) -> tuple[PyTree, bool]:
    """The operands to lower with, and whether `platform` has a device to compile for."""
    if platform == platform_of(home_device(subject)):
        return subject.operands, True
    try:
        sharding = jax.sharding.SingleDeviceSharding(jax.local_devices(backend=platform)[0])
    except RuntimeError:
        return subject.operands, False

    def describe(array: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, jax.typeof(array).dtype, sharding=sharding)

    return jax.tree.map(describe, subject.operands), True


def _saved_bytes(linearise: Callable[[PyTree], PyTree], operands: PyTree) -> int:
    jaxpr = jax.make_jaxpr(lambda operands: linearise(operands)[1])(operands).jaxpr
    saved = {var for var in jaxpr.outvars if not is_literal(var)} - set(jaxpr.invars)
    return sum(size_in_bytes(var.aval) for var in saved)


def _describe_gradient(route: Route, implementation: str) -> str:
    if route.refusal:
        return "autodiff of the loop"
    if implementation == "reference":
        return f"no rule of fnrnn's: autodiff of {place(reference.run)}"
    if isinstance(route.step, BuiltIn) and (route.asked == "xla" or unsupported_jax()):
        return f"custom_vjp, with its backward rule at {place(run_backward)}"
    return f"a JVP rule, which transposes to {place(operations.backward)}"


def _describe_kernel(running: list[str], listing: str) -> str:
    implementation = next((name for name in running if BACKENDS[name].kernel), None)
    if implementation is None:
        return "none of fnrnn's: XLA compiles lax.scan"
    targets = ", ".join(sorted(set(_KERNEL_CALL.findall(listing))))
    if not targets:
        return "never called: XLA's own operations are faster for so little work"
    if implementation == "cuda":
        return f"{targets}: CUDA C++, {compiler.architecture()}, a block for each row and direction"
    info = native.kernel_info()
    threads = f"up to {info.threads} threads" if info.threads > 1 else "1 thread"
    return f"{targets}: C++, {info.instruction_set}, {threads}"
