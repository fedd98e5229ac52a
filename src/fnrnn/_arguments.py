"""What the modules' constructor arguments mean, so that `fnrnn.LSTM?` can tell for each class."""

import inspect
import textwrap
import typing
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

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


def documented(cls: _Class) -> _Class:
    """Put the meaning of each argument in the class's docstring, before its example."""
    names = [name for name in constructor(cls).parameters if name not in ("parent", "name")]
    entries = (f"{name}: {_MEANINGS[name]}" for name in names)
    lines = (
        textwrap.fill(e, 96, initial_indent=4 * " ", subsequent_indent=8 * " ") for e in entries
    )
    text, marker, example = inspect.cleandoc(cls.__doc__ or "").partition("\n\n>>>")
    cls.__doc__ = "\n".join([text, "", "Args:", *lines]) + marker + example
    return cls


def constructor(cls: type) -> inspect.Signature:
    """The signature of a class, with each keyword that it hands on in `**options`."""
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    if parameters and typing.get_origin(parameters[-1].annotation) is typing.Unpack:
        (options,) = typing.get_args(parameters.pop().annotation)
        bases = (inspect.signature(base.__init__).parameters for base in cls.__mro__)
        taking = next(own for own in bases if own.keys() >= options.__annotations__.keys())
        parameters += [taking[name] for name in options.__annotations__]
    return inspect.Signature(parameters)


class ClassSignature:
    """A `__signature__` for the class alone. NNX's metaclass would show `(*args, **kwargs)`."""

    def __get__(self, instance: Any, cls: type) -> inspect.Signature | None:
        if instance is not None:
            return None
        parameters = constructor(cls).parameters.values()
        return inspect.Signature([own.replace(annotation=own.empty) for own in parameters])
