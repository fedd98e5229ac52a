"""The four recurrent functions."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from fnrnn import _packing
from fnrnn._base.types import PyTree
from fnrnn._ops import arguments, eager, stack
from fnrnn._ops.meanings import documented_layer
from fnrnn._packing import PackedSequence

Params = Sequence[ArrayLike] | Mapping[str, ArrayLike]
SequenceInput = ArrayLike | PackedSequence
Lengths = ArrayLike | Sequence[int] | None
Flags = ArrayLike | PackedSequence | None
CellClip = float | tuple[float, float] | None


@eager.checked_once
def apply(
    mode: str, input: SequenceInput, hx: PyTree, params: Params, **options: Any
) -> tuple[PyTree, PyTree]:
    """Check the arguments and run the stack. The functions and the modules all end here."""
    output, state = stack.run(*arguments.prepare(mode, input, hx, params, **options))
    if _packing.is_packed(input):
        output = _packing.pack_like(output, input)
    return output, state if len(state) > 1 else state[0]


@documented_layer
def rnn_tanh(
    input: SequenceInput,
    hx: ArrayLike | None,
    params: Params,
    has_biases: bool | None = None,
    num_layers: int | None = None,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool | None = None,
    batch_first: bool = False,
    *,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: ArrayLike | None = None,
    key: Array | None = None,
    precision: PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[PyTree, Array]:
    """An Elman RNN, as `torch.rnn_tanh` computes it.

        h' = tanh(x W_ihᵀ + b_ih + h W_hhᵀ + b_hh)

    >>> params = fnrnn.init_params(jax.random.key(0), "rnn_tanh", 3, 5, num_layers=2)
    >>> output, h = fnrnn.rnn_tanh(jnp.ones((7, 4, 3)), None, params)
    >>> output.shape, h.shape
    ((7, 4, 5), (2, 4, 5))
    """
    return apply(
        "rnn_tanh",
        input,
        hx,
        params,
        has_biases=has_biases,
        num_layers=num_layers,
        dropout=dropout,
        train=train,
        bidirectional=bidirectional,
        batch_first=batch_first,
        lengths=lengths,
        mask=mask,
        resets=resets,
        reset_state=reset_state,
        key=key,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )


@documented_layer
def rnn_relu(
    input: SequenceInput,
    hx: ArrayLike | None,
    params: Params,
    has_biases: bool | None = None,
    num_layers: int | None = None,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool | None = None,
    batch_first: bool = False,
    *,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: ArrayLike | None = None,
    key: Array | None = None,
    precision: PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[PyTree, Array]:
    """An Elman RNN with ReLU, as `torch.rnn_relu` computes it.

        h' = relu(x W_ihᵀ + b_ih + h W_hhᵀ + b_hh)

    NaN passes through the ReLU, and its gradient at 0 is 0.

    >>> params = fnrnn.init_params(jax.random.key(0), "rnn_relu", 3, 5, num_layers=2)
    >>> output, h = fnrnn.rnn_relu(jnp.ones((7, 4, 3)), None, params)
    >>> output.shape, h.shape
    ((7, 4, 5), (2, 4, 5))
    """
    return apply(
        "rnn_relu",
        input,
        hx,
        params,
        has_biases=has_biases,
        num_layers=num_layers,
        dropout=dropout,
        train=train,
        bidirectional=bidirectional,
        batch_first=batch_first,
        lengths=lengths,
        mask=mask,
        resets=resets,
        reset_state=reset_state,
        key=key,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )


@documented_layer
def gru(
    input: SequenceInput,
    hx: ArrayLike | None,
    params: Params,
    has_biases: bool | None = None,
    num_layers: int | None = None,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool | None = None,
    batch_first: bool = False,
    *,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: ArrayLike | None = None,
    key: Array | None = None,
    precision: PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
) -> tuple[PyTree, Array]:
    """A GRU, as `torch.gru` computes it.

    With `a = x W_ihᵀ + b_ih` and `u = h W_hhᵀ + b_hh`, each split into r, z and n:

        r = σ(a_r + u_r),  z = σ(a_z + u_z),  n = tanh(a_n + r·u_n),  h' = n + z·(h − n)

    The GRU of Flax NNX has no bias inside `r·u_n`, so it cannot hold these weights.

    >>> params = fnrnn.init_params(jax.random.key(0), "gru", 3, 5, num_layers=2)
    >>> output, h = fnrnn.gru(jnp.ones((7, 4, 3)), None, params)
    >>> output.shape, h.shape
    ((7, 4, 5), (2, 4, 5))
    """
    return apply(
        "gru",
        input,
        hx,
        params,
        has_biases=has_biases,
        num_layers=num_layers,
        dropout=dropout,
        train=train,
        bidirectional=bidirectional,
        batch_first=batch_first,
        lengths=lengths,
        mask=mask,
        resets=resets,
        reset_state=reset_state,
        key=key,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
    )


@documented_layer
def lstm(
    input: SequenceInput,
    hx: Sequence[ArrayLike] | None,
    params: Params,
    has_biases: bool | None = None,
    num_layers: int | None = None,
    dropout: float = 0.0,
    train: bool = False,
    bidirectional: bool | None = None,
    batch_first: bool = False,
    *,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: Sequence[ArrayLike] | None = None,
    key: Array | None = None,
    precision: PrecisionLike = None,
    checkpoint_every: int | None = None,
    implementation: str = "auto",
    cell_clip: CellClip = None,
) -> tuple[PyTree, tuple[Array, Array]]:
    """An LSTM, as `torch.lstm` computes it.

    With `x W_ihᵀ + b_ih + h W_hhᵀ + b_hh` split into i, f, g and o:

        c' = σ(f)·c + σ(i)·tanh(g),  h' = σ(o)·tanh(c')

    If `params` has `weight_hr`, then `h'` is projected by it. The state is `(h, c)`; Flax's is `(c,
    h)`.

    >>> params = fnrnn.init_params(jax.random.key(0), "lstm", 3, 5, num_layers=2)
    >>> output, (h, c) = fnrnn.lstm(jnp.ones((7, 4, 3)), None, params)
    >>> output.shape, h.shape
    ((7, 4, 5), (2, 4, 5))
    """
    return apply(
        "lstm",
        input,
        hx,
        params,
        has_biases=has_biases,
        num_layers=num_layers,
        dropout=dropout,
        train=train,
        bidirectional=bidirectional,
        batch_first=batch_first,
        lengths=lengths,
        mask=mask,
        resets=resets,
        reset_state=reset_state,
        key=key,
        precision=precision,
        checkpoint_every=checkpoint_every,
        implementation=implementation,
        cell_clip=cell_clip,
    )
