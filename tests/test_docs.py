"""The examples in the README, the docs and the docstrings run, and the manual's links hold."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import nnx

import fnrnn
from scripts import listing, reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


@pytest.fixture
def as_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    with jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, as_a_user):
    text, namespace = page.read_text(), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, page, "exec"), namespace)


def test_docstrings(as_a_user):
    names = {"fnrnn": fnrnn, "jax": jax, "jnp": jnp, "np": np, "nnx": nnx}
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs=names)
        for module in pkgutil.walk_packages(fnrnn.__path__, "fnrnn.")
        if module.name != "fnrnn.__main__" and not module.name.endswith("libfnrnn_kernel")
    ]
    assert sum(result.attempted for result in results) > 20
    assert sum(result.failed for result in results) == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run scripts/reference.py"


@pytest.mark.parametrize("stage", ["forward", "backward", "instructions"])
def test_the_architecture_page_shows_what_its_step_becomes(stage):
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert f"```text\n{listing.example()[stage]}\n```" in page
