"""Count the kernels that fnrnn and Flax launch on an H100. It needs no GPU, and times no kernel.

It needs `jax[cuda12]`, which takes 6 GB, so give it an environment of its own (see docs/gpu.md):

    python -m benchmarks.gpu.count

It prints Markdown tables for `cuda`, `xla`, `accelerate` and whole steps. It fails if one exceeds
a limit.
"""

import argparse
import itertools
import math
import os
import sys
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fnrnn
from benchmarks.cpu import published_steps, real_steps
from benchmarks.gpu import h100, programs
from benchmarks.gpu.programs import Case
from fnrnn._backends.cuda import chips, compiler

SIZES = (128, 32, 128, 256)
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "lengths": {"lengths": True},
    "mask": {"mask": True},
    "resets": {"resets": True},
    "bidirectional": {"bidirectional": True},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
}
OTHER_SIZES = [
    (127, 32, 128, 256),
    (100, 1, 64, 128),
    (35, 20, 650, 650),
    (2000, 8, 16, 32),
    (16, 32, 128, 256),
]
# In launches per step, for inference and for training.
LIMITS = (2.5, 5.5)
MASK_ALLOWANCE = 0.5
BIDIRECTIONAL_FACTOR = 1.25
COMPILE_FACTOR = 5
CUDA, XLA = programs.MAKERS["cuda"], programs.MAKERS["xla"]
# The kernel's training step: its sizes, its launches, and the seconds that it may take to compile.
KERNEL_SIZES, LONG = (128, 32, 128, 128), 2000
KERNEL_LAUNCHES, KERNEL_SECONDS = 30, 3
# In launches per step, for training a library's layer under `accelerate`.
SCAN_LIMIT = 8
HALF_TYPES = {"bfloat16": "bf16", "float16": "f16"}


class Count(NamedTuple):
    """What one compiled program costs. `seconds` is the CPU time to trace, lower and compile it."""

    per_step: float
    megabytes: float
    seconds: float
    products: set[tuple[str, ...]]


@cache
def count(make: Any, case: Case, training: bool) -> Count:
    """Compile the program `make(case)`."""
    program = make(case)
    compiler.build.cache_clear()
    start = _cpu_seconds()
    compiled = h100.build(program.function(training), *program.arguments)
    seconds = _cpu_seconds() - start
    hlo, memory = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
    return Count(
        h100.launches(hlo).total() / case.sizes[0], memory / 1e6, seconds, h100.products(hlo)
    )


def _cpu_seconds() -> float:
    """XLA runs CUDA's assembler as a child process, so those count too."""
    return sum(os.times()[:4])


def excesses(case: Case, training: bool) -> list[str]:
    """The limits that fnrnn exceeds."""
    ours, flax = count(XLA, case, training), count(programs.flax, case, training)
    limit = LIMITS[training]
    if case.lengths or case.mask or case.resets or case.bidirectional:
        plain = count(XLA, Case(case.mode, case.sizes), training).per_step
        limit = plain * BIDIRECTIONAL_FACTOR if case.bidirectional else plain + MASK_ALLOWANCE
    found = []
    if ours.per_step > limit:
        found.append(f"{ours.per_step:.2f} launches per step, over {limit:.2f}")
    if ours.seconds > COMPILE_FACTOR * flax.seconds:
        found.append(f"{ours.seconds / flax.seconds:.1f} times Flax's compile time")
    if (half := HALF_TYPES.get(case.dtype)) and ours.products != {(half, half, "f32")}:
        found.append(f"products of the types {sorted(ours.products)}")
    return [f"{case}, {'training' if training else 'inference'}: {text}" for text in found]


def row(label: str, case: Case) -> str:
    """A line of the table, with fnrnn before Flax in each column."""
    inference, training = (
        [count(make, case, training) for make in (XLA, programs.flax)] for training in (False, True)
    )
    columns = [
        " / ".join(f"{c.per_step:.2f}" for c in inference),
        " / ".join(f"{c.per_step:.2f}" for c in training),
        " / ".join(f"{c.megabytes:.1f}" for c in training),
        " / ".join(f"{c.seconds:.1f}" for c in training),
    ]
    return f"| `{case.mode}` | {label} | {' | '.join(columns)} |"


def kernel_row(label: str, case: Case) -> tuple[str, list[str]]:
    """A line of the kernel's table, and the limits that it exceeds."""
    cases = case, replace(case, sizes=(LONG, *case.sizes[1:]))
    ours, xla = ([count(make, c, True) for c in cases] for make in (CUDA, XLA))
    launches = [round(n.per_step * c.sizes[0]) for n, c in zip(ours, cases, strict=True)]
    memory = [(a.megabytes, b.megabytes) for a, b in zip(ours, xla, strict=True)]
    found = [f"{a:.1f} MB, over xla's {b:.1f}" for a, b in memory if a > b]
    if max(launches) > KERNEL_LAUNCHES or len(set(launches)) > 1:
        found.append(f"{launches} launches")
    if ours[0].seconds > KERNEL_SECONDS:
        found.append(f"{ours[0].seconds:.1f} s to compile")
    columns = [" / ".join(map(str, launches)), *(f"{a:.1f} / {b:.1f}" for a, b in memory)]
    line = f"| `{case.mode}` | {label} | {' | '.join(columns)} | {ours[0].seconds:.1f} |"
    return line, [f"cuda, {case}: {text}" for text in found]


