"""All calls of one recurrent module in a run, as one sequence."""

from collections.abc import Callable

import jax
import numpy as np

from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._inspect import visits
from fnrnn._inspect.observed import Observed, position
from fnrnn._inspect.visits import Given, Loss, ModelRun


def choose(given: Given, run: ModelRun, at: str | None) -> str:
    """The path that `at` stands for."""
    paths = list(dict.fromkeys(visit.path for visit in run.visits))
    if at is None:
        found = [p for p in paths if not any(p.startswith(f"{outer}.") for outer in paths)]
    else:
        found = [at] if at in paths else [p for p in paths if visits.same_path(at, p)]
    if len(found) == 1:
        return found[0]
    if given.is_layer:
        raise ValueError(f"at must be left out for a lone layer, but got {at!r}.")
    if not paths:
        raise ValueError(
            f"{given.tool} found no call of a recurrent layer or cell in this "
            f"{type(given.model).__name__}. A cell of your own needs initialize_carry, or its path "
            "as `at`, and is called as cell(carry, x) -> (carry, y)."
        )
    raise ValueError(f"at must be one of {', '.join(map(repr, sorted(paths)))}, but got {at!r}.")


class Study:
    """The calls follow each other in time, and the members of a `vmap` are further rows.

    Attributes:
        call: The last call, which stands for all in what they share.
        valid: (T, B) booleans, false in padding.
        resets: The same, true where a new sequence begins.
    """

    def __init__(self, given: Given, at: str | None, loss: Loss | None = None) -> None:
        run = visits.run(given, at, loss)
        self.path = choose(given, run, at)
        self.visits = [visit for visit in run.visits if visit.path == self.path]
        self.call = self.visits[-1].calls[0]
        self.batched = self.call.batched or len(self.visits[0].calls) > 1

    @property
    def valid(self) -> np.ndarray:
        return self.join(lambda call, _: call.valid)

    @property
    def resets(self) -> np.ndarray:
        return self.join(lambda call, _: call.resets)

    def join(self, function: Callable[[Observed, PyTree], PyTree]) -> PyTree:
        """The trees of (T, B, ...) arrays that `function(call, d_results)` gives, as one."""

        def joined(axis: int, trees: list[PyTree]) -> PyTree:
            leaves, structure = zip(*map(_flatten, trees), strict=True)
            return structure[0](
                [np.concatenate(arrays, axis) for arrays in zip(*leaves, strict=True)]
            )

        with jax.debug_nans(False), jax.debug_infs(False):
            parts = [
                joined(1, list(map(function, visit.calls, visit.d_results or [None])))
                for visit in self.visits
            ]
        if len(rows := {jax.tree.leaves(part)[0].shape[1] for part in parts}) > 1:
            raise ValueError(
                f"The model calls {self.path} with batches of {sorted(rows)} rows, which make no "
                "one sequence. Look at a part of the model that calls it with one batch."
            )
        return joined(0, parts)

    def locate(self, layer: int, reverse: bool) -> int:
        """The place of a layer and direction in `passes`. A negative layer counts from the top."""
        passes = self.call.passes
        key = (position("layer", layer, passes[-1][0] + 1), checks.flag("reverse", reverse))
        if key not in passes and reverse:
            raise ValueError("reverse=True needs a bidirectional layer, but this one is not.")
        return passes.index(key) if key in passes else 0  # A lone cell may run in reverse.

    def title(self, name: object) -> str:
        place = f" at {self.path}" if self.path else ""
        calls = f", {len(self.visits)} calls" if len(self.visits) > 1 else ""
        return f"{name}{place}{calls}"


def _flatten(tree: PyTree) -> tuple[list[np.ndarray], Callable[[list[np.ndarray]], PyTree]]:
    """An array, or a list of dictionaries, whose order JAX would not keep."""
    if not isinstance(tree, list):
        return [tree], lambda leaves: leaves[0]

    def rebuild(leaves: list[np.ndarray]) -> PyTree:
        remaining = iter(leaves)
        return [{name: next(remaining) for name in named} for named in tree]

    return [leaf for named in tree for leaf in named.values()], rebuild
