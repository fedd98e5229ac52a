"""What the modules' constructor arguments mean, so that `fnrnn.LSTM?` can tell for each class."""

from fnrnn._base.docstrings import with_arguments

_MEANINGS = {
    "input_size": "The width of the input.",
    "hidden_size": "The width of the state.",
    "num_layers": "How many layers are stacked.",
    "nonlinearity": '`"tanh"` or `"relu"`.',
    "bias": "Whether there are biases.",
    "batch_first": "Whether the batch is the first axis of the input and the output.",
    "dropout": "The rate of dropout on every layer's output but the last.",
    "bidirectional": "Whether each layer also runs in reverse.",
    "proj_size": "The width that `h` is projected to, or 0 for no projection.",
    "cell": "The cell.",
    "reverse_cell": "A cell for the reverse direction, whose state must be shaped like `cell`'s.",
    "reverse": "Whether a lone cell runs from the last step to the first.",
    "merge": 'How the outputs of two directions are joined: `"concat"` on the last axis, `"sum"`, '
    '`"mul"` or `"ave"`. None gives them as a pair.',
    "keep_order": "Whether the output of a lone reverse direction is in the input's order. If not, "
    "it is in the order of the steps taken, and the padding after `lengths` stays at the end.",
    "approximate": '`"none"` or False for the exact form, and `"tanh"` or True for the other.',
    "rngs": "Seeds the parameters, and dropout if there is any.",
    "deterministic": "Whether dropout is off. None leaves that to the call.",
    "checkpoint_every": "Keep only every k-th state for the backward pass.",
    "cell_clip": "A positive number or `(low, high)`, which clips `c` after each update.",
    "dtype": "The dtype to compute in, as in Flax. None promotes the input and the parameters.",
    "param_dtype": "The dtype to store the parameters in.",
    "precision": "As in `jnp.matmul`.",
    "kernel_init": "A Flax initialiser for `weight_ih`, called once per gate.",
    "recurrent_kernel_init": "The same for `weight_hh`, and for an LSTM's `weight_hr`.",
    "bias_init": "A Flax initialiser that fills all of `bias_ih` and leaves `bias_hh` zero.",
    "implementation": '`"auto"`, `"native"`, `"cuda"`, `"xla"` or `"reference"`. All but `"xla"` '
    "have forward mode (`jax.jvp`).",
}


documented = with_arguments(_MEANINGS)
