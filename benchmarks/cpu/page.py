"""The tables of docs/performance.md: a summary of docs/performance.json, which has every case."""

import json
import re
from pathlib import Path

from benchmarks.cpu import cells, low_precision, published_steps, report
from benchmarks.cpu.results import FLAX, LAX, OURS, UNCHANGED, Record, mean, speedups

DOCS = Path(__file__).parents[2] / "docs"
_UNUSUAL = "|".join(make.__name__ for make in cells.UNUSUAL)
_PUBLISHED = "|".join(make.__name__ for make in published_steps.STEPS)
# A label, the peer, a suite, and a pattern for the start of its cases.
_SUMMARY = [
    ("Three cells at five shapes", "Fastest", "main", ""),
    ("Twelve odd, tiny and large shapes", "Fastest", "spread", ""),
    ("Batches of 512 and 1,024", "Fastest", "batches", ""),
    ("Large layers in bfloat16", "Our float32", "bfloat16", low_precision.FLOAT32),
    ("The same", "PyTorch in bfloat16", "bfloat16", low_precision.PYTORCH),
    ("Large LSTMs in float32", "ONNX Runtime in int8", "int8", ""),
    ("Deep and whole models", "Fastest", "models", ""),
    ("Thirteen cells through `scan`", f"`{LAX}`", "scan", f"(?!{_UNUSUAL})"),
    ("Four unusual ones, two of which stay with XLA", f"`{LAX}`", "scan", _UNUSUAL),
    ("Tiny steps, 5,000 of them", f"`{LAX}`", "tiny", ""),
    ("Twelve whole steps through `scan`", f"`{LAX}`", "whole_steps", f"(?!{_PUBLISHED})"),
    ("Six more from papers", f"`{LAX}`", "whole_steps", _PUBLISHED),
    ("Eighteen models under `accelerate`", UNCHANGED, "accelerate", f"(?!{_UNUSUAL}).* 100, "),
    ("The same at 200, 64, 64, 128", UNCHANGED, "accelerate", ".* 200, "),
    ("The same at 64, 32, 128, 256", UNCHANGED, "accelerate", ".* 128, 256"),
    ("Two whose scans stay with XLA", UNCHANGED, "accelerate", _UNUSUAL),
    ("`vmap` over weights", FLAX, "ensembles", r"\d+ members"),
    ("Per-example gradients", FLAX, "ensembles", r"\d+ examples"),
    ("A cell in your own loop", FLAX, "steps", "in a loop"),
    ("One step of one row", FLAX, "steps", "one step on `auto`"),
    ("A few frames", "ONNX Runtime", "steps", "gru|lstm"),
    ("`gelu` on 4M elements", "Fastest", "gelu", "gelu"),
    ("An MLP with `gelu`", "`jax.nn.gelu`", "gelu", "MLP"),
]
_TASKS = (("training", "backward"), ("inference", "forward"))
_SHOWN = ("gru 100, 32, 32, 64", "lstm 128, 32, 128, 256", "lstm 35, 20, 650, 650")
_RATIOS = {
    "half of the steps padding, training": "Half of the steps padding: training time over dense",
    "the input's gradient only": "Only the input's gradient: time over all gradients",
    "training memory over Flax's": "Training memory over Flax's",
    "the same at T = 10,000": "The same at T = 10,000 with `checkpoint_every=100`",
    "half weights": "Half weights, one row, H = 1,024: speed over float32",
    "`scan`, six cells, training: mean memory": "`scan`'s mean memory over `lax.scan`'s",
    "`scan`, six cells, training: mean time": "`scan`'s mean compile time over `lax.scan`'s",
    "All eighteen steps, training: worst memory": "Whole steps: worst memory over `lax.scan`'s",
    "All eighteen steps, training: worst time": "Whole steps: worst compile time over `lax.scan`'s",
    "`accelerate`, models: mean time": "`accelerate`'s mean time to trace and compile over `f`'s",
    "training: mean time of `xla`": "`xla`'s mean training time over Flax's",
    "inference: mean time of `xla`": "The same in inference",
}


