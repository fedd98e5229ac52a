"""JAX's everyday tools, on the default path. With no PyTorch, so the newest JAX runs it too."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

import fnrnn
from tests.engine.test_transforms import INPUT, B, T, make_params, normal, score
from tests.tolerance import assert_close


def python(script, *arguments, **environment):
    command = [sys.executable, "-W", "always", "-c", script, *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done


WRAPPERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: score(f(x))),
    "jit of grad": lambda f: jax.jit(jax.grad(lambda x: score(f(x)))),
    "vmap": lambda f: lambda x: jax.vmap(f, 1)(x),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_debug_nans(wrap):
    params, x = make_params("gru"), normal(0, T, B, INPUT)
    gru = wrap(lambda x: fnrnn.gru(x, None, params))
    with jax.debug_nans(True):
        assert_close(gru(x), wrap(lambda x: fnrnn.gru(x, None, params, implementation="xla"))(x))
        x[2, 0, :2] = np.inf, -np.inf
        with pytest.raises(FloatingPointError, match=r"\(nan\)"):
            wrap(lambda x: fnrnn.gru(x, None, params))(x)


@pytest.mark.parametrize("wrap", [WRAPPERS["eager"], jax.jit])
def test_debug_infs_and_gelu(wrap):
    params = jax.tree.map(lambda a: np.abs(a) * 1e30, make_params("rnn_relu"))
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\).*rnn_relu"):
        wrap(lambda x: fnrnn.rnn_relu(x, None, params))(np.ones((T, B, INPUT), np.float32))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\).*gelu"):
        wrap(fnrnn.gelu)(np.float32([1, np.nan]))


def test_a_nan_that_only_the_backward_pass_makes():
    params = make_params("gru")
    _, vjp = jax.vjp(lambda x: fnrnn.gru(x, None, params)[0], normal(0, T, B, INPUT))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="gru_backward"):
        vjp(np.full((T, B, 6), np.inf, np.float32))


def layer(x, params, **options):
    return fnrnn.lstm(x, None, params, **options)[1][0]


@pytest.mark.parametrize(
    ("function", "shape", "members"),
    [
        (layer, (400, 64, 64), ()),
        (partial(layer, checkpoint_every=1), (400, 64, 64), ()),
        (jax.vmap(layer, (None, 0)), (1, 1000, 64), (4,)),
        (lambda x, params: fnrnn.gelu(x), (2**27,), ()),
    ],
    ids=["one call", "chunks", "members", "gelu"],
)
def test_a_long_call_is_dispatched_and_not_waited_for(function, shape, members):
    params = make_params("lstm", *members, input_size=64, hidden_size=384)
    compiled = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, "float32"), params).compile()
    # XLA runs a program on the caller's thread if it counts fewer operations than this.
    assert compiled.cost_analysis()["flops"] > 1000


def test_a_short_call_stays_on_the_callers_thread():
    lowered = jax.jit(layer).lower(normal(0, T, B, INPUT), make_params("lstm"))
    assert "ballast" not in lowered.as_text()


def test_ctrl_c_interrupts_the_wait_for_a_call_that_takes_minutes():
    script = """
import os, signal, jax, numpy as np, fnrnn
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
params = fnrnn.init_params(jax.random.key(0), "lstm", 1, 2048)
run = jax.jit(lambda x, p: fnrnn.lstm(x, None, p, checkpoint_every=100)[1][0])
try:
    result = run(np.zeros((1_000_000, 1, 1), np.float32), params)
    print("dispatched", flush=True)
    result.block_until_ready()
except KeyboardInterrupt:
    os._exit(42)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"dispatched\n"
            # JAX misses a signal that comes just as its wait begins.
            for _ in range(60):
                child.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
            assert child.returncode == 42
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("mode", "masked", "options"),
    [
        ("gru", False, {}),
        ("lstm", True, {"batch_first": True}),
        ("gru", False, {"checkpoint_every": 3}),
        ("lstm", True, {"checkpoint_every": 4}),
    ],
)
def test_export_with_symbolic_length_and_batch(mode, masked, options):
    params = make_params(mode, bidirectional=masked)

    def model(implementation, x, lengths, resets):
        masks = {"lengths": lengths, "resets": resets} if masked else {}
        run = partial(getattr(fnrnn, mode), implementation=implementation, **options, **masks)
        return run(x, None, params), jax.grad(lambda x: score(run(x, None, params)))(x)

    t, b = jax.export.symbolic_shape("t, b")
    order = -1 if options.get("batch_first") else 1
    shapes = [((*(t, b)[::order], INPUT), "float32"), ((b,), "int32"), ((t, b)[::order], "bool")]
    exported = jax.export.export(jax.jit(partial(model, "auto")), platforms=("cpu", "cuda"))(
        *(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    )
    for steps, batch in (1, 2), (8, 3):
        front, rng = (steps, batch)[::order], np.random.default_rng(steps)
        lengths = rng.integers(0, steps + 1, batch, np.int32)
        arguments = normal(0, *front, INPUT), lengths, rng.random(front) < 0.3
        assert_close(exported.call(*arguments), jax.jit(partial(model, "reference"))(*arguments))


@pytest.mark.parametrize("devices", ["1", "2"])
def test_the_persistent_cache_serves_a_new_process(tmp_path, devices):
    script = """
import sys, jax, numpy as np, fnrnn
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
rng = np.random.default_rng(0)
params = [rng.standard_normal(shape, np.float32) for shape in [(15, 3), (15, 5), 15, 15]]
mesh = jax.make_mesh((int(sys.argv[1]),), ("data",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((4, 2, 3), "f"), jax.NamedSharding(mesh, jax.P(None, "data")))
loss = lambda params, x: fnrnn.gelu(fnrnn.gru(x, None, params)[0]).sum()
print(np.asarray(jax.jit(jax.grad(loss))(params, x)[1]).sum(), sum(hits))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": str(devices == "2"),
    }
    (first, no_hits), (second, hits) = (
        python(script, devices, **settings).stdout.split() for _ in range(2)
    )
    assert (no_hits, hits) == ("0", "1")
    assert first == second != "0.0"
