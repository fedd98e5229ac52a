"""The functions under JAX's transforms. This needs no PyTorch, so it also runs on the newest JAX.

The yardstick is `reference` under ordinary autodiff, which the conformance suite ties to PyTorch.
"""

import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from tests.compiling import quickly
from tests.tolerance import TOLERANCE, assert_close

T, B, N, INPUT, HIDDEN = 5, 3, 4, 3, 6
LENGTHS = np.array([5, 2, 4])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def make_params(mode, *members, input_size=INPUT, hidden_size=HIDDEN, **options):
    make = partial(fnrnn.init_params, mode=mode, input_size=input_size, hidden_size=hidden_size)
    shapes = jax.eval_shape(partial(make, **options), jax.random.key(0))
    scale = hidden_size**-0.5
    return {n: scale * normal(i, *members, *s.shape) for i, (n, s) in enumerate(shapes.items())}


def score(results):
    return sum(jnp.sin(array).sum() for array in jax.tree.leaves(results))


def check(implementation, transform, *arguments, mode="lstm"):
    """`transform` of the function gives what it gives of the reference."""
    ours, reference = (
        jax.jit(transform(partial(getattr(fnrnn, mode), implementation=name)))(*arguments)
        for name in (implementation, "reference")
    )
    assert_close(ours, reference)


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
def test_gradient_of_vmap_over_inputs(axis):
    x = np.moveaxis(normal(0, N, T, B, INPUT), 0, axis)
    hx = (normal(1, 2, B, HIDDEN), normal(2, N, 2, B, HIDDEN))
    lengths = np.random.default_rng(3).integers(0, T + 1, (N, B))

    def transform(lstm):
        run = jax.vmap(lambda x, hx, p, n: lstm(x, hx, p, lengths=n), (axis, (None, 0), None, 0))
        return jax.value_and_grad(lambda *a: score(run(*a, lengths)), (0, 1, 2))

    check("auto", transform, x, hx, make_params("lstm", bidirectional=True))


def test_nested_vmap_over_members_and_inputs(implementation):
    def transform(gru):
        inputs = jax.vmap(lambda x, p: gru(x, None, p, lengths=LENGTHS), (0, None))
        nested = jax.vmap(jax.vmap(inputs, (None, 0)), (2, None))
        return jax.value_and_grad(lambda *a: score(nested(*a)), (0, 1))

    check(
        implementation, transform, normal(0, N, T, 2, B, INPUT), make_params("gru", 3), mode="gru"
    )


def test_per_example_gradients_equal_a_loop(implementation):
    xs, params = normal(0, 3, T, INPUT), make_params("lstm", proj_size=2)
    gradient = jax.grad(lambda p, x: score(fnrnn.lstm(x, None, p, implementation=implementation)))
    looped = jax.tree.map(lambda *a: np.stack(a), *(gradient(params, x) for x in xs))
    assert_close(jax.vmap(gradient, (None, 0))(params, xs), looped)


def test_vmap_folds_inputs_into_one_kernel_call():
    params = make_params("gru", input_size=32, hidden_size=64)

    def compiled(run, *shape):
        gradient = jax.jit(jax.grad(lambda p, x: score(run(x, None, p))))
        return gradient.lower(params, normal(0, *shape, 32)).compile()

    batched = compiled(fnrnn.gru, 50, 32).memory_analysis().temp_size_in_bytes
    for axis, shape in [(0, (32, 50)), (1, (50, 32)), (0, (8, 50, 4))]:
        mapped = compiled(jax.vmap(fnrnn.gru, (axis, None, None)), *shape)
        assert mapped.as_text().count('custom_call_target="fnrnn_layer"') == 2
        assert " while(" not in mapped.as_text()
        assert mapped.memory_analysis().temp_size_in_bytes <= 1.3 * batched


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: jax.vmap(f, (0, 0, None))])
def test_alternating_sets_of_wanted_gradients(wrap):
    x, hx, params = normal(0, 1, T, INPUT), normal(1, 1, 1, HIDDEN), make_params("gru")
    if wrap is jax.checkpoint:
        x, hx = x[0], hx[0]
    ours = wrap(jax.jit(fnrnn.gru))
    reference = wrap(partial(fnrnn.gru, implementation="reference"))
    every = jax.jit(jax.grad(lambda *a: score(reference(*a)), (0, 1, 2)))(x, hx, params)
    for wanted in [(0,), (2,), (1,), (0, 2), (0,)]:
        gradients = jax.jit(jax.grad(lambda *a: score(ours(*a)), wanted))(x, hx, params)
        assert_close(gradients, tuple(every[i] for i in wanted))


def test_the_gradient_of_one_weight():
    params = make_params("gru")
    for name in params:

        def transform(gru, name=name):
            return jax.grad(lambda w, x: score(gru(x, None, params | {name: w})))

        check("native", transform, params[name], normal(0, T, B, INPUT), mode="gru")


