"""Whether a live PyTorch module computes just what its class in `torch.nn` does.

A subclass may add parameters or replace `forward`, and a hook may change the input or the output.
A `forward` or a hook that only looks on, or calls `flatten_parameters`, does no harm. So such a
module is run beside a plain one. Equal results would miss a clamp that these numbers do not reach,
so autograd must also have recorded the same operations between the input and the results.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import jax
import torch
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fnrnn._base.types import PyTree, PyTreeDef
from fnrnn._checkpoint import wrappers

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STEPS, _BATCH = 3, 2
# Large, so that a hook which clips gradients has something to clip.
_COTANGENT_SCALE = 1e3
_Outcome = tuple[PyTreeDef, list[torch.Tensor], Counter[str]]


def other_tensors(module: torch.nn.Module, weights: Collection[str]) -> list[str]:
    """The names in its state dict that are neither one of `weights` nor a wrapped part of one."""
    return [name for name in module.state_dict() if wrappers.weight_of(name) not in weights]


def has_hooks(module: torch.nn.Module) -> bool:
    """Other than those that compute a wrapped weight."""
    hooks = (hook for name in _HOOKS for hook in vars(module).get(name, {}).values())
    return not all(
        isinstance(h, WeightNorm | SpectralNorm | prune.BasePruningMethod) for h in hooks
    )


def added_code(module: torch.nn.Module, kind: str) -> str | None:
    """What it runs that its base class does not."""
    base = getattr(torch.nn, kind)
    methods = ("__call__", "forward", "permute_hidden")
    if "forward" in vars(module) or any(
        getattr(type(module), name, None) is not getattr(base, name, None) for name in methods
    ):
        return "its own forward"
    return "hooks" if has_hooks(module) else None


def acts_like(module: torch.nn.Module, plain: torch.nn.Module) -> bool:
    """In both modes, with and without a state. `module` keeps its mode and its gradients."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    like = next(module.parameters(), torch.zeros(()))
    plain.to(like.device, like.dtype)
    try:
        with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
            return all(
                _agree(*(_run(each.train(mode), inputs) for each in (module, plain)))
                for mode in (False, True)
                for inputs in _inputs(plain, like)
            )
    except Exception:  # Its `forward` takes or returns something else.
        return False
    finally:
        for submodule, mode in modes.items():
            submodule.training = mode


def _inputs(plain: torch.nn.Module, like: torch.Tensor) -> Iterator[tuple[PyTree, ...]]:
    width = getattr(plain, "input_size", 5)
    is_stack = isinstance(plain, torch.nn.RNNBase)
    x = torch.randn(*((_STEPS, _BATCH) if is_stack else (_BATCH,)), width).to(like)
    yield (x,)
    if not isinstance(plain, torch.nn.GELU):
        with torch.no_grad():
            results = plain(x)
        yield x, results[1] if is_stack else results


def _run(module: torch.nn.Module, inputs: tuple[PyTree, ...]) -> _Outcome:
    """The results' structure, their values and the inputs' gradients, and the operations."""
    inputs = jax.tree.map(lambda tensor: tensor.clone().requires_grad_(), inputs)
    sources = jax.tree.leaves(inputs)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=False):
        results, structure = jax.tree.flatten(module(*inputs))
    operations = _operations(results, sources)
    weights = [torch.full_like(result, _COTANGENT_SCALE) for result in results]
    return structure, [*results, *torch.autograd.grad(results, sources, weights)], operations


def _operations(results: list[torch.Tensor], sources: list[torch.Tensor]) -> Counter[str]:
    """Autograd's nodes on the way from the `sources` to the `results`, counted by their names."""
    readers: dict[Any, list[Any]] = {result.grad_fn: [] for result in results}
    waiting = list(readers)
    while waiting:
        node = waiting.pop()
        for operand in filter(None, (operand for operand, _ in node.next_functions)):
            if operand not in readers:
                waiting.append(operand)
            readers.setdefault(operand, []).append(node)
    waiting = [n for n in readers if any(getattr(n, "variable", None) is s for s in sources)]
    reached = set(waiting)
    while waiting:
        waiting += (new := set(readers[waiting.pop()]) - reached)
        reached |= new
    return Counter(node.name() for node in reached)


def _agree(ours: _Outcome, theirs: _Outcome) -> bool:
    (structure, tensors, operations), (other_structure, others, other_operations) = ours, theirs
    if (structure, operations) != (other_structure, other_operations):
        return False
    # A wrapped weight is rounded once more on its way to the plain module.
    return all(
        a.shape == b.shape and (a - b).abs().max() <= 16 * torch.finfo(b.dtype).eps * b.abs().max()
        for a, b in zip(tensors, others, strict=True)
    )
