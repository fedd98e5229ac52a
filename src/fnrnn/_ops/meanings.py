"""What the arguments of the layers' and the cells' functions mean, for their docstrings."""

from fnrnn._base.docstrings import with_arguments

_OF_LAYERS = {
    "input": "(T, B, I); (B, T, I) with `batch_first`; (T, I) unbatched; or a `PackedSequence`.",
    "hx": "The initial state, (L·D, B, P), or (L·D, P) unbatched. None is zeros. An LSTM "
    "takes a pair `(h, c)`, with `c` of width H.",
    "params": "A list in PyTorch's flat order, or a mapping with its names (`weight_ih_l0`, "
    "`bias_hh_l1_reverse`). A mapping may hold both biases, either one, or none.",
    "has_biases": "Whether `params` has biases. None means True for a list; a mapping tells.",
    "num_layers": "How many layers `params` has. None means 1 for a list; a mapping tells.",
    "dropout": "The rate of dropout on every layer's output but the last.",
    "train": "Whether dropout is active.",
    "bidirectional": "Whether `params` has both directions. None means False for a list.",
    "batch_first": "Whether the batch is the first axis of `input` and of the output.",
    "lengths": "(B,) integers from 0 to T. Each row equals that row run alone, its padded "
    "outputs are 0, and its padding reaches no gradient. Traced values are clamped "
    "to that range.",
    "mask": "Shaped like `input` without its last axis; with packed input, (N,) like its "
    "data, or packed too. False or 0 means that the step does not exist: the state "
    "passes through, the output is 0, and its input reaches nothing. With "
    "`lengths`, a step must pass both.",
    "resets": "Given as `mask` is. True or nonzero begins a new sequence at that step, from "
    "`reset_state`. A reset at a masked step is ignored.",
    "reset_state": "What a reset restarts from, shaped like `hx`. None is zeros.",
    "key": "The random key for dropout.",
    "precision": "As in `jnp.matmul`.",
    "checkpoint_every": "Keep only every k-th state for the backward pass, and recompute the rest.",
    "implementation": '`"auto"`, `"native"`, `"cuda"`, `"xla"` or `"reference"`. All but `"xla"`, '
    "which is a `custom_vjp`, have forward mode (`jax.jvp`).",
    "cell_clip": "A positive number or `(low, high)`, which clips `c'` before it makes `h'`.",
}
_OF_CELLS = _OF_LAYERS | {
    "input": "(..., I), with any leading axes.",
    "hx": "The state, (..., H). None is zeros. An LSTM takes a pair `(h, c)`.",
    "w_ih": "The input's weights. Or a mapping of all the parameters, under a cell's names or "
    "those of a single layer.",
    "w_hh": "The state's weights.",
    "b_ih": "The input's bias, or None.",
    "b_hh": "The state's bias, or None.",
}

documented_layer = with_arguments(
    _OF_LAYERS,
    before="""
    Shapes: T steps, B batch, I input size, H hidden size, L layers, D directions, and P the width
    of `h` (`proj_size`, or H).
    """,
    after="""
    Returns:
        The last layer's output, of width D·P and laid out like `input`, and the final state, laid
        out like `hx`. With float16 or bfloat16 the state is float32.

    Raises:
        ShapeError: If a shape, a rank or the number of parameters is wrong.
    """,
)
documented_cell = with_arguments(_OF_CELLS)
