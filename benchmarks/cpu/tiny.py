"""The suite that races `fnrnn.scan` against `lax.scan`, on long sequences of tiny steps."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.cpu import contenders
from benchmarks.cpu.results import Record, at_least, comparison, speedups, task_name
from benchmarks.cpu.timing import Contender, race
from benchmarks.cpu.workload import normal

STEPS, ROWS, FEATURES = 5000, (1, 2, 3), (4, 5, 8, 12)
# The step, which takes the parameters first; those; and the inputs.
Problem = tuple[Callable[..., tuple[Array, Array]], Any, np.ndarray]


def hidden_markov_filter(rows: int, size: int) -> Problem:
    def step(transitions: Array, belief: Array, likelihood: Array) -> tuple[Array, Array]:
        joint = (belief @ transitions) * likelihood
        belief = joint / joint.sum(-1, keepdims=True)
        return belief, belief

    return step, jax.nn.softmax(normal(size, size, seed=2)), np.exp(normal(STEPS, rows, size))


def tanh_rnn(rows: int, size: int) -> Problem:
    def step(params: Any, h: Array, x: Array) -> tuple[Array, Array]:
        w, u, bias = params
        h = jnp.tanh(x @ w + h @ u + bias)
        return h, h

    w, u = normal(2, size, size, seed=2) / size
    return step, (w, u, normal(1, size, seed=3)), normal(STEPS, rows, size)


def tiny(rounds: int) -> Iterator[Record]:
    records = []
    makers = (hidden_markov_filter, tanh_rnn)
    for make, rows, size, training in itertools.product(makers, ROWS, FEATURES, (True, False)):
        everyone = [_contender(make(rows, size), training, *scan) for scan in contenders.SCANS]
        contenders.check(everyone[0], everyone[-1].run())
        case = f"{make.__name__} {rows}, {size}"
        records.append(comparison(case, task_name(training), race(everyone, rounds)))
        yield records[-1]
    for task in "training", "inference":
        yield at_least(0.9, f"tiny steps, {task}: worst speed-up", min(speedups(records, task)))


def _contender(
    problem: Problem, training: bool, library: str, setting: str, scan: Callable[..., Any]
) -> Contender:
    step, params, xs = problem

    def forward(xs: Array, params: Any) -> Array:
        return scan(partial(step, params), jnp.full(xs.shape[1:], 1 / xs.shape[-1]), xs)[1]

    dy = normal(*xs.shape, seed=1)
    return contenders.on_arrays(library, setting, forward, xs, params, dy, training)
