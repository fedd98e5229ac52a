"""`scan` under JAX's transforms, for a step that is a program and for one that is not."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.tolerance import assert_close
from tests.tracing import rows

T, B, N, INPUT, HIDDEN = 5, 3, 2, 4, 64
MASK, RESETS = normal(0, T, B) > -0.5, normal(1, T, B) > 0.5


def arguments(*members):
    shapes = {"w": (HIDDEN, HIDDEN), "u": (INPUT, HIDDEN), "gain": (HIDDEN,), "leak": ()}
    params = {
        name: normal(i, *members, *shape) / 6 for i, (name, shape) in enumerate(shapes.items())
    }
    return params, normal(4, B, HIDDEN), normal(5, T, B, INPUT)


def program(p, h, x):
    with jax.numpy_rank_promotion("allow"):
        a = jax.nn.standardize(h @ p["w"]) * p["gain"] + x @ p["u"]
    h = p["leak"] * h + jax.nn.softplus(a) - fnrnn.gelu(a)
    return h, jnp.logaddexp(h, p["leak"])


def no_program(p, h, x):
    h, y = program(p, h, x)
    return lax.cumsum(h, h.ndim - 1) / 8, y


@pytest.fixture(params=[program, no_program])
def step(request):
    return request.param


def ours(step, params, init, xs, **options):
    name = "native" if step is program else "auto"
    return fnrnn.scan(partial(step, params), init, xs, **{"implementation": name} | options)


def plain(step, params, init, xs):
    return lax.scan(partial(step, params), init, xs)


def check(step, transform, *arguments):
    actual, expected = (quickly(transform(partial(f, step)))(*arguments) for f in (ours, plain))
    assert_close(actual, expected)


def loss_of(run):
    return lambda *arguments: score(run(*arguments))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_step_for_one_row_under_vmap_is_one_kernel_call(batch_first):
    params, init, xs = arguments()
    keep, axis = normal(6, B, HIDDEN) > -1, int(not batch_first)

    def step(params, keep, h, x):
        return program(params, h * keep, x)

    def mapped(params, xs):
        def row(keep, init, xs, mask):
            return fnrnn.scan(partial(step, params, keep), init, xs, mask=mask)

        return jax.vmap(row, (0, 0, axis, 1), (0, 1))(keep, init, xs, MASK)

    def expected(params, xs):
        def visit(h, time, row):
            return step(params, jnp.asarray(keep)[row], h, jnp.moveaxis(xs, axis, 1)[time, *row])

        return rows.scan(visit, init, T, (B,), mask=MASK)

    xs = np.moveaxis(xs, 1, axis)
    for calls, transform in enumerate([lambda f: f, lambda f: jax.grad(loss_of(f), (0, 1))], 1):
        compiled = quickly(transform(mapped)).lower(params, xs).compile()
        assert compiled.as_text().count('custom_call_target="fnrnn_layer"') == calls
        assert " while(" not in compiled.as_text()
        assert_close(compiled(params, xs), quickly(transform(expected))(params, xs))


@pytest.mark.parametrize("mapped", [("w", "u", "gain", "leak"), ("w",), ("leak",)], ids=str)
def test_vmap_over_parameters(step, mapped):
    (shared, init, xs), members = arguments(), arguments(N)[0]

    def transform(run):
        members = jax.vmap(lambda own, shared: run(shared | own, init, xs), (0, None))
        return jax.value_and_grad(loss_of(members), (0, 1))

    check(step, transform, {name: members[name] for name in mapped}, shared)


def test_forward_mode_of_a_mapped_scalar_inside_the_batch():
    """The new axis lies after the batch's, and each of its entries has its own shared value."""
    params, init, _ = arguments()

    def transform(run):
        mapped = jax.vmap(lambda leak, xs: run(params | {"leak": leak}, init, xs), (0, 2))
        return lambda *a: jax.jvp(mapped, a, a)

    check(program, transform, normal(0, N) / 2, normal(1, T, B, N, INPUT))


def test_per_example_gradients(step):
    check(step, lambda run: jax.vmap(jax.grad(loss_of(run)), (None, 0, 1)), *arguments())


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda f: jax.vmap(f, (None, 0, 1))])
def test_alternating_sets_of_wanted_gradients(step, wrap):
    run = wrap(jax.jit(partial(ours, step)))
    every = quickly(jax.grad(loss_of(wrap(partial(plain, step))), (0, 1, 2)))(*arguments())
    for wanted in [(2,), (0,), (1,), (0, 2), (2,)]:
        gradients = quickly(jax.grad(loss_of(run), wanted))(*arguments())
        assert_close(gradients, tuple(every[i] for i in wanted))


def along_weight(run):
    """A loss of two numbers, which scale the parameters and the inputs."""
    params, init, xs = arguments()
    return lambda s: score(run(jax.tree.map(lambda p: p * s[0], params), init, xs * s[1]))


@pytest.mark.parametrize(
    "derivative",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jacrev(jax.jacfwd(f)),
        lambda f: jax.jacrev(jax.jacrev(f)),
        lambda f: jax.jacfwd(jax.jacfwd(f)),
        lambda f: lambda s: jax.linearize(f, s)[1](s),
        lambda f: lambda s: jax.linear_transpose(jax.linearize(f, s)[1], s)(1.0),
    ],
    ids=["jacfwd", "hessian", "rev of fwd", "rev of rev", "fwd of fwd", "linearize", "transpose"],
)
def test_derivatives(step, derivative):
    check(step, lambda run: derivative(along_weight(run)), np.float32([0.9, 1.1]))


def test_inside_scan_and_cond(step):
    def transform(run):
        def loss(params, init, xs):
            def chunk(h, is_on):
                return lax.cond(is_on, lambda: run(params, h, xs)[0], lambda: h), None

            return score(lax.scan(chunk, init, jnp.array([True, False, True]))[0])

        return jax.grad(loss, (0, 1, 2))

    check(step, transform, *arguments())


@pytest.mark.parametrize("checkpoint_every", [None, 2])
@pytest.mark.parametrize("sizes", ["5, 3", "t, 3", "t, b"])
def test_export(step, sizes, checkpoint_every):
    params, init, xs = arguments()

    def model(implementation, init, xs, mask, resets):
        options = {"implementation": implementation, "checkpoint_every": checkpoint_every}
        masks = {"mask": mask, "resets": resets, "reverse": True} if sizes != "t, 3" else {}
        run = partial(ours, step, init=init, xs=xs, **options, **masks)
        return run(params), jax.grad(loss_of(run))(params)

    t, b = jax.export.symbolic_shape(sizes)
    types = [((b, HIDDEN), "float32"), ((t, b, INPUT), "float32"), *[((t, b), "bool")] * 2]
    exported = jax.export.export(jax.jit(partial(model, "auto")), platforms=("cpu", "cuda"))(
        *(jax.ShapeDtypeStruct(*own) for own in types)
    )
    assert "fnrnn_layer" not in exported.mlir_module()
    given = init, xs, MASK, RESETS
    assert_close(quickly(exported.call)(*given), quickly(partial(model, "reference"))(*given))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_an_accelerator(step, platform):
    run = partial(ours, step, mask=MASK, resets=RESETS, implementation="auto")
    both = jax.jit(lambda *a: (jax.grad(loss_of(run))(*a), jax.jvp(run, a, a)))
    assert (
        "fnrnn_layer"
        not in both.trace(*arguments()).lower(lowering_platforms=(platform,)).as_text()
    )
