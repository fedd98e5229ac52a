import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils import parametrizations, prune

import fnrnn
from fnrnn import CheckpointError
from tests.checkpoint.models import assert_same_layer, make, quietly, unrecorded
from tests.oracle import assert_close


def pruned_weight_norm(module, name):
    nn.utils.weight_norm(module, name)
    prune.l1_unstructured(module, f"{name}_v", 0.3)


RESOLVED = {
    **{f"weight_norm_{d}": lambda m, n, d=d: nn.utils.weight_norm(m, n, d) for d in (0, 1, None)},
    **{f"new_{d}": lambda m, n, d=d: parametrizations.weight_norm(m, n, d) for d in (0, 1, None)},
    "pruned": lambda m, n: prune.l1_unstructured(m, n, 0.5),
    "pruned_weight_norm": pruned_weight_norm,
}


@pytest.mark.parametrize("wrapper", RESOLVED)
def test_wrapped_weight_is_resolved(wrapper, write):
    module = nn.GRU(5, 7, 2)
    with quietly():
        RESOLVED[wrapper](module, "weight_hh_l1")
    for parameter in module.parameters():
        nn.init.normal_(parameter)  # so that g is no longer the norm of v
    for _ in range(2):  # each pass refreshes one level of wrapping
        module(torch.ones(1, 5))
    want = module.weight_hh_l1.detach().numpy()
    for value in [module.state_dict(), *[module] * (not wrapper.startswith("new"))]:
        assert_close(
            fnrnn.load(write({"rnn": value}), batch_first=False).weight_hh_l1[...], want, 1e-6
        )


class LowRank(nn.Module):
    """Has the keys of a weight norm."""

    def forward(self, left, right):
        return left @ right

    def right_inverse(self, weight):
        return weight[:, :1].clone(), weight[:1].clone()


def spectral_over_weight_norm(module, name):
    parametrizations.spectral_norm(parametrizations.weight_norm(module, name), name)


@pytest.mark.parametrize(
    ("wrap", "advice"),
    [
        (nn.utils.spectral_norm, "remove_spectral_norm"),
        (parametrizations.spectral_norm, "remove_parametrizations"),
        (parametrizations.orthogonal, "remove_parametrizations"),
        (spectral_over_weight_norm, "remove_parametrizations"),
        (
            lambda m, n: nn.utils.parametrize.register_parametrization(m, n, LowRank()),
            "remove_parametrizations",
        ),
    ],
)
def test_other_wrappers_are_refused(wrap, advice, write):
    module = make("gru_cell")
    wrap(module, "weight_hh")
    with pytest.raises(CheckpointError, match=f"weight_hh .*{advice}"):
        fnrnn.load(write(module.state_dict()))


def test_half_a_wrapper_is_not_mistaken_for_no_bias(write):
    state = make("lstm_cell").state_dict()
    state["bias_hh_orig"] = state.pop("bias_hh")
    with pytest.raises(CheckpointError, match="bias_hh is missing; there is only 'bias_hh_orig'"):
        fnrnn.load(write(state))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("name", ["lstm", "lstm_cell"])
def test_dynamic_quantisation_is_refused(name, legacy, write):
    with quietly():
        model = torch.ao.quantization.quantize_dynamic(nn.ModuleDict({"rnn": make(name)}))
    for value in (model, model.state_dict()):
        path = write(value, _use_new_zipfile_serialization=not legacy)
        with pytest.raises(CheckpointError, match=r"'rnn'.*before quantize_dynamic"):
            fnrnn.load(path)


def test_module_prefixes_stack_and_sit_mid_path(write):
    module = make("lstm_cell")
    path = write(module.state_dict(prefix="_orig_mod.module.encoder.module.rnn."))
    assert [info.name for info in fnrnn.list_layers(path)] == ["encoder.rnn"]
    for name in ("encoder.rnn", "_orig_mod.module.encoder.module.rnn", "module.encoder.rnn", "rnn"):
        assert_same_layer(fnrnn.load(path, name), module)


def test_compiled_module(write):
    module = make("gru")
    with quietly():
        compiled = torch.compile(nn.DataParallel(module), backend="eager")
    assert_same_layer(fnrnn.from_torch(compiled), module)
    path = write({"rnn": compiled})
    assert list(fnrnn.read_tensors(path)) == list(compiled.state_dict(prefix="rnn."))
    assert_same_layer(fnrnn.load(path, "rnn"), module)


def test_prefix_stays_when_it_tells_two_layers_apart(write):
    outer, inner = make("lstm_cell"), make("gru_cell")
    path = write(outer.state_dict(prefix="a.") | inner.state_dict(prefix="a.module."))
    assert [info.name for info in fnrnn.list_layers(path)] == ["a", "a.module"]
    assert_same_layer(fnrnn.load(path, "a", strict=False), outer)
    assert_same_layer(fnrnn.load(path, "a.module"), inner)


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize(("raw", "rest"), [("r.module.",) * 2, ("r.", "r.module."), ("r.",) * 2])
def test_weight_drop_gives_the_raw_matrix(raw, rest, has_copy, write):
    module = make("gru")
    state = module.state_dict(prefix=rest)
    state[f"{raw}weight_hh_l0_raw"] = weight = state.pop(f"{rest}weight_hh_l0")
    state |= {f"{rest}weight_hh_l0": nn.functional.dropout(weight)} if has_copy else {}
    assert_same_layer(fnrnn.load(write(state), "r", **unrecorded(module)), module)
    model = nnx.Dict(r=fnrnn.from_torch(nn.GRU(5, 7, 3, True, True, 0.25, True)))
    fnrnn.load_into(model, state)
    assert_same_layer(model["r"], module)
