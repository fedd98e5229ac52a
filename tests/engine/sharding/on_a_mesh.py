"""A sharded batch gives one device's results, and nothing but weight gradients is communicated.

Run alone with `JAX_NUM_CPU_DEVICES=4 pytest tests/engine/sharding/on_a_mesh.py`.
It needs no PyTorch.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fnrnn
from benchmarks.gpu.h100 import launches
from fnrnn._backends.xla import schedule
from tests.compiling import quickly
from tests.tolerance import assert_close
from tests.tracing import fuzz, hazards

STEPS, BATCH, INPUT, HIDDEN = 11, 8, 3, 5
AXES = ("automatic", "explicit", "manual")


class Problem(NamedTuple):
    """`call(implementation, params, data, key)` gives arrays sharded on their axis `axis`."""

    call: Callable[..., Any]
    params: dict
    data: dict
    axis: int
    chunks: int = 1


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def init(*arguments, **options):
    shapes = jax.eval_shape(lambda: fnrnn.init_params(jax.random.key(0), *arguments, **options))
    rng = np.random.default_rng(0)
    return {name: rng.uniform(-0.5, 0.5, s.shape).astype(np.float32) for name, s in shapes.items()}


def stacked(implementation, params, data, key):
    y, state = fnrnn.lstm(
        data["x"], None, params, dropout=0.3, train=True, batch_first=True, key=key,
        lengths=data["lengths"], resets=data["resets"], implementation=implementation,
    )  # fmt: skip
    return y, [part.swapaxes(0, 1) for part in state]


def bidirectional(implementation, params, data, key):
    return fnrnn.rnn_tanh(data["x"], data["hx"], params, implementation=implementation)


def chunked(implementation, params, data, key):
    return fnrnn.gru(
        data["x"], data["hx"], params, lengths=data["lengths"][0], checkpoint_every=4,
        implementation=implementation,
    )  # fmt: skip


def mapped(implementation, params, data, key):
    def row(x, length):
        return fnrnn.gru(x, None, params, lengths=length, implementation=implementation)

    return jax.vmap(row)(data["x"], data["lengths"])


def gelu(implementation, params, data, key):
    return fnrnn.gelu(data["x"] @ params["w"], implementation=implementation)


def own_step(params, keep, function, h, x):
    with jax.numpy_rank_promotion("allow"):
        a = jnp.concatenate([h * keep, x], -1) @ params["w"] + params["bias"]
    first, second = jnp.split(jax.nn.standardize(a, epsilon=0.1), 2, -1)
    h = function(jax.nn.softplus(first) * jax.nn.sigmoid(second) - params["leak"] * h)
    return h, (h, h.max(-1))


def own(implementation, params, data, key, function=jnp.tanh, checkpoint_every=None):
    h, ys = fnrnn.scan(
        partial(own_step, params, data["keep"], function), data["hx"], data["x"].swapaxes(0, 1),
        mask=data["mask"].T, resets=data["resets"].T, reset_state=jnp.cos(data["hx"]),
        reverse=True, checkpoint_every=checkpoint_every, implementation=implementation,
    )  # fmt: skip
    return h, [y.swapaxes(0, 1) for y in ys]


def own_mapped(implementation, params, data, key):
    def row(keep, hx, x, length):
        step = partial(own_step, params, keep, jnp.tanh)
        return fnrnn.scan(step, hx, x, lengths=length, implementation=implementation)

    return jax.vmap(row)(data["keep"], data["hx"], data["x"], data["lengths"])


LENGTHS = np.int32([11, 0, 4, 7, 1, 11, 9, 5])
ROWS = {"x": normal(BATCH, STEPS, INPUT), "lengths": LENGTHS}
OWN_PARAMS = {
    "w": normal(HIDDEN + INPUT, 2 * HIDDEN),
    "bias": normal(2 * HIDDEN),
    "leak": np.float32(0.3),
}
OWN_ROWS = ROWS | {
    "hx": normal(BATCH, HIDDEN),
    "keep": normal(BATCH, HIDDEN, 2)[..., 0] > -1,
    "mask": normal(BATCH, STEPS) > -0.6,
    "resets": normal(STEPS, BATCH).T > 0.7,
}
PROBLEMS = {
    "stacked": Problem(
        stacked,
        init("lstm", INPUT, HIDDEN, num_layers=2, proj_size=4),
        ROWS | {"resets": normal(BATCH, STEPS) > 0.7},
        axis=0,
    ),
    "bidirectional": Problem(
        bidirectional,
        init("rnn_tanh", INPUT, HIDDEN, bidirectional=True),
        {"x": normal(STEPS, BATCH, INPUT), "hx": normal(2, BATCH, HIDDEN)},
        axis=1,
    ),
    "chunked": Problem(
        chunked,
        init("gru", INPUT, HIDDEN),
        {"x": normal(12, BATCH, INPUT), "hx": normal(1, BATCH, HIDDEN), "lengths": LENGTHS[None]},
        axis=1,
        chunks=3,
    ),
    "mapped": Problem(mapped, init("gru", INPUT, HIDDEN), ROWS, axis=0),
    "gelu": Problem(gelu, {"w": normal(INPUT, HIDDEN)}, {"x": ROWS["x"]}, axis=0),
    "own": Problem(own, OWN_PARAMS, OWN_ROWS, axis=0),
    "own_chunked": Problem(partial(own, checkpoint_every=11), OWN_PARAMS, OWN_ROWS, axis=0),
    "own_mapped": Problem(own_mapped, OWN_PARAMS, OWN_ROWS, axis=0),
}


def with_gradients(function):
    """The results of `function(params, data)`, and the gradients of a loss of them."""

    def loss(params, data):
        results = function(params, data)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(results)), results

    def both(params, data):
        (d_params, d_data), results = jax.grad(loss, (0, 1), True, allow_int=True)(params, data)
        return results, d_params, {name: d_data[name] for name in data.keys() & {"x", "hx"}}

    return jax.jit(both)


def on_a_shard(problem, implementation, params, data):
    key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("data"))
    return problem.call(implementation, params, data, key)


@cache
def on_one_device(name, shards):
    """The reference's results. With `shards`, each of that many draws its own dropout mask."""
    problem = PROBLEMS[name]
    axis = problem.axis

    def function(params, data):
        if shards is None:
            return problem.call("reference", params, data, jax.random.key(0))
        data = jax.tree.map(lambda a: jnp.stack(jnp.split(a, shards, axis)), data)
        shard = partial(on_a_shard, problem, "reference", params)
        results = jax.vmap(shard, axis_name="data")(data)
        return jax.tree.map(lambda a: jnp.concatenate(list(a), axis), results)

    return with_gradients(function)(problem.params, problem.data)