def test_unwanted_work_is_skipped(implementation):
    x, params = normal(0, 20, 8, 48), make_params("lstm", input_size=48, hidden_size=32)

    def loss(x, params):
        return score(fnrnn.lstm(x, None, params, implementation=implementation))

    def program(function):
        return jax.jit(function).lower(x, params).compile().as_text()

    def product_types(text):
        return " ".join(re.findall(r"= (.*) (?:dot|custom-call)\(", text))

    for_x, for_params = (program(jax.grad(loss, argument)) for argument in (0, 1))
    saved = r"\[20,8,160\]"  # Five values for each of 32 units.
    assert re.search(saved, for_x)
    assert not re.search(saved, program(loss))
    dx, d_weight = r"\[(20,8|160),48\]", r"\[(128,48|48,128)\]"
    assert re.search(dx, product_types(for_x))
    assert not re.search(dx, product_types(for_params))
    assert re.search(d_weight, product_types(for_params))
    assert not re.search(d_weight, product_types(for_x))


@pytest.mark.parametrize("mode", ["gru", "lstm"])
def test_second_derivatives(implementation, mode):
    options = {"proj_size": 2} if mode == "lstm" else {"bidirectional": True}
    x, params = normal(0, T, B, INPUT), make_params(mode, **options)
    x[2:, 1] = np.nan

    def transform(run):
        def loss(x, params):
            return score(run(x, None, params, lengths=LENGTHS))

        def everything(x, params):
            penalty = jax.grad(lambda p: (jax.grad(loss)(x, p) ** 2).sum())(params)
            return penalty, jax.jvp(partial(jax.grad(loss, 1), x), [params], [params])[1]

        return everything

    check(implementation, transform, x, params, mode=mode)


def test_hessian():
    params = make_params("rnn_tanh")

    def transform(run):
        return jax.hessian(lambda x: score(jax.vmap(lambda x: run(x, None, params))(x)))

    check("auto", transform, normal(0, 2, T, INPUT), mode="rnn_tanh")


@pytest.mark.parametrize("mode", ["gru", "lstm"])
def test_the_scan_reads_what_the_kernel_saved(mode):
    """Differentiating with respect to a cotangent pairs a native forward with a scan backward."""
    options = {"proj_size": 2} if mode == "lstm" else {}
    x, params = normal(0, B, T, INPUT), make_params(mode, bidirectional=True, **options)

    def transform(run):
        def through_cotangent(x):
            y, vjp = jax.vjp(
                lambda x: run(x, None, params, batch_first=True, lengths=LENGTHS)[0], x
            )
            return jax.grad(lambda dy: score(vjp(dy)))(jnp.ones_like(y))

        return through_cotangent

    check("auto", transform, x, mode=mode)


def stack(x, params, implementation):
    masks = {"lengths": LENGTHS, "resets": normal(1, T, B) > 0.5, "mask": normal(2, T, B) > -1}
    return fnrnn.lstm(x, None, params, cell_clip=0.4, implementation=implementation, **masks)


def cell(x, params, implementation):
    return fnrnn.gru_cell(x, jnp.tile(x, 2), params, implementation=implementation)


def gelu(x, params, implementation):
    return [fnrnn.gelu(x * params, form, implementation=implementation) for form in (False, True)]


BUILT_IN = {
    stack: make_params("lstm", num_layers=2, bidirectional=True, proj_size=2),
    cell: make_params("gru"),
    gelu: np.float32(1.5),
}


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("native", np.float32, TOLERANCE),
        ("auto", np.float32, TOLERANCE),
        ("auto", np.float64, 1e-12),
        ("native", jnp.bfloat16, 2**-6),
        ("auto", np.float16, 2**-9),
    ],
)
@pytest.mark.parametrize("function", BUILT_IN)
def test_forward_mode(function, name, dtype, tolerance):
    def derivatives(name, x, params):
        run = partial(function, implementation=name)
        return (
            jax.jvp(run, (x, params), (x, params)),
            jax.linearize(partial(run, x), params)[1](params),
            jax.jacfwd(lambda scales: run(x * scales[None, None], params))(x[0, 0]),
        )

    with jax.enable_x64(dtype == np.float64):
        arguments = (normal(0, T, B, INPUT), BUILT_IN[function])
        arguments = jax.tree.map(lambda a: a.astype(dtype), arguments)
        ours, reference = (
            quickly(partial(derivatives, n))(*arguments) for n in (name, "reference")
        )
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype, ours, reference))
    assert_close(ours, reference, tolerance)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("function", BUILT_IN)
def test_forward_mode_lowers_for_accelerators(function, platform):
    run = partial(function, implementation="auto")
    traced = jax.jit(lambda *a: jax.jvp(run, a, a)).trace(
        normal(0, T, B, INPUT), BUILT_IN[function]
    )
    assert "@fnrnn" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
