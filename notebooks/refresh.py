"""Run the notebooks, and store their outputs in them.

python notebooks/refresh.py [NOTEBOOK ...]
"""

import argparse
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook after a run in a new kernel. An error in any cell raises."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    return client.execute(cwd=str(path.parent))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run notebooks and store their outputs.")
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS, help="default: all")
    for path in parser.parse_args().notebooks:
        print(path.name, flush=True)
        partial = path.with_suffix(".partial")
        nbformat.write(execute(path), partial)
        partial.replace(path)
