"""A step is taken apart at its cycles, and its parts together give `lax.scan`'s numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from fnrnn._engine import spans
from tests.tolerance import assert_close
from tests.tracing.comparing import H0, XS, B, H, T, W, assert_same, cell, check, normal, route
from tests.tracing.hazards import clipped

TARGETS = np.random.default_rng(0).integers(0, H, (T, B), np.int32)


def sizes(step, init, xs=XS, params=W, **options):
    """How many counters, recurrent states and totals it has, and whether it has a readout."""
    parts = route(step, params, init, xs, **options).step
    counts = (len(p.states) if p else 0 for p in (parts.counters, parts.recurrence, parts.totals))
    return (*counts, parts.readout is not None)


def noisy(w, carry, x):
    h, key, count, time = carry
    key, now = jax.random.split(key)
    noise = jax.random.normal(now, x.shape)
    return (cell(w, h, x + noise * jnp.sin(count * time)), key, count + 1, time * 0.9), (
        h,
        noise,
        now,
    )


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint_every": 2}])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_and_counters_come_before(make_key, options):
    init = H0, make_key(3), 2**31 - 3, np.float32(1e-9)
    assert sizes(noisy, init)[:3] == (3, 1, 0)
    check(noisy, W, init, **options)


def test_draws_are_the_same_bit_for_bit():
    def step(carry, x):
        key, now = jax.random.split(carry[1])
        kept = jax.random.bernoulli(now, 0.5, x.shape)
        h = jnp.where(kept, cell(W, carry[0], x), 0)
        return (h, key), (h != 0, jax.random.uniform(now, x.shape), jax.random.bits(now))

    ours = fnrnn.scan(step, (H0, jax.random.key(0)), XS, implementation="native")[1]
    jax.tree.map(
        np.testing.assert_array_equal, ours, lax.scan(step, (H0, jax.random.key(0)), XS)[1]
    )


def scored(w, carry, now):
    (h, total, hits, best), (x, target) = carry, now
    h = cell(w, h, x)
    scores = jax.nn.log_softmax(h @ w.T)
    loss = -scores[jnp.arange(B), target].mean()
    hits += (scores.argmax(-1) == target).sum()
    return (h, total + loss, hits, jnp.minimum(best, loss)), (loss, total, jnp.sort(h), h)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint_every": 3}])
def test_losses_and_totals_come_after(options):
    init, xs = (H0, 0.0, 0, np.float32(9)), (XS, TARGETS)
    assert sizes(scored, init, xs) == (0, 1, 3, True)
    check(scored, W, init, xs, **options)


def test_a_buffer_of_outputs_is_no_state_of_the_program():
    def step(w, carry, x):
        h, written, time = carry
        return (cell(w, h, x), written.at[time].set(h), time + 1), None

    init = H0, np.zeros((T, B, H), np.float32), 0
    assert sizes(step, init)[:3] == (1, 1, 1)
    check(step, W, init)


def test_a_state_that_no_program_computes_and_nothing_reads_is_a_total():
    def step(w, carry, x):
        return (cell(w, carry[0], x), jnp.sort(carry[0] + carry[1])), carry[1]

    assert sizes(step, (H0, H0))[:3] == (0, 1, 1)
    check(step, W, (H0, H0))


def test_a_second_recurrence_is_not_passed_off_as_a_total():
    def step(w, carry, x):
        return (cell(w, carry[0], x), jnp.sort(cell(w, carry[1], carry[0]))), None

    assert "sort" in route(step, W, (H0, H0)).refusal


def test_carried_parameters_are_constants():
    def step(_, carry, x):
        return (cell(carry[1], carry[0], x), carry[1]), carry[0]

    assert route(step, (), (H0, W)).step.unchanged == [1]
    check(step, (), (H0, W))


LAYOUTS = {
    "layers first": (lambda h: jnp.stack([h, h / 2]), lambda s: s[0] + s[1]),
    "as many layers as rows": (lambda h: jnp.stack([h, -h, h * h]), lambda s: s[0] * s[2] - s[1]),
    "batch last": (jnp.transpose, jnp.transpose),
    "batch in the middle": (lambda h: h.T[..., None] * np.float32([1, 2]), lambda s: s.sum(-1).T),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_state_and_an_output_in_any_layout(name):
    hold, read = LAYOUTS[name]

    def step(w, state, x):
        state = hold(cell(w, read(state), x))
        return state, state

    with jax.numpy_rank_promotion("allow"):
        init = hold(H0)
    assert route(step, W, init).step.translation.batch == (B,)
    assert sizes(step, init) == (0, 1, 0, False)
    check(step, W, init)


def test_the_batch_is_not_one_that_multiplies_the_inputs():
    """Its first two axes are both apart, but one input lacks the second."""

    def step(a, h, x):
        h = jnp.exp(-a * a) * h + x[0][:, :, None] * x[1][:, None]
        return h, jnp.einsum("bdn,bn->bd", h, x[1])

    arguments = normal(0, H, 9), normal(1, B, H, 9), (XS, normal(2, T, B, 9))
    assert route(step, *arguments).step.translation.batch == (B,)
    check(step, *arguments)


def by_row(w, carry, x):
    h, keys, count, total = carry
    keys, now = jnp.unstack(jax.vmap(jax.random.split)(keys), axis=1)
    h = cell(w, h, x + jax.vmap(lambda key: jax.random.normal(key, (H,)))(now) / count[:, None])
    y = jnp.sqrt(jnp.sort(h * h) @ (w * w))  # Its slope is infinite for a row of zeros.
    return (h, keys, count + 1, total + y.sum(-1)), (y, count)


MASK = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 0, 0], [0, 1, 0]], bool)
MASKS = {
    "lengths": {"lengths": np.array([5, 0, 2])},
    "mask": {"mask": MASK},
    "resets": {"resets": MASK},
    "both": {"mask": MASK, "resets": MASK[::-1]},
}


@pytest.mark.parametrize("pieces", ["whole", "chunks", "blocks"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masks_apply_to_every_part(name, reverse, pieces, monkeypatch):
    if pieces == "blocks":
        monkeypatch.setattr(spans, "BLOCK_BYTES", 1500)
    keys = jax.random.split(jax.random.PRNGKey(0), B)
    init = H0, keys, np.ones(B, np.int32), np.zeros(B, np.float32)
    options = MASKS[name] | {"reset_state": (-H0, keys[::-1], init[2] + 1, init[3] + 1)}
    assert sizes(by_row, init, **options) == (2, 1, 1, True)
    real = options.get("mask", np.arange(T)[:, None] < options.get("lengths", T))
    xs = np.where(real[..., None], XS, np.nan)
    options |= {"checkpoint_every": 2} if pieces == "chunks" else {}
    check(by_row, W, init, xs, reverse=reverse, **options)


def test_a_readout_that_mixes_masked_rows_stays_in_the_loop():
    def step(w, h, x):
        return cell(w, h, x), h - h.mean(0)

    assert route(step, W, H0).refusal is None
    assert "across the rows" in route(step, W, H0, mask=MASK).refusal


def test_a_rule_that_is_not_linear_is_not_copied_into_two_parts():
    def step(w, h, x):
        x = clipped(x)
        return cell(w, h, x), jnp.sort(h * x)

    def gradient(scan):
        return jax.grad(lambda xs: 9 * scan(partial(step, W), H0, xs)[1].sum())(XS)

    assert_close(gradient(fnrnn.scan), gradient(lax.scan))


def test_a_rule_on_the_readouts_parameter_meets_each_steps_gradient():
    check(lambda w, h, x: (cell(w, h, x), h @ clipped(w)))


def test_eager_results_have_the_types_of_lax_scan():
    init, xs = (H0, 0.0, 0, 9.0), (XS, TARGETS)
    ours, theirs = (scan(partial(scored, W), init, xs) for scan in (fnrnn.scan, lax.scan))
    assert_same(ours, theirs)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


def test_inference_holds_a_block_of_what_the_parts_hand_on():
    def step(carry, _):
        h, key, total = carry
        key, now = jax.random.split(key)
        h = jnp.tanh(h @ weight + jax.random.normal(now, h.shape))
        return (h, key, total + jnp.sort(h @ weight).mean()), None

    def memory(length):
        run = partial(fnrnn.scan, step, length=length, implementation="native")
        compiled = (
            jax.jit(run).lower((np.zeros((32, 64), np.float32), jax.random.key(0), 0.0)).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    weight = normal(0, 64, 64)
    assert memory(100_000) < min(1.2 * memory(10_000), 2 * spans.BLOCK_BYTES)


def test_explain_says_what_jax_computes():
    text = str(fnrnn.explain(partial(scored, W), (XS, TARGETS), (H0, 0.0, 0, 9.0)))
    assert "a readout and 3 totals after it" in " ".join(text.replace("│", " ").split())


def test_weak_types_do_not_depend_on_blocks_or_branches(monkeypatch):
    def step(carry, x):
        mixed = lax.cond(x[0, 0] > 0, lambda: jnp.float32(2), lambda: 1.0)
        return (cell(W, carry[0], x), carry[1] + 1), (carry[1], mixed)

    monkeypatch.setattr(spans, "BLOCK_BYTES", 300)
    ours, theirs = (scan(step, (H0, 0), XS) for scan in (fnrnn.scan, lax.scan))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


def test_a_readout_with_one_mask_for_all_rows_and_resets_for_each():
    def step(w, h, x):
        h = cell(w, h, x)
        return h, jnp.sort(h @ w + x)

    assert sizes(step, H0, mask=MASK[:, 1], resets=~MASK)[3]
    check(step, mask=MASK[:, 1], resets=~MASK)


@pytest.mark.parametrize("rows", [B, 1])
def test_masks_leave_alone_what_a_total_reads_of_a_shared_input(rows):
    """Its first axis has the batch's size by chance."""

    def step(w, carry, now):
        (h, total), (x, shared) = carry, now
        total = jnp.sort(total + h[:, :B] + jnp.sin(shared)[jnp.abs(total).argmin(1)])
        return (cell(w, h, x), total), total

    init, xs = (H0[:rows], H0[:rows, :B]), (XS[:, :rows], normal(3, T, B, B))
    assert sizes(step, init, xs, mask=MASK[:, :rows])[:3] == (0, 1, 1)
    check(step, W, init, xs, mask=MASK[:, :rows])
