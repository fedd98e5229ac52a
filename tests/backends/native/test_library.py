"""Loading the kernel, its settings, and its own checks."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from fnrnn._backends import library
from fnrnn._backends.native import ffi


def lowered():
    params = fnrnn.init_params(jax.random.key(0), "gru", 3, 5)
    return jax.jit(lambda x: fnrnn.gru(x, None, params)).lower(np.ones((4, 2, 3), np.float32))


def python(script, **environment):
    command = [sys.executable, "-W", "always", "-c", script]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_instruction_set_can_be_chosen(monkeypatch):
    for name in library.load().instruction_sets:
        monkeypatch.setenv("FNRNN_INSTRUCTION_SET", name)
        assert f'instruction_set = "{name}"' in lowered().as_text()


@pytest.mark.parametrize("name", ["FNRNN_INSTRUCTION_SET", "FNRNN_NUM_THREADS"])
def test_a_bad_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "many")
    with pytest.raises(ValueError, match=f"{name} must be .* 'many'"):
        lowered()


def test_without_a_kernel_xla_serves_and_the_user_is_told_once(tmp_path):
    script = """
import jax, numpy as np, fnrnn
params, x = fnrnn.init_params(jax.random.key(0), "gru", 3, 5), np.ones((4, 2, 3), np.float32)
expected = fnrnn.gru(x, None, params, implementation="reference")[0]
np.testing.assert_allclose(fnrnn.gru(x, None, params)[0], expected, atol=1e-6)
fnrnn.gru(x[:2], None, params), fnrnn.gelu(x)
try:
    fnrnn.gru(x, None, params, implementation="native")
except ValueError as error:
    print(error)
"""
    done = python(script, FNRNN_KERNEL=str(tmp_path / "missing.so"))
    assert done.stderr.count("install a C++17 compiler") == 1
    assert 'implementation="native" cannot run' in done.stdout


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, t, k: a.update(sequence_0=a["sequence_0"][1:]), "24 elements, but has 18"),
        (lambda a, t, k: a.update(state_0_0=a["state_0_0"].astype(jnp.int32)), "wrong dtype"),
        (lambda a, t, k: a.update(weight_0_1=a["weight_0_1"][1:]), "weight_0_1 must have 75"),
        (lambda a, t, k: t.pop("scratch"), "scratch is missing"),
        (lambda a, t, k: t.update(scratch=t["output_0"]), "scratch must have"),
        (lambda a, t, k: k.update(instruction_set="mmx"), "does not run the instruction set mmx"),
        (lambda a, t, k: k.update(program=-k["program"]), "out of range"),
        (lambda a, t, k: k.update(program=k["program"][:-1]), "cut short"),
        (lambda a, t, k: k.update(program=np.append(k["program"], 0)), "words to spare"),
    ],
)
def test_the_kernel_checks_its_buffers(monkeypatch, spoil, message):
    invoke = ffi.invoke

    def spoiled(handler, arguments, types, **attributes):
        spoil(arguments, types, attributes)
        return invoke(handler, arguments, types, **attributes)

    monkeypatch.setattr(ffi, "invoke", spoiled)
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.block_until_ready(lowered().compile()(np.ones((4, 2, 3), np.float32)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs madvise and /proc")
def test_huge_pages_are_advised_only_inside_a_result():
    script = """
import json, re, numpy as np, fnrnn
y = fnrnn.gelu(np.ones(1_300_001, np.float32)).block_until_ready()
text = open("/proc/self/smaps").read()
maps = re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", text, re.M | re.S)
start = y.unsafe_buffer_pointer()
print(json.dumps([[int(a, 16) - start, int(b, 16) - start] for a, b, f in maps if " hg" in f]))
"""
    advised = json.loads(python(script, NUMPY_MADVISE_HUGEPAGE="0").stdout)
    size = 4 * 1_300_001
    touching = [(begin, end) for begin, end in advised if begin < size and end > 0]
    assert len(touching) == os.path.exists("/sys/kernel/mm/transparent_hugepage")
    assert all(begin >= 0 and end <= size for begin, end in touching)


def test_sizes_past_32_bits():
    params = fnrnn.init_params(jax.random.key(0), "gru", 1, 8, bidirectional=True)

    def temporaries(batch):
        types = [jax.ShapeDtypeStruct((2**20, batch, *s), t) for s, t in (((1,), "f"), ((), bool))]
        run = jax.jit(lambda x, mask: fnrnn.gru(x, None, params, mask=mask))
        return run.lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert 2**35 < temporaries(2**12) < 2**35 + 2**30  # Each step's time, and little else.
    with pytest.raises(ValueError, match="too large"):
        temporaries(2**30)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
def test_a_failed_allocation_is_an_exception():
    script = """
import resource; resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
import jax, numpy as np, fnrnn
params = fnrnn.init_params(jax.random.key(0), "rnn_tanh", 1, 2048)
try:
    jax.block_until_ready(fnrnn.rnn_tanh(np.zeros((4096, 4096, 1), np.float32), None, params))
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    assert "memory" in python(script).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
@pytest.mark.parametrize("cores", [1, 2])
def test_a_crowded_thread_pool_makes_progress(cores):
    """Eight callers each ask for six threads, and two independent layers run on pool workers."""
    script = f"""
import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np, fnrnn
params = fnrnn.init_params(jax.random.key(0), "lstm", 16, 320)
x = np.random.default_rng(0).standard_normal((20, 4, 16)).astype(np.float32)
def gradient(name):
    run = lambda p, x: fnrnn.lstm(x, None, p, implementation=name)[0].sum()
    return jax.jit(jax.grad(lambda p: run(p, x) + run(p, x[::-1])))
native = gradient("native")
first = native(params)["weight_hh_l0"]
np.testing.assert_allclose(first, gradient("xla")(params)["weight_hh_l0"], atol=1e-4)
with ThreadPoolExecutor(8) as pool:
    same = pool.map(lambda _: np.array_equal(native(params)["weight_hh_l0"], first), range(48))
    print(sum(same))
"""
    assert python(script, FNRNN_NUM_THREADS="6").stdout.strip() == "48"
