"""What masks mean, with no masks: the true steps of each row in turn, in one `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CARRIED, INITIAL, RESET = range(3)


def true_steps(length, batch, lengths=None, mask=None):
    """(T, *batch) booleans."""
    valid = spread(np.ones(length, bool) if mask is None else mask, length, *batch) != 0
    if lengths is None:
        return valid
    return valid & (spread(np.arange(length), length, *batch) < spread(lengths, *batch))


def spread(array, *shape):
    """An array that may lack the last axes of `shape`, with them."""
    array = np.asarray(array)
    return np.broadcast_to(array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape)


def scan(f, init, length, batch, reverse=False, reset_state=None, resets=None, **masks):
    """`f(state, time, row)` is one row's step, where `row` is a tuple of indices."""
    valid = true_steps(length, batch, **masks)
    resets = spread(np.zeros(length) if resets is None else resets, length, *batch)
    visits, last, places = [], np.zeros(batch, int), np.zeros((length, *batch), int)
    for row in np.ndindex(*batch):
        times = [time for time in range(length) if valid[time, *row]]
        begins = [resets[time, *row] != 0 for time in times]
        if reverse:
            times, begins = times[::-1], [False, *begins[:0:-1]]
        for index, time in enumerate(times):
            visits.append((RESET if begins[index] else CARRIED if index else INITIAL, time, *row))
            last[row] = places[time, *row] = len(visits) - 1
    if reset_state is None:
        reset_state = jax.tree.map(jnp.zeros_like, init)

    def visit(state, now):
        origin, time, *row = now

        def before(carried, *others):
            return lax.select_n(origin, carried, *(jnp.asarray(a)[tuple(row)] for a in others))

        state, y = f(jax.tree.map(before, state, init, reset_state), time, tuple(row))
        return state, (state, y)

    start = jax.tree.map(lambda a: jnp.zeros(a.shape[len(batch) :], a.dtype), init)
    columns = np.array(visits, np.int32).T
    states, ys = lax.scan(visit, start, tuple(columns))[1]

    def pick(flags, real, otherwise):
        return jnp.where(spread(flags, *real.shape), real, otherwise)

    return (
        jax.tree.map(lambda s, first: pick(valid.any(0), s[last], first), states, init),
        jax.tree.map(lambda y: pick(valid, y[places], jnp.zeros((), y.dtype)), ys),
    )
