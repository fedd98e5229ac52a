"""The sequence-to-sequence example learns the same with `accelerate` as without."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnrnn
from tests.tolerance import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_all_its_scans_run_in_the_kernel_and_give_the_same(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, rng = importlib.import_module("spelling_to_sound"), np.random.default_rng(0)
    letters, phonemes = rng.integers(1, 27, (2, 5, example.LONGEST), np.int32)
    letters[0, 3:] = phonemes[1, 6:] = example.END
    arguments = example.initial_params(27), letters
    with jax.numpy_rank_promotion("allow"):
        for function, rest in (example.loss, [phonemes]), (example.decode, []):
            lowered = jax.jit(fnrnn.accelerate(function)).lower(*arguments, *rest)
            assert lowered.as_text().count("custom_call @fnrnn_layer") == 3
            assert_close(lowered.compile()(*arguments, *rest), jax.jit(function)(*arguments, *rest))
        ours, theirs = (
            jax.jit(jax.grad(f)) for f in (fnrnn.accelerate(example.loss), example.loss)
        )
        assert_close(ours(*arguments, phonemes), theirs(*arguments, phonemes))


@pytest.mark.slow
def test_it_learns_to_pronounce():
    command = [sys.executable, EXAMPLES / "spelling_to_sound.py", "--steps", "300"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    ours, theirs = map(float, re.findall(r"got ([\d.]+)% right", output))
    assert ours > 25
    assert abs(ours - theirs) < 2