def gelu_launches(approximate: str, dtype: str) -> int:
    """The kernels of `gelu` and its gradient together."""

    def both(x: jax.Array, dy: jax.Array) -> Any:
        y, vjp = jax.vjp(partial(fnrnn.gelu, approximate=approximate, implementation="xla"), x)
        return y, vjp(dy)

    x = jax.ShapeDtypeStruct((4096, 1024), jnp.dtype(dtype))
    return h100.launches(h100.build(both, x, x).as_text()).total()


def kernel_table(options: argparse.Namespace) -> list[str]:
    """Print it, and return the limits that are exceeded."""
    sizes, problems = tuple(options.sizes or KERNEL_SIZES), []
    # The first product starts the compiler's libraries, which a process does once.
    count(CUDA, Case("rnn_tanh", (2, 16, 16, 16)), True)
    print(f"\nTraining on cuda, at T = {sizes[0]} and {LONG}. Memory is cuda's / xla's.\n")
    print("| Cell | Case | Launches | Memory, MB | Memory at the long T, MB | Compile, s |")
    print("|---|---|---|---|---|---|")
    for mode, name in itertools.product(options.modes, options.variants):
        if programs.fits_kernel(case := Case(mode, sizes, **VARIANTS[name])):
            line, found = kernel_row(name, case)
            print(line, flush=True)
            problems += found
    return problems


def xla_table(options: argparse.Namespace) -> list[str]:
    """Print it, and return the limits that are exceeded."""
    problems = []
    print("\nEach column is xla / Flax.\n")
    print("| Cell | Case | Launches, inference | Launches, training | Memory, MB | Compile, s |")
    print("|---|---|---|---|---|---|")
    for mode in options.modes:
        plain = Case(mode, tuple(options.sizes or SIZES))
        cases = {name: replace(plain, **VARIANTS[name]) for name in options.variants}
        if not options.sizes:
            cases |= {", ".join(map(str, s)): replace(plain, sizes=s) for s in OTHER_SIZES}
        for label, case in cases.items():
            print(row(label, case), flush=True)
            problems += excesses(case, False) + excesses(case, True)
    return problems


def accelerate_table(options: argparse.Namespace) -> list[str]:
    """Print it, and return the limits that are exceeded."""
    problems = []
    print("\nTraining a library's layer, as it is and under `accelerate`.\n")
    print("| Layer | T, B, I, H | Through | Launches | A step | Memory, MB | Compile, s |")
    print("|---|---|---|---|---|---|---|")
    modes = [mode for mode in options.modes if mode in ("gru", "lstm")]
    all_sizes = [tuple(options.sizes)] if options.sizes else [SIZES, KERNEL_SIZES]
    for make, mode, sizes in itertools.product([programs.flax, programs.keras], modes, all_sizes):
        case, name = Case(mode, sizes), f"{make.__name__.title()}'s {mode.upper()}"
        limits = {None: math.inf, "auto": SCAN_LIMIT * sizes[0]}
        if programs.fits_kernel(case):
            limits["cuda"] = KERNEL_LAUNCHES
        for through, limit in limits.items():
            own = count(
                partial(programs.accelerated, make, through) if through else make, case, True
            )
            launches = round(own.per_step * sizes[0])
            figures = f"{launches} | {own.per_step:.2f} | {own.megabytes:.1f} | {own.seconds:.1f}"
            print(
                f"| {name} | {str(sizes)[1:-1]} | {through or 'itself'} | {figures} |", flush=True
            )
            if launches > limit:
                problems.append(f"{name} through {through}, {case}: {launches} launches")
    return problems


def steps_table(_: argparse.Namespace) -> list[str]:
    """Print it, and return the limits that are exceeded."""
    problems = []
    print("\nLaunches of whole steps. Each column is `fnrnn.scan` / `lax.scan`.\n")
    print("| Step | Inference | Training |")
    print("|---|---|---|")
    for make in (*real_steps.STEPS, *published_steps.STEPS):
        (run, params), columns = make(), []
        for training in False, True:
            ours, theirs = (
                h100.launches(
                    h100.build(real_steps.task(run, scan, training), params).as_text()
                ).total()
                for scan in (fnrnn.scan, jax.lax.scan)
            )
            columns.append(f"{ours:,} / {theirs:,}")
            if ours > theirs:
                problems.append(f"{make.__name__}: {ours} launches, over lax.scan's {theirs}")
        print(f"| `{make.__name__}` | {' | '.join(columns)} |", flush=True)
    return problems


TABLES = {
    "cuda": kernel_table,
    "xla": xla_table,
    "accelerate": accelerate_table,
    "steps": steps_table,
}


def main() -> int:
    """Print the tables, then each limit that is exceeded."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    modes = list(programs.GATES)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--sizes", nargs=4, type=int, metavar=tuple("TBIH"), help="only these")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    try:
        h100.device()
    except ImportError as error:
        parser.error(str(error))

    compiler.architecture = lambda: "sm_90"  # Machine code, as with the card present.
    chips.current = lambda: chips.H100

    # This comes first, so that the compiler's start is not charged to a layer.
    gelu = max(gelu_launches(a, d) for a in ("none", "tanh") for d in ("float32", "bfloat16"))
    problems = [f"gelu: {gelu} launches, over 1"] if gelu > 1 else []
    print(f"gelu with its gradient: {gelu} launch.")
    for table in options.tables:
        problems += TABLES[table](options)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
