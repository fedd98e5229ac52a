import json
import sys

import pytest
import torch

import fnrnn
from fnrnn._cli import main
from fnrnn._parity import surveys
from tests.parity.conftest import one_torch_thread  # noqa: F401
from tests.parity.models import seeded


@pytest.fixture
def file(tmp_path):
    cells = {"[red]gru": seeded(torch.nn.GRUCell, 5, 7), "rnn": seeded(torch.nn.RNNCell, 5, 7)}
    torch.save(torch.nn.ModuleDict(cells).state_dict(), tmp_path / "model.pt")
    return str(tmp_path / "model.pt")


def test_grid(capsys):
    assert main(["parity", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert len(results) == len(surveys.GRID)
    assert {row["status"] for result in results for row in result["rows"]} == {"ok"}
    assert {result["name"].partition("(")[0] for result in results} == {
        *("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell", "GELU")
    }
    assert {result["dtype"] for result in results} == {"float16", "bfloat16", "float32", "float64"}


def test_each_layer_of_a_file(capsys, file):
    assert main(["parity", file, "--nonlinearity", "relu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [(w[0], w[-1]) for w in map(str.split, lines[2:4])] == [
        ("[red]gru", "ok"),
        ("rnn", "ok"),
    ]
    assert lines[-1] == "2 of 2 match PyTorch."


def test_one_layer_gets_the_whole_report(capsys, file):
    assert main(["parity", file, "--name", "[red]gru"]) == 0
    assert "grad weight_hh" in capsys.readouterr().out


def test_layer_that_cannot_be_loaded_fails_but_does_not_stop_the_rest(capsys, file):
    assert main(["parity", file, "--json"]) == 1
    gru, rnn = json.loads(capsys.readouterr().out)
    assert (gru["ok"], rnn["ok"]) == (True, False)
    assert "nonlinearity" in rnn["error"]


def test_layer_that_cannot_be_listed_fails(capsys, tmp_path):
    tensors = seeded(torch.nn.GRUCell, 5, 7).state_dict(prefix="whole.")
    tensors["torn.weight_ih"] = torch.ones(6, 2)
    torch.save(tensors, tmp_path / "torn.pt")
    assert main(["parity", str(tmp_path / "torn.pt")]) == 1
    output = capsys.readouterr().out
    assert "'torn'" in output
    assert output.endswith("1 of 2 match PyTorch.\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_wrong_numbers_fail(capsys, file, monkeypatch, flags):
    call = fnrnn.GRUCell.__call__
    monkeypatch.setattr(fnrnn.GRUCell, "__call__", lambda *args: call(*args) / 0)
    assert main(["parity", file, "--nonlinearity", "tanh", *flags]) == 1
    output = capsys.readouterr().out
    if flags:
        row = json.loads(output)[0]["rows"][0]
        assert (row["status"], row["error"]) == ("differs", None)  # JSON has no infinity.
    else:
        assert "First divergence" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.pt"], "missing.pt"),
        (["linear.pt"], "no recurrent layer"),
        (["model.pt", "--name", "lstm"], "'rnn'"),
        (["model.pt", "--batch-first"], "takes batch_first"),
        (["--name", "rnn"], "--name needs a FILE"),
    ],
)
def test_mistakes_get_one_line(capsys, file, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(2, 2).state_dict(), "linear.pt")
    assert main(["parity", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_says_how_to_get_torch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["parity"]) == 1
    assert "pip install torch" in capsys.readouterr().err
