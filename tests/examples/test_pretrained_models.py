"""The examples that run published weights, as a user without PyTorch would start them."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_TORCH = """
import os, runpy, sys
sys.modules["torch"] = sys.modules["onnx"] = None
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(script, *arguments):
    command = [sys.executable, "-c", WITHOUT_TORCH, EXAMPLES / script, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
def test_voice_activity_agrees_with_the_labels():
    lines = run("voice_activity.py").splitlines()
    assert lines[-1] == "agrees with the labels on 98.08% of 937 frames"
    assert "speech from 21.82 s to 29.98 s" in lines


@pytest.mark.slow
def test_pronunciation_is_the_published_one():
    output = run("pronounce.py", "activationist")
    assert output == "activationist: AE2 K T IH0 V EY1 SH AH0 N IH0 S T\n"