def check(name, implementation, axes, mesh=None):
    problem = PROBLEMS[name]
    kind = AxisType.Auto if axes == "automatic" else AxisType.Explicit
    mesh = mesh or jax.make_mesh((4,), ("data",), (kind,))
    spec = P(*[None] * problem.axis, "data")
    # Only dropout can tell a shard that runs alone from the same rows of a whole batch.
    shards = mesh.shape["data"] if axes == "manual" and name == "stacked" else None
    expected = on_one_device(name, shards)

    def function(params, data):
        if axes != "manual":
            return problem.call(implementation, params, data, jax.random.key(0))
        shard = partial(on_a_shard, problem, implementation)
        specs = {"in_specs": (P(), spec), "out_specs": spec, "axis_names": {"data"}}
        return jax.shard_map(shard, **specs)(params, data)

    params = jax.device_put(problem.params, NamedSharding(mesh, P()))
    data = jax.device_put(problem.data, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        program = with_gradients(function).lower(params, data).compile()
    results, _, d_data = actual = program(params, data)
    assert_close(actual, expected)
    for array in jax.tree.leaves((results, d_data)):
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)

    hlo = program.as_text()
    executed = launches(hlo)
    assert {kind for kind in executed if kind.startswith(("all-", "collective-"))} == {"all-reduce"}
    assert executed["all-reduce"] <= hlo.count(" all-reduce(") * problem.chunks, "summed in a loop"
    return hlo


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_sharded_batch(implementation, name, axes):
    hlo = check(name, implementation, axes)
    assert ('custom_call_target="fnrnn' in hlo) == (implementation == "native")


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("name", ["bidirectional", "mapped"])
def test_the_gpu_kernel_in_emulation(cuda, name, axes):
    assert 'custom_call_target="fnrnn_cuda' in check(name, "cuda", axes)


@pytest.mark.parametrize("axes", AXES)
def test_auto_keeps_the_kernel(axes):
    assert 'custom_call_target="fnrnn' in check("mapped", "auto", axes)


