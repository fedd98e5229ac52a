import sys

import pytest
import torch

import fnrnn
from fnrnn._cli import main
from tests.checkpoint.models import (
    assert_same_layer,
    assert_same_tensors,
    everything,
    make,
    quietly,
)


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(everything().state_dict(), "model.pt")


def test_through_every_format(capsys):
    command = "convert model.pt a.onnx --name=rnn_tanh --nonlinearity=tanh --no-batch-first"
    assert main(command.split()) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Wrote RNN(5, 7, bias=False, num_layers=1, batch_first=False, dropout=0.0, "
        "bidirectional=False, nonlinearity='tanh') to a.onnx.",
        "Assumed dropout=0.0, which model.pt does not record. See --dropout.",
    ]
    assert main(["convert", "a.onnx", "b.safetensors"]) == 0
    assert_same_layer(fnrnn.load("b.safetensors"), make("rnn_tanh"))
    assert main(["convert", "b.safetensors", "c.pt"]) == 0
    assert_same_layer(fnrnn.load("c.pt"), make("rnn_tanh"))
    assert_same_tensors(torch.load("c.pt"), make("rnn_tanh").state_dict())


def test_flags_are_recorded(capsys):
    command = "convert model.pt a.safetensors --name gru --batch-first --dropout 0.25"
    assert main(command.split()) == 0
    assert_same_layer(fnrnn.load("a.safetensors"), make("gru"))
    (line,) = capsys.readouterr().out.splitlines()
    assert "num_layers=3, batch_first=True, dropout=0.25, bidirectional=True" in line


def test_float64_stays_float64():
    state = torch.nn.GRUCell(2, 3, dtype=torch.float64).state_dict()
    torch.save(state, "wide.pt")
    assert main(["convert", "wide.pt", "a.safetensors"]) == 0
    assert_same_tensors(fnrnn.read_tensors("a.safetensors"), dict(sorted(state.items())))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.pt a.pt", "'gru' (GRU), 'lstm' (LSTM)"),
        ("model.pt a.pt --name rnn_relu", "--nonlinearity"),
        ("model.pt a.pt --name gru", "--batch-first or --no-batch-first"),
        ("model.pt a.pt --name gru --nonlinearity relu", "takes no nonlinearity"),
        ("model.pt a.pt --name gru --batch-first --dropout 2", "from 0 to 1"),
        ("model.pt a.txt --name gru_cell", "must end in"),
        ("model.pt absent/a.pt --name gru_cell", "absent/a.pt: No such file"),
        ("model.pt ./model.pt --name gru", "the same file"),
        ("model.pt a.onnx --name gru_cell", "pip install onnx"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["convert", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_tracing_with_packed_input_does_not_record_batch_first(capsys):
    class Packing(torch.nn.ModuleList):
        def forward(self, x, lengths):
            return self[0](torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True))[1]

    with quietly():
        model = Packing([torch.nn.GRU(3, 4, batch_first=True)])
        torch.jit.trace(model, (torch.ones(2, 5, 3), torch.tensor([5, 3]))).save("traced.pt")
    assert main(["convert", "traced.pt", "a.safetensors"]) == 1
    assert "--batch-first" in capsys.readouterr().err


def test_a_module_that_holds_more_needs_no_strict(capsys):
    torch.save(make("gru_cell").state_dict() | {"norm.weight": torch.ones(7)}, "normed.pt")
    assert main(["convert", "normed.pt", "a.safetensors"]) == 1
    assert "--no-strict" in capsys.readouterr().err
    assert main(["convert", "normed.pt", "a.safetensors", "--no-strict"]) == 0
    assert_same_layer(fnrnn.load("a.safetensors"), make("gru_cell"))
