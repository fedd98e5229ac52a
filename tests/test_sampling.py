"""What `scripts/test` runs, and that `--all` leaves nothing out."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

@pytest.mark.parametrize("size", range(10))
@pytest.mark.parametrize("name", "abcd")
def test_product(name, size): ...

def test_single(): ...

@pytest.mark.slow
def test_long(): ...
"""


@pytest.fixture
def collect(tmp_path):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {Path(__file__).parent}")
    (tmp_path / "test_suite.py").write_text(SUITE)

    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "sampling", "--collect-only", "-q"]
        output = subprocess.check_output([*command, *arguments], cwd=tmp_path, text=True)
        return re.findall(r"^test_suite.py::test_(.*)", output, re.M)

    return collect


def test_the_sample_is_fixed_and_has_every_quick_test_and_every_name(collect):
    *products, single = found = collect()
    assert single == "single"
    names, sizes = zip(*(re.findall(r"\[(.)-(.)\]", case)[0] for case in products), strict=True)
    assert set(names) == set("abcd")
    assert len(set(sizes)) == len(sizes) == 5
    assert collect() == found


def test_nothing_is_left_out_on_request(collect):
    for arguments in ["--all"], ["test_suite.py"], ["-k", "suite"]:
        assert len(collect(*arguments)) == 42
    assert len(collect("test_suite.py::test_product")) == 40
