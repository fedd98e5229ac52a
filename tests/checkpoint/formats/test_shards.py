import json

import pytest
import safetensors.torch
import torch

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_layer, assert_same_tensors, make

NAMES = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
INDEX = "model.safetensors.index.json"


def write_set(folder, cut):
    """A whole cell and the first `cut` tensors of an LSTM, and then the rest of those."""
    state = make("gru_cell").state_dict(prefix="cell.") | make("lstm").state_dict(prefix="rnn.")
    places = {key: NAMES[index >= 2 + cut] for index, key in enumerate(state)}
    for name in NAMES:
        own = {key: tensor for key, tensor in state.items() if places[key] == name}
        safetensors.torch.save_file(own, folder / name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": places}))
    return state


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_index_and_folder_load_whole(encoding, tmp_path):
    state = write_set(tmp_path, 16)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text(), encoding)
    for path in (tmp_path, tmp_path / INDEX):
        assert_same_tensors(fnrnn.read_tensors(path), state)
        assert_same_layer(fnrnn.load(path, "rnn", batch_first=False), make("lstm"))


@pytest.mark.parametrize("cut", [16, 23], ids=["between layers", "before a bias"])
def test_lone_shard_gives_only_what_it_has_whole(cut, tmp_path):
    write_set(tmp_path, cut)
    assert_same_layer(fnrnn.load(tmp_path / NAMES[0], "cell"), make("gru_cell"))
    for name in NAMES:
        with pytest.raises(CheckpointError, match=f"in another shard, so load '{INDEX}'"):
            fnrnn.load(tmp_path / name, "rnn")
    (tmp_path / INDEX).unlink()
    with (tmp_path / NAMES[0]).open("rb") as file:
        for source in tmp_path / NAMES[0], file:
            with pytest.raises(CheckpointError, match=r"one shard of several.*put all the shards"):
                fnrnn.load(source, "rnn", batch_first=False, strict=False)
    assert "cell.weight_ih" in fnrnn.read_tensors(tmp_path / NAMES[0])
    with pytest.raises(CheckpointError, match="several checkpoints"):
        fnrnn.load(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (NAMES[1], "absent", "the shard 'absent' cannot be read: No such file"),
        (NAMES[1], f"../{NAMES[1]}", "outside the index's folder"),
        (NAMES[1], NAMES[0], "which lacks it"),
        (f'"cell.weight_ih": "{NAMES[0]}", ', "", "does not list 'cell.weight_ih'"),
        ("weight_map", "other", "no weight_map"),
        ("}}", "", "truncated"),
    ],
)
def test_damaged_index(old, new, message, tmp_path):
    write_set(tmp_path, 16)
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=message):
        fnrnn.list_layers(tmp_path)


def test_layers_that_share_a_weight(tmp_path):
    model = torch.nn.ModuleList([make("lstm_cell"), torch.nn.LSTMCell(5, 7)])
    model[1].bias_hh = model[0].bias_hh
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert_same_layer(fnrnn.load(tmp_path, "1"), model[1])
