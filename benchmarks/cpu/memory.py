"""The suite that compares the temporaries of `fnrnn.scan` and `lax.scan`. Nothing is run."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

import fnrnn
from benchmarks.cpu.results import Record, at_most, task_name

STEPS, HIDDEN, WORDS = 20_000, 64, 10_000
# Inference may take twice `lax.scan`'s temporaries, and this much more.
ALLOWANCE = 32e6
CHUNK = 100


class Case(NamedTuple):
    """A step that adds `drive(parameter, x, shape)` to the state's product.

    Attributes:
        x: The shape and dtype of one step's input.
        parameter: The shape of what `drive` reads besides.
        drops_outputs: Whether the caller uses only the final state.
    """

    drive: Callable[[Array, Array, tuple[int, ...]], Array]
    batch: int
    x: tuple[tuple[int, ...], str]
    parameter: tuple[int, ...]
    drops_outputs: bool = False


def _noise(scale: Array, index: Array, shape: tuple[int, ...]) -> Array:
    return scale * random.normal(random.fold_in(random.key(0), index), shape)


def _one_hot(table: Array, index: Array, _: Any) -> Array:
    return jax.nn.one_hot(index, WORDS) @ table


def _product(weight: Array, x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(x @ weight, shape)


CASES = {
    "noise from a key": Case(_noise, 256, ((), "int32"), ()),
    "a one-hot product": Case(_one_hot, 4, ((4,), "int32"), (WORDS, HIDDEN)),
    "a shared input": Case(_product, 1024, ((3,), "float32"), (3, HIDDEN)),
    "dropped outputs": Case(_product, 256, ((256, 8), "float32"), (8, HIDDEN), drops_outputs=True),
}


def memory(_: int) -> Iterator[Record]:
    """Each case at T and at ten times T, in inference and then in training with chunks."""
    chunked = partial(fnrnn.scan, checkpoint_every=CHUNK)
    scans = {False: (fnrnn.scan, lax.scan), True: (chunked, in_chunks)}
    for name, steps, training in itertools.product(CASES, (STEPS, 10 * STEPS), scans):
        ours, peer = (temporaries(CASES[name], steps, s, training) / 1e6 for s in scans[training])
        label = f"`scan`'s temporaries in MB, {name}, T = {steps:,}, {task_name(training)}"
        record = at_most(round(2 * peer + ALLOWANCE / 1e6, 1), label, ours)
        yield record | {"step": name, "steps": steps, "peer_value": peer}


def temporaries(case: Case, steps: int, scan: Callable[..., Any], training: bool = False) -> int:
    """The bytes that XLA sets aside. Training has a loss on the final state."""

    def run(weights: tuple[Array, Array], h: Array, xs: Array) -> Any:
        def step(h: Array, x: Array) -> tuple[Array, Array]:
            h = jnp.tanh(h @ weights[0] + case.drive(weights[1], x, h.shape))
            return h, h

        results = scan(step, h, xs)
        return results[0] if case.drops_outputs or training else results

    floats = partial(jax.ShapeDtypeStruct, dtype="float32")
    arguments = (
        (floats((HIDDEN, HIDDEN)), floats(case.parameter)),
        floats((case.batch, HIDDEN)),
        jax.ShapeDtypeStruct((steps, *case.x[0]), case.x[1]),
    )
    function = jax.grad(lambda *arguments: run(*arguments).sum()) if training else run
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def in_chunks(step: Callable[..., Any], h: Array, xs: Array) -> tuple[Array, Array]:
    """`checkpoint_every`, as one writes it with `lax.scan`."""
    chunk = jax.checkpoint(partial(lax.scan, step))
    return lax.scan(chunk, h, xs.reshape(-1, CHUNK, *xs.shape[1:]))
