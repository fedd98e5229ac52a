"""The suite that races `fnrnn.scan` against `lax.scan`, on steps that are more than a cell."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax

import fnrnn
from benchmarks.cpu import contenders, published_steps, real_steps
from benchmarks.cpu.real_steps import Problem, Scan, task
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
from benchmarks.cpu.timing import compiled, race


def whole_steps(rounds: int) -> Iterator[Record]:
    groups = {"twelve": real_steps.STEPS, "six": published_steps.STEPS}
    records: dict[str, list[Record]] = {name: [] for name in groups}
    for name, makers in groups.items():
        for record in compare(makers, rounds):
            records[name].append(record | {"group": name})
            yield records[name][-1]
        taken = sum(is_in_kernel(*make()) for make in makers)
        yield at_least(len(makers), f"The {name} steps: in the kernel under `auto`", taken)
    bounds = {"twelve": (2.2, 1.6), "six": (1.8, 1.3)}
    for name, (index, kind) in itertools.product(groups, enumerate(("training", "inference"))):
        speedup = mean(speedups(records[name], kind))
        yield at_least(bounds[name][index], f"The {name} steps, {kind}: mean speed-up", speedup)
    everything = [record for group in records.values() for record in group]
    yield at_least(0.95, "All eighteen steps: worst speed-up", min(speedups(everything)))
    trained = [record["times"] for record in everything if record["task"] == "training"]
    costs = (1, "memory", "temporary_bytes"), (2, "time to trace and compile", "compile_seconds")
    for bound, label, key in costs:
        worst = max(times[OURS][key] / times[LAX][key] for times in trained)
        yield at_most(
            bound, f"All eighteen steps, training: worst {label} over `lax.scan`'s", worst
        )


def compare(makers: Sequence[Callable[[], Problem]], rounds: int) -> Iterator[Record]:
    for make, training in itertools.product(makers, (True, False)):
        (run, params), everyone = make(), []
        for library, setting, scan in contenders.SCANS:
            jax.clear_caches()  # So that no one's time to trace profits from an earlier trace.
            everyone.append(compiled(library, setting, task(run, scan, training), params))
        # In bfloat16, another rounding draws another token, and the two runs then part.
        if make is not real_steps.world_model_in_bfloat16:
            contenders.check(everyone[0], everyone[-1].run())
        yield comparison(make.__name__, task_name(training), race(everyone, rounds))


def is_in_kernel(run: Callable[[Scan, Any], Any], params: Any) -> bool:
    return "fnrnn_layer" in jax.jit(partial(run, fnrnn.scan)).lower(params).as_text()
