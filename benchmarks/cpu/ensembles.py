"""The suite for `vmap` over weights, and for per-example gradients."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.cpu import contenders, layers
from benchmarks.cpu.results import FLAX, OURS, Record, at_least, speedups
from benchmarks.cpu.timing import Contender, compiled, race
from benchmarks.cpu.workload import GATED, Workload

# N, T, B, H. The input is as wide as the state.
MEMBERS = [(64, 32, 4, 32), (8, 64, 16, 128), (256, 1, 1, 32)]
EXAMPLES = [(64, 32, 1, 32), (32, 64, 1, 128), (16, 16, 1, 256)]


def ensembles(rounds: int) -> Iterator[Record]:
    records = []
    for shape, mode, training in itertools.product(MEMBERS, GATED, (True, False)):
        records.append(_compare(mode, shape, training, False, rounds))
        yield records[-1]
    yield from layers.targets("`vmap` over weights", records, 2.2, 0.85)
    records = []
    for shape, mode in itertools.product(EXAMPLES, GATED):
        records.append(_compare(mode, shape, True, True, rounds))
        yield records[-1]
    yield at_least(1.5, "per-example gradients: worst speed-up", min(speedups(records)))


def _compare(
    mode: str, shape: tuple[int, ...], training: bool, shares: bool, rounds: int
) -> Record:
    count, steps, batch, size = shape
    work = Workload(mode, steps, batch, size, size)

    def stacked(array: Any) -> np.ndarray:
        return np.stack([scale * array for scale in np.linspace(0.5, 1, count, dtype=np.float32)])

    def mapped(library: str, setting: str, forward: Callable, params: Any) -> Contender:
        def member(x: Any, params: Any, dy: Any) -> Any:
            return jax.vjp(forward, x, params)[1](dy) if training else forward(x, params)

        params = params if shares else jax.tree.map(stacked, params)
        function = jax.vmap(member, (0, None if shares else 0, 0))
        return compiled(library, setting, function, stacked(work.x), params, stacked(work.dy))

    ours, plain = (
        mapped(OURS, "", contenders.our_forward(work, implementation=name), work.params)
        for name in ("auto", "reference")
    )
    contenders.check(ours, plain.run())
    flax = [
        mapped(FLAX, f"unroll {unroll}", *contenders.flax_forward(work, unroll))
        for unroll in contenders.UNROLLS
    ]
    prefix = f"{count} {'examples' if shares else 'members'}, "
    return layers.result(work, training, race([ours, *flax], rounds), prefix, count)
