"""A sample of the random steps, and proof that a fault would show."""

import pytest

from fnrnn._backends.loop import guards
from fnrnn._engine import masks
from fnrnn._program import reach
from fnrnn._tracing import derivative, linearity
from tests.tracing import fuzz, kinds

THREADED = (41, 69, 76)  # Seeds whose products are large enough to be divided.


@pytest.mark.parametrize("seed", [*range(10), *THREADED])
def test_random_steps(seed):
    fuzz.check(seed)


# Between them, these have every hazard in the kernel, and every one in a loop.
HAZARDS = {0: "native", 1: "native", 2: "native", 10: "native", 22: "native", 26: "native"}
HAZARDS |= {3: "auto", 4: "auto", 8: "auto", 25: "auto", 31: "auto", 35: "auto"}


@pytest.mark.parametrize("seed", HAZARDS)
def test_random_steps_with_hazards(seed):
    assert fuzz.check_hazards(seed) == HAZARDS[seed]


@pytest.mark.parametrize("seed", range(16))
def test_random_steps_of_each_kind(seed):
    fuzz.CHECKS["kinds"](seed)


@pytest.mark.xdist_group("driver")
@pytest.mark.slow
def test_random_steps_under_address_sanitizer():
    with fuzz.sanitized() as driver:
        for seed in (2, 5, 8, *THREADED):
            fuzz.check(seed, driver)
        for seed in range(len(kinds.KINDS)):
            fuzz.CHECKS["kinds"](seed, driver)
    assert any(driver.helpers)


def test_a_gradient_that_passes_stop_gradient_is_found(monkeypatch):
    for module in derivative, reach:
        monkeypatch.setattr(module, "FLAT", module.FLAT - {"stop_gradient"})
    monkeypatch.setitem(derivative.OPERATIONS, "stop_gradient", lambda x: x)
    monkeypatch.setattr(derivative, "_rule", derivative._rule.__wrapped__)
    with pytest.raises(AssertionError, match="off by"):
        fuzz.check(17)


def test_a_reset_that_does_not_cross_a_gap_is_found(monkeypatch):
    restarts = masks.restarts
    monkeypatch.setattr(masks, "restarts", lambda r, n, _, *rest: restarts(r, n, None, *rest))
    with pytest.raises(AssertionError, match="off by"):
        fuzz.check(82)


def test_a_rule_that_is_wrongly_moved_is_found(monkeypatch):
    monkeypatch.setattr(linearity, "has_linear_rules", lambda _: True)
    with pytest.raises(AssertionError, match="off by"):
        fuzz.check_hazards(8)


def test_a_missing_guard_is_found(monkeypatch):
    monkeypatch.setattr(guards.Guards, "replacements", lambda _: {})
    with pytest.raises(AssertionError, match="off by nan"):
        fuzz.check_hazards(4)
