"""Time fnrnn beside PyTorch, Flax, Equinox and ONNX Runtime on this machine's CPU."""

import argparse
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

from benchmarks.cpu import (
    accelerate,
    activation,
    ensembles,
    features,
    layers,
    low_precision,
    memory,
    models,
    page,
    report,
    scan,
    steps,
    tiny,
    whole_steps,
)
from benchmarks.cpu.results import Record
from fnrnn._backends.native import kernel_info

SUITES = {
    "main": layers.main,
    "spread": layers.spread,
    "batches": layers.batches,
    "bfloat16": low_precision.bfloat16,
    "int8": low_precision.int8,
    "tiny": tiny.tiny,
    "steps": steps.steps,
    "ensembles": ensembles.ensembles,
    "features": features.features,
    "scan": scan.scan,
    "whole_steps": whole_steps.whole_steps,
    "accelerate": accelerate.accelerate,
    "memory": memory.memory,
    "gelu": activation.gelu,
    "models": models.models,
}
PACKAGES = ("jax", "flax", "equinox", "keras", "dm-haiku", "torch", "onnxruntime")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=3, help="the least turns for each contender")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    parser.add_argument(
        "--docs", action="store_true", help="also put these suites' figures in the docs"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {args.rounds}")
    if problem := kernel_info().problem:
        parser.error(problem)
    jax.config.update("jax_platforms", "cpu")
    args.out.mkdir(parents=True, exist_ok=True)

    run = _measure(args.suites, args.rounds)
    (args.out / "results.json").write_text(json.dumps(run, indent=1))
    tables = report.tables(run)
    (args.out / "tables.md").write_text("\n\n".join(f"## {k}\n\n{v}" for k, v in tables.items()))
    if "main" in run["suites"]:
        report.chart(run, (page.DOCS if args.docs else args.out) / "speed.png")
    if args.docs:
        page.update(run)
    print(f"Results are in {args.out}.")


def _measure(suites: list[str], rounds: int) -> Record:
    run = {
        "machine": f"{_processor()}, {os.cpu_count()} cores, {kernel_info().instruction_set}",
        "versions": {name: metadata.version(name) for name in PACKAGES},
        "gemm_peak_gflops": layers.gemm_peak(rounds),
        "suites": {name: [] for name in suites},
    }
    print(f"{run['machine']}: GEMM peak {run['gemm_peak_gflops']:.0f} GFLOP/s", flush=True)
    # A line for each result, rather than a live bar whose thread would take time from a core.
    for number, name in enumerate(suites, start=1):
        print(f"\nSuite {name} ({number} of {len(suites)})")
        for record in SUITES[name](rounds):
            run["suites"][name].append(record)
            print(report.line(record), flush=True)
    return run


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


main()
