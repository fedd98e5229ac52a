"""PyTorch's own samples and error cases for the seven modules."""

import jax
import pytest
import torch
from flax import nnx

import fnrnn
from tests.oracle import assert_close

pytestmark = pytest.mark.parametrize(
    "kind", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell", "GELU"]
)
SETTINGS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": False}


@pytest.fixture
def info(kind):
    from torch.testing._internal.common_modules import module_db  # Slow, so only when selected.

    torch.manual_seed(0)
    return next(info for info in module_db if info.module_cls is getattr(torch.nn, kind))


def build(kind, constructor):
    """Our module, with abstract parameters."""
    options = {k: v for k, v in constructor.kwargs.items() if k not in ("device", "dtype")}
    if kind == "GELU":
        return fnrnn.GELU(*constructor.args, **options)
    cls = getattr(fnrnn, kind)
    return nnx.eval_shape(lambda: cls(*constructor.args, **options, rngs=nnx.Rngs(0)))


@torch.no_grad()
def test_samples(kind, info):
    samples = info.module_inputs_func(info, **SETTINGS)
    assert samples
    for sample in samples:
        constructor, inputs = sample.constructor_input, sample.forward_input.args
        ours = build(kind, constructor)
        theirs = info.module_cls(*constructor.args, **constructor.kwargs)
        if kind != "GELU":
            ours.load_state_dict(theirs.state_dict())
        assert_close(ours(*inputs), theirs.double()(*jax.tree.map(torch.Tensor.double, inputs)))


@pytest.mark.filterwarnings("ignore:bias=.* counts as True")
def test_error_cases(kind, info):
    if kind == "GELU":  # It has none in the table, so this is PyTorch's one complaint.
        with pytest.raises(RuntimeError, match="approximate"):
            torch.nn.GELU("fast")(torch.ones(1))
        with pytest.raises(ValueError, match="approximate"):
            fnrnn.GELU("fast")
        return
    cases = info.module_error_inputs_func(info, **SETTINGS)
    assert cases
    for case in cases:
        constructor, forward = (
            case.module_error_input.constructor_input,
            case.module_error_input.forward_input,
        )
        if case.error_on.name == "CONSTRUCTION_ERROR":
            with pytest.raises(case.error_type, match=case.error_regex.split()[0]):
                build(kind, constructor)
            continue
        module = build(kind, constructor)

        def call(module, inputs=forward.args):
            return module(*inputs)

        if "does not match weight dtype" in case.error_regex:
            with jax.enable_x64():
                assert jax.eval_shape(call, module)[0].dtype == "float64"
        else:
            with pytest.raises(case.error_type, match="must have shape"):
                jax.eval_shape(call, module)
