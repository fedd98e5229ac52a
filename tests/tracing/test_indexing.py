"""Reads and writes by index, in the range and out of it, are those of JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.tracing.comparing import H0, XS, B, H, T, W, cell, check, normal, route

CONSTANT = np.array([5, 0, -2, 5, 3, 1, 1])
MODES = [None, "clip", "fill", "promise_in_bounds"]


def chosen(h):
    """For each row, an index from -10 to 14."""
    return 4 * h.argmax(-1) - 10


FIXED = {
    "set a slice": lambda h, x: h.at[:, 2:5].set(x[:, :3]),
    "add to a column": lambda h, x: h.at[:, -1].add(h[:, 0] * x[:, 1]),
    "subtract": lambda h, x: h.at[:, ::2].subtract(h[:, :4]),
    "set a number": lambda h, x: h.at[:, 3].set(0.5),
    "set outside": lambda h, x: h.at[:, 9].set(x[:, 0]),
    "constant indices": lambda h, x: h[:, CONSTANT],
    "indices made in the step": lambda h, x: h[:, jnp.arange(H)[::-1] - 3],
    "set at constant indices": lambda h, x: x.at[:, CONSTANT[:3]].set(h[:, :3]),
    "add at repeated indices": lambda h, x: h.at[:, CONSTANT].add(h * x),
    "a window": lambda h, x: lax.dynamic_update_slice(x, h[:, :3] ** 2, (0, 6)),
    "running sums": lambda h, x: jnp.cumsum(h, -1) - lax.cumsum(h * x, 1, reverse=True),
    "a long shuffle": lambda h, x: jnp.tile(h, 9)[:, ::-1].reshape(B, H, 9).mean(-1),
}
COMPUTED = {
    "by row": lambda h, x: x * h[jnp.arange(B), chosen(h) % H][:, None],
    "set by row": lambda h, x: h.at[jnp.arange(B), chosen(h)].set(x[:, 0]),
    "add by row": lambda h, x: h.at[jnp.arange(B), chosen(h)].add(h[:, 0]),
    "along an axis": lambda h, x: x + jnp.take_along_axis(h, chosen(h)[:, None], 1, fill_value=2),
    "put": lambda h, x: jnp.put_along_axis(h, h.argmin(-1)[:, None], 2.0, 1, inplace=False),
    "a window": lambda h, x: jax.vmap(partial(lax.dynamic_update_slice_in_dim, axis=0))(
        x, jax.vmap(partial(lax.dynamic_slice_in_dim, slice_size=3))(h, chosen(x)), chosen(h)
    ),
}


@pytest.mark.parametrize("function", [*FIXED.values(), *COMPUTED.values()], ids=[*FIXED, *COMPUTED])
def test_a_state_is_indexed(function):
    check(lambda w, h, x: (cell(w, function(h, x), x), h))


@pytest.mark.parametrize("mode", MODES)
def test_modes(mode):
    fill = {"fill_value": 0.3} if mode == "fill" else {}

    def by_row(h, index, table):
        read = h.at[index].get(mode=mode, **fill) + table.at[index].get(mode=mode, **fill)
        # JAX defines what a read does past a broken promise, but not what a write does.
        own = None if mode == "promise_in_bounds" else mode
        return h.at[index].set(read[0], mode=own).at[index + 1].add(read[1], mode=own) + read

    def step(params, h, x):
        h = jax.vmap(by_row, (0, 0, None))(h, chosen(h), params[1])
        return cell(params[0], h, x), h

    check(step, (W, normal(3, H, H)))


def test_an_embedding_is_looked_up_and_its_other_rows_are_never_read():
    table = np.concatenate([normal(3, H, H), np.full((900, H), np.nan, np.float32)])

    def step(params, h, x):
        tokens = jnp.stack([h.argmax(-1), h.argmin(-1)], -1)
        return cell(params[0], h, x + jnp.asarray(params[1])[tokens].sum(1)), tokens

    program = route(step, (W, table), H0).program
    assert [matrix.entries for matrix in program.matrices if matrix.entries] == [len(table)]
    assert not program.invariants
    check(step, (W, table))


def test_a_table_of_integers():
    transitions = np.random.default_rng(0).integers(0, 2**30, (H, H), np.int32)

    def step(w, carry, x):
        h = cell(w, carry[0], x * (carry[1] % 3)[:, None])
        return (h, jnp.asarray(transitions)[carry[1] % H, h.argmax(-1)]), carry[1]

    check(step, W, (H0, np.arange(B, dtype=np.int32)))


def test_one_row_with_no_batch():
    def step(params, carry, x):
        h = cell(params[0], carry[0], x + params[1][carry[1]])
        return (h.at[carry[1]].set(0.1), h.argmax()), h[carry[1]]

    check(step, (W, normal(3, H, H)), (H0[0], 2), XS[:, 0])


def test_a_ring_of_earlier_states():
    def step(w, carry, x):
        ring, time = carry
        h = cell(w, ring[time % 3] + ring[(time - 1) % 3], x)
        return (ring.at[time % 3].set(h), time + 1), h

    check(step, W, (normal(3, 3, B, H), 0))


def test_an_index_into_other_rows_is_declined_with_advice():
    def step(w, h, x):
        return cell(w, h[h.argmax(-1) % B], x), None

    ((what, rewrite),) = route(step, W, H0, XS[: T - 1]).causes
    assert what.startswith("gather across the rows of the batch")
    assert "take_along_axis" in rewrite
