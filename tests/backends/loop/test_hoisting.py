"""A step that is no program: what leaves its loop, and that its derivatives stay right."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

import fnrnn
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.tolerance import assert_close
from tests.tracing import rows

T, B, INPUT, HIDDEN, WIDE = 7, 3, 70, 64, 96
SHAPES = {"ih": (INPUT, WIDE), "hh": (WIDE, HIDDEN), "heads": (2, WIDE // 2, HIDDEN), "leak": ()}
PARAMS = {name: normal(i, *shape) / 8 for i, (name, shape) in enumerate(SHAPES.items())}
INIT, XS = (normal(4, B, HIDDEN), np.zeros(B, np.int32)), normal(5, T, B, INPUT)
MASKS = {
    "mask": normal(6, T, B) > -0.6,
    "lengths": np.array([7, 0, 5]),
    "resets": normal(7, T, B) > 0.6,
}


def step(p, state, x):
    h, count = state
    x = x / jnp.linalg.norm(x, axis=-1, keepdims=True)  # It has no slope on zeros.
    a = jnp.sort(jnp.tanh(x @ p["ih"] + jnp.tensordot(p["hh"], h, (1, h.ndim - 1)).T))
    by_head = jnp.einsum("...hi,hio->...ho", a.reshape(*h.shape[:-1], 2, -1), p["heads"])
    h = jnp.tanh(by_head.sum(-2) + a @ p["hh"]) + p["leak"] * h * (count[..., None] % 2)
    return (h, count + 1), a


def in_loops(function, *arguments):
    """The shapes of the products in each loop, and of what the loops give."""
    products, results = [], set()

    def visit(jaxpr, is_inside):
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name == "dot_general" and is_inside:
                products.append([v.aval.shape for v in (*equation.invars, *equation.outvars)])
            if name == "scan":
                results.update(v.aval.shape for v in equation.outvars)
            for inner in jaxprs_in_params(equation.params):
                visit(inner, is_inside or name == "scan")

    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    visit(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], False)
    return products, results


@pytest.mark.parametrize("masks", [{}, MASKS], ids=["whole", "masked"])
@pytest.mark.parametrize("implementation", ["auto", "xla", "reference"])
def test_input_products_and_weight_gradients_leave_the_loop(implementation, masks):
    def loss(params, xs):
        run = partial(fnrnn.scan, implementation=implementation, **masks)
        return score(run(partial(step, params), INIT, xs)[1])

    products, results = in_loops(jax.grad(loss, (0, 1)), PARAMS, XS)
    is_moved = implementation != "reference"
    assert any(INPUT in shape for shapes in products for shape in shapes) != is_moved
    assert results.isdisjoint(shape for shape in SHAPES.values() if shape) == is_moved
    assert (len(products) == 6) == is_moved  # The three of the state, forward and backward.


@pytest.mark.parametrize(
    "options",
    [
        {},
        MASKS,
        MASKS | {"reverse": True, "checkpoint_every": 3},
        {"resets": MASKS["resets"], "checkpoint_every": 2},
    ],
    ids=["whole", "masked", "masked chunks in reverse", "chunks with resets"],
)
def test_first_and_second_derivatives(options):
    meaning = {name: value for name, value in options.items() if name != "checkpoint_every"}

    def ours(params, h, xs, restart):
        states = {"init": (h, INIT[1]), "reset_state": (restart, INIT[1] + 1)}
        return fnrnn.scan(partial(step, params), xs=xs, **states, **options)

    def expected(params, h, xs, restart):
        def visit(state, time, row):
            return step(params, state, xs[time, *row])

        states = {"init": (h, INIT[1]), "reset_state": (restart, INIT[1] + 1)}
        return rows.scan(visit, length=T, batch=(B,), **states, **meaning)

    def derivatives(run, *arguments):
        def loss(arguments):
            (h, count), ys = run(*arguments)
            return score((h * count[:, None], ys))

        ones = jax.tree.map(jnp.ones_like, arguments)
        return (
            jax.jvp(jax.value_and_grad(loss), [arguments], [ones]),
            jax.grad(lambda arguments: score(jax.grad(loss)(arguments)))(arguments),
        )

    valid = rows.true_steps(T, (B,), options.get("lengths"), options.get("mask"))
    arguments = (PARAMS, INIT[0], np.where(valid[..., None], XS, np.nan), normal(8, B, HIDDEN))
    with jax.enable_x64():
        arguments = jax.tree.map(np.float64, arguments)
        both = (quickly(partial(derivatives, run))(*arguments) for run in (ours, expected))
        assert_close(*both, 1e-12)


def test_a_weight_that_the_step_also_reads_in_other_ways():
    def step(w, h, token):
        h = jnp.sort(jnp.tanh(h @ w + w[token] + (h @ (w * w)) * w[0, 0]))
        return h, h @ w.T

    def gradient(scan):
        tokens = np.arange(T * B).reshape(T, B)
        return jax.grad(lambda w: score(scan(partial(step, w), INIT[0], tokens)))

    w = normal(0, HIDDEN, HIDDEN) / 8
    assert_close(*(quickly(gradient(scan))(w) for scan in (fnrnn.scan, lax.scan)))


def test_a_gradient_of_vmap_where_each_row_takes_its_own_branch():
    def loss(scan, weight, h, times):
        def step(h, time):
            h = jnp.tanh(h @ weight)
            return lax.cond(time % 2 == 0, jnp.sin, jnp.cos, h), None

        return score(jax.vmap(partial(scan, step))(h, times))

    arguments = normal(0, 128, 128) / 11, normal(1, 3, 128), np.arange(15).reshape(3, 5)
    assert_close(*(jax.grad(partial(loss, s))(*arguments) for s in (fnrnn.scan, lax.scan)))
