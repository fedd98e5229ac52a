"""A refusal names the leaf or the line at fault, and its rewrite is one that the kernel takes."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import fnrnn
from fnrnn._ops.scan import prepare
from tests.tolerance import assert_close

RNG = np.random.default_rng(0)
W, XS, H0 = (RNG.standard_normal(shape, np.float32) / 2 for shape in ((7, 7), (5, 3, 7), (3, 7)))


def cell(h, x):
    return jnp.tanh(h @ W + x)


def causes(step, init=H0, **masks):
    return prepare(step, init, XS, **masks).route.causes


def marked_lines(step):
    lines, first = inspect.getsourcelines(step)
    return [first + offset for offset, line in enumerate(lines) if "# At fault." in line]


def mixes_rows_before_its_product(h, x):
    h = h - h.mean(0, keepdims=True)  # At fault.
    return cell(h, x), h


def feeds_back_its_ranks(h, x):
    h = cell(h, x)
    ranks = h.argsort(-1)  # At fault.
    return h + jax.nn.one_hot(ranks[:, 0], 7) @ W, h


def has_three_faults(h, x):
    h = jnp.sort(h)  # At fault.
    h = cell(h, x)
    h = jnp.cumprod(h, -1)  # At fault.
    h = cell(h, x) / h.sum()  # At fault.
    return h, jnp.sort(h).sum(0)


@pytest.mark.parametrize(
    "step", [mixes_rows_before_its_product, feeds_back_its_ranks, has_three_faults]
)
def test_each_line_at_fault_is_named_and_no_other(step):
    named = [re.search(r"test_causes\.py:(\d+)$", cause.what)[1] for cause in causes(step)]
    assert list(map(int, named)) == marked_lines(step)
    with pytest.raises(ValueError, match=rf"test_causes\.py:{named[0]}\. Use"):
        fnrnn.scan(step, H0, XS, implementation="native")


def test_a_fault_inside_a_library_names_both_lines():
    conv = nnx.Conv(1, 1, 3, rngs=nnx.Rngs(0))

    def step(h, x):
        return cell(conv(h[..., None])[..., 0], x), h  # At fault.

    ((what, _),) = causes(step)
    assert re.search(rf"causes\.py:{marked_lines(step)[0]} \(through flax/nnx/nn/\w+\.py:", what)


def test_a_state_that_all_rows_share_is_named():
    def step(state, x):
        h = cell(state["h"], x - state["mean"])
        return {"h": h, "mean": h.mean(0, keepdims=True)}, h

    first, *_ = causes(step, {"h": H0, "mean": H0[:1]})
    assert first.what == "state['mean'], whose shape (1, 7) lacks the batch, (3,)"


def test_a_key_that_reads_the_state_is_named():
    def step(state, x):
        h = cell(state[0], x + jax.random.normal(state[1], x.shape))
        return (h, jax.random.fold_in(state[1], h.argmax())), h

    first, *_ = causes(step, (H0, jax.random.key(0)))
    assert first.what == "state[1], whose dtype is key<fry>, and which depends on the other states"


def test_a_state_of_another_precision_is_named():
    def step(state, x):
        h = cell(state[0], x + state[1].astype(np.float32))
        return (h, h.astype(np.float64)), None

    with jax.enable_x64():
        first, *_ = causes(step, (H0, np.float64(H0)))
    assert first == ("state[1], whose dtype is float64 and not float32", "Hold it in float32.")


def test_a_step_that_exchanges_rows_and_features_is_refused():
    square = np.stack([H0[0]] * 7)
    assert prepare(lambda h, _: (jnp.tanh(h @ W).T, None), square, length=2).route.causes


ROWS = np.arange(3)
REWRITES = {
    "lax.fori_loop": (
        lambda h: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] / 2), (0, h))[1],
        lambda h: lax.fori_loop(0, 2, lambda _, h: h / 2, h),
    ),
    "jnp.take_along_axis": (
        lambda h: h * h[ROWS, h.argmin(-1)][:, None],
        lambda h: h * jnp.take_along_axis(h, h.argmin(-1)[:, None], 1),
    ),
}


@pytest.mark.parametrize("advice", REWRITES)
def test_the_rewrite_runs_in_the_kernel_and_gives_the_same(advice):
    refused, rewritten = (lambda h, x, f=f: (cell(f(cell(h, x)), x), h) for f in REWRITES[advice])
    ((_, rewrite),) = causes(refused)
    assert advice in rewrite
    assert_close(fnrnn.scan(rewritten, H0, XS, implementation="native"), lax.scan(refused, H0, XS))
