import pytest

from fnrnn._cli import main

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
        ("--training", "it needs --show"),
        ("rnn_tanh --platform tpu --show hlo", "optimised HLO needs a tpu device"),
        ("--platform cuda --implementation native", '"native" cannot run'),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
    status, out, error = explain(capsys, arguments)
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error
