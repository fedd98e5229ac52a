import io
import os
import re
import subprocess
import sys

import flax
import jax
from rich.console import Console

from fnrnn._backends.native import kernel_info
from fnrnn._cli import main
from fnrnn._cli.info import print_facts


def facts(output):
    return dict(re.split(r" {2,}", line.strip(), maxsplit=1) for line in output.splitlines())


def test_versions_devices_and_kernel(capsys):
    assert main(["info"]) == 0
    found = facts(capsys.readouterr().out)
    assert (found["jax"], found["flax"]) == (jax.__version__, flax.__version__)
    assert found["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    assert found["instruction set"] == kernel_info().instruction_set


def test_console_that_has_only_ascii():
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    print_facts(Console(file=file), {"text": "naïve\x1b"})
    assert facts(file.buffer.getvalue().decode()) == {"text": r"na\xefve\x1b"}


def test_says_why_there_is_no_kernel_and_no_device(tmp_path):
    broken = {"FNRNN_KERNEL": str(tmp_path / "absent.so"), "JAX_PLATFORMS": "abacus"}
    command = [sys.executable, "-m", "fnrnn", "info"]
    result = subprocess.run(command, env=os.environ | broken, capture_output=True, check=True)
    found = facts(result.stdout.decode())
    assert re.match(r"none: .*does not load.*absent\.so", found["kernel"])
    assert re.match(r"none: .*abacus", found["devices"])
    assert "instruction set" not in found
