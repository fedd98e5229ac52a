"""`time_implementations`: a race between the implementations, on the user's own call."""

import numbers
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from fnrnn._backends import BACKENDS
from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._inspect import visits
from fnrnn._inspect.call import StackCall
from fnrnn._inspect.models import FlaxModule
from fnrnn._inspect.programs import flops, home_device, platform_of, programs
from fnrnn._inspect.report import Page, Report, quantity
from fnrnn._ops.layers import Flags, Lengths, SequenceInput

_MIN_ROUNDS = 3
# An implementation keeps the machine for this many seconds a turn, so that its caches are warm.
_TURN = 0.02


class Timings(Report):
    """How long one call takes. `fnrnn.time_implementations` makes it.

    Attributes:
        inference: For each implementation that ran, the median seconds of the forward pass.
        training: The same for the forward and backward passes together.
        declined: For each one that cannot run this call, the reason.
    """

    def __init__(self, call: StackCall, seconds: float) -> None:
        self._call, self._device = call, home_device(call)
        self.declined = call.route.refusals(platform_of(self._device))
        operands = jax.tree.map(jnp.asarray, call.operands)
        inference, training = {}, {}
        for name in (name for name in BACKENDS if name not in self.declined):
            functions = programs(call, name)
            inference[name] = partial(jax.jit(functions.inference), operands)
            d_results = jax.tree.map(jnp.ones_like, inference[name]())
            training[name] = partial(jax.jit(functions.training), operands, d_results)
        self.inference = _race(inference, seconds / 2)
        self.training = _race(training, seconds / 2)

    def fastest(self, training: bool = False) -> str:
        """The implementation with the shortest time, for inference or for training."""
        times = self.training if checks.flag("training", training) else self.inference
        return min(times, key=times.__getitem__)

    def _page(self) -> Page:
        rows = [
            [name, *self._cells(name, False), *self._cells(name, True)] for name in self.training
        ]
        notes = [f"Fastest: {self.fastest()} for inference, {self.fastest(True)} for training."]
        notes += [f"{name} cannot run: {reason}." for name, reason in self.declined.items()]
        return Page(
            f"{self._call} on {self._device.device_kind}: {self._call.describe_input()}",
            rows,
            ["", "inference", "× fastest", "FLOP/s", "training", "× fastest", "FLOP/s"],
            " ".join(notes),
        )

    def _cells(self, name: str, training: bool) -> list[str]:
        times = self.training if training else self.inference
        return [
            quantity(times[name] * 1e6, "s", ("µ", "m", "")),
            f"{times[name] / min(times.values()):.2f}",
            quantity(flops(self._call, training) / times[name], "").rstrip(),
        ]


def time_implementations(
    layer: FlaxModule,
    input: SequenceInput,
    hx: PyTree = None,
    *,
    lengths: Lengths = None,
    resets: Flags = None,
    deterministic: bool | None = None,
    rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    seconds: float = 2.0,
) -> Timings:
    """Time `layer(input, hx, ...)` with each implementation that can run it, under `jit`.

    Training is the forward pass plus the gradients of the input, `hx` and every parameter. The
    implementations take turns for about `seconds` in all, after compiling, and at least three turns
    each. The layer is left as it was.

    >>> gru = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    >>> timings = fnrnn.time_implementations(gru, jnp.ones((7, 4, 3)), seconds=0.1)
    >>> gru.implementation = timings.fastest(training=True)
    """
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds < float("inf")):
        raise ValueError(f"seconds must be a finite number from 0 up, but got {seconds!r}.")
    masks = {"lengths": lengths, "resets": resets, "deterministic": deterministic, "rngs": rngs}
    given = visits.Given("time_implementations", layer, (input, hx), masks)
    call = visits.run(given).visits[0].calls[0] if given.is_layer else None
    if not isinstance(call, StackCall):
        raise TypeError(
            "layer must be an NNX or bound Linen RNN, GRU or LSTM of fnrnn's, but got "
            f"{type(layer).__module__}.{type(layer).__name__}."
        )
    return Timings(call, seconds)


def _race(runners: dict[str, Callable[[], PyTree]], seconds: float) -> dict[str, float]:
    """Each runner's median time. They take turns, so that a change in load falls on them all."""
    for run in runners.values():
        jax.block_until_ready(run())
    times: dict[str, list[float]] = {name: [] for name in runners}
    turn = min(_TURN, seconds / (_MIN_ROUNDS * len(runners)))
    deadline, rounds = perf_counter() + seconds, 0
    while rounds < _MIN_ROUNDS or perf_counter() < deadline:
        for name, run in runners.items():
            times[name] += _take_turn(run, turn)
        rounds += 1
    return {name: median(samples) for name, samples in times.items()}


def _take_turn(run: Callable[[], PyTree], seconds: float) -> list[float]:
    samples: list[float] = []
    deadline = perf_counter() + seconds
    while not samples or perf_counter() < deadline:
        start = perf_counter()
        jax.block_until_ready(run())
        samples.append(perf_counter() - start)
    return samples
