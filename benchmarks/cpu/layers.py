"""The suites that race whole layers against the peers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import jax.numpy as jnp
import torch

from benchmarks.cpu import contenders, results
from benchmarks.cpu.results import FLAX, OUR_XLA, OURS, Record, at_least, at_most, mean, speedups
from benchmarks.cpu.timing import compiled, race
from benchmarks.cpu.workload import GATED, GATES, Workload, normal

SHAPES = [
    (100, 1, 64, 128),
    (100, 32, 32, 64),
    (128, 32, 128, 256),
    (35, 20, 650, 650),
    (2000, 8, 16, 32),
]
SPREAD = [
    (200, 1, 5, 8),
    (50, 512, 9, 8),
    (77, 3, 13, 37),
    (20, 257, 40, 100),
    (61, 7, 80, 199),
    (12, 512, 128, 256),
    (90, 2, 257, 333),
    (33, 13, 300, 513),
    (40, 1, 512, 1024),
    (16, 5, 100, 1024),
    (10, 64, 1024, 1024),
    (3, 48, 96, 161),
]
BATCHES = [(12, 512, 128, 256), (64, 1024, 32, 64)]


@cache
def gemm_peak(rounds: int) -> float:
    """The GFLOP/s of a large float32 product, in whichever of XLA and PyTorch is faster."""
    size = 1536
    a = normal(size, size)
    tensor = torch.tensor(a)
    both = [
        compiled("XLA", "", jnp.matmul, a, a),
        *contenders.with_threads(lambda: tensor @ tensor),
    ]
    return 2e-6 * size**3 / min(entry["ms"] for entry in race(both, rounds).values())


def result(
    work: Workload, training: bool, times: dict[str, Record], prefix: str = "", count: int = 1
) -> Record:
    """The result of a race on `count` copies of a workload."""
    case = f"{prefix}{work.mode} {', '.join(map(str, work.shape))}"
    if work.num_layers > 1:
        case += f", {work.num_layers} layers" + ", bidirectional" * work.bidirectional
    gflops = 1e-6 * count * work.flops(training) / times[OURS]["ms"]
    return results.comparison(case, results.task_name(training), times, gflops=gflops)


def targets(
    name: str, records: Sequence[Record], least_mean: float, least: float
) -> Iterator[Record]:
    yield at_least(least_mean, f"{name}: mean speed-up", mean(speedups(records)))
    yield at_least(least, f"{name}: worst speed-up", min(speedups(records)))


def compare(
    workloads: Iterable[Workload], rounds: int, tasks: Sequence[bool] = (True, False)
) -> Iterator[Record]:
    for work, training in itertools.product(workloads, tasks):
        yield result(work, training, race(contenders.everyone(work, training), rounds))


def main(rounds: int) -> Iterator[Record]:
    """Three cells at five shapes."""
    records = []
    for record in compare([Workload(mode, *shape) for shape in SHAPES for mode in GATES], rounds):
        records.append(record)
        yield record
    for task, least_mean, least in [("training", 3.0, 1.15), ("inference", 1.9, 0.95)]:
        own = [record for record in records if record["task"] == task]
        yield from targets(task, own, least_mean, least)
        slowdown = mean(r["times"][OUR_XLA]["ms"] / r["times"][FLAX]["ms"] for r in own)
        yield at_most(1.1, f"{task}: mean time of `xla` over Flax's", slowdown)


def batches(rounds: int) -> Iterator[Record]:
    """Training on large batches."""
    records = []
    for record in compare(
        [Workload(m, *shape) for shape in BATCHES for m in GATED], rounds, [True]
    ):
        records.append(record)
        yield record
    yield from targets("large batches, training", records, 2.0, 1.4)


def spread(rounds: int) -> Iterator[Record]:
    """Odd, tiny and large shapes, with the cells in rotation."""
    records = []
    modes = itertools.cycle(["gru", "lstm", "rnn_tanh", "lstm", "gru"])
    for record in compare([Workload(next(modes), *shape) for shape in SPREAD], rounds):
        records.append(record)
        yield record
    for task, least_mean in [("training", 1.8), ("inference", 1.25)]:
        yield at_least(
            least_mean, f"other shapes, {task}: mean speed-up", mean(speedups(records, task))
        )
