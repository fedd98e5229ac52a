from collections import Counter

import pytest

import fnrnn
from tests.checkpoint import fuzz

NAMES = (
    *("ours.safetensors", "ours.onnx", "zip", "legacy", "module", "legacy_module"),
    *("torchscript", "npz", "torch.onnx"),
    *("pickle", "h5", "keras", "model.safetensors", "variant.onnx", "ours.pt", "bundle"),
)


def test_every_sample_is_fuzzed():
    assert set(NAMES) == fuzz.samples().keys()


@pytest.mark.parametrize("name", NAMES)
def test_mutants_load_or_are_refused(name, tmp_path):
    outcomes = Counter(fuzz.try_reading(name, seed, tmp_path / "mutant") for seed in range(100))
    assert outcomes.keys() == {"read", "refused"}


@pytest.mark.parametrize("name", NAMES)
def test_truncation_is_always_noticed(name, write):
    data = fuzz.samples()[name]
    for size in {*range(1, 30), *range(30, len(data), 211), *range(len(data) - 30, len(data))}:
        with pytest.raises(fnrnn.CheckpointError, match="truncated"):
            fnrnn.list_layers(write(data[:size], f"{size}"))
