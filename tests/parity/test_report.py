from xml.etree import ElementTree

import pytest

from fnrnn import ParityReport
from fnrnn._parity.report import Divergence, Row

MARKUP = "grad [bold]<b>&x"
ROWS = (Row("output", "ok", 1.5e-7, 0.0, 1e-5), Row(MARKUP, "differs", note="<i>[/red]"))
FAILED = ParityReport(
    False, ROWS, "float32", Divergence("<rnn>", "output", 1, True, 4), ("[/x]<u>",)
)
VERDICT = [
    "Parity fails for 1 of 2 tensors.",
    "First divergence: the output of <rnn>, layer 1, reverse, step 4.",
    "Likely cause: [/x]<u>",
]


def test_text():
    lines = str(FAILED).splitlines()
    assert lines[2].split() == ["output", "1.5e-07", "0", "1.0e-05", "ok"]
    assert lines[3].split() == [*MARKUP.split(), "differs:", "<i>[/red]"]
    assert lines[-3:] == VERDICT


def test_html_keeps_names_as_text():
    page = ElementTree.fromstring(FAILED._repr_html_().replace("<br>", "\n"))
    cells = [[cell.text or "" for cell in row] for row in page.find("table/tbody")]
    assert cells == [
        ["output", "1.5e-07", "0", "1.0e-05", "ok"],
        [MARKUP, "", "", "", "differs: <i>[/red]"],
    ]
    assert "".join(page.find("p").itertext()).splitlines() == VERDICT


def test_a_failure_is_false_and_raises_with_the_report():
    passed = ParityReport(True, ROWS[:1], "float32")
    passed.assert_ok()
    assert passed
    assert not FAILED
    with pytest.raises(AssertionError, match="layer 1, reverse, step 4"):
        FAILED.assert_ok()
