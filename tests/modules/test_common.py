"""What the modules say to a call that was written for PyTorch or for Flax's own layers."""

import jax
import numpy as np
import pytest
from flax import nnx

import fnrnn

X = np.ones((4, 2, 3), np.float32)


def gru(**options):
    return fnrnn.GRU(3, 5, 2, dropout=0.5, **{"rngs": nnx.Rngs(0)} | options)


def cell(**options):
    return fnrnn.LSTMCell(3, 5, rngs=nnx.Rngs(0), **options)


def linen(module, *arguments, **options):
    return module.init(jax.random.key(0), *arguments, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gru(device="cpu"), r"^GRU.__init__\(\) .* 'device'. .*jax.device_put"),
        (lambda: gru(bidirectionl=True), r"^GRU.__init__.* Did you mean 'bidirectional'\?"),
        (lambda: gru(param_dtyp=None), r"^GRU.__init__.* Did you mean 'param_dtype'\?"),
        (lambda: cell(use_bias=False), r"^LSTMCell.__init__.* Did you mean 'bias'\?"),
        (lambda: cell(zzz=1), r"^LSTMCell.__init__.* 'zzz'.$"),
        (lambda: gru()(X, seq_lengths=[4, 2]), r"^GRU.__call__.* Did you mean 'lengths'\?"),
        (lambda: gru()(X, initial_carry=None), r"^GRU.__call__.* Did you mean 'hx'\?"),
        (lambda: gru()(X, time_major=True), "batch_first"),
        (lambda: gru()(X, None, [4, 2]), r"^GRU.__call__.* too many positional"),
        (lambda: cell()(X[0], carry=None), r"^LSTMCell.__call__.* Did you mean 'hx'\?"),
        (lambda: fnrnn.linen.GRU(features=5), r"^GRU.__init__.* Did you mean 'hidden_size'\?"),
        (lambda: linen(fnrnn.linen.RNN(5), X, seq_lengths=[1]), r"^RNN.__call__.* 'lengths'\?"),
        (lambda: linen(fnrnn.linen.GRUCell(5), X[0], h=None), r"^GRUCell.__call__.* 'h'"),
        (lambda: gru(rngs=0), r"rngs must be an nnx.Rngs, such as nnx.Rngs\(0\), but got int"),
        (lambda: gru()(X, rngs=0), r"rngs must be an nnx.Rngs, such as nnx.Rngs\(0\), or a key"),
        (lambda: gru()([X[:, 0], X[:2, 1]]), r"unequal lengths, pass fnrnn.pad_sequence"),
        (lambda: linen(fnrnn.linen.GRU(5), [[[1.0]], [[1.0], [2.0]]]), "unequal lengths"),
        (lambda: fnrnn.gru(X, None, linen(fnrnn.linen.GRU(5), X)), r"Pass params\['params'\]"),
    ],
)
def test_the_message_says_what_to_pass(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake()


def test_another_type_error_passes_unchanged():
    with pytest.raises(TypeError, match=r"^lengths must be integers"):
        gru()(X, lengths=[1.5, 2])
