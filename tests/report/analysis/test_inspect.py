import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import pt2kit
from tests import models
from tests.files import ARCHIVES, READABLE, in_new_process, needs_torch, program_of, zipped
from tests.models import Lambda, randn


def counted_flops(model, *args, **kwargs):
    """Torch's count. It sees attention and recurrent layers only when they aren't fused."""
    with (
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(False),
    ):
        model(*args, **kwargs)
    return counter.get_total_flops()


CASES = {
    "convnet": models.convnet,
    "language": models.language_model,
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (randn(2, 4, 5, 5),)),
    "grouped": lambda: (nn.Conv1d(4, 6, 3, groups=2), (randn(2, 4, 9),)),
    "lstm": lambda: (nn.LSTM(3, 5, 2, bidirectional=True), (randn(4, 2, 3),)),
    "einsum": lambda: (
        Lambda(lambda m, a, b: torch.einsum("...ik,...kj->...ij", a, b)),
        (randn(2, 3, 4), randn(2, 4, 5)),
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_parameters_and_flops_are_torchs(name, decompose):
    if name == "lstm":
        needs_torch("2.10", "export a bare LSTM")
    model, args = CASES[name]()
    summary = pt2kit.inspect(program_of(model, args, decompose=decompose))
    assert summary.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert summary.flops == counted_flops(model, *args)


def test_costs_follow_the_given_sizes(language_file):
    model, _ = models.language_model()
    summary = pt2kit.inspect(language_file, dims={"input_ids:0": 3, "input_ids:1": 11})
    assert summary.flops == counted_flops(model, torch.zeros(3, 11, dtype=torch.int64))
    assert summary.modules[1].flops == counted_flops(model.layers[0], randn(3, 11, 8))
    assert [(size.axes, size.max, size.value) for size in summary.sizes] == [
        (("input_ids:0",), 32, 3),
        (("input_ids:1",), 64, 11),
    ]


def test_only_the_costlier_branch_counts():
    def branch(m, x):
        return torch.cond(x.sum() > 0, lambda t: t @ t, lambda t: t @ t @ t, (x,))

    assert pt2kit.inspect(program_of(Lambda(branch), (randn(4, 4),))).flops == 2 * 2 * 4**3


def test_peak_memory_counts_live_tensors_and_not_views():
    model = Lambda(lambda m, x: x.repeat(4).view(2, -1).sin().relu_().sum())
    assert pt2kit.inspect(program_of(model, (randn(100),))).peak_activation_bytes == 2 * 400 * 4


def test_the_default_view_folds_repeats_and_fits_a_screen(pt2, language_file, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = pt2("inspect", language_file).splitlines()[1:]
    text = "\n".join(lines)
    assert len(lines) < 26 and max(map(len, lines)) <= 80
    assert "layers.0-2 x3" in text and "to 32" in text and "from head" in text
    assert "No FLOP formula: add, gelu, layer_norm" in text


def test_unlike_blocks_are_not_folded():
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    labels = [
        line.split("  ")[0]
        for line in repr(pt2kit.inspect(program_of(model, (randn(2),)))).splitlines()
    ]
    assert labels[-2:] == ["0", "1-2 x2"]


def test_select_and_depth(pt2, language_file):
    assert "attn" not in pt2("inspect", language_file, "--depth", 1)
    text = pt2("inspect", language_file, "--select", "layers.1.attn", "--depth", 2)
    assert "layers.1.attn" in text and "qkv" in text and "mlp" not in text


def test_operators_are_marked_and_never_counted_as_zero_in_silence(pt2):
    operators = pt2("inspect", ARCHIVES / "special/convnet_int8.pt2", "--ops", "--json")[
        "operators"
    ]
    rows = {row["target"]: (row["count"], row["set"], row["flops"]) for row in operators}
    assert rows["aten.linear.default"] == (1, "aten", 2 * 2 * 256 * 5)
    assert rows["quantized_decomposed.dequantize_per_channel.default"] == (3, "custom", None)
    assert rows["aten.relu.default"][1:] == ("core", None)


def test_ties_and_views_are_shown(pt2):
    text = pt2("inspect", ARCHIVES / "torch-2.13/tied.pt2", "--weights")
    assert "tied to embed.weight" in text and "shares storage with table" in text


def test_the_graph_reads_as_code_with_its_source(pt2, language_file):
    text = pt2("inspect", language_file, "--graph", "--select", "layers.1.attn.proj")
    assert "layers.1.attn.proj.weight, layers.1.attn.proj.bias)" in text
    assert "# models.py:" in text and text.count(" = linear(") == 1


@pytest.mark.parametrize("name", READABLE)
def test_every_reference_archive_is_described(name):
    summary = pt2kit.inspect(ARCHIVES / name, ops=True, weights=True, graph=True)
    assert sum(op.count for op in summary.operators) == summary.nodes > 0
    assert all(weight.name in repr(summary) for weight in summary.weights)


def test_a_compiled_package_says_that_it_has_no_graph():
    folder = "m/data/aotinductor/model/"
    package = zipped(
        {
            "m/archive_format": "pt2",
            folder + "a.wrapper.so": "?",
            folder + "a_metadata.json": '{"AOTI_DEVICE_KEY": "cpu"}',
        }
    )
    text = repr(pt2kit.inspect(package))
    assert "no graph" in text and "AOTI_DEVICE_KEY  cpu" in text


def test_inspect_and_shapes_import_neither_torch_nor_numpy():
    code = """
import sys
from pt2kit._cli import pt2
for options in (["inspect"], ["inspect", "--graph", "--ops", "--weights", "--json"], ["shapes"]):
    pt2([*options, sys.argv[1]], standalone_mode=False)
print([name for name in ("torch", "numpy", "rich") if name in sys.modules])
"""
    assert in_new_process(code, ARCHIVES / "special/convnet_int8.pt2").endswith("\n[]")
