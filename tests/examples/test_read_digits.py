import re

import numpy as np
import pytest

from examples import read_digits
from examples.read_digits import BLANK, decode


@pytest.mark.slow
def test_it_learns_to_read_digits_that_it_has_not_seen(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["read_digits.py"])
    read_digits.main()
    (share,) = re.findall(r"([\d.]+)% of 1,000 test strings", capsys.readouterr().out)
    assert float(share) >= 92


@pytest.mark.parametrize(
    ("symbols", "text"),
    [([0, 0, BLANK, 0, 7, 7], "007"), ([BLANK, 3, 3, 3, BLANK], "3"), ([BLANK, BLANK], "")],
)
def test_a_blank_separates_repeated_digits(symbols, text):
    assert decode(np.array(symbols)) == text