def update(run: Record) -> None:
    """Put a run's suites in the JSON file, and write the page's tables from that."""
    path, page = DOCS / "performance.json", DOCS / "performance.md"
    facts = {key: value for key, value in run.items() if key != "suites"}
    suites = json.loads(path.read_text())
    suites |= {name: facts | {"records": records} for name, records in run["suites"].items()}
    suites = json.loads(json.dumps(suites), parse_float=lambda text: float(f"{float(text):.4g}"))
    path.write_text(
        json.dumps(suites).replace('{"case"', '\n{"case"').replace('{"target"', '\n{"target"')
        + "\n"
    )
    made = tables(suites)
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)
    page.write_text(marked.sub(lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page.read_text()))


def tables(suites: dict[str, Record]) -> dict[str, str]:
    records = [record for suite in suites.values() for record in suite["records"]]
    ratios = [
        [label, f"{record['value']:.2f}"]
        for start, label in _RATIOS.items()
        for record in records
        if record.get("target", "").startswith(start)
    ]
    ways = [[record["way"], report.ms(record["ms"])] for record in records if "way" in record]
    return {
        "machine": _machines(suites),
        "summary": report.table(["Use", "Peer", "Training", "Inference"], _summary(suites)),
        "cases": _cases([r for r in suites["main"]["records"] if r.get("case") in _SHOWN]),
        "steps": _steps(suites["whole_steps"]["records"]),
        "ratios": report.table(["Measure", "Ratio"], ratios),
        "memory": _memory(suites["memory"]["records"]),
        "streams": report.table(["Call", "ms"], ways),
    }


def _machines(suites: dict[str, Record]) -> str:
    """A line for each machine. With several, each names its suites."""
    names: dict[str, list[str]] = {}
    for name, suite in suites.items():
        if name != "memory":  # It times nothing.
            versions = ", ".join(map(" ".join, suite["versions"].items()))
            names.setdefault(f"{suite['machine']}; {versions}.", []).append(f"`{name}`")
    if len(names) == 1:
        return next(iter(names))
    return "\n".join(f"- {', '.join(own)}: {machine}" for machine, own in names.items())


def _summary(suites: dict[str, Record]) -> list[list[str]]:
    rows = []
    for label, peer, suite, pattern in _SUMMARY:
        races = [
            r for r in suites[suite]["records"] if "case" in r and re.match(pattern, r["case"])
        ]
        if not races:  # The machine could not run that peer.
            continue
        own = (speedups(r for r in races if r["task"] in names) for names in _TASKS)
        rows.append(
            [label, peer, *(f"**{mean(s):.2f}×** ({min(s):.2f})" if s else "" for s in own)]
        )
    return rows


def _memory(records: list[Record]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for record in records:
        cells = rows.setdefault((record["step"].capitalize(), f"{record['steps']:,}"), [])
        cells.append(f"{record['value']:.1f} ({record['peer_value']:.1f})")
    header = ["Step", "T", "Inference", "Training in chunks"]
    return report.table(header, ([*key, *cells] for key, cells in rows.items()))


def _steps(records: list[Record]) -> str:
    rows: dict[str, list[str]] = {}
    for record in (record for record in records if "case" in record):
        ours, theirs = (report.ms(record["times"][name]["ms"]) for name in (OURS, LAX))
        cell = f"{ours} / {theirs}, **{record['speedup']:.2f}×**"
        rows.setdefault(f"`{record['case']}`", []).append(cell)
    return report.table(["Step", "Training", "Inference"], ([k, *v] for k, v in rows.items()))


def _cases(records: list[Record]) -> str:
    names = (OURS, "PyTorch", FLAX, "ONNX Runtime")

    def row(record: Record) -> list[str]:
        times = (report.ms(record["times"][n]["ms"]) if n in record["times"] else "" for n in names)
        return [f"{record['case']}: {record['task']}", *times]

    return report.table(["Case", *names], map(row, records))
