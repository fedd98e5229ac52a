"""What runs a call, and why nothing else does.

Every decision is made here: whether a user's step becomes a program or stays in a loop, and which
back end takes a program. The functions run a `Route`, and `fnrnn.explain` prints the same one. Only
the platform is left open, since JAX does not know it until it lowers the call.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fnrnn._backends import BACKENDS, Backend, on_kernels, unsupported_jax
from fnrnn._backends.loop import hoisting
from fnrnn._engine.kernel import Kernel
from fnrnn._ops.speed import why_xla_is_faster
from fnrnn._program.graph import Node, order
from fnrnn._program.program import Matrix, Program
from fnrnn._tracing.causes import Cause
from fnrnn._tracing.cells import BuiltIn
from fnrnn._tracing.forms import StepForms
from fnrnn._tracing.parts import MaskKinds, Parts
from fnrnn._tracing.primitives import CALLS, KERNELS
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.unrolling import INLINED

_GIVEN_TO_REFERENCE = "a step that was given to the reference"
EFFECTS = Cause("a step with effects", "Return the values in y, and print them after the scan.")


class Choice(NamedTuple):
    """The implementation that runs on one platform, and for each of the others why it does not."""

    implementation: str
    declined: dict[str, str]


@dataclass(frozen=True)
class Route:
    """How one layer, one scan or one `gelu` runs.

    Attributes:
        asked: The `implementation` that the user gave.
        dtype: That of the products' operands. None for a step that is no program.
        step: A built-in layer, a user's step as a program, or one that a loop runs. None for
            `gelu`, and for a step that `lax.scan` runs untraced.
        refusal: Why a user's step is no program. It completes "the kernel cannot run".
        hoisted: For a step in a loop, how many input products and how many weights' gradients
            training takes out of the loop. None if nothing may be moved.
        causes: Every reason of a step that was traced. `refusal` is the first.
    """

    asked: str
    dtype: np.dtype | None
    step: BuiltIn | Parts | TracedStep | None = None
    refusal: str | None = None
    hoisted: tuple[int, int] | None = None
    causes: tuple[Cause, ...] = ()

    @property
    def program(self) -> Program | None:
        """It is made on first use. So `reference` makes none, and a breakpoint sees real steps."""
        if isinstance(self.step, Parts):
            return self.step.translation.program
        return self.step.program if isinstance(self.step, BuiltIn) else None

    def check(self) -> None:
        """Raise if the user named a kernel that declines the call."""
        kernel = named_kernel(self.asked)
        if kernel and self.refusal:
            raise ValueError(
                f'implementation="{self.asked}" cannot run {self.refusal}. Use "auto".'
            )
        if kernel and (reason := self._why_declined(kernel)):
            raise ValueError(f'implementation="{self.asked}" cannot run: {reason}.')

    def why_declined(self) -> str | None:
        """What `check` would complain of, for a caller that can leave the step as it was."""
        kernel = named_kernel(self.asked)
        if kernel and self.refusal:
            return f"the kernel declines {self.refusal}"
        return kernel and self._why_declined(kernel)

    def backend(self) -> Backend:
        """What runs a program or `gelu`.

        `auto` keeps every kernel that might run on some platform. With none, it still goes through
        their primitive, which has the forward mode that `xla` lacks. So does a user's step on
        `xla`.
        """
        self.check()
        if self.asked == "auto":
            kernels = [b.kernel for b in BACKENDS.values() if b.kernel and b.kernel.is_automatic]
            able = [kernel for kernel in kernels if not self._why_declined(kernel)]
            return BACKENDS["xla"] if unsupported_jax() else on_kernels(*able, required=False)
        if self.asked == "xla" and isinstance(self.step, Parts):
            return on_kernels(required=False)
        return BACKENDS[self.asked]

    def refusals(self, platform: str) -> dict[str, str]:
        """Why each implementation that cannot run the call on `platform` cannot."""

        def reason(kernel: Kernel) -> str | None:
            if self.refusal:
                return None if self.asked == "reference" else f"the kernel declines {self.refusal}"
            if platform != kernel.target.platform:
                return f"the kernel is for {kernel.target.hardware}, not {platform}"
            return self._why_declined(kernel) or kernel.target.obstacle()

        reasons = {name: reason(b.kernel) for name, b in BACKENDS.items() if b.kernel}
        return {name: text for name, text in reasons.items() if text}

    def implementation(self, platform: str) -> str:
        """The one that was asked for, or that `auto` lowers to for `platform`."""
        if self.asked != "auto":
            return self.asked
        refused = self.refusals(platform)
        return next(
            name
            for name, backend in BACKENDS.items()
            if name not in refused and (backend.kernel is None or backend.kernel.is_automatic)
        )

    def choice(self, platform: str) -> Choice:
        """What runs on `platform`. It raises where the call would."""
        refused, chosen = self.refusals(platform), self.implementation(platform)
        if chosen in refused:
            raise ValueError(f'implementation="{chosen}" cannot run: {refused[chosen]}.')
        otherwise = f"auto prefers {chosen}" if self.asked == "auto" else f"{chosen} was asked for"
        others = (name for name in BACKENDS if name != chosen)
        return Choice(chosen, {name: refused.get(name, otherwise) for name in others})

    def describe(self) -> str:
        """What became of a user's step."""
        if self.program:
            return _describe_program(self.program) + _describe_parts(self.step)
        if self.hoisted is None:
            return "lax.scan, with nothing moved"
        counts = zip(self.hoisted, ("input product", "weight gradient"), strict=True)
        moved = " and ".join(_counted(count, noun) for count, noun in counts if count)
        return f"a loop, with {moved or 'no product'} taken out in training"

    def _why_declined(self, kernel: Kernel) -> str | None:
        assert self.dtype is not None
        return unsupported_jax() or kernel.declines(self.dtype, self.program)


