"""Turning results into whole tables, with the targets, and into the README's chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.cpu.results import FLAX, LAX, OUR_XLA, OURS, UNCHANGED, Record, mean, speedups

PEERS = ("PyTorch", FLAX, "Equinox", "ONNX Runtime", "JAX", LAX, UNCHANGED, "Float32")


def line(record: Record) -> str:
    """One result, for following a run."""
    if "target" in record:
        verdict = "met" if record["met"] else "MISSED"
        return f"{record['target']}: {record['value']:.2f} ({record['bound']}, {verdict})"
    if "way" in record:
        return f"{record['way']}: {ms(record['ms'])} ms"
    times = ", ".join(f"{name} {ms(entry['ms'])}" for name, entry in record["times"].items())
    return f"{record['case']} {record['task']}: {record['speedup']:.2f}× ({times} ms)"


def tables(run: Record) -> dict[str, str]:
    """Markdown tables, by name."""
    suites, peak = run["suites"], run["gemm_peak_gflops"]
    made = {"versions": ", ".join(" ".join(pair) for pair in run["versions"].items()) + "."}
    for name, records in suites.items():
        races = [record for record in records if "case" in record]
        parts = [f"*{run['machine']}; GEMM peak {peak:.0f} GFLOP/s.*"]
        if name == "main":
            for task in ("training", "inference"):
                made[task] = _races([record for record in races if record["task"] == task], peak)
            made["costs"] = _costs([record for record in races if record["task"] == "training"])
        elif races:
            parts.append(_by_cell(races) if name == "scan" else _races(races, peak))
        if ways := [[r["way"], ms(r["ms"])] for r in records if "way" in r]:
            made["streams"] = table(["Call", "Time"], ways)
        if targets := [_target(record) for record in records if "target" in record]:
            parts.append(table(["Target", "Bound", "Measured", "Met"], targets))
        made[name] = "\n\n".join(parts)
    return made


def _target(record: Record) -> list[str]:
    verdict = "yes" if record["met"] else "**no**"
    return [record["target"], record["bound"], f"{record['value']:.2f}", verdict]


def _races(records: Sequence[Record], peak: float) -> str:
    libraries = [n for n in (OURS, OUR_XLA, *PEERS) if any(n in r["times"] for r in records)]
    one_task = len({record["task"] for record in records}) == 1
    has_flops = any("gflops" in record for record in records)

    def row(record: Record) -> list[str]:
        times = [ms(record["times"][n]["ms"]) if n in record["times"] else "" for n in libraries]
        name = record["case"] if one_task else f"{record['case']}: {record['task']}"
        share = f"{record['gflops'] / peak:.0%}" if "gflops" in record else ""
        return [name, *times, f"**{record['speedup']:.2f}×**", *[share] * has_flops]

    return table(["Case", *libraries, "Speed-up", *["Of peak"] * has_flops], map(row, records))


def _by_cell(records: Sequence[Record]) -> str:
    """Each cell's means over its shapes."""
    cells: dict[str, list[Record]] = {}
    for record in records:
        cells.setdefault(record["case"].split()[0], []).append(record)

    def row(name: str, own: list[Record]) -> list[str]:
        trained = [record["times"] for record in own if record["task"] == "training"]
        ratios = (speedups(own, task) for task in ("training", "inference"))
        costs = (
            mean(times[OURS][key] / times[LAX][key] for times in trained)
            for key in ("temporary_bytes", "compile_seconds")
        )
        speeds = [f"**{mean(r):.2f}×** ({min(r):.2f})" for r in ratios]
        return [f"`{name}`", *speeds, *(f"{cost:.2f}" for cost in costs)]

    header = ["Cell", "Training (worst)", "Inference (worst)", "Memory", "Compile time"]
    return table(header, (row(*pair) for pair in cells.items()))


def _costs(records: Sequence[Record]) -> str:
    libraries = (OURS, OUR_XLA, FLAX)

    def row(record: Record) -> list[str]:
        entries = [record["times"][name] for name in libraries]
        seconds = " / ".join(f"{entry['compile_seconds']:.2f}" for entry in entries)
        megabytes = " / ".join(f"{entry['temporary_bytes'] / 1e6:.1f}" for entry in entries)
        return [record["case"], seconds, megabytes]

    order = " / ".join(libraries)
    return table(["Case", f"Compile, s: {order}", f"Temporaries, MB: {order}"], map(row, records))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ms(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def chart(run: Record, path: Path) -> None:
    """The speed-up over the fastest peer in each case of the main suite."""
    races = [record for record in run["suites"]["main"] if "case" in record]
    figure, panels = plt.subplots(
        1, 2, figsize=(10, 5), sharex=True, sharey=True, layout="constrained"
    )
    for panel, task in zip(panels, ("training", "inference"), strict=True):
        records = [record for record in races if record["task"] == task]
        bars = panel.barh([r["case"] for r in records], speedups(records), color="#2f6fb3")
        labels = [f"{record['speedup']:.1f}× {record['peer']}" for record in records]
        panel.bar_label(bars, labels, padding=3, fontsize=8)
        panel.axvline(1, color="#c0392b", linewidth=1)
        panel.set_title(
            f"{task.capitalize()}: {mean(speedups(records)):.1f}× in the geometric mean"
        )
        panel.set_xlabel("fnrnn's speed over the fastest peer (red line: a tie)")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(xlim=(0, 1.3 * max(speedups(races))), ylabel="cell  T, B, I, H")
    panels[0].invert_yaxis()
    figure.suptitle(run["machine"], fontsize=9)
    figure.savefig(path, dpi=110)