@pytest.mark.parametrize(("function", "name"), [(stack, "lstm"), (cell, "gru"), (gelu, "gelu")])
def test_reverse_mode_runs_the_backward_pass(function, name, dtype):
    def loss(x, params):
        return score(function(x, params, "auto"))

    def transposed(*a):
        value, linear = jax.linearize(loss, *a)
        return jax.linear_transpose(linear, *a)(value)

    with jax.enable_x64(dtype == np.float64):
        arguments = (normal(0, T, B, INPUT), BUILT_IN[function])
        arguments = jax.tree.map(lambda a: a.astype(dtype), arguments)
        for gradient in jax.grad(loss, (0, 1)), transposed:
            text = str(jax.make_jaxpr(gradient)(*arguments))
            assert f"op={name}_backward" in text
            assert "_tangents" not in text
            assert " scan[" not in text


@pytest.mark.parametrize("function", BUILT_IN)
def test_naming_xla_keeps_the_custom_vjp(function):
    run, x = partial(function, params=BUILT_IN[function]), normal(0, T, B, INPUT)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(partial(run, implementation="xla"), [x], [x])


def test_inside_checkpoint_scan_and_cond(implementation):
    def transform(lstm):
        def loss(xs, params):
            def chunk(state, now):
                run = jax.checkpoint(lambda: lstm(now[0], state, params)[1])
                return lax.cond(now[1], run, lambda: state), None

            zeros = jnp.zeros((1, B, HIDDEN))
            return score(lax.scan(chunk, (zeros, zeros), (xs, jnp.array([True, False, True])))[0])

        return jax.value_and_grad(loss, (0, 1))

    check(implementation, transform, normal(0, 3, T, B, INPUT), make_params("lstm"))


def test_without_jit(implementation):
    x, params = normal(0, 2, B, INPUT), make_params("rnn_tanh")
    run = partial(fnrnn.rnn_tanh, x, None, implementation=implementation)
    gradient = jax.value_and_grad(lambda params: score(run(params)))
    with jax.disable_jit():
        eager = gradient(params)
    assert_close(eager, jax.jit(gradient)(params))


@pytest.mark.parametrize("name", ["native", "xla", "reference"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2**-7)])
def test_streaming_equals_one_long_run(name, dtype, tolerance):
    x, params = jax.tree.map(
        lambda a: a.astype(dtype), (normal(0, 120, B, INPUT), make_params("lstm", num_layers=2))
    )
    lstm = partial(fnrnn.lstm, params=params, implementation=name)
    y, state = lstm(x, None)
    for size in (1, 8):
        start = jax.tree.map(jnp.zeros_like, state)
        final, ys = lax.scan(lambda s, x: lstm(x, s)[::-1], start, x.reshape(-1, size, B, INPUT))
        assert_close((ys.reshape(y.shape), final), (y, state), tolerance)


def test_calls_from_several_threads_give_the_same_bits():
    sizes = [(32, 64), (3, 320)]  # The kernel splits the first by rows, and the second by units.
    problems = [(make_params("gru", hidden_size=h), normal(h, 30, b, INPUT)) for b, h in sizes]
    gradient = jax.jit(jax.grad(lambda p, x: score(fnrnn.gru(x, None, p)), (0, 1)))
    alone = [jax.block_until_ready(gradient(*problem)) for problem in problems]
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(lambda i: jax.device_get(gradient(*problems[i % 2])), range(64))
        for result, expected in zip(together, itertools.cycle(alone)):
            jax.tree.map(np.testing.assert_array_equal, result, expected)


def test_an_export_runs_without_fnrnn(tmp_path):
    params = make_params("lstm", num_layers=2, bidirectional=True)

    @jax.jit
    def model(x, lengths):
        return fnrnn.gelu(fnrnn.lstm(x, None, params, lengths=lengths)[0])

    (batch,) = jax.export.symbolic_shape("batch")
    types = (
        jax.ShapeDtypeStruct((T, batch, INPUT), "float32"),
        jax.ShapeDtypeStruct((batch,), "int32"),
    )
    (tmp_path / "model").write_bytes(jax.export.export(model)(*types).serialize())
    x, lengths = normal(0, T, B, INPUT), LENGTHS.astype(np.int32)
    np.savez(tmp_path / "inputs.npz", x, lengths)
    script = """
import sys; sys.modules["fnrnn"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(open("model", "rb").read()))
np.save("output.npy", model.call(*np.load("inputs.npz").values()))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "output.npy"), model(x, lengths))


def test_native_says_why_it_cannot_run():
    x, params = normal(0, T, B, INPUT), make_params("gru")
    native = jax.jit(lambda x: fnrnn.gru(x, None, params, implementation="native"))
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(native)(x)
    with pytest.raises(ValueError, match="for CPUs only"):
        native.trace(x).lower(lowering_platforms=("cuda",))
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        native(x.astype(np.float64))


def test_auto_chooses_at_lowering():
    traced = jax.jit(jax.grad(lambda p, x: score(fnrnn.gru(x, None, p)))).trace(
        make_params("gru"), normal(0, T, B, INPUT)
    )
    assert "fnrnn_layer" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "fnrnn_layer" not in traced.lower(lowering_platforms=("cuda",)).as_text()
