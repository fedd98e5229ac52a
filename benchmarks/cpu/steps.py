"""The suite for agents and streams, which take one step or a few frames at a time."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

import fnrnn
from benchmarks.cpu import contenders, layers
from benchmarks.cpu.results import FLAX, OURS, Record, at_least, at_most, speedups, task_name
from benchmarks.cpu.timing import Contender, compiled, race
from benchmarks.cpu.workload import GATED, GATES, Workload, normal

LOOPS = [(64, b, h, h) for b, h in [(1, 128), (16, 64), (32, 256), (256, 128)]]
FRAMES = [(1, 1, 40, 64), (1, 1, 256, 256), (4, 1, 80, 512), (3, 48, 96, 161), (16, 5, 100, 1024)]


def steps(rounds: int) -> Iterator[Record]:
    for part in loops, frames, single_steps, eager_calls, streams, half_weights:
        yield from part(rounds)


def loops(rounds: int) -> Iterator[Record]:
    """A cell in the user's `lax.scan`, whose input depends on its last output."""
    for training, least_mean in (False, 1.3), (True, 1.15):
        records = []
        for work in (Workload(mode, *shape) for shape in LOOPS for mode in GATED):
            ours, flax = _steps_of(work)
            everyone = [_in_a_loop(OURS, work, training, 1, *ours)]
            everyone += [_in_a_loop(FLAX, work, training, n, *flax) for n in contenders.UNROLLS]
            plain = _in_a_loop("", work, training, 1, *_steps_of(work, "reference")[0])
            contenders.check(everyone[0], plain.run())
            records.append(layers.result(work, training, race(everyone, rounds), "in a loop, "))
            yield records[-1]
        name = f"a cell in your own loop, {task_name(training)}"
        yield from layers.targets(name, records, least_mean, 0.9)


def frames(rounds: int) -> Iterator[Record]:
    records = []
    for work in (Workload(mode, *shape) for shape in FRAMES for mode in GATED):
        everyone = [contenders.ours(work, False), *contenders.in_onnx_runtime(work)]
        contenders.check(everyone[0], [everyone[-1].run()[0][:, 0]])
        records.append(layers.result(work, False, race(everyone, rounds)))
        yield records[-1]
    yield from layers.targets("a few frames, over ONNX Runtime", records, 1.1, 0.75)


def single_steps(rounds: int) -> Iterator[Record]:
    def compare(mode: str, implementation: str) -> Record:
        work = Workload(mode, 1, 1, 256, 256)
        state = _state(work, normal(1, work.hidden_size, seed=1))
        pair = zip((OURS, FLAX), _steps_of(work, implementation), strict=True)
        everyone = [compiled(n, "", step, p, state, work.x[0]) for n, (step, p) in pair]
        return layers.result(
            work, False, race(everyone, rounds), f"one step on `{implementation}`, "
        )

    yield from (records := [compare(mode, "auto") for mode in GATES])
    yield at_most(
        1.1, "one step on `auto`: worst time over a Flax cell's", 1 / min(speedups(records))
    )
    yield from (records := [compare(mode, "xla") for mode in GATED])
    yield from layers.targets("one step on `xla`", records, 0.85, 0.8)


def eager_calls(rounds: int) -> Iterator[Record]:
    """One frame through each kind of call. Under `jit` a function's weights are arguments."""
    ratios = {}
    for work in (Workload(mode, *FRAMES[0]) for mode in GATED):
        sizes, name = work.shape[2:], work.mode.upper()
        x, params = jax.device_put((work.x, work.params))
        state = _state(work, jnp.zeros((1, 1, work.hidden_size)))
        frame, part = jax.tree.map(lambda array: array[0], (x, state))
        calls = {
            work.mode: (getattr(fnrnn, work.mode), x, state, params),
            f"{work.mode}_cell": (getattr(fnrnn, f"{work.mode}_cell"), frame, part, params),
            name: (getattr(fnrnn, name)(*sizes, rngs=nnx.Rngs(0)).__call__, x, state),
            f"{name}Cell": (
                getattr(fnrnn, f"{name}Cell")(*sizes, rngs=nnx.Rngs(0)).__call__,
                frame,
                part,
            ),
        }
        for label, (function, *args) in calls.items():
            both = [_waited("eager", function, *args), _waited("jit", jax.jit(function), *args)]
            times = race(both, rounds)
            ratios[label] = times["eager"]["ms"] / times["jit"]["ms"]
    name = "an eager call on one frame: worst time over a jitted one's"
    yield at_most(2, name, max(ratios.values())) | {"by_call": ratios}