@pytest.mark.parametrize("name", ["mapped", "gelu"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_auto_on_a_partly_manual_mesh(kind, name):
    check(name, "auto", "manual", jax.make_mesh((2, 2), ("data", "model"), (kind, kind)))


@pytest.mark.parametrize("axes", AXES)
def test_the_accelerator_schedule(axes, monkeypatch):
    monkeypatch.setattr(schedule, "CPU", schedule.ACCELERATOR._replace(unroll=3))
    jax.clear_caches()
    check("mapped", "xla", axes)
    jax.clear_caches()


def test_ordinary_autodiff_sums_in_every_step():
    with pytest.raises(AssertionError, match="summed in a loop"):
        check("bidirectional", "reference", "automatic")


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("function", [jnp.tanh, jnp.arcsinh], ids=["program", "no program"])
def test_your_own_step_in_both_modes(function, axes):
    def derivatives(implementation, sharded, params, data):
        def run(params):
            return sharded(partial(own, implementation, key=None, function=function))(params, data)

        results, pull_back = jax.vjp(run, params)
        return pull_back(results), jax.jvp(run, [params], [params])

    def sharded(function):
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        return jax.shard_map(function, **specs) if axes == "manual" else function

    expected = quickly(partial(derivatives, "reference", lambda f: f))(OWN_PARAMS, OWN_ROWS)
    kind = AxisType.Auto if axes == "automatic" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        arguments = jax.device_put((OWN_PARAMS, OWN_ROWS), (P(), P("data")))
        assert_close(quickly(partial(derivatives, "auto", sharded))(*arguments), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_time_features_and_weights_may_be_sharded_too(implementation, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    params, data = init("rnn_tanh", 4, 6), {"x": normal(4, 3, 4), "hx": normal(1, 3, 6)}

    def run(implementation, params, data):
        return with_gradients(partial(bidirectional, implementation, key=None))(params, data)

    expected = run("reference", params, data)
    with jax.set_mesh(mesh):
        data = jax.device_put(data, {"x": P("a", None, "b"), "hx": P(None, None, "a")})
        assert_close(run(implementation, jax.device_put(params, P("b")), data), expected)


def plain_scan(scan, weight, h, xs):
    def step(h, x):
        h = jnp.tanh(jnp.matmul(h, weight, out_sharding=jax.typeof(h).sharding) + x)
        return h, h

    return scan(step, h, xs)


@pytest.mark.parametrize("implementation", ["auto", "native", "xla", "reference"])
@pytest.mark.parametrize("spec", [(None, "model"), ("data", "model")], ids=str)
def test_a_state_that_is_sharded_by_its_features_stays_so(implementation, spec):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)):
        arrays = normal(8, 8) / 3, normal(4, 8), normal(5, 4, 8)
        arrays = jax.device_put(arrays, (P(None, "model"), P(*spec), P(None, *spec)))

        def run(scan, *arrays):
            results, pull_back = jax.vjp(partial(plain_scan, scan), *arrays)
            return plain_scan(scan, *arrays), results, pull_back(results)

        actual = quickly(partial(run, partial(fnrnn.scan, implementation=implementation)))(*arrays)
        expected = quickly(partial(run, jax.lax.scan))(*arrays)
    assert_close(actual, expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


@pytest.mark.parametrize("implementation", ["auto", "native", "xla", "reference"])
@pytest.mark.parametrize("width", [8, 256])
def test_a_gradient_may_stay_unreduced(implementation, width):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        arrays = normal(width, width) / width**0.5, normal(4, width), normal(5, 4, width)
        arrays = jax.device_put(arrays, (P(reduced={"data"}), P("data"), P(None, "data")))

        def gradient(scan, *arrays):
            unreduced = jax.grad(lambda *a: jnp.sin(plain_scan(scan, *a)[1]).sum())(*arrays)
            assert jax.typeof(unreduced).sharding.spec.unreduced == {"data"}
            return jax.sharding.reshard(unreduced, P())

        ours = partial(fnrnn.scan, implementation=implementation)
        assert_close(*(quickly(partial(gradient, scan))(*arrays) for scan in (ours, jax.lax.scan)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("implementation", ["auto", "native"])
def test_an_abstract_mesh(implementation, kind):
    problem, mesh = PROBLEMS["bidirectional"], AbstractMesh((2,), ("data",), (kind,))

    def abstract(arrays, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
        )

    arguments = abstract(problem.params, P()), abstract(problem.data, P(None, "data"))
    function = with_gradients(partial(bidirectional, implementation, key=None))
    with jax.sharding.use_abstract_mesh(mesh):
        program = function.trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()
    assert ("fnrnn_layer" in program) == (implementation == "native")
    layer = jax.jit(partial(bidirectional, "auto", key=None))
    assert jax.export.export(layer, platforms=("cpu",))(*arguments).nr_devices == 2


@pytest.mark.parametrize("axes", [*AXES, "manual around it"])
def test_accelerate(axes):
    def unchanged(weight, h, xs):
        def step(carry, x):
            key, now = jax.random.split(carry[0])
            h = jnp.tanh(carry[1] @ weight + x + jax.random.normal(now))
            return (key, h), h

        return jax.lax.scan(step, (jax.random.key(0), h), xs)[1]

    kind = AxisType.Explicit if axes == "explicit" else AxisType.Auto
    specs = P(), P("data"), P(None, "data")
    mapped = partial(jax.shard_map, in_specs=specs, out_specs=specs[2])
    fast = partial(fnrnn.accelerate, implementation="native")
    ours = {"manual": fast(mapped(unchanged)), "manual around it": mapped(fast(unchanged))}

    def gradients(f, arrays):
        return quickly(jax.grad(lambda arrays: jnp.sin(f(*arrays)).sum()))(arrays)

    arrays = 0.4 * normal(HIDDEN, HIDDEN), normal(BATCH, HIDDEN), normal(STEPS, BATCH, HIDDEN)
    expected = gradients(unchanged, arrays)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        sharded = jax.device_put(arrays, specs)
        assert_close(gradients(ours.get(axes, fast(unchanged)), sharded), expected)


def by_label(w, h, x):
    rows = jnp.arange(BATCH, out_sharding=P("data"))
    return h, h.at[rows, x.argmax(1)].get(out_sharding=P("data"))


def with_auto_axes(function):
    return lambda *arrays: (jax.sharding.auto_axes(function, out_sharding=P("data"))(*arrays), None)


ON_EXPLICIT_AXES = {
    "embedding": lambda w, h, x: (h + w.at[h.argmax(1)].get(out_sharding=P("data")), h),
    "a loss by label": by_label,
    "set": lambda w, h, x: (h.at[:, 0].set(1.0, out_sharding=P("data")), h),
    "a product": with_auto_axes(lambda w, h, x: h @ w),
    "a branch": with_auto_axes(lambda w, h, x: h + jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)),
}


@pytest.mark.parametrize("name", ON_EXPLICIT_AXES)
def test_a_step_that_leaves_its_explicit_axes_for_a_while(name):
    def loss(scan, w, h, xs):
        results = scan(lambda h, x: ON_EXPLICIT_AXES[name](w, jnp.tanh(h @ w + x), x), h, xs)
        return sum(jnp.sin(result).sum() for result in jax.tree.leaves(results))

    arrays = 0.4 * normal(HIDDEN, HIDDEN), normal(BATCH, HIDDEN), normal(STEPS, BATCH, HIDDEN)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        arrays = jax.device_put(arrays, (P(), P("data"), P(None, "data")))
        scans = fnrnn.scan, jax.lax.scan
        assert_close(*(quickly(jax.value_and_grad(partial(loss, s)))(*arrays) for s in scans))


def test_each_device_takes_a_branch_of_its_own():
    def run(scan, w, h, xs):
        def step(h, x):
            return jnp.tanh(h @ w + x), jax.lax.cond(x[0, 0] > 0, lambda: w, lambda: w * 2) + 3

        specs = {"in_specs": (P("data"), P(None, "data")), "out_specs": P(None, "data")}
        return jax.shard_map(lambda h, xs: scan(step, h, xs)[1], **specs)(h, xs)

    arrays = 0.4 * normal(HIDDEN, HIDDEN), normal(BATCH, HIDDEN), normal(STEPS, BATCH, HIDDEN)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        assert_close(*(quickly(partial(run, s))(*arrays) for s in (fnrnn.scan, jax.lax.scan)))


@pytest.mark.parametrize("implementation", ["auto", "native", "xla", "reference"])
def test_nan_in_a_shared_input_where_no_device_has_a_real_row(implementation):
    def run(w, h, shared, lengths):
        def step(h, x):
            return jnp.tanh(h @ w + jnp.sin(x @ w)), jnp.sort(h + x @ w)

        return fnrnn.scan(step, h, shared, lengths=lengths, implementation=implementation)

    def gradients(run, shared):
        def loss(*arrays):
            return sum(result.sum() for result in run(*arrays, np.arange(BATCH)))

        arrays = 0.4 * normal(HIDDEN, HIDDEN), normal(BATCH, HIDDEN), shared
        return quickly(jax.grad(loss, (0, 1, 2)))(*arrays)

    clean = normal(STEPS, 1, HIDDEN)
    expected = gradients(run, clean)
    specs = {
        "in_specs": (P(), P("data"), P(), P("data")),
        "out_specs": (P("data"), P(None, "data")),
    }
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        padded = np.where(np.arange(STEPS)[:, None, None] < BATCH - 1, clean, np.nan)
        assert_close(gradients(jax.shard_map(run, **specs), padded), expected)


# In the last two, a device has no real row at some step, and `vmap` cannot take a convolution.
@pytest.mark.parametrize("seed", [0, 9, 18, 11074, 11275])
def test_random_steps_with_hazards(seed):
    assert hazards.Case(seed).mesh
    fuzz.check_hazards(seed)
