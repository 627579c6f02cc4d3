import math

import pytest
import torch
from torch import nn

import pt2kit
from tests import models
from tests.files import program_of, saved
from tests.models import Lambda, randn

X = torch.tensor([[0.0, 1.0], [-1.0, 200.0]])
PAST = torch.tensor([[False, True], [False, False]])


def origin(function, x=X, **options):
    return pt2kit.find_nan(
        program_of(nn.Sequential(Lambda(function), nn.Linear(2, 2)), (x,)), **options
    )


def in_place(m, x):
    y = x * 1
    y[1].sqrt_()
    return y


@pytest.mark.parametrize(
    ("function", "node", "kind"),
    [
        (lambda m, x: x.sin().sqrt().cos(), "sqrt", "NaN"),
        (lambda m, x: x.exp() / x.exp().sum(), "exp", "infinity"),
        (lambda m, x: torch.where(x > 0, x.log(), (x - 9).sqrt()), "sqrt", "NaN"),
        (lambda m, x: x.masked_fill(x < 9, -math.inf).softmax(-1), "softmax", "NaN"),
        (in_place, "sqrt_", "NaN"),
        (
            lambda m, x: torch.cond(x.sum() > 0, lambda t: t.sqrt(), lambda t: t + 1, (x,)),
            "cond/true/sqrt",
            "NaN",
        ),
    ],
    ids=["plain", "overflow", "where", "blind row", "in place", "cond"],
)
def test_the_node_where_it_was_born(function, node, kind):
    found = origin(function)
    assert (found.ok, found.node, found.kind, found.module) == (False, node, kind, "0")
    assert (
        "self.function(" in found.source
        and all(row.nan_count == 0 for row in found.inputs)
        and found.inputs
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.masked_fill(PAST, -math.inf).softmax(-1),
        lambda m, x: torch.where(x > 0, x.log(), 0),
        lambda m, x: x.sqrt().nan_to_num(),
    ],
)
def test_what_does_not_reach_an_output_is_no_fault(function):
    assert origin(function).ok


def test_masked_logits_are_no_fault():
    assert pt2kit.find_nan(
        program_of(Lambda(lambda m, x: x.masked_fill(PAST, -math.inf) + 1), (X,))
    ).ok


def test_a_weight_or_input_that_held_it(pt2):
    model, (x,) = models.convnet()
    assert pt2kit.find_nan(program_of(model, (x,)), (x * math.nan,)).address == "input:x"
    model.blocks[1].conv2.bias.data[0] = math.inf
    pt2kit.save(program_of(model, (x,)), "m.pt2")
    assert "already in weight:blocks.1.conv2.bias" in " ".join(
        pt2("run", "m.pt2", "--find-nan", status=1).split()
    )


def test_the_backward_pass():
    def safe_only_forward(m, x):
        return torch.where(x > 0, x.sqrt(), 0).sin()

    assert origin(safe_only_forward).ok
    found = origin(safe_only_forward, grad_of=torch.sum)
    assert (found.phase, found.node, found.reaches) == (
        "backward",
        "sqrt",
        "the gradient of input:input",
    )
    assert found.inputs[0].min == -1
    assert origin(safe_only_forward, randn(2, 2).abs(), grad_of=torch.sum).ok


def test_trust_holds_for_the_run_that_fetches_the_inputs():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    model = Lambda(lambda m, x: (x * m.pair).a.log(), pair=pair)
    data = saved(torch.export.export(model, (-torch.ones(2),)))
    assert pt2kit.find_nan(data, trust=True).target == "aten.log.default"
