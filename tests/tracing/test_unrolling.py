"""Inner loops are written out, and a `cond` selects, with no NaN from the side not taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.tracing.comparing import H0, XS, H, T, W, cell, check, normal, route
from tests.tracing.hazards import penalised

TIMES = np.arange(T, dtype=np.int32)
LOOPS = {
    "fori_loop": lambda w, h: lax.fori_loop(0, 3, lambda i, h: h + cell(w, h, i) / 3, h),
    "by its counter": lambda w, h: lax.fori_loop(
        1, 4, lambda i, h: h.at[:, i].add(h[:, i - 1] * w[i, 0]), h
    ),
    "layers": lambda w, h: lax.scan(lambda h, w: (cell(w, h, 0), None), h, jnp.stack([w, w.T]))[0],
    "stacked outputs": lambda w, h: lax.scan(
        lambda h, _: (cell(w, h, 0), h), h, length=3, reverse=True
    )[1][0],
    "over features": lambda w, h: lax.scan(lambda s, x: (s / 2 + x, s), h[:, 0], h.T)[1].T,
    "nested": lambda w, h: lax.fori_loop(0, 2, lambda _, h: LOOPS["fori_loop"](w, h), h),
    "with a branch": lambda w, h: lax.fori_loop(
        0, 3, lambda i, h: lax.cond(i == 1, jnp.sin, lambda h: h @ w, h), h
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_inner_loops(name):
    check(lambda w, h, x: (jnp.tanh(LOOPS[name](w, h) + x), h))


def test_parameters_that_each_turn_prepares_are_one_invariant():
    def step(w, h, x):
        return lax.fori_loop(0, 4, lambda _, h: cell(w, h * jax.nn.softplus(w[:1]), x), h), None

    assert route(step, W, H0).program.invariants == (H,)


def test_a_long_inner_loop_is_declined():
    found = route(
        lambda w, h, x: (lax.fori_loop(0, 9999, lambda _, h: cell(w, h, x), h), None), W, H0
    )
    assert "the operation scan" in found.refusal


# What the branch that is never taken does, with a state, an input and parameters that hold NaN.
UNTAKEN = {
    "of the state": lambda h, x, w, bad: jnp.sqrt(-1 - h * h) @ w,
    "of the input": lambda h, x, w, bad: h + jnp.log(x * 0) @ w,
    "of a parameter": lambda h, x, w, bad: h * jnp.sqrt(w[0] * 0),
    "in a matrix": lambda h, x, w, bad: jnp.tanh(h @ bad.T + x @ bad) * w[0],
    "in an embedding": lambda h, x, w, bad: jnp.sin(bad[h.argmax(-1)]),
    "after a product": lambda h, x, w, bad: jnp.sqrt(-abs(h @ w)),
    "from a rule": lambda h, x, w, bad: penalised(h),
    "in a loop": lambda h, x, w, bad: lax.fori_loop(0, 2, lambda _, h: jnp.sqrt(h @ bad) @ w, h),
}


@pytest.mark.parametrize("name", UNTAKEN)
def test_a_branch_that_is_not_taken_gives_no_gradient(name):
    def step(params, h, now):
        (w, bad), (x, time) = params, now
        branches = [lambda: cell(w, h, x), lambda: UNTAKEN[name](h, x, w, bad), lambda: h / 2]
        return lax.switch(9 * (time % 2) - 3, branches), h

    check(step, (W, np.full_like(W, np.nan)), H0, (XS, TIMES))


def test_each_side_is_undefined_where_the_other_is_taken():
    def step(w, h, x):
        a = h @ w[0] + x[0]
        h = lax.cond(a > 0, lambda: cell(w, h, jnp.sqrt(a)), lambda: jnp.sin(h + jnp.log(-a)))
        return h, a

    check(step, W, H0[0], normal(3, 12, H))


def test_a_branch_that_may_never_end_is_not_run():
    def step(w, h, now):
        def forever(h):
            return lax.while_loop(lambda h: now[1] >= 0, jnp.sin, h)

        return cell(w, h, now[0]), lax.cond(now[1] < 0, forever, jnp.cos, lax.stop_gradient(h))

    check(step, W, H0, (XS, TIMES))


def test_constants_that_print_alike_stay_apart():
    scaled = jax.jit(lambda h, epsilon: h * lax.rsqrt(epsilon))

    def step(w, h, x):
        return cell(w, h, x), (scaled(h, np.float32(1e-10)) - scaled(h, np.float32(1e-12))) / 1e6

    with np.printoptions(suppress=True, precision=3):
        check(step)


def test_a_branch_may_scale_and_join_its_weights():
    def step(w, h, now):
        def taken():
            return cell(jnp.concatenate([w[:2] * 2, w[2:] / 3]), h, now[0])

        return lax.cond(now[1] > 1, taken, lambda: h), h

    assert len(route(step, W, H0, (XS, TIMES)).program.matrices) == 1
    check(step, W, H0, (XS, TIMES))
