"""On a real GPU: run the conformance suite, then time fnrnn beside cuDNN and Flax.

    python -m benchmarks.gpu.measure

It needs JAX, Flax, Optax, PyTorch and pytest. fnrnn need not be built or installed. It stops at
its time limit, keeps what it has measured, and fails unless everything passed and ran.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gpu.timers import Plan

ROOT = Path(__file__).resolve().parents[2]
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
PROBE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, 'JAX', jax.__version__)"
CONFORMANCE_SHARE = 0.45  # Of the time limit.
MOST_PROCESSES = 8  # Each holds a CUDA context.


def python(arguments: list[str], cpu: bool, deadline: float) -> tuple[str, str | None]:
    """Run Python until `deadline`. Returns what it printed, and why it failed if it did."""
    # JAX would claim most of the GPU's memory in each process.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    if importlib.util.find_spec("fnrnn") is None:
        paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            timeout=max(deadline - time.monotonic(), 0),
        )
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(), "stopped at the time limit"
    output, errors = result.stdout.decode(), result.stderr.decode()
    return output, (output + errors)[-4000:] or "crashed" if result.returncode else None


def conformance(keyword: str, cpu: bool, deadline: float) -> tuple[int, list[str]]:
    """The number of tests and their failures. Compiling is slow, so processes share the tests."""
    collect = [*PYTEST, "--collect-only", "-k", keyword, "tests/test_conformance.py"]
    output, failure = python(collect, cpu, deadline)
    if failure:
        return 0, [f"collecting the conformance suite: {failure}"]
    tests = [line for line in output.splitlines() if "::" in line]
    count = min(MOST_PROCESSES, os.cpu_count() or 1, len(tests))
    with ThreadPoolExecutor(count) as pool:
        runs = pool.map(lambda i: python([*PYTEST, *tests[i::count]], cpu, deadline), range(count))
    return len(tests), [f"conformance: {failure}" for _, failure in runs if failure]


def table(records: list[dict[str, Any]]) -> str:
    """Milliseconds for inference / training, with a row for each contender."""
    cells: dict[str, dict[str, list[str]]] = {}
    for record in records:
        column = f"{record['mode']}, {record['dtype']}"
        cell = cells.setdefault(record["contender"], {}).setdefault(column, ["-", "-"])
        cell[record["training"]] = (
            "failed" if "error" in record else f"{record['milliseconds']:.3f}"
        )
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [["ms, inference / training", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(" / ".join(row.get(c, "-")) for c in columns)] for name, row in cells.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: list[str] | None = None) -> int:
    """Check, time, print the table and write the JSON."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, modes, dtypes = parser.add_argument, ["rnn_tanh", "gru", "lstm"], ["float32", "bfloat16"]
    add("--sizes", nargs=4, type=int, metavar=tuple("TBIH"), default=[128, 32, 128, 256])
    add("--modes", nargs="+", choices=[*modes, "rnn_relu"], default=modes)
    add("--dtypes", nargs="+", choices=[*dtypes, "float16"], default=dtypes)
    add("--unrolls", nargs="*", type=int, default=[1, 4, 8, 32], help="besides the default")
    add("-k", default="", help="run only the conformance tests that match, as in pytest")
    add("--seconds", type=float, default=470, help="the time limit (default: %(default)s)")
    add("--output", type=Path, default=ROOT / ".cache" / "gpu.json")
    add("--cpu", action="store_true", help="try this command on the CPU")
    options = parser.parse_args(arguments)
    if min(*options.sizes, *options.unrolls) < 1:
        parser.error("--sizes and --unrolls must be positive")
    plan = Plan(options.sizes, options.modes, options.dtypes, options.unrolls, options.cpu)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    deadline = start + options.seconds

    device, failure = python(["-c", PROBE], plan.cpu, deadline)
    if failure or not (plan.cpu or device.startswith("gpu")):
        parser.error(failure or "JAX finds no GPU. To try this command without one, add --cpu.")
    print(f"{device.strip()}\nRunning the conformance suite", flush=True)
    tests, failures = conformance(options.k, plan.cpu, start + CONFORMANCE_SHARE * options.seconds)
    print(f"{tests} tests: {'NOT all passed' if failures else 'all passed'}", flush=True)

    records = []
    for framework in ("torch", "jax"):
        print(f"Timing in {framework}", flush=True)
        command = ["-m", "benchmarks.gpu.timers", framework, json.dumps(plan._asdict())]
        output, failure = python(command, plan.cpu, deadline)
        lines = output.splitlines()
        records += [json.loads(s) for s in lines if s.startswith('{"') and s.endswith("}")]
        failures += [f"timing in {framework}: {failure}"] if failure else []
    failures += [json.dumps(record) for record in records if "error" in record]

    result = {"device": device.strip(), **plan._asdict(), "tests": tests}
    options.output.write_text(
        json.dumps(result | {"times": records, "failures": failures}, indent=1)
    )
    print(f"\n{table(records)}\n\nWrote {options.output} after {time.monotonic() - start:.0f} s")
    for failure in failures:
        print(f"\nFAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
