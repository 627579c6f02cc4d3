import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._judge.backend_faults import source_code
from tests import models
from tests.cases import backend_faults as cases
from tests.judge.backends.setups import exported, layers, line_of, need
from tests.judge.backends.test_search import Nested, aten, refusing


@pytest.mark.slow
def test_a_real_fault_becomes_a_script_that_needs_no_pt2kit(pt2):
    pt2kit.save(exported(*cases.round_to_tenths()), "model.pt2")
    options = ("--backend", need("openvino"), "--script", "repro.py", "--json")
    report = pt2("reduce", "model.pt2", "-o", "small.pt2", *options)
    (node,) = report["remaining"]
    assert (node["operator"], node["module"]) == ("aten.round.decimals", "body.core")
    assert node["line"] == line_of(cases.Tenths, "# fault") and report["script_fails"]
    text = Path("repro.py").read_text()
    assert "import pt2kit" not in text and len(text) < 2000
    done = subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True)
    assert "Tensor-likes are not close" in done.stderr


def two_refusals(program):
    refusing(aten.sigmoid.default, "first line\nno kernel for aten.sigmoid")(program)
    return refusing(aten.linear.default, "no kernel for aten.linear")(program)


@pytest.mark.parametrize(
    ("options", "op"),
    [
        ({}, "sigmoid"),
        ({"fail_regex": "kernel for aten.sig"}, "sigmoid"),
        ({"any_failure": True}, "linear"),
    ],
)
def test_reduce_holds_to_the_same_failure(options, op):
    small = pt2kit.reproduce(layers(), two_refusals, **options).program
    assert [step.node.op for step in small.flow.steps] == [op]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("it's", torch.tensor([float("inf"), float("nan"), 1.0]))

    def forward(self, torch_, math):
        first, second = torch_.split(2)
        values, _ = first.to(torch.float64).max(0)
        return values.masked_fill(math > 0, float("-inf")), second * getattr(self, "it's"), None


@pytest.mark.parametrize(
    "make",
    [
        models.convnet,
        models.language_model,
        lambda: (Nested(), (torch.randn(4),)),
        lambda: (Awkward(), (torch.randn(4, 3), torch.randn(3))),
    ],
)
def test_the_source_computes_what_the_model_does(make):
    model, args = make()[:2]
    program = exported(model, args)
    header = f"import base64, math, operator, zlib, torch\n{source_code.UNPACK}\n"
    exec(header + source_code.module_source(program, source_code.exact), namespace := {})
    expected = torch.utils._pytree.tree_leaves(model(*args))
    torch.testing.assert_close(namespace["Model"]()(*args), expected, equal_nan=True)
