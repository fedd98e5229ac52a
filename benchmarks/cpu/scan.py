"""The suite that races `fnrnn.scan` against `lax.scan`, on cells that users write."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

import fnrnn
from benchmarks.cpu import cells, contenders
from benchmarks.cpu.results import (
    LAX,
    OURS,
    Record,
    at_least,
    at_most,
    comparison,
    mean,
    speedups,
    task_name,
)
from benchmarks.cpu.timing import Contender, race
from benchmarks.cpu.workload import Workload, normal

SHAPES = [(100, 1, 64, 128), (100, 32, 32, 64), (64, 32, 128, 256), (1000, 8, 16, 32)]
BUILT_IN = f"{OURS}.gru"


def scan(rounds: int) -> Iterator[Record]:
    """Each target's mean is over four shapes and its cells."""
    groups = {}
    for name, group in (
        ("six", cells.COMMON),
        ("other", cells.PUBLISHED),
        ("unusual", cells.UNUSUAL),
    ):
        groups[name] = []
        for record in compare(group, SHAPES, rounds):
            groups[name].append(record | {"group": name})
            yield groups[name][-1]
    for task, six, other in ("training", 2.7, 2.2), ("inference", 1.7, 1.5):
        yield at_least(
            six, f"`scan`, six cells, {task}: mean speed-up", mean(speedups(groups["six"], task))
        )
        name = f"`scan`, other published cells, {task}: mean speed-up"
        yield at_least(other, name, mean(speedups(groups["other"], task)))
        times = [r["times"] for r in groups["six"] if r["task"] == task and BUILT_IN in r["times"]]
        name = f"`scan`, Flax's GRU cell, {task}: mean time over `gru`'s"
        yield at_most(1.3, name, mean(t[OURS]["ms"] / t[BUILT_IN]["ms"] for t in times))
    yield at_least(0.95, "`scan`, unusual steps: worst speed-up", min(speedups(groups["unusual"])))
    trained = [r["times"] for r in groups["six"] if r["task"] == "training"]
    for bound, name, key in (
        (1, "memory", "temporary_bytes"),
        (2, "time to compile", "compile_seconds"),
    ):
        ratio = mean(times[OURS][key] / times[LAX][key] for times in trained)
        yield at_most(bound, f"`scan`, six cells, training: mean {name} over `lax.scan`'s", ratio)


def compare(
    makers: Sequence[Callable[[int, int], cells.Cell]],
    shapes: Sequence[tuple[int, ...]],
    rounds: int,
) -> Iterator[Record]:
    for make, shape, training in itertools.product(makers, shapes, (True, False)):
        timed = partial(_contender, make(*shape[2:]), shape, training)
        everyone = [
            timed(library, f"unroll={unroll}", partial(run, unroll=unroll))
            for library, run in ((OURS, fnrnn.scan), (LAX, lax.scan))
            for unroll in contenders.UNROLLS
            if library == LAX or unroll == 1 or make in cells.UNUSUAL  # The kernel ignores it.
        ]
        contenders.check(everyone[0], everyone[-1].run())
        if make is cells.flax_gru:
            everyone.append(contenders.ours(Workload("gru", *shape), training, BUILT_IN))
        case = f"{make.__name__} {', '.join(map(str, shape))}"
        # Its two times of ours are so close that three turns cannot tell their ratio.
        turns = rounds * (5 if make is cells.flax_gru else 1)
        yield comparison(case, task_name(training), race(everyone, turns))


def _contender(
    cell: cells.Cell,
    shape: tuple[int, ...],
    training: bool,
    library: str,
    setting: str,
    run: Any,
) -> Contender:
    params, widths, step = cell
    x = normal(*shape[:3])

    def forward(x: Any, params: Any) -> Any:
        states = tuple(jnp.zeros((shape[1], width)) for width in widths)
        return run(partial(step, params), states, x)[1]

    dy = normal(*shape[:2], widths[0], seed=1)
    return contenders.on_arrays(library, setting, forward, x, params, dy, training)
