"""How many threads a call is divided for, what that costs in memory, and calls under load."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fnrnn
from fnrnn._backends.native import kernel_info, threads

V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/cpu,cpuacct/"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {V2 + "cpu.max": "200000 100000\n"}, 2),
        ("0::/", {V2 + "cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {V2 + "a/cpu.max": "250000 100000", V2 + "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/a", {V2 + "a/cpu.max": "5000 100000"}, 1),
        (
            "5:memory:/docker/x\n4:cpu,cpuacct:/docker/x",
            {V1 + "cpu.cfs_quota_us": "400000\n", V1 + "cpu.cfs_period_us": "100000\n"},
            4,
        ),
        (
            "4:cpu,cpuacct:/",
            {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "1000"},
            None,
        ),
        (None, {}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, expected):
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.quota(tmp_path) == expected


def test_the_quota_bounds_the_cores_of_a_large_host(monkeypatch):
    monkeypatch.delenv("FNRNN_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192))
    for quota, expected in (2, 2), (None, 192), (500, 192):
        monkeypatch.setattr(threads, "quota", lambda quota=quota: quota)
        assert kernel_info().threads == expected


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("lstm", (20, 256, 1024, 1024)),
        ("lstm", (20, 256, 352, 352)),
        ("gru", (25, 4096, 128, 128)),
        ("lstm", (16, 5, 100, 1000)),
        ("lstm", (10, 64, 1024, 1024)),
        ("rnn_tanh", (35, 20, 650, 650)),
    ],
)
def test_a_thread_count_cannot_multiply_the_memory(monkeypatch, mode, sizes):
    params = jax.eval_shape(lambda: fnrnn.init_params(jax.random.key(0), mode, *sizes[2:]))

    def temporaries(name):
        def loss(params, x):
            return (getattr(fnrnn, mode)(x, None, params, implementation=name)[0] ** 2).sum()

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(
            params, jax.ShapeDtypeStruct(sizes[:3], "f")
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    bound = 1.5 * temporaries("xla") + 8e6
    for count in 2, 16, 128, 192, 4096:
        monkeypatch.setenv("FNRNN_NUM_THREADS", str(count))
        assert temporaries("native") <= bound, count


@pytest.mark.slow
def test_a_short_soak():
    """It begins with the calls that could fill XLA's queue with helpers that never start."""
    command = [sys.executable, "-m", "benchmarks.cpu.soak", "--seconds", "3"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all with the same bits" in done.stdout
