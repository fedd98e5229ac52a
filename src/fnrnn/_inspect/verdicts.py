"""What runs each loop of a model on one platform, and why no kernel does."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import jax

from fnrnn._backends import BACKENDS
from fnrnn._base import lines, undocumented
from fnrnn._base.undocumented import aval_of
from fnrnn._inspect.given import Given
from fnrnn._inspect.scan_sites import ScanSite
from fnrnn._inspect.sites import Site
from fnrnn._inspect.survey import Survey
from fnrnn._ops.accelerate import options_of
from fnrnn._ops.replacing import Options, Replacer, replacer
from fnrnn._ops.route import Choice, Route
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.loops import Scan

PLAIN = "lax.scan"
_TOO_LITTLE = "XLA's own operations are faster for so little work"
_DIFFERENTIATED = Cause(
    "a loop that JAX has already differentiated, so that the kernel's backward pass cannot be used",
    "Put accelerate inside grad: jax.grad(fnrnn.accelerate(loss)).",
)
_WHILE = Cause(
    "a while_loop, whose number of steps is not known",
    "If the number has a bound, scan over that many steps with lengths.",
)


@dataclass(frozen=True)
class Verdict:
    """How one loop runs. `Explanation` describes the fields, and has one for each loop."""

    number: int | None
    what: str
    path: str
    line: str
    implementation: str
    declined: dict[str, str] = field(repr=False)
    reasons: tuple[Cause, ...]

    def __str__(self) -> str:
        place = f" at {self.path}" if self.path else ""
        line = "" if self.line == lines.UNKNOWN else f", {self.line}"
        return f"{self.implementation}: {self.what}{place}{line}"


def of_model(given: Given, survey: Survey, also: list[Site], platform: str) -> dict[Site, Verdict]:
    """One for each loop, and for these steps of cells. It raises where the call would."""
    planner = replacer(options_of(given.model) or Options(None, "auto"))
    if any(not site.routes and site.lowerable is not site.equation for site in survey.loops):
        # Only a run can make the plan of a scan inside `shard_map`.
        jax.eval_shape(partial(planner.run, survey.model.jaxpr), *survey.model.arrays)
    return {site: _of_site(site, platform, planner) for site in dict.fromkeys(survey.loops + also)}


def _of_site(site: Site, platform: str, planner: Replacer) -> Verdict:
    """`planner` says what `accelerate` makes of a plain scan."""
    if site.routes:
        choice, reasons = _of_routes(site, platform)
    else:
        choice, reasons = _of_plain(site, platform, planner)
    if {"jvp", "transpose"} & set(site.transforms):
        reasons = [_DIFFERENTIATED]
    return Verdict(site.number, str(site), site.path, site.line, *choice, tuple(reasons))


def combined(choices: Collection[Choice | Verdict]) -> Choice:
    """The choice that came furthest down the table knows why those above it could not run."""
    order = [*BACKENDS, PLAIN, Site.kind]
    names = dict.fromkeys(n for choice in choices for n in choice.implementation.split(" and "))
    last = max(choices, key=lambda choice: order.index(choice.implementation.split()[-1]))
    return Choice(" and ".join(names), last.declined)


def _of_routes(site: Site, platform: str) -> tuple[Choice, list[Cause]]:
    choice = combined([route.choice(platform) for route in site.routes])
    name = choice.implementation
    # A kernel hands very little work back to XLA, if that is faster. Only lowering shows it.
    if name in _kernels(platform) and not _calls_a_kernel(site, platform):
        others = {other: text for other, text in choice.declined.items() if other != "xla"}
        return Choice("xla", others | {name: _TOO_LITTLE}), [Cause(_TOO_LITTLE)]
    reasons = (cause for route in site.routes for cause in _causes(route, platform))
    return choice, list(dict.fromkeys(reasons))


def _of_plain(site: Site, platform: str, planner: Replacer) -> tuple[Choice, list[Cause]]:
    if not isinstance(site, ScanSite):
        return Choice(site.kind, dict.fromkeys(BACKENDS, "the loop is a while_loop")), [_WHILE]
    declined = dict.fromkeys(BACKENDS, "the loop is a plain lax.scan")
    if site.is_one_step:
        cause = Cause("a cell that a Python loop calls", "Call it in fnrnn.scan.")
        return Choice(PLAIN, dict.fromkeys(BACKENDS, "the loop is Python's")), [cause]
    plan = planner.plan(Scan(site.equation, site.within, site.body))
    reasons = _causes(plan.route, platform)
    if plan.run:
        name = plan.route.implementation(platform)
        advice = f"Wrap the function in fnrnn.accelerate, and {name} runs it."
        reasons.insert(0, Cause("a plain lax.scan, which has not been accelerated", advice))
    return Choice(PLAIN, declined | plan.route.refusals(platform)), reasons


def _causes(route: Route, platform: str) -> list[Cause]:
    """Those of the step, and those of the platform's kernel."""
    if route.asked == "reference":
        return []
    if route.refusal:
        return list(route.causes) or [Cause(route.refusal)]
    refusals = route.refusals(platform)
    return [Cause(refusals[name]) for name in _kernels(platform) if name in refusals]


def _kernels(platform: str) -> list[str]:
    return [n for n, b in BACKENDS.items() if b.kernel and b.kernel.target.platform == platform]


def _calls_a_kernel(site: Site, platform: str) -> bool:
    avals = list(map(aval_of, site.equation.invars))
    # By itself, a site on a mesh would be lowered with no devices, and so with no kernel.
    if site.lowerable is not site.equation or not all(aval.sharding.mesh.empty for aval in avals):
        return True
    traced = jax.jit(lambda *arrays: undocumented.bind(site.equation, arrays)).trace(*avals)
    return "custom_call @fnrnn" in traced.lower(lowering_platforms=(platform,)).as_text()
