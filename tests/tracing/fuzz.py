"""Compare `fnrnn.scan` on random steps with `lax.scan` in float64, in values and derivatives.

    python -m tests.tracing.fuzz [--kind hazards] [--minutes 30] [--first SEED] [--sanitize]

The kind "programs" has cells that the kernel takes, "kinds" has what people write around them, and
"hazards" all that it was not written for. With `JAX_NUM_CPU_DEVICES=2`, some of the last two run on
a mesh.
"""

import argparse
import contextlib
import itertools
import sys
import time
import traceback
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.extend.core import jaxpr_as_fun

from fnrnn._backends import library
from fnrnn._backends.loop import hoisting
from fnrnn._engine import spans
from tests.backends.native import driver as drivers
from tests.compiling import carefully, quickly
from tests.tolerance import TOLERANCE, assert_close
from tests.tracing import cases, hazards, kinds

TOLERANCE_64 = 1e-12
# A problem is well conditioned if this relative change of its numbers, a hundred times float32's
# rounding, changes no result by more than `AMPLIFICATION` times as much.
NUDGE, AMPLIFICATION = 1e-5, 50


def _widened(numbers, change=lambda array: array):
    return jax.tree.map(lambda a: change(np.float64(a)) if a.dtype == np.float32 else a, numbers)


def _compare(actual, expected, tolerance):
    """`assert_close`. A tensor that cancels to nothing is judged beside its terms, of about 1."""

    def lifted(array, like):
        return np.asarray(array, np.float64) + (np.abs(like).max() < 1e-11)

    assert_close(*(jax.tree.map(lifted, own, expected) for own in (actual, expected)), tolerance)


def well_conditioned(seed, kind=cases.Case):
    """A case, its numbers and its results. Only `lax.scan` decides what is drawn again."""
    for attempt in itertools.count():
        case = kind(seed, attempt)
        oracle = quickly(partial(case.everything, case.expected))
        for _ in range(8):
            numbers = case.draw()
            with jax.enable_x64(), contextlib.suppress(AssertionError):
                wide = _widened(numbers)
                expected = jax.device_get(oracle(*wide))
                assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
                for sign in NUDGE, -NUDGE:
                    noise = partial(np.random.default_rng(0).normal, 0, 1)
                    nudged = _widened(numbers, lambda a, s=sign, n=noise: a * (1 + s * n(a.shape)))
                    _compare(oracle(*nudged), expected, NUDGE * AMPLIFICATION)
                with jax.enable_x64(False):  # A difference of large terms escapes the nudges.
                    _compare(oracle(*numbers), expected, TOLERANCE / 2)
                return case, numbers, expected
    raise AssertionError


def check(seed, driver=None, jit=quickly):
    """Run a program in every instruction set, and on `xla`. With a `driver`, only through that."""
    _judge(partial(_check, seed, driver), *well_conditioned(seed), jit)


def check_hazards(seed, driver=None, jit=quickly, kind=hazards.Case):
    """Run a case with hazards on `xla`, `reference`, and "native" or "auto", which it returns.

    With a `driver`, it runs only through that, in each instruction set.
    """
    return _judge(partial(_check_hazards, seed, driver), *well_conditioned(seed, kind), jit)


CHECKS = {
    "programs": check,
    "hazards": check_hazards,
    "kinds": partial(check_hazards, kind=kinds.Case),
}


def _judge(check, case, numbers, expected, jit):
    try:
        return check(case, numbers, expected, jit)
    except AssertionError:
        # Unoptimised, XLA may round two copies of `a * b + c` apart. JAX's own gradient of a
        # maximum then finds no element that equals it. A fault of ours fails again.
        with jax.enable_x64():
            expected = carefully(partial(case.everything, case.expected))(*_widened(numbers))
        return check(case, numbers, jax.device_get(expected), carefully)


def _compare_for(seed, case, expected, label, results, tolerance):
    try:
        _compare(results, expected, tolerance)
    except AssertionError as error:
        raise AssertionError(f"seed {seed} on {label}: {error}\n{case}") from None


