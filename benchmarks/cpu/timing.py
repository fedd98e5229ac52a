"""Timing contenders side by side on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

# The machine's speed changes within a second, so short turns see more nearly the same machine.
TURN_SECONDS, ROUND_SECONDS = 0.01, 0.1


@dataclass(frozen=True)
class Contender:
    """One library with one setting. `run` returns only when the work is done."""

    library: str
    setting: str
    run: Callable[[], Any]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


def compiled(library: str, setting: str, function: Callable, *args: Any) -> Contender:
    """A JAX function under `jit`. Its arguments are flattened once, not in each timed call."""
    leaves, structure = jax.tree.flatten(jax.device_put(args))
    start = time.perf_counter()
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    program = flat.lower(*leaves).compile()
    seconds = time.perf_counter() - start

    def run() -> Any:
        results = program(*leaves)
        for result in results:
            result.block_until_ready()
        return results

    return Contender(library, setting, run, seconds, program.memory_analysis().temp_size_in_bytes)


def race(contenders: Sequence[Contender], rounds: int) -> dict[str, dict[str, Any]]:
    """Each library's best setting, by the median of its turns' medians.

    Each contender takes `rounds` turns, and more of them if they are short.
    """
    turns, end = [], time.perf_counter() + rounds * len(contenders) * ROUND_SECONDS
    while len(turns) < rounds or time.perf_counter() < end:
        turns.append([_turn(contender.run) for contender in contenders])
    best: dict[str, dict[str, Any]] = {}
    for contender, times in zip(contenders, zip(*turns, strict=True), strict=True):
        ms = 1e3 * statistics.median(times)
        if ms < best.get(contender.library, {"ms": float("inf")})["ms"]:
            best[contender.library] = {
                "ms": ms,
                "setting": contender.setting,
                "compile_seconds": contender.compile_seconds,
                "temporary_bytes": contender.temporary_bytes,
            }
    return best


def _turn(run: Callable[[], Any]) -> float:
    _wait_for_idle_threads()
    run()
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _wait_for_idle_threads() -> None:
    """The previous contender's workers spin for a while, and would steal a core."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return
