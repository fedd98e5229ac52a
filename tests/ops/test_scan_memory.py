"""What `scan` holds does not grow with the number of steps. XLA's plan of buffers tells."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from benchmarks.cpu.memory import ALLOWANCE, CASES, CHUNK, STEPS, in_chunks, temporaries
from fnrnn._engine import spans
from tests.engine.test_transforms import normal
from tests.ops.scans import H0, XS, B, T, U, W, derivatives, on_all, ours, twice
from tests.tolerance import assert_close
from tests.tracing import rows

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@on_all
def test_inference(case, implementation):
    bound = 2 * temporaries(case, 10 * STEPS, lax.scan) + ALLOWANCE
    assert temporaries(case, 10 * STEPS, ours(implementation)) <= bound


@each_case
@on_all
def test_inference_with_masks_in_reverse(case, implementation):
    def masked(step, h, xs):
        lengths = jnp.arange(len(h)) * 1000
        return fnrnn.scan(step, h, xs, reverse=True, lengths=lengths, implementation=implementation)

    assert temporaries(case, STEPS, masked) <= 2 * temporaries(case, STEPS, lax.scan) + ALLOWANCE


@each_case
@on_all
def test_training_in_chunks(case, implementation):
    bound = 2 * temporaries(case, STEPS, in_chunks, training=True) + ALLOWANCE
    scan = ours(implementation, checkpoint_every=CHUNK)
    assert temporaries(case, STEPS, scan, training=True) <= bound


@on_all
@pytest.mark.parametrize("reverse", [False, True])
def test_blocks_change_no_result(monkeypatch, implementation, reverse):
    def step(params, h, x):
        return twice(jnp.tanh(h @ params[0] + jnp.sin(x @ params[1])))

    rng, sizes, block_size = np.random.default_rng(0), [], spans.block_size
    masks = {"mask": rng.random((T, B)) < 0.6, "resets": rng.random((T, B)) < 0.3}
    options = {"reverse": reverse, "reset_state": normal(5, *H0.shape), **masks}

    def run(params, xs):
        return ours(implementation, **options)(partial(step, params), H0, xs)

    def alone(params, xs):
        return rows.scan(lambda h, t, row: step(params, h, xs[t, *row]), H0, T, (B,), **options)

    def three_steps(bytes_per_step, loop):
        monkeypatch.setattr(spans, "BLOCK_BYTES", 3 * bytes_per_step)
        sizes.append(block_size(bytes_per_step, loop))
        return sizes[-1]

    monkeypatch.setattr(spans, "block_size", three_steps)
    assert_close(derivatives(run, (U, W), XS), derivatives(alone, (U, W), XS))
    assert 3 in sizes
