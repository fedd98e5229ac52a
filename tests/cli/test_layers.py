import json

import torch

from fnrnn._cli import main
from tests.checkpoint.models import make


def layers(capsys, tmp_path, value, *flags):
    torch.save(value, tmp_path / "model.pt")
    assert main(["layers", str(tmp_path / "model.pt"), *flags]) == 0
    return capsys.readouterr()


def test_table(capsys, tmp_path):
    modules = {"encoder": make("gru"), "long" * 40: make("lstm_projected")}
    rows = [line.split() for line in layers(capsys, tmp_path, modules).out.splitlines()[2:]]
    counts = [f"{sum(p.numel() for p in module.parameters()):,}" for module in modules.values()]
    assert rows == [
        ["encoder", "GRU", "5", "7", "3", counts[0], "bidirectional"],
        ["long" * 40, "LSTM", "5", "7", "3", counts[1], "no", "bias,", "proj_size=3"],
    ]


def test_json(capsys, tmp_path):
    (found,) = json.loads(layers(capsys, tmp_path, {"cell": make("gru_cell")}, "--json").out)
    sizes = {"input_size": 5, "hidden_size": 7, "num_layers": 1, "proj_size": 0}
    assert (
        found == {"name": "cell", "kind": "GRUCell", "bidirectional": False, "bias": False} | sizes
    )


def test_names_stay_text(capsys, tmp_path):
    output = layers(capsys, tmp_path, {"[bold]a[/red]:smile:\x1b[2J": make("gru_cell")}).out
    assert r"[bold]a[/red]:smile:\x1b[2J" in output


def test_layer_that_cannot_be_listed_is_one_line(capsys, tmp_path):
    output = layers(capsys, tmp_path, {"rnn.weight_ih_l0": torch.ones(2, 2)})
    assert "no recurrent layer" in output.out
    (line,) = output.err.splitlines()
    assert "'rnn' cannot be loaded" in line


def test_mistakes_are_one_line(capsys, tmp_path):
    (tmp_path / "empty").touch()
    for name, cause in [("empty", "the file is empty."), ("absent", "No such file or directory")]:
        assert main(["layers", str(tmp_path / name)]) == 1
        assert capsys.readouterr() == ("", f"fnrnn layers: {tmp_path / name}: {cause}\n")