def streams(rounds: int) -> Iterator[Record]:
    """The ways to call a module on one frame from Python."""
    gru = fnrnn.GRU(*FRAMES[0][2:], rngs=nnx.Rngs(0))
    x, h = jnp.asarray(normal(*FRAMES[0][:3])), gru.initial_state(1)

    def call(gru: Any, x: Any, h: Any) -> Any:
        return gru(x, h)

    ways = [
        _waited("`jax.jit` over a closure", jax.jit(partial(call, gru)), x, h),
        _waited("`jax.jit`, with the module as an argument", jax.jit(call), gru, x, h),
        _waited("Eager", gru, x, h),
        _waited("`nnx.jit`", nnx.jit(call), gru, x, h),
    ]
    for way, entry in race(ways, rounds).items():
        yield {"way": way, "ms": entry["ms"]}


def half_weights(rounds: int) -> Iterator[Record]:
    """With one row, each step reads all the recurrent weights from beyond the L2 cache."""
    ratios = {}
    for mode, length in itertools.product(GATED, (1, 40, 400)):
        work = Workload(mode, length, 1, 512, 1024)
        arrays, forward = (work.x, list(work.params.values())), contenders.our_forward(work)
        everyone = [
            compiled(dtype, "", forward, *jax.tree.map(partial(jnp.asarray, dtype=dtype), arrays))
            for dtype in ("float32", "bfloat16", "float16")
        ]
        (_, single), *halves = race(everyone, rounds).items()
        ratios |= {f"{mode}, {length}, {name}": single["ms"] / own["ms"] for name, own in halves}
    name = "half weights, one row, H = 1,024: worst speed-up over float32"
    yield at_least(1.4, name, min(ratios.values())) | {"by_case": ratios}


def _state(work: Workload, part: Any) -> Any:
    return (part, part) if work.mode == "lstm" else part


def _steps_of(work: Workload, implementation: str = "auto") -> list[tuple[Callable, Any]]:
    """Our `step(params, state, x) -> (state, y)` and Flax's, each with its parameters."""
    cell = contenders.flax_cell(work.mode, work.input_size, work.hidden_size)
    graph, weights, rest = nnx.split(cell, nnx.Param, ...)

    def ours(params: Any, state: Any, x: Any) -> Any:
        state = getattr(fnrnn, f"{work.mode}_cell")(x, state, params, implementation=implementation)
        return state, jax.tree.leaves(state)[0]

    return [(ours, work.params), (lambda p, state, x: nnx.merge(graph, p, rest)(state, x), weights)]


def _in_a_loop(
    library: str, work: Workload, training: bool, unroll: int, step: Callable, params: Any
) -> Contender:
    def forward(xs: Any, params: Any) -> Any:
        def body(carry: Any, x: Any) -> Any:
            state, y = step(params, carry[0], x + carry[1] / 2)
            return (state, y), y

        zeros = jnp.zeros((work.batch, work.hidden_size))
        return lax.scan(body, (_state(work, zeros), zeros), xs, unroll=unroll)[1]

    return contenders.in_jax(library, f"unroll {unroll}", forward, params, work, training)


def _waited(library: str, function: Callable, *args: Any) -> Contender:
    return Contender(library, "", lambda: jax.tree.leaves(function(*args))[0].block_until_ready())
