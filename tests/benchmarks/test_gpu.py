import json
import time

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import h100, measure, timers

HLO = """HloModule example

%fused (p: bf16[2,2]) -> f32[2,2] {
  %p = bf16[2,2]{1,0} parameter(0)
  ROOT %dot.1 = f32[2,2]{1,0} dot(%p, %p), lhs_contracting_dims={1}
}

%body (carry: (s32[], bf16[2,2])) -> (s32[], bf16[2,2]) {
  %carry = (s32[], bf16[2,2]{1,0}) parameter(0)
  %h = bf16[2,2]{1,0} get-tuple-element(%carry), index=1
  %u = f32[2,2]{1,0} fusion(%h), kind=kCustom, calls=%fused
  %v = (bf16[2,2]{1,0}, s8[4]{0}) custom-call(%u, %u), custom_call_target="__cublas$gemm"
  ROOT %next = (s32[], bf16[2,2]{1,0}) tuple(%v)
}

ENTRY %main (x: bf16[2,2]) -> (s32[], bf16[2,2]) {
  %x = bf16[2,2]{1,0} parameter(0)
  %y = bf16[2,2]{1,0} copy(%x)
  ROOT %w = (s32[], bf16[2,2]{1,0}) while(%y), body=%body, config={"known_trip_count":{"n":"5"}}
}
"""


def test_launches_count_a_loop_once_per_trip():
    assert h100.launches(HLO) == {"copy": 1, "fusion": 5, "custom-call": 5}
    with pytest.raises(ValueError, match="depends on the data"):
        h100.launches(HLO.replace("known_trip_count", "other"))


def test_launches_read_what_xla_writes():
    def count(steps):
        def loop(h):
            return jax.lax.fori_loop(0, steps, lambda _, h: jnp.tanh(h @ h), h)

        return h100.launches(jax.jit(loop).lower(jnp.eye(64)).compile().as_text()).total()

    assert count(200) - count(100) in range(200, 1000, 100)


def test_products_cover_fusions_and_cublas():
    assert h100.products(HLO) == {("bf16", "bf16", "f32"), ("f32", "f32", "bf16")}


@pytest.mark.slow
def test_measure_on_the_cpu(tmp_path, capsys):
    output = tmp_path / "new" / "gpu.json"
    small = ["--cpu", "--sizes", *"2234", "--modes=rnn_tanh", "--dtypes=bfloat16", "--unrolls=1"]
    keyword = "saturated_gates and xla and rnn_tanh"
    assert measure.main([*small, "-k", keyword, "--output", str(output)]) == 0
    result = json.loads(output.read_text())
    assert (result["tests"], result["failures"]) == (1, [])
    assert all(record["milliseconds"] > 0 for record in result["times"])
    names = [record["contender"] for record in result["times"]]
    printed = capsys.readouterr().out
    for name in "PyTorch", "Flax", "xla", "xla, unroll 1", "xla, loops in command buffers":
        assert names.count(name) == 2
        assert f" | {name} |" in printed


@pytest.mark.slow
def test_measure_tests_and_times_a_scan(tmp_path):
    output = tmp_path / "gpu.json"
    small = ["--cpu", "--sizes", *"2234", "--modes=gru", "--contenders", *timers.SCANS]
    assert measure.main([*small, "-k", "no_input", "--output", str(output)]) == 0
    result = json.loads(output.read_text())
    assert result["tests"] == 1
    assert [record["contender"] for record in result["times"]] == ["scan", "lax.scan"] * 2


def test_a_failure_or_the_time_limit_is_reported_with_the_output_so_far():
    script = "print('partial'); raise SystemExit('broken')"
    output, failure = measure.python(["-c", script], True, time.monotonic() + 600)
    assert (output, failure) == ("partial\n", "partial\nbroken\n")
    _, failure = measure.python(["-c", "while True: pass"], True, time.monotonic())
    assert failure == "stopped at the time limit"
