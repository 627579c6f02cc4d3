import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit.errors import InputError, RunError
from tests import models
from tests.deliver.common import checked, decibels, exported, stock
from tests.models import Lambda, randn

IDS = torch.arange(27).view(3, 9) % 20


class Quick(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@pytest.mark.parametrize("selector", ["op:gelu", "type:GELU", "layers.*.mlp.1"])
def test_it_computes_what_the_changed_model_does_at_other_sizes(language_file, selector):
    model, (ids,) = models.language_model()
    changed = copy.deepcopy(model)
    for layer in changed.layers:
        layer.mlp[1] = Quick()
    program, check = checked(pt2kit.rewrite, language_file, selector, Quick())
    torch.testing.assert_close(stock(program)(IDS), changed(IDS))
    moved = min(decibels(model(ids)[key], changed(ids)[key]) for key in ("logits", "hidden"))
    assert check.sqnr == pytest.approx(moved, abs=0.1)
    before, after = (pt2kit.capture(p).activations for p in (language_file, program))
    assert list(before) == list(after)
    sigmoid = next(node for node in pt2kit.nodes(program) if "sigmoid" in node.operator)
    assert sigmoid.module == "layers.0.mlp.1"


def test_a_module_brings_its_weights_and_a_new_shape(convnet_file):
    model, (x,) = models.convnet()
    model.head = nn.Linear(4, 7, bias=False)
    program, check = checked(pt2kit.rewrite, convnet_file, "head", model.head)
    expected = model(x)
    model.head.weight.data.zero_()
    assert [name for name in program.weights if name.startswith("head")] == ["head.weight"]
    assert (program.outputs[0].spec.shape, check.reshaped) == ((2, 7), ("output",))
    torch.testing.assert_close(stock(program)(x), expected)


def test_an_operator_hands_over_its_arguments(convnet_file):
    def doubled(x, weight, bias):
        return nn.functional.linear(x, 2 * weight, 2 * bias)

    model, (x,) = models.convnet()
    torch.testing.assert_close(
        stock(pt2kit.rewrite(convnet_file, "op:linear", doubled))(x), 2 * model(x)
    )


def test_a_write_in_place_still_reaches_the_other_names():
    def model(write):
        def forward(_, x):
            whole = x * 2
            write(whole[:, :2])
            return whole + 1

        return Lambda(forward)

    program = pt2kit.rewrite(exported(model(torch.relu_), randn(3, 4)), "op:relu_", torch.tanh)
    torch.testing.assert_close(stock(program)(randn(3, 4)), model(torch.tanh_)(randn(3, 4)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x / int(x.shape[1]), InputError, "holds only if"),
        (lambda x: x if x.shape[1] < 10 else -x, InputError, "holds only if"),
        (lambda x: x if x.sum() > 0 else -x, InputError, "can't be traced"),
        (lambda x, y: x, InputError, r"It must take \(float32"),
        (lambda x: None, InputError, "returns 0 values"),
        (lambda x: x[..., :3], RunError, "layers.0.mlp.2"),
    ],
)
def test_a_replacement_that_does_not_fit_is_refused(language_file, function, error, message):
    with pytest.raises(error, match=message):
        pt2kit.rewrite(language_file, "op:gelu", function)


@pytest.mark.parametrize(
    "given", [lambda new: new, lambda new: lambda x: new(x), lambda new: new.forward]
)
def test_a_new_module_takes_the_programs_mode(given):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), randn(4, 8)
    new = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(8))
    program = pt2kit.rewrite(exported(model, x), "1", given(new))
    assert new.training
    assert new[1].num_batches_tracked == 0
    torch.testing.assert_close(stock(program)(x), new.eval()(model[0](x)))


def test_a_program_that_trains_gets_a_module_that_does():
    model = nn.Sequential(nn.Dropout(0.5), nn.ReLU())
    program = pt2kit.rewrite(torch.export.export(model, (randn(4, 8),)), "1", nn.BatchNorm1d(8))
    assert pt2kit.run(program, randn(4, 8) + 5).mean(0).abs().max() < 1e-5


@pytest.mark.parametrize("replaced", ["head", "embed"])
def test_a_tied_modules_name_gives_the_new_weight(language_file, replaced):
    model, _ = models.language_model()
    old = model.head.weight
    new = (
        nn.Linear(old.shape[1], 20, bias=False) if replaced == "head" else nn.Embedding(*old.shape)
    )
    program = pt2kit.rewrite(language_file, replaced, new)
    setattr(model, replaced, new)
    for name in ("head.weight", "embed.weight"):
        assert torch.equal(program.weights[name].tensor(), model.get_parameter(name))
    torch.testing.assert_close(stock(program)(IDS), model(IDS))


def counting():
    calls = []
    return lambda x: x * (calls.append(1) or len(calls))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x + 0,
        lambda x: x.squeeze(0).softmax(0).reshape_as(x),
        lambda x: x.sin() if torch.compiler.is_exporting() else x.cos(),
        lambda x: x.sin() if isinstance(x.shape[0], int) else x.cos(),
        counting(),
    ],
)
def test_a_replacement_that_differs_from_its_trace_is_refused(function):
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), ({0: Dim("rows", min=1)},)
    program, x = exported(model, randn(4, 8), dynamic=rows), randn(1, 8)
    try:
        edited = pt2kit.rewrite(program, "1", function)
    except InputError as error:
        assert "its trace differ" in error.message or "holds only if" in error.message
    else:
        torch.testing.assert_close(pt2kit.run(edited, x), function(model[0](x)))


def test_a_branch_on_a_size_that_the_program_never_has_is_no_obstacle():
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), ({0: Dim("rows", min=4)},)
    program = exported(model, randn(4, 8), dynamic=rows)
    edited = pt2kit.rewrite(program, "1", lambda x: x * 2 if x.shape[0] == 1 else x + 0)
    torch.testing.assert_close(pt2kit.run(edited, randn(5, 8)), model[0](randn(5, 8)))


@pytest.mark.slow
def test_only_the_users_own_limit_fails_a_rewrite(language_file):
    assert checked(pt2kit.rewrite, language_file, "op:gelu", torch.cos)[1].ok
    with pytest.raises(InputError, match="the target can't be met"):
        pt2kit.rewrite(language_file, "op:gelu", torch.cos, max_kl=1e-6)


def test_the_command(pt2, convnet_file):
    Path("change.py").write_text("def halve(x):\n    return x[:, :2] / 2\n")
    assert "Replaced 'head'" in pt2(
        "edit", "rewrite", convnet_file, "head=change.py:halve", "-o", "m.pt2"
    )
    model, (x,) = models.convnet()
    model.head = nn.Identity()
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), model(x)[:, :2] / 2)
    assert "also the input" in pt2(
        "edit", "rewrite", "m.pt2", "head=change.py:halve", "-o", "change.py", status=2
    )
