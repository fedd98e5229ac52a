"""The kernel's build for the host under AddressSanitizer and ThreadSanitizer, through the handler.

Each run ends with a kernel that has a fault put in, which the sanitizer must catch.
"""

import os
import subprocess
import sys

import pytest

from tests.backends.cuda import emulation, exercise

SCRIPT = """
import sys
from fnrnn._backends.cuda import launch
from tests.backends.cuda import emulation, exercise
from tests import compiling
compiling.hurry()
with emulation.emulated():
    for check in exercise.CHECKS:
        check()
        print("passed", flush=True)
    read = launch._file
    launch._file = lambda name: read(name).replace(*sys.argv[1:])
    exercise.CHECKS[0]()
"""


@pytest.mark.parametrize(
    ("sanitizer", "runtime", "fault", "report"),
    [
        ("thread", "libtsan.so", ("__syncthreads();  // Step n", "//"), "data race"),
        ("address", "libasan.so", ("t < args_.steps", "t <= args_.steps"), "heap-buffer-overflow"),
    ],
    ids=["a missing barrier", "a step too many"],
)
@pytest.mark.slow
def test_the_kernel_is_clean_and_a_fault_is_caught(sanitizer, runtime, fault, report):
    # Python is not linked to the C++ library, whose exceptions the sanitizer must find at once.
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (runtime, "libstdc++.so")
    ]
    environment = {
        "JAX_PLATFORMS": "cpu",
        "FNRNN_TEST_SANITIZER": sanitizer,
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0 malloc_context_size=0 quarantine_size_mb=1",
        "TSAN_OPTIONS": "ignore_noninstrumented_modules=1 halt_on_error=1",
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *fault],
        cwd=emulation.HERE.parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.stdout.count("passed") == len(exercise.CHECKS), done.stderr
    assert f"Sanitizer: {report}" in done.stderr
    assert "fnrnn_forward" in done.stderr
