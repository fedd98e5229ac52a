"""What `explain` says of each loop, against what the model's own compiled program holds."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fnrnn
from tests.engine.test_tools import python
from tests.inspect.test_any_scan import (
    H0,
    LENGTHS,
    PARAMS,
    B,
    Dropping,
    H,
    I,
    T,
    X,
    gru_cell,
    leaky,
    through,
)
from tests.inspect.test_models import Model, two_blocks
from tests.inspect.test_scans import text
from tests.inspect.unrolled import filled

explain = partial(fnrnn.explain, platform="cpu")


def kernel_calls(function, *arguments):
    lowered = jax.jit(lambda *a: function(*a)).trace(*arguments).lower(lowering_platforms=("cpu",))
    return lowered.as_text().count("custom_call @fnrnn")


def line_of(function, marker):
    source, first = inspect.getsourcelines(function)
    return f"test_verdicts.py:{first + next(i for i, s in enumerate(source) if marker in s)}"


def decoder(model, x):
    def step(state, _):
        h = model.cell(model.table[...][state[1]], state[0])
        return (h, h.argsort(-1)[:, 1]), h

    return fnrnn.scan(step, (H0, jnp.zeros(B, int)), None, len(x))[1]


@pytest.mark.parametrize("at", [None, "cell", 0])
def test_a_cell_that_feeds_back_its_ranks_does_not_run_in_the_kernel(at):
    model = Model(decoder, cell=gru_cell(), table=nnx.Param(jnp.ones((H, I))))
    explanation = explain(model, X, at=at)
    assert kernel_calls(model, X) == 0
    assert explanation.implementation == "xla"
    (scan,) = explanation.scans
    assert scan.line.endswith(line_of(decoder, "fnrnn.scan"))
    causes = " ".join(reason.what for reason in scan.reasons)
    assert (
        f"sort, at {__file__.removesuffix('test_verdicts.py')}{line_of(decoder, 'argsort')}"
        in causes
    )
    assert explanation.inference.flops == 2 * T * B * 3 * H * (I + H)


def three_loops(params, x):
    good = lax.scan(partial(leaky, params), H0, x)[1]

    def mean(h, x):
        h, y = leaky(params, h, x)
        return h * h[np.arange(B), h.argmax(-1)][:, None], y.mean()

    means = lax.scan(mean, H0, x)[1]
    return good, means, lax.while_loop(lambda a: a < 9, lambda a: 2 * a, means[0] ** 2 + 1)


def test_every_loop_has_an_entry_that_says_what_runs_and_what_to_change():
    before, after = (explain(f, PARAMS, X) for f in (three_loops, fnrnn.accelerate(three_loops)))
    assert (
        kernel_calls(three_loops, PARAMS, X),
        kernel_calls(fnrnn.accelerate(three_loops), PARAMS, X),
    ) == (0, 1)
    assert [scan.implementation for scan in before.scans] == ["lax.scan", "lax.scan", "while_loop"]
    assert [scan.implementation for scan in after.scans] == ["native", "lax.scan", "while_loop"]
    assert "fnrnn.accelerate, and native runs it" in before.scans[0].reasons[0].rewrite
    assert after.scans[0].reasons == ()
    for explanation in before, after:
        lines = [line_of(three_loops, marker) for marker in ("good =", "means =", "while_loop")]
        assert [scan.line.rpartition("/")[2] for scan in explanation.scans] == lines
        ((what, rewrite),) = explanation.scans[1].reasons
        assert what.endswith(line_of(three_loops, "np.arange"))
        assert "take_along_axis" in rewrite
        assert "loop 1 lax.scan: scan" in text(explanation)
        assert rewrite in text(explanation)
    second = explain(fnrnn.accelerate(three_loops), PARAMS, X, at=1)
    assert (second.implementation, len(second.scans)) == ("lax.scan", 3)
    assert "custom_call @fnrnn" not in second.stablehlo
    assert "custom_call @fnrnn" in after.training.stablehlo
    last = explain(three_loops, PARAMS, X, at=2)
    assert last.training is None
    assert "JAX cannot differentiate" in text(last)


def test_a_model_of_several_layers_is_explained_as_a_whole():
    model = two_blocks()
    whole, *parts = (fnrnn.explain(model, X, LENGTHS, at=at, platform="tpu") for at in (None, 0, 1))
    assert [scan.path for scan in whole.scans] == ["blocks.0", "blocks.1"]
    assert whole.inference.flops == sum(part.inference.flops for part in parts)
    assert whole.parameter_bytes == sum(a.nbytes for a in fnrnn.state_dict(model).values())


def test_an_accelerated_module_with_dropout_has_one_loop_and_is_left_as_it_was():
    cell = Dropping(0)
    cell.num_feature_axes = 1
    model = nnx.RNN(cell, time_major=True)
    fast = fnrnn.accelerate(model)
    (scan,) = explain(fast, X, initial_carry=H0).scans
    assert (scan.path, scan.what, scan.implementation) == ("cell", "Dropping", "native")
    trace = fnrnn.trace(fast, X, initial_carry=H0)
    np.testing.assert_allclose(trace.gate("output"), model(X, initial_carry=H0), atol=1e-6)


def test_accelerate_outside_grad_is_named_as_the_cause():
    def loss(params, x):
        return through(lax.scan, params, x).sum()

    outside = explain(fnrnn.accelerate(jax.grad(loss)), PARAMS, X)
    assert len(outside.scans) == 2
    assert all("accelerate inside grad" in scan.reasons[0].rewrite for scan in outside.scans)
    with pytest.raises(ValueError, match="Pass the function without grad"):
        explain(jax.grad(fnrnn.accelerate(loss)), PARAMS, X)


def test_the_loops_inside_a_loop_are_counted_for_each_of_its_steps():
    def batches(params, xs):
        return lax.map(partial(through, fnrnn.scan, params), xs)

    explanation = explain(batches, PARAMS, np.stack([X] * 7))
    assert explanation.implementation == "lax.scan and native"
    assert explanation.inference.flops == 7 * T * B * 2 * (I + H) * 2 * H


def test_one_small_step_of_a_cell_is_left_to_xla():
    model = Model(lambda m, x: m.cell(x[1], m.cell(x[0])), cell=gru_cell())
    explanation = explain(model, X)
    assert kernel_calls(model, X) == 0
    assert (explanation.implementation, explanation.scans) == ("xla", [])
    assert "2 calls" in str(explanation)


def test_a_step_that_fails_is_not_taken_for_a_model():
    with pytest.raises(TypeError, match="carry input and carry output must have equal types"):
        explain(lambda h, x: (h[:1], x), X, H0)


ON_A_MESH = """
import jax; jax.config.update("jax_num_cpu_devices", 2)
import jax.numpy as jnp, numpy as np, fnrnn
from jax.sharding import PartitionSpec as P
rng = np.random.default_rng(0)
u, x = rng.standard_normal((5, 5), np.float32), rng.standard_normal((7, 4, 5), np.float32)
def run(u, x):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ u + x),) * 2, x[0], x)[1]
rows = P(None, "rows")
with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
    sharded = jax.device_put(x, rows)
    mapped = jax.shard_map(run, in_specs=(P(), rows), out_specs=rows)
    for f in run, mapped:
        print(*(fnrnn.explain(g, u, sharded).implementation for g in (f, fnrnn.accelerate(f))))
    fast = fnrnn.accelerate(run)
    states = fnrnn.trace(fast, u, sharded).gate("state")
    np.testing.assert_allclose(states, run(u, sharded), atol=1e-5)
    print(fnrnn.gradient_flow(fast, u, sharded).norm().shape)
    try:
        fnrnn.trace(mapped, u, sharded)
    except ValueError as error:
        print(str(error).rpartition(": it ")[2])
import sys; assert "flax" not in sys.modules
"""


@pytest.mark.slow
def test_on_a_mesh_and_without_flax():
    lines = python(ON_A_MESH).stdout.splitlines()
    assert lines == ["lax.scan native", "lax.scan native", "(7,)", "lies inside shard_map."]


def test_a_reference_layer_that_accelerate_has_taken_is_not_reported_as_the_reference():
    gru = filled(fnrnn.GRU, I, H, implementation="reference")
    assert kernel_calls(fnrnn.accelerate(gru), X) == 1
    assert explain(fnrnn.accelerate(gru), X).implementation == "native"
    assert explain(gru, X).implementation == "reference"
