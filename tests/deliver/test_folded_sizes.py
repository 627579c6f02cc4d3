"""A size that export folded into a number is refused, and the model's own numbers are not."""

import importlib.util
import io
import textwrap

import pytest
import torch
from torch.testing import assert_close

import pt2kit
from pt2kit.errors import InputError
from tests.models import randn

SOURCE = """
import math
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.setting = size
        self.table = nn.Parameter(torch.randn(32, 6))
        self.head = nn.Linear(6, 2)

    def forward(self, x, other):
{forward}

    def helper(self, x, other):
{helper}
"""
# The line that export stores is the one at fault, or a call of a helper, or it has none.
EVIDENCE = ("line", "helper", "none")


def model_of(code, size, evidence, folder):
    lines = textwrap.indent(code.replace("; ", "\n"), " " * 8)
    forward = " " * 8 + "return self.helper(x, other)" if evidence == "helper" else lines
    path = folder / "sized.py"
    path.write_text(SOURCE.format(forward=forward, helper=lines))
    specification = importlib.util.spec_from_file_location("sized", path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module.Model(size)


def program_of(model, args, evidence):
    pt2kit.save(torch.export.export(model, args), file := io.BytesIO(), strip=evidence == "none")
    return pt2kit.load(file.getvalue())


def rows(count, flag=1.0):
    return randn(count, 6, seed=count), torch.tensor(flag)


def tokens(length):
    mask = torch.ones(2, length)
    mask[1, length // 2 + 1 :] = 0
    return randn(2, length, 6, seed=length), mask


OF_THE_BATCH = [
    "return x / len(x)",
    "return x * x.shape[0] ** -0.5",
    "return x / math.sqrt(x.size(0))",
    "return x + len(x)",
    "return x * (len(x) - 1)",
    "n = len(x); return x / n",
    "scale = len(x) ** -0.5; return x * scale",
    "return x / torch.tensor(len(x))",
    "return x + torch.arange(len(x))[:, None]",
    "return x + torch.linspace(0, 1, len(x))[:, None]",
    "return x * torch.full((len(x), 1), 1 / len(x))",
    "return x * torch.ones(len(x)).sum()",
    "return x * torch.eye(len(x)).sum()",
    "return x + self.table[: len(x)]",
    "return x.sin(), torch.zeros(len(x), 3)",
    "y = x.exp(); y[:, 0] /= len(x); return y",
    "return torch.cond(other > 0, lambda t: t.sin(), lambda t: t / len(t), (x,))",
    "return x.exp() - x[:1]",
    "return x.exp() - x[:1, :]",
    "return x.exp()[:4]",
    "return x.exp()[:7]",
    "return x.exp()[-4:]",
    "return x.exp()[::2]",
    "return x.exp().narrow(0, 0, 1)",
    "return x.exp().split(4)[0]",
    "return x - x[len(x) - 1]",
]
# At a batch of 1, nothing tells these from a helper's own numbers.
OF_A_LARGER_BATCH = [
    "return x / (2 * len(x))",
    "n = len(x); return x * (2 * n)",
    "return x / (len(x) + 1)",
    "return x / x.numel()",
    "return x[:, : len(x)]",
    "return x[:, -len(x) :]",
    "return x[:, len(x)]",
    "return x.narrow(1, 0, len(x))",
    "return x.split(len(x), 1)[0]",
    "return x.clamp(max=len(x) / 2)",
    "return x.roll(len(x), 1)",
]
ONLY_ON_THE_LINE = [
    "return x / (len(x) * 7 + 0.3)",
    "k = 0.3; return x * len(x) ** k",
    "return x.sin() if len(x) > 5 else x.cos()",
    "return x.exp()[:4, 0]",
    "return x.exp().view(4, -1)",
    "return x * self.setting / len(x)",
    "n = len(x); return x * 4 / n",
]
CASES = [
    *((code, size, how) for code in OF_THE_BATCH for size in (1, 4) for how in EVIDENCE),
    *((code, 4, how) for code in OF_A_LARGER_BATCH for how in EVIDENCE),
    *((code, 4, "line") for code in ONLY_ON_THE_LINE),
]


@pytest.mark.parametrize(("code", "size", "evidence"), CASES)
def test_a_batch_that_the_numbers_depend_on_is_refused(code, size, evidence, tmp_path):
    program = program_of(model_of(code, size, evidence, tmp_path), rows(size), evidence)
    place = "in %" if evidence == "none" else r"sized\.py:\d+"
    with pytest.raises(InputError, match=place):
        pt2kit.resize(program, {"x:0": (1, 8)})
    with pytest.raises(InputError, match=place):
        pt2kit.run(program, rows(6), any_batch=True)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "code",
    [
        "return (x / 4 + 1) * 2 - 0.5 * x ** 2",
        "return x * self.setting",
        "return x / x.shape[-1] + x[:, :4].sum(1, True) + x[:, 1:2]",
        "return x.exp()[: len(x)]",
        "return x + torch.ones(len(x), 6) + torch.zeros(1, 6)",
        "zero = torch.zeros(1, 6); return x + zero, zero",
        "parts = [x.sin(), x.cos(), x]; return sum(parts) / len(parts)",
        "return torch.cond(other > 0, lambda t: t.sin(), lambda t: t / 4, (x,))",
        "return x.view(len(x), 2, -1)[torch.arange(len(x)), 1]",
    ],
)
def test_the_models_own_numbers_are_no_obstacle(code, size, tmp_path):
    model = model_of(code, size, "line", tmp_path)
    program = program_of(model, rows(size), "line")
    freed = pt2kit.resize(program, {"x:0": (1, 8)})
    for args in (rows(7), rows(3, flag=-1.0)):
        assert_close(pt2kit.run(freed, args), model(*args))
        assert_close(pt2kit.run(program, args, any_batch=True), model(*args))


def test_a_model_that_can_take_only_one_row_is_freed_row_by_row(tmp_path):
    model = model_of("return self.head(x.view(1, -1))", 1, "line", tmp_path)
    freed = pt2kit.resize(program_of(model, rows(1), "line"), {"x:0": (1, 8)})
    assert_close(pt2kit.run(freed, rows(5)), model.head(rows(5)[0]))


def test_a_shape_in_the_arm_that_the_sample_does_not_take_is_refused(tmp_path):
    code = "return torch.cond(other > 0, lambda t: t.sin(), lambda t: t.view(4, 6).cos(), (x,))"
    program = program_of(model_of(code, 4, "line", tmp_path), rows(4), "line")
    with pytest.raises(InputError, match="inside a branch or loop, in %cond/false/view"):
        pt2kit.resize(program, {"x:0": (1, 8)})


MASKED = "x = x * other[..., None]; "


@pytest.mark.parametrize("evidence", EVIDENCE)
@pytest.mark.parametrize(
    "code",
    [
        MASKED + "return x.sum(1) / x.shape[1]",
        MASKED + "return x.mean(1)",
        MASKED + "length = x.size(1); return x.sum(1) / (length - 1)",
        MASKED + "return x.sum(1) * x.size(1) ** -0.5",
        MASKED + "return x.sum((1, 2)) / x[0].numel()",
        "return x + (torch.arange(x.shape[1]) / x.shape[1])[:, None]",
        "return x + self.table[x.shape[1] - 1 - torch.arange(x.shape[1])]",
        "return x + torch.linspace(0, 1, x.shape[1])[:, None]",
        "return x * math.log(x.shape[1])",
        "return x * torch.ones(x.shape[1]).sum()",
        "return x[:, : x.shape[1] // 2]",
        "return x[:, x.shape[1] - 1]",
        "return x[:, -3:]",
    ],
)
def test_a_length_that_the_numbers_depend_on_is_refused_or_right(code, evidence, tmp_path):
    model = model_of(code, 16, evidence, tmp_path)
    try:
        freed = pt2kit.resize(program_of(model, tokens(16), evidence), {"x:1": (9, 16)})
    except InputError:
        return
    assert_close(pt2kit.run(freed, tokens(10)), model(*tokens(10)))


@pytest.mark.parametrize(
    "code",
    [
        MASKED + "return x.sum(1) / other.sum(1, True)",
        "return x / 16 + self.table[: x.shape[1]]",
        "return x / math.sqrt(x.size(-1)) + torch.arange(x.size(1))[:, None]",
    ],
)
def test_a_length_is_freed_beside_the_models_own_numbers(code, tmp_path):
    model = model_of(code, 16, "line", tmp_path)
    program = pt2kit.rename(program_of(model, tokens(16), "line"), {"other": "mask"})
    freed = pt2kit.resize(program, {"x:1": (2, 16), "mask:1": (2, 16)})
    assert_close(pt2kit.run(freed, tokens(5)), model(*tokens(5)))
