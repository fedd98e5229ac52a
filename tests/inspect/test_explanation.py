import re
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fnrnn
from fnrnn._backends.native import kernel_info
from tests.inspect.unrolled import filled

T, B, I, H = 12, 3, 5, 7  # noqa: E741
SPEC = jax.ShapeDtypeStruct((T, B, I), jnp.float32)


@cache
def explained(implementation="auto", platform=None, **options):
    gru = filled(fnrnn.GRU, I, H, implementation=implementation, **options)
    return fnrnn.explain(gru, SPEC, platform=platform)


def summary(explanation):
    rows = re.findall(r"^  (\S+(?: \S+)?) {2,}(.*)$", str(explanation), re.MULTILINE)
    return dict(rows)


def source_at(text):
    file, line = re.search(r"(fnrnn/\S+\.py):(\d+)", text).groups()
    lines = (Path(fnrnn.__file__).parents[1] / file).read_text().splitlines()
    return lines[int(line) - 1].strip()


def test_auto_on_a_cpu_goes_to_the_kernel():
    explanation, info = explained(platform="cpu"), kernel_info()
    assert explanation.implementation == "native"
    assert explanation.declined == dict.fromkeys(("xla", "reference"), "auto prefers native") | {
        "cuda": "the kernel is for NVIDIA's GPUs, not cpu"
    }
    kernel = summary(explanation)["kernel"]
    assert re.search(f"{info.instruction_set}, (up to )?{info.threads} thread", kernel)
    for program in (explanation.inference, explanation.training):
        targets = re.findall(r'custom_call_target="(fnrnn\w+)"', program.hlo)
        assert targets
        assert all(target in kernel and target in program.stablehlo for target in targets)


@pytest.mark.parametrize("implementation", ["auto", "xla"])
def test_each_file_and_line_points_at_what_it_names(implementation):
    rows = summary(explained(implementation, "cpu"))
    assert source_at(rows["module"]).startswith("def __call__(")
    assert source_at(rows["function"]).startswith("def apply(")
    assert source_at(rows["cell"]).startswith("def _step(")
    assert rows["gradient"].startswith("custom_vjp" if implementation == "xla" else "a JVP rule")
    assert re.match(r"def \w*backward\(", source_at(rows["gradient"]))


def test_the_xla_path_shows_its_custom_vjp_and_its_loops():
    explanation = explained("xla", "cpu")
    assert "custom_vjp_call" in explanation.jaxpr
    assert "stablehlo.while" in explanation.stablehlo
    assert (explanation.hlo.count(" while("), explanation.training.hlo.count(" while(")) == (1, 2)
    assert explanation.declined["reference"] == "xla was asked for"
    assert "fnrnn_kernel" in explained("auto", "tpu").jaxpr
    assert not re.search("custom_vjp|fnrnn_kernel", explained("reference", "tpu").jaxpr)


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_a_platform_with_no_device_ends_at_stablehlo(platform):
    explanation = explained(platform=platform)
    assert (explanation.implementation, explanation.hlo) == ("xla", None)
    assert explanation.declined["native"] == f"the kernel is for CPUs, not {platform}"
    assert "custom_call @fnrnn" not in explanation.training.stablehlo
    assert "stablehlo.while" in explanation.training.stablehlo
    assert summary(explanation)["workspace"] == f"unknown without a {platform} device"


def test_float64_leaves_the_kernel_and_says_why():
    with jax.enable_x64(True):
        explanation = explained(platform="cpu", param_dtype=jnp.float64)
    assert explanation.implementation == "xla"
    assert "float64" in explanation.declined["native"]
    assert "custom_call @fnrnn" not in explanation.stablehlo


def test_bytes():
    explanation, sequence = explained("xla", "cpu"), T * B * H * 4
    assert explanation.parameter_bytes == sum(p.nbytes for p in torch.nn.GRU(I, H).parameters())
    # The output, r, z, n and u_n, and the initial state.
    assert explanation.training.saved_bytes == 5 * sequence + B * H * 4
    assert explanation.inference.saved_bytes == 0
    assert explanation.inference.workspace_bytes < 4 * sequence
    assert explanation.training.workspace_bytes > 4 * sequence
    assert explained("xla", "tpu", checkpoint_every=4).training.saved_bytes < 2 * sequence
    half = explained("xla", "tpu", dtype=jnp.bfloat16)
    assert half.parameter_bytes == explanation.parameter_bytes


def test_flops_match_pytorchs_counter():
    theirs = torch.nn.LSTM(I, H, 2, bidirectional=True, proj_size=4, dtype=torch.float64)
    x, h, c = (
        torch.ones(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((T, B, I), (4, B, 4), (4, B, H))
    )
    with FlopCounterMode(display=False) as counter:
        output, _ = theirs(x, (h, c))
        forward = counter.get_total_flops()
        output.sum().backward()
    ours = filled(fnrnn.LSTM, I, H, 2, bidirectional=True, proj_size=4)
    explanation = fnrnn.explain(ours, SPEC, platform="tpu")
    assert explanation.inference.flops == forward
    assert explanation.training.flops == counter.get_total_flops()


def test_the_summary_is_short_and_the_listings_fold():
    explanation = explained("xla", "cpu")
    assert len(str(explanation).splitlines()) <= 15
    html = explanation._repr_html_()
    assert html.count("<details>") == 6
    assert "tensor&lt;12x3x5xf32&gt;" in html
    assert str(Path(fnrnn.__file__).parent) not in html


@pytest.mark.parametrize(
    ("implementation", "platform", "message"),
    [
        ("auto", "gpu", "platform must be one of 'cpu', 'cuda', 'rocm', 'tpu', but got 'gpu'"),
        ("native", "cuda", '"native" cannot run: the kernel is for CPUs, not cuda'),
    ],
)
def test_impossible_requests_are_refused(implementation, platform, message):
    with pytest.raises(ValueError, match=message):
        explained(implementation, platform)
