"""Running a user's traced step: as a program where it is one, and in a loop where it is not."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._backends.loop import padding, running
from fnrnn._backends.loop.guards import Flow
from fnrnn._base import undocumented
from fnrnn._base.types import PyTree, Shape
from fnrnn._base.undocumented import ClosedJaxpr, Jaxpr
from fnrnn._engine.masks import Masks
from fnrnn._engine.spans import Loop, Results, ScanProblem
from fnrnn._engine.tangents import differentiated_as
from fnrnn._ops import labels, route, scan_parts
from fnrnn._ops.route import Route
from fnrnn._tracing.equations import Value
from fnrnn._tracing.forms import StepForms
from fnrnn._tracing.parts import MaskKinds, Parts
from fnrnn._tracing.step import LeafNames, TracedStep


class ScanConfig(NamedTuple):
    """The static arguments of a scan. `batch` is that of its masks."""

    loop: Loop
    batch: Shape
    checkpoint_every: int | None
    implementation: str


class ScanArrays(NamedTuple):
    """The arrays of a scan, already checked."""

    init: PyTree
    xs: PyTree
    masks: Masks

    def flat(self) -> "ScanArrays":
        """With a list of leaves for each pytree."""
        masks = self.masks._replace(reset_state=jax.tree.leaves(self.masks.reset_state) or None)
        return ScanArrays(jax.tree.leaves(self.init), jax.tree.leaves(self.xs), masks)

    def problem(self, config: ScanConfig) -> ScanProblem:
        """The scan of these arrays, which must be flat."""
        masks = self.masks.normalised(config.loop.length)
        return ScanProblem(config.loop, config.checkpoint_every, self.init, self.xs, masks)


class TracedScan:
    """The scans of one jaxpr of a step. It keeps their compiled programs, for eager calls."""

    def __init__(self, jaxpr: Jaxpr, names: LeafNames) -> None:
        self.forms = StepForms(jaxpr, names)
        self.flow = functools.cache(Flow.of_step)

        def fnrnn_scan(config: ScanConfig, consts: list[Array], arrays: ScanArrays) -> Results:
            chosen = self.route(config, arrays.masks)
            results = self._run(chosen, config, consts, arrays)
            if isinstance(chosen.step, Parts):
                results = _typed_as(self.forms.step(), *results)
            label = labels.Label("scan", config, (chosen,), self.forms.step(), names)
            labels.attach(label, (consts, arrays), results)
            return results

        self._compiled = jax.jit(fnrnn_scan, static_argnums=0)

    def route(self, config: ScanConfig, masks: Masks) -> Route:
        kinds = MaskKinds(config.batch, masks.is_ragged, masks.resets is not None)
        return route.of_step(config.implementation, self.forms, config.loop.length, kinds)

    def run(self, config: ScanConfig, consts: Sequence[Array], arrays: ScanArrays) -> Results:
        """The final states and the outputs, from flat arrays.

        As in `lax.scan`, what the step only hands on is returned as it came.
        """
        step = self.forms.step()
        final, ys = self._compiled(config, list(consts), arrays)
        for index, state in enumerate(step.states):
            if step.after[index] is state and arrays.masks.resets is None:
                final[index] = jnp.asarray(arrays.init[index])
        for index, y in enumerate(step.ys):
            if y in step.xs and not arrays.masks.is_ragged:
                ys[index] = jnp.asarray(arrays.xs[step.xs.index(y)])
        return final, ys

    def _run(
        self, chosen: Route, config: ScanConfig, consts: list[Array], arrays: ScanArrays
    ) -> Results:
        """Inference and training need different forms. If they differ here, JAX gets both.

        Inference holds its temporaries for a block of steps at a time. Training needs the guards
        of masked rows, and the chunks of `checkpoint_every`.
        """
        problem = arrays.problem(config)
        chosen.check()
        is_ragged = arrays.masks.is_ragged

        def flow_of(step: TracedStep) -> Flow | None:
            return self.flow(step, config.batch) if is_ragged else None

        if isinstance(chosen.step, Parts):
            infer = functools.partial(scan_parts.run, chosen, flow_of, for_gradient=False)
            train = functools.partial(scan_parts.run, chosen, flow_of, for_gradient=True)
            has_guards = scan_parts.has_guards(chosen, problem)
            block_size = scan_parts.block_size(chosen, problem)
        else:
            step = chosen.step
            assert isinstance(step, TracedStep)
            flow = flow_of(step)
            infer = functools.partial(running.infer, step, flow)
            train = functools.partial(running.run, step, flow, hoists=chosen.hoisted is not None)
            has_guards, block_size = is_ragged, running.block_size(step, problem)
        if has_guards:
            train = functools.partial(_with_shared_padding_finite, train)
        is_in_pieces = config.checkpoint_every is not None or block_size is not None
        if self.forms.has_effects or not (is_in_pieces or has_guards):
            return train(consts, problem)

        def on_arrays(run: Callable[..., Results], arrays: PyTree) -> Results:
            consts, init, xs, masks = arrays
            return run(consts, problem._replace(init=init, xs=xs, masks=masks))

        return differentiated_as(
            functools.partial(on_arrays, infer),
            functools.partial(on_arrays, train),
            (consts, problem.init, problem.xs, problem.masks),
        )


def _with_shared_padding_finite(
    run: Callable[..., Results], consts: list[Array], problem: ScanProblem
) -> Results:
    return run(consts, padding.agreed_between_devices(problem))


def _typed_as(step: TracedStep, final: list[Array], ys: list[Array]) -> Results:
    """Each result is weakly typed if the step's is, whichever part of it made that."""

    def typed(array: Array, value: Value) -> Array:
        if jax.typeof(array).weak_type == value.aval.weak_type:
            return array
        return (
            undocumented.weakly_typed(array) if value.aval.weak_type else array.astype(array.dtype)
        )

    return list(map(typed, final, step.after)), list(map(typed, ys, step.ys))


_traced: weakref.WeakKeyDictionary[Jaxpr, TracedScan] = weakref.WeakKeyDictionary()


def traced(jaxpr: ClosedJaxpr, state: PyTree, y: PyTree) -> TracedScan:
    """JAX reuses a function's jaxpr, and so eager calls reuse one compiled program.

    The caller keeps `jaxpr` alive while it uses the result.
    """
    if jaxpr.jaxpr not in _traced:
        _traced[jaxpr.jaxpr] = TracedScan(jaxpr.jaxpr, LeafNames.of(state, y))
    return _traced[jaxpr.jaxpr]
