import jax
import numpy as np
import pytest
from flax import nnx

import fnrnn
from tests.oracle import Case, assert_close, draw, expected


@pytest.mark.parametrize(
    ("kind", "case", "options"),
    [
        (fnrnn.RNNCell, Case("rnn_relu"), {"nonlinearity": "relu"}),
        (fnrnn.GRUCell, Case("gru", biases=()), {"bias": False}),
        (fnrnn.LSTMCell, Case("lstm", cell_clip=(-0.3, 0.3)), {"cell_clip": 0.3}),
    ],
)
def test_a_scanned_cell_equals_pytorchs_layer(kind, case, options):
    (x, hx, params), _, _ = draw(case)
    cell = nnx.eval_shape(lambda: kind(11, 19, rngs=nnx.Rngs(0), **options))
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in params.items()})

    @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def run(cell, state, x):
        state = cell(x, state)
        return state, jax.tree.leaves(state)[0]

    state, y = run(cell, jax.tree.map(lambda part: part[0], hx), x)
    assert_close((y, jax.tree.map(lambda part: np.asarray(part)[None], state)), expected(case)[0])


def test_a_nonlinearity_in_the_place_of_bias_warns():
    with pytest.warns(UserWarning, match="nonlinearity comes after its bias"):
        cell = nnx.eval_shape(lambda: fnrnn.RNNCell(11, 19, "relu", rngs=nnx.Rngs(0)))
    assert (cell.bias, cell.nonlinearity) == (True, "tanh")
