"""The kernel's threads on every kind of pool, under ThreadSanitizer and UBSan."""

import jax
import numpy as np
import pytest

import fnrnn
from tests import oracle
from tests.backends.native import driver as drivers
from tests.backends.native import weights
from tests.oracle import Case

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("team")]

HABITS = ["threads", "inline", "blocking", "late", "dropped", "mixed"]
BY_ROWS = Case("gru", 3, 130, 9, 37, bidirectional=True, lengths=True)
BY_UNITS = Case("lstm", 4, 2, 40, 260, proj_size=150, resets=True)


@pytest.fixture(scope="module")
def command():
    flags = "-Og -fsanitize=thread,undefined -fno-sanitize-recover=all"
    return drivers.build("thread-sanitized", flags, "-DFNRNN_BASELINE_ONLY=ON")


@pytest.fixture
def driver(command):
    with drivers.serving(command) as driver:
        yield driver


def gelu(x):
    return jax.block_until_ready(jax.jit(lambda x: fnrnn.gelu(x, implementation="native"))(x))


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 192])
@pytest.mark.parametrize("case", [BY_ROWS, BY_UNITS], ids=["by rows", "by units"])
def test_every_pool_gives_the_same_bits(driver, monkeypatch, case, threads):
    monkeypatch.setenv("FNRNN_NUM_THREADS", str(threads))
    run = jax.jit(lambda: oracle.ours(case, "native"))
    first = jax.block_until_ready(run())
    oracle.assert_close(first, oracle.expected(case))
    assert all(driver.helpers) == (threads > 1)
    for driver.habit in HABITS[1:]:
        jax.tree.map(np.testing.assert_array_equal, run(), first)
    driver.habit, driver.pool = "threads", 2
    jax.tree.map(np.testing.assert_array_equal, run(), first)


@pytest.mark.parametrize("threads", [2, 16])
def test_every_pool_gives_an_ensemble_the_same_bits(driver, monkeypatch, threads):
    monkeypatch.setenv("FNRNN_NUM_THREADS", str(threads))
    run, expected = weights.ensemble(Case("gru", 3, 130, 9, 37), 3, shares=False)
    first = jax.block_until_ready(run())
    oracle.assert_close(first, expected)
    assert all(driver.helpers)
    for driver.habit in HABITS[1:]:
        jax.tree.map(np.testing.assert_array_equal, run(), first)


def test_a_team_of_192(driver, monkeypatch):
    monkeypatch.setenv("FNRNN_NUM_THREADS", "192")
    x = np.linspace(-4, 4, 192 << 17, dtype=np.float32)
    driver.habit = "mixed"
    oracle.assert_close(gelu(x)[::1001], fnrnn.gelu(x[::1001], implementation="xla"))
    assert driver.helpers == [191]


def test_a_team_is_no_larger_than_its_pool(driver, monkeypatch):
    monkeypatch.setenv("FNRNN_NUM_THREADS", "8")
    driver.habit = "late"
    for driver.pool in 8, 3, 1, 0:
        gelu(np.ones(8 << 17, np.float32))
    assert driver.helpers == [7, 2, 0, 0]


def test_helpers_that_never_start_do_not_pile_up(driver, monkeypatch):
    monkeypatch.setenv("FNRNN_NUM_THREADS", "16")
    run = jax.jit(lambda: oracle.ours(BY_ROWS, "native"))
    for driver.habit in "dropped", "hoarded":
        driver.helpers.clear()
        while 0 not in driver.helpers and sum(driver.helpers) < 300:
            oracle.assert_close(run(), oracle.expected(BY_ROWS))
        assert (sum(driver.helpers) == 256) == (driver.habit == "hoarded")


@pytest.mark.parametrize(("hidden_size", "helpers"), [(64, 0), (128, 2)])
def test_no_helper_is_started_that_the_steps_have_no_task_for(
    driver, monkeypatch, hidden_size, helpers
):
    monkeypatch.setenv("FNRNN_NUM_THREADS", "16")
    case, driver.habit = Case("gru", 600, 1, 32, hidden_size), "late"
    jax.block_until_ready(jax.jit(oracle.function(case, "native"))(*oracle.draw(case)[0]))
    assert driver.helpers == [helpers]
