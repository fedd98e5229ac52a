"""The axis that is said to be an operand's batch is the one that its Jacobian shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fnrnn._tracing import batch_axes
from fnrnn._tracing.batch_axes import LOST, SHARED
from fnrnn._tracing.equations import Value, Varies, flatten, needed
from fnrnn._tracing.primitives import CALLS
from tests.engine.test_transforms import normal

N = 3  # Every axis has this size, so that no size tells anything.
X, MATRIX, INDICES = normal(0, N, N, N), normal(1, N, N), np.array([2, 0, 1])


def rows(array):
    return jnp.broadcast_to(array, (N, *array.shape))


# Functions of `X` whose result has the batch first, and their use of `X`.
CASES = {
    "elementwise": (lambda x: jnp.tanh(x) * x, 0),
    "transposed": (lambda x: x.transpose(2, 0, 1), 2),
    "flattened": (lambda x: x.reshape(N, -1), 0),
    "summed over the first axis": (lambda x: x.sum(0), 1),
    "indexed": (lambda x: x[1], 1),
    "stacked": (lambda x: jnp.stack([x, x], 1), 0),
    "a product's left side": (lambda x: x @ MATRIX, 0),
    "a product's right side": (lambda x: jnp.einsum("ij,jkb->bik", MATRIX, x), 2),
    "a product for each row": (lambda x: jnp.einsum("ibj,ibk->bjk", x, x), 1),
    "a weight": (lambda x: MATRIX @ x[0], SHARED),
    "broadcast": (rows, SHARED),
    "a table": (lambda x: x[INDICES], SHARED),
    "gathered features": (lambda x: x[:, INDICES], 0),
    "gathered in each row": (lambda x: jnp.take_along_axis(x, X.argsort(1), 1), 0),
    "scattered": (lambda x: x.at[:, INDICES[:2]].add(x[:, :2]), 0),
    "sorted": (lambda x: jnp.sort(x, 1), 0),
    "convolved": (lambda x: lax.conv(x, X, (1,), "SAME"), 0),
    "a loop over features": (lambda x: lax.scan(lambda h, a: (h * a, h), x[0], x)[0], 1),
    "a branch": (lambda x: lax.cond(True, lambda: x.T, lambda: jnp.sin(x).T), 2),
    "reversed rows": (lambda x: x[::-1], LOST),
    "summed up the rows": (lambda x: jnp.cumsum(x, 0), LOST),
    "a loop over rows": (lambda x: lax.scan(lambda h, a: (h * a, h), MATRIX, x)[1], LOST),
}


@pytest.mark.parametrize(("function", "use"), CASES.values(), ids=CASES)
def test_the_use_of_an_operand(function, use):
    jaxpr = jax.make_jaxpr(function)(X)
    operand = Value(jaxpr.in_avals[0], Varies.WITH_INPUT)
    (result,) = flatten(jaxpr, [operand], CALLS)
    assert batch_axes.follow(needed([result]), [(result, 0)])[operand] == {use}

    reads = np.asarray(jax.jit(jax.jacobian(function))(X)).reshape(N, -1, *X.shape).any(1)
    separate = [
        axis
        for axis in range(X.ndim)
        if np.array_equal(np.moveaxis(reads, axis + 1, 1).any((2, 3)), np.eye(N, dtype=bool))
    ]
    assert separate == ([use] if isinstance(use, int) else [])
