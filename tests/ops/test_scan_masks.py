"""With masks, every row gets what it would get alone, whatever the sizes and the padding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import fnrnn
from tests.engine.test_transforms import normal
from tests.ops.scans import (
    BIAS,
    H0,
    XS,
    ZEROS,
    B,
    H,
    T,
    U,
    W,
    derivatives,
    on_all,
    on_cpu,
    on_loops,
    ours,
    rows_alone,
    twice,
)
from tests.tolerance import assert_close

LENGTHS = [T, 5, 5, 5]
as_each_mask = pytest.mark.parametrize("kind", ["lengths", "mask"])


def masks_for(kind, lengths):
    return {kind: lengths if kind == "lengths" else np.arange(T)[:, None] < np.array(lengths)}


def check(run, alone, *arguments):
    assert_close(derivatives(run, *arguments), derivatives(alone, *arguments))


@on_all
@as_each_mask
def test_raw_keys_are_not_two_rows(implementation, kind):
    keys, lengths = random.split(random.PRNGKey(0), T), [T, 5]

    def step(u, rows, h, key):
        return twice(jnp.tanh(h @ u + random.normal(key, (2, H))[rows]))

    def run(u, h):
        scan = ours(implementation, **masks_for(kind, lengths))
        return scan(partial(step, u, slice(None)), h, keys)

    def alone(u, h):
        return rows_alone(lambda r, n: lax.scan(partial(step, u, r), h[r], keys[:n]), lengths)

    check(run, alone, U, H0[:2])


@on_all
@as_each_mask
@pytest.mark.parametrize("shape", [(B,), (B, B), (B, H)], ids=str)
def test_a_shared_input_that_is_as_wide_as_the_batch(implementation, kind, shape):
    def step(params, h, x):
        return twice(jnp.tanh(h @ params[0] + x.reshape(1, -1) @ params[1]))

    def run(params, xs):
        return ours(implementation, **masks_for(kind, LENGTHS))(partial(step, params), H0, xs)

    def alone(params, xs):
        return rows_alone(lambda r, n: lax.scan(partial(step, params), H0[r], xs[:n]), LENGTHS)

    check(run, alone, (U, normal(5, np.prod(shape), H) / 4), normal(6, T, *shape))


@on_all
def test_an_input_whose_batch_is_not_its_first_axis(implementation):
    def step(params, h, x):
        return twice(jnp.tanh(h @ params[0] + x.T @ params[1]))

    def run(params, xs):
        return ours(implementation, lengths=LENGTHS)(partial(step, params), H0, xs)

    def alone(params, xs):
        f = partial(step, params)
        return rows_alone(lambda r, n: lax.scan(f, H0[r], xs[:n, :, r]), LENGTHS)

    xs = normal(6, T, B, B)
    xs[5:, :, 1:] = np.nan
    check(run, alone, (U, W[:B]), xs)


def gaps(params, state, now):
    """The logarithm is of 0 wherever a masked step meets the time of the last real one."""
    h, last = state
    h = jnp.tanh(h @ params[0] + jnp.log(now - last)[:, None] * params[1])
    return (h, now.astype(last.dtype)), h


@on_cpu
@as_each_mask
@pytest.mark.parametrize("checkpoint_every", [None, 6])
def test_a_step_that_is_singular_beside_a_stand_in(implementation, kind, checkpoint_every):
    times = np.cumsum(np.random.default_rng(0).integers(1, 4, (T, B), np.int32), 0)
    times[5:, 1:] = 0
    last = np.zeros(B, np.float32)

    def run(params):
        scan = ours(implementation, checkpoint_every=checkpoint_every, **masks_for(kind, LENGTHS))
        return scan(partial(gaps, params), (ZEROS, last), times)

    def alone(params):
        f = partial(gaps, params)
        return rows_alone(lambda r, n: lax.scan(f, (ZEROS[r], last[r]), times[:n, r]), LENGTHS)

    check(run, alone, (U, BIAS))


@on_loops
def test_it_may_keep_integer_times_in_its_state(implementation):
    times, last = np.tile(np.arange(1, T + 1, dtype=np.int32)[:, None], B), np.zeros(B, np.int32)

    def run(params):
        return ours(implementation, lengths=LENGTHS)(partial(gaps, params), (H0, last), times)[1]

    def alone(params):
        f = partial(gaps, params)
        return rows_alone(lambda r, n: lax.scan(f, (H0[r], last[r]), times[:n, r]), LENGTHS)[1]

    check(run, alone, (U, BIAS))


@on_all
@pytest.mark.parametrize("lengths", [LENGTHS, [T, 0, 5, 1]], ids=["short rows", "an empty row"])
def test_a_division_by_the_steps_that_are_left(implementation, lengths):
    ends, times = np.int32(lengths), np.arange(T, dtype=np.int32)

    def step(params, ends, h, i):
        return twice(jnp.tanh(h @ params[0] + (params[1] / (ends - i)[:, None]) @ params[0]))

    def run(params):
        return ours(implementation, lengths=lengths)(partial(step, params, ends), H0, times)

    def alone(params):
        def row(r, n):
            return lax.scan(partial(step, params, ends[r]), H0[r], times[:n])

        return rows_alone(row, lengths)

    check(run, alone, (U, BIAS))


@on_loops
def test_padding_with_nan_before_an_operation_that_is_not_followed(implementation):
    def step(params, h, x):
        smooth = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] / 2), (0, x))[1]
        return twice(jnp.tanh(h @ params[0] + smooth @ params[1]))

    xs = XS.copy()
    xs[5:, 1:] = np.nan

    def run(params):
        return ours(implementation, lengths=LENGTHS)(partial(step, params), H0, xs)

    def alone(params):
        return rows_alone(lambda r, n: lax.scan(partial(step, params), H0[r], xs[:n, r]), LENGTHS)

    check(run, alone, (U, W))


@on_all
def test_a_gradient_of_a_compiled_row_under_vmap(implementation):
    def step(params, h, x):
        return twice(jnp.tanh(h @ params[0] + jnp.sin(x @ params[1])))

    def run(params, xs):
        def row(h, xs, length):
            return ours(implementation, lengths=length)(partial(step, params), h, xs)

        return jax.vmap(jax.jit(row), (0, 1, 0), (0, 1))(H0, xs, np.int32(LENGTHS))

    def alone(params, xs):
        return rows_alone(lambda r, n: lax.scan(partial(step, params), H0[r], xs[:n, r]), LENGTHS)

    check(run, alone, (U, W), XS)


@on_loops
def test_a_named_axis_beside_masks(implementation):
    def step(u, h, x):
        return twice(jnp.tanh(h @ u + x - lax.pmean(x, "copies")))

    def run(u, xs):
        scan = ours(implementation, lengths=LENGTHS)
        return jax.vmap(lambda xs: scan(partial(step, u), H0, xs), axis_name="copies")(xs)

    def alone(u, xs):
        def copy(xs):
            return rows_alone(lambda r, n: lax.scan(partial(step, u), H0[r], xs[:n, r]), LENGTHS)

        return jax.vmap(copy, axis_name="copies")(xs)

    check(run, alone, U, normal(8, 3, T, B, H))


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -1e4, np.nan])
@pytest.mark.parametrize("form", [np.asarray, np.float32, jnp.bfloat16, np.ndarray.tolist])
def test_an_additive_mask_is_refused_and_not_inverted(fill, form):
    mask = form(np.where(np.arange(T)[:, None] < np.array(LENGTHS), 0, fill))
    params = fnrnn.init_params(random.key(0), "gru", H, H)
    for run in (
        partial(fnrnn.scan, lambda h, x: twice(h @ U), H0),
        partial(fnrnn.gru, params=params, hx=None),
    ):
        for wrap in (lambda f: f), jax.jit:
            with pytest.raises(ValueError, match=r"additive mask.*pass mask == 0"):
                wrap(partial(run, mask=mask))(XS)
