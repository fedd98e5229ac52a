import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Compiling takes longer than training.
}
# JAX has no setting for the address that Gloo listens on, which would be the host's own.
ON_LOOPBACK = """
import functools, jaxlib._jax as runtime
make = runtime.make_gloo_tcp_collectives
runtime.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
from examples.data_parallel import main
main()
"""


@contextmanager
def running(directory, steps, count):
    """Start `count` processes, and kill any that are left on the way out or that hang."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", ON_LOOPBACK, directory, f"--steps={steps}", "--save-every=3"]
    command += [coordinator, f"--processes={count}"] if count > 1 else []
    with ExitStack() as stack:
        processes = []
        for index in range(count):
            process = subprocess.Popen(
                [*command, f"--process-id={index}"],
                cwd=Path(__file__).parents[2],
                env=os.environ | ENVIRONMENT,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            watchdog = threading.Timer(600, process.kill)
            watchdog.start()
            stack.callback(watchdog.cancel)
            stack.callback(process.kill)
        yield processes


def finish(directory, steps, count):
    with running(directory, steps, count) as processes:
        output = processes[0].stdout.read()
        assert [process.wait() for process in processes] == [0] * count, output
    return output


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+) loss (\S+)\n", output)}


@pytest.mark.slow
def test_two_processes_killed_and_restarted_match_one(tmp_path):
    before = ""
    with running(tmp_path / "two", 1_000_000, 2) as processes:
        # Saving step 6 waits for the checkpoint of step 3, so by step 7 there is one.
        while 7 not in losses(before):
            line = processes[0].stdout.readline()
            assert line, before
            before += line
    saved = max(int(path.name) for path in (tmp_path / "two").iterdir() if path.name.isdecimal())
    last = saved + 8

    after = finish(tmp_path / "two", last, 2)
    alone = losses(finish(tmp_path / "one", last, 1))

    assert f"resuming after step {saved}\n" in after
    assert list(losses(after)) == list(range(saved + 1, last + 1))
    for run in losses(before), losses(after):
        np.testing.assert_allclose(list(run.values()), [alone[step] for step in run], rtol=1e-5)
    assert alone[last] < alone[1]