def named_kernel(asked: str) -> Kernel | None:
    """The kernel that an `implementation` insists on, if it does."""
    return None if asked == "auto" else BACKENDS[asked].kernel


def before_tracing(asked: str, is_plain: bool) -> Route | None:
    """The route of a scan whose step is not to be traced. None for any other.

    A scan `is_plain` if it asks for nothing that `lax.scan` lacks.
    """
    if jax.config.values["jax_disable_jit"] and asked in ("auto", "reference"):
        return Route(asked, None, refusal="a step while jit is disabled")
    if unsupported_jax():
        return Route(asked, None, refusal="a step on this version of JAX")
    if asked == "reference" and is_plain:
        return Route(asked, None, refusal=_GIVEN_TO_REFERENCE)
    return None


def of_step(asked: str, forms: StepForms, length: int, masks: MaskKinds) -> Route:
    """The route of a scan over `length` steps."""
    found = _parts(asked, forms, length, masks)
    if isinstance(found, Parts):
        return Route(asked, found.translation.program.graph.dtype, found)
    may_hoist = not forms.has_effects and asked != "reference"
    # The loop keeps the user's `jax.checkpoint`, and runs the step as written unless masks or
    # hoisting must look inside its calls.
    if masks.is_ragged:
        step = forms.step(CALLS | KERNELS)
    elif may_hoist and any(hoisting.moved(forms.step(CALLS), length)):
        step = forms.step(CALLS)
    else:
        step = forms.step()
    hoisted = None
    if may_hoist:
        products, weight_gradients = hoisting.moved(step, length)
        hoisted = len(products), len(weight_gradients)
    return Route(asked, None, step, found[0].what, hoisted, causes=tuple(found))


def _parts(asked: str, forms: StepForms, length: int, masks: MaskKinds) -> Parts | list[Cause]:
    """The parts that run, or why a loop does."""
    if forms.has_effects:
        return [EFFECTS]
    if asked == "reference":
        return [Cause(_GIVEN_TO_REFERENCE)]
    if length == 0:
        return [Cause("a sequence with no steps")]
    parts = forms.parts(masks)
    if not isinstance(parts, Parts):
        return parts
    if not isinstance(length, int) and (parts.readout or parts.translation.computes_on_inputs()):
        return [Cause("work on the inputs or the outputs of a sequence of symbolic length")]
    if asked == "auto" and (reason := why_xla_is_faster(forms.step(INLINED), parts)):
        return [Cause(reason)]
    return parts


def _describe_program(program: Program) -> str:
    """Its products, as inputs→outputs. A product that waits for another lies in a later stage."""
    stages: dict[Node, int] = {}
    for node in order((*program.after, *program.outputs)):
        stages[node] = max((stages[arg.node] for arg in node.args), default=0)
        if node.op == "product" and program.matrices[node.detail].source is None:
            stages[node] += 1
    products = _counted(len(program.matrices), "product")
    if program.matrices:
        products += f" ({', '.join(map(_describe_matrix, program.matrices))})"
    return (
        f"a program of {products} in {_counted(max(1, *stages.values()), 'stage')}, which saves "
        f"{program.saved_width * program.graph.dtype.itemsize:,} B for each row and step"
    )


def _describe_parts(step: object) -> str:
    """What JAX computes beside a program."""
    if not isinstance(step, Parts):
        return ""
    before = step.counters and _counted(len(step.counters.states), "counter")
    after = ["a readout"] if step.readout else []
    after += (
        [_counted(len(step.totals.states), "total")] if step.totals and step.totals.states else []
    )
    after += ["a loop"] if step.totals and not step.totals.states else []
    clauses = [f"{before} before it"] if before else []
    clauses += [f"{' and '.join(after)} after it"] if after else []
    return f"; JAX computes {', and '.join(clauses)}" if clauses else ""


def _describe_matrix(matrix: Matrix) -> str:
    if matrix.entries:
        return f"{matrix.inputs} of {matrix.entries} embeddings"
    heads = f" by {matrix.heads} heads" if matrix.heads > 1 else ""
    operand = "" if matrix.source is None else " of the input"
    return f"{matrix.inputs}→{matrix.outputs}{heads}{operand}"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
