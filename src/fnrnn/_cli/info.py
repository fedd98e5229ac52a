"""`fnrnn info`."""

import argparse
import platform
from collections import Counter
from collections.abc import Mapping
from importlib import metadata

import jax
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fnrnn._backends.native import kernel_info
from fnrnn._base.tables import printable

_PACKAGES = (
    "fnrnn",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpy",
    "torch",
    "onnx",
    "h5py",
    "matplotlib",
)
_LABEL_WIDTH = len("instruction set")


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no arguments."""


def run(args: argparse.Namespace) -> int:
    facts = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    facts |= {package: _version(package) for package in _PACKAGES}
    facts["devices"] = _devices()
    kernel = kernel_info()
    if kernel.instruction_set is None:
        facts["kernel"] = f"none: {kernel.problem}"
    else:
        facts["kernel"] = str(kernel.path)
        facts |= {"instruction set": kernel.instruction_set, "threads": str(kernel.threads)}
    print_facts(Console(), facts)
    return 0


def print_facts(console: Console, facts: Mapping[str, str]) -> None:
    """Print labels and values in two columns. Into a file or a pipe, each takes one line."""
    if not console.is_terminal:
        for label, value in facts.items():
            print(
                f"{label:{_LABEL_WIDTH}}  {showable(console, value)}", file=console.file, flush=True
            )
        return
    labels = Column(style="bold", width=_LABEL_WIDTH)
    table = Table.grid(labels, Column(overflow="fold"), padding=(0, 2))
    for label, value in facts.items():
        table.add_row(label, Text(showable(console, value)))
    console.print(table)


def showable(console: Console, line: str) -> str:
    """A line in which control characters, and those that the console lacks, are spelled out."""
    return printable(line).encode(console.encoding, "backslashreplace").decode(console.encoding)


def _version(package: str) -> str:
    """From the package's metadata, since importing torch takes seconds."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> str:
    try:
        kinds = Counter(device.device_kind for device in jax.devices())
    except RuntimeError as error:  # A broken set-up is when this command is wanted most.
        return f"none: {error}"
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