def _check_hazards(seed, driver, case, numbers, expected, jit):
    compare = partial(_compare_for, seed, case, expected)

    @cache
    def compiled(name):
        return jit(partial(case.everything, partial(case.ours, name)))

    def run(name, numbers):
        return jax.block_until_ready(compiled(name)(*numbers))

    if case.mesh == "explicit" and _refusal(case, numbers[0]):
        case.mesh = "automatic"
    if case.mesh == "manual" and "Custom VJP bwd rule" in str(_refusal(case, numbers[0])):
        case.mesh = "automatic"
    with pytest.MonkeyPatch.context() as patch:
        if case.block_bytes:
            patch.setattr(spans, "BLOCK_BYTES", case.block_bytes)
        if case.hoists_everything:
            patch.setattr(hoisting, "_LEAST_WEIGHTS", 0)
            patch.setattr(hoisting, "_LEAST_WEIGHTS_PER_RESULT", 0)
        if driver:
            driver.instruction_set = driver.instruction_sets[0]
        try:
            in_float32, results = "native", run("native", numbers)
        except ValueError as error:
            if case.is_taken or 'implementation="native" cannot run' not in str(error):
                error.add_note(repr(case))
                raise
            in_float32, results = "auto", run("auto", numbers)
        compare(in_float32, results, TOLERANCE)
        for name in driver.instruction_sets[1:] if driver else ():
            driver.instruction_set = name
            compare(name, run(in_float32, numbers), TOLERANCE)
        with jax.enable_x64():
            for name in () if driver else ("xla", "reference"):
                compare(name, run(name, _widened(numbers)), TOLERANCE_64)
    return in_float32


def _refusal(case, data):
    """The error of `lax.scan` on the case's mesh, or None.

    On an explicit mesh, JAX refuses many operations unless they are told how to shard. On a manual
    one, it refuses a custom rule that gives each device its own gradient of what they share.
    """

    def loss(data):
        return sum(a.sum() for a in jax.tree.leaves(case.on_mesh(case.lax_scan, data)))

    try:
        jax.eval_shape(jax.grad(loss, allow_int=True), data)
    except Exception as error:
        return error
    return None


def _check(seed, driver, case, numbers, expected, jit):
    compare = partial(_compare_for, seed, case, expected)
    native = partial(case.everything, partial(case.ours, "native"))
    jaxpr, types = jax.make_jaxpr(native, return_shape=True)(*numbers)
    flat, structure = jax.tree.leaves(numbers), jax.tree.structure(types)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FNRNN_NUM_THREADS", str(case.threads))
        if driver:
            run = jit(jaxpr_as_fun(jaxpr))
            for name in driver.instruction_sets:
                driver.instruction_set = name
                compare(name, structure.unflatten(run(*flat)), TOLERANCE)
            return
        for name in library.load().instruction_sets:  # The choice is made while compiling.
            patch.setenv("FNRNN_INSTRUCTION_SET", name)
            compare(name, structure.unflatten(jit(jaxpr_as_fun(jaxpr))(*flat)), TOLERANCE)
    with jax.enable_x64():
        xla = jit(partial(case.everything, partial(case.ours, "xla")))
        compare("xla", xla(*_widened(numbers)), TOLERANCE_64)


def sanitized():
    """A context in which the kernel runs under AddressSanitizer. It gives the driver."""
    return drivers.serving(drivers.build_sanitized())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kind", choices=CHECKS, default="hazards")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="the most steps to draw")
    parser.add_argument("--minutes", type=float, default=5, help="the longest time to run")
    parser.add_argument("--first", type=int, default=0, help="the first one's seed")
    parser.add_argument("--hurry", action="store_true", help="compile without XLA's optimisation")
    parser.add_argument(
        "--sanitize", action="store_true", help="run the kernel under AddressSanitizer"
    )
    arguments, failed, count = parser.parse_args(), [], 0
    jax.config.update("jax_numpy_rank_promotion", "raise")  # As in the tests.
    jit, end = quickly if arguments.hurry else carefully, time.monotonic() + 60 * arguments.minutes
    with sanitized() if arguments.sanitize else contextlib.nullcontext() as driver:
        while count < arguments.count and time.monotonic() < end:
            seed, count = arguments.first + count, count + 1
            try:
                CHECKS[arguments.kind](seed, driver, jit)
            except Exception:
                failed.append(seed)
                print(f"Seed {seed}:", traceback.format_exc(-3), flush=True)
            if count % 20 == 0:  # Compiled programs would use up the process's memory maps.
                jax.clear_caches()
                print(f"Up to seed {seed}, {len(failed)} failed.", flush=True)
    print(f"{count - len(failed)} of {count} passed. Failed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
