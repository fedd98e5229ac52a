"""What `accelerate` does at one scan: it hands the body to `fnrnn.scan`, if that gains."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from fnrnn._base import undocumented
from fnrnn._base.undocumented import ClosedJaxpr, aval_of
from fnrnn._engine.spans import Results
from fnrnn._ops.route import EFFECTS, Route
from fnrnn._ops.scan import ScanCall, prepare
from fnrnn._tracing.loops import Rewriter, Run, Scan


class Options(NamedTuple):
    """Those of `accelerate`, already checked."""

    checkpoint_every: int | None
    implementation: str


class Plan(NamedTuple):
    """What becomes of one scan.

    Attributes:
        route: That of `fnrnn.scan` for the scan's body.
        run: What is called in the scan's place. None if the scan stays as it was.
    """

    route: Route
    run: Run | None


class Replacer:
    """Runs jaxprs as `accelerate` does.

    JAX compiles a scan once for each jaxpr of its body, and makes a new jaxpr whenever the body may
    have changed. The plans here are kept in the same way, so they are as fresh and as few.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.run = Rewriter(lambda scan: self.plan(scan).run, remembers=True).run
        self._plans: weakref.WeakKeyDictionary[ClosedJaxpr, dict[Hashable, Plan]]
        self._plans = weakref.WeakKeyDictionary()

    def plan(self, scan: Scan) -> Plan:
        """The plan for a scan of a jaxpr that is running, or that has run."""
        equation, asked = scan.equation, self.options.implementation
        if scan.is_in_custom_derivative:
            return Plan(Route(asked, None, refusal="a scan inside a custom derivative"), None)
        if scan.body.effects:
            return Plan(Route(asked, None, refusal=EFFECTS.what, causes=(EFFECTS,)), None)
        plans = self._plans.setdefault(equation.params["jaxpr"], {})
        key = (undocumented.scan_settings(equation), *map(aval_of, equation.invars))
        if key not in plans:
            plans[key] = _plan(scan, self.options)
        return plans[key]

    def why_declined(self, scan: Scan) -> str | None:
        """Why the kernel that was named does not take a scan, if it does not."""
        return self.plan(scan).route.why_declined()


@functools.cache
def replacer(options: Options) -> Replacer:
    """There is one for all functions, since a loop may call `accelerate` anew in every turn."""
    return Replacer(options)


def _plan(scan: Scan, options: Options) -> Plan:
    routes: list[Route] = []

    def replacement(*operands: Array) -> list[Array] | None:
        call = _as_call(scan, options, operands)
        routes.append(call.route)
        if not _gains(routes[0]):
            if options.checkpoint_every is None:
                return None
            call = _as_call(scan, options._replace(implementation="reference"), operands)
        final, ys = call.run()
        return [*final, *ys]

    jaxpr = jax.make_jaxpr(replacement)(*map(aval_of, scan.equation.invars))
    if not jaxpr.out_avals:
        return Plan(routes[0], None)

    def accelerated_scan(*operands: Array) -> list[Array]:
        return undocumented.evaluate(jaxpr, jaxpr.consts, *operands)

    return Plan(routes[0], jax.jit(accelerated_scan))


def _as_call(scan: Scan, options: Options, operands: Sequence[Array]) -> ScanCall:
    """The call of `fnrnn.scan` that equals the scan."""
    consts, init, xs = scan.split(operands)

    def step(carries: list[Array], x: list[Array]) -> Results:
        results = undocumented.evaluate(scan.body, scan.body.consts, *consts, *carries, *x)
        return results[: len(init)], results[len(init) :]

    return prepare(step, init, xs, *undocumented.scan_settings(scan.equation), **options._asdict())


def _gains(route: Route) -> bool:
    """Whether the step is a program, or a loop from which work is taken out."""
    return not route.why_declined() and (route.program is not None or any(route.hoisted or ()))
