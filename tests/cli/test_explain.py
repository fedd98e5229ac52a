import pytest
import torch

from fnrnn._cli import main
from tests.checkpoint.models import everything

SMALL = ["--steps", "6", "--batch", "2", "--input-size", "3", "--hidden-size", "5"]


def explain(capsys, arguments):
    status = main(["explain", *SMALL, *arguments.split()])
    return status, *capsys.readouterr()


def test_the_summary_describes_the_layer_that_was_asked_for(capsys):
    status, out, _ = explain(
        capsys, "lstm --proj-size 2 --bidirectional --dtype float64 --platform tpu"
    )
    assert status == 0
    assert out.startswith("LSTM(3, 5, bidirectional=True, proj_size=2) on tpu\n")
    assert "float64[6, 2, 3]" in out
    assert "the kernel is for CPUs, not tpu" in out


@pytest.mark.parametrize(("flag", "loops"), [("", 1), ("--training", 2)])
def test_show_prints_one_listing_alone(capsys, flag, loops):
    arguments = f"rnn_relu --implementation reference --platform tpu --show stablehlo {flag}"
    status, out, _ = explain(capsys, arguments)
    assert status == 0
    assert out.startswith("module @")
    assert (out.count("stablehlo.while"), out.count("stablehlo.tanh")) == (loops, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 0", "--steps must be at least 1, but got 0."),
        ("--hidden-size -1", "hidden_size must be at least 1, but got -1."),
        ("gru --proj-size 2", "--proj-size is for lstm only"),
        ("grue", "'grue' is no file, and none of the modes"),
        ("--name rnn", "--name needs a FILE"),
        ("--training", "it needs --show"),
        ("rnn_tanh --platform tpu --show hlo", "optimised HLO needs a tpu device"),
        ("--platform cuda --implementation native", '"native" cannot run'),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    status, out, error = explain(capsys, arguments)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error


def test_a_file(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(everything().state_dict(), "gru")

    def lines(arguments):
        status = main(["explain", "--steps=6", "--batch=2", "--platform=tpu", *arguments.split()])
        return status, "".join(capsys.readouterr())

    assert lines("gru")[1].startswith("GRU(128, 256) on tpu")
    status, out = lines("./gru --name lstm --batch-first")
    assert status == 0
    assert out.startswith("LSTM(5, 7, num_layers=3, batch_first=True, bidirectional=True) on tpu")
    assert "float32[2, 6, 5]" in out
    assert lines("./gru --name gru_cell")[1].startswith("Recurrent(GRUCell) on tpu")
    assert "say hidden_size=7, not 8" in lines("./gru --name lstm --hidden-size 8")[1]
