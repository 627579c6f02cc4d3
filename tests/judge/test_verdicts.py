"""What the verdict must never miss, and what it must never claim."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._export.eager.values import leaf_difference
from pt2kit._runtime.metrics import Sums, Tolerance, measure, summed
from tests import models
from tests.files import program_of
from tests.models import Lambda, randn


def detector(_, x):
    return {"scores": x + 1, "boxes": x * 3, "masks": None}


def returning(function):
    return lambda exported: function


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: {"scores": x + 1}, "'output:boxes' is missing"),
        (lambda x: [x * 3], "'output:scores' is missing"),
        (lambda x: {"scores": x + 1, "labels": x * 3}, "'output:labels' is only in the candidate"),
        (lambda x: [x + 1, x * 3, None, x - 9], "is only in the candidate"),
        (lambda x: {"scores": x + 1, "boxes": None}, "'output:boxes' is None"),
        (lambda x: [x + 1, x * 3, x], "'output:masks' should be None"),
        (lambda x: [x + 1, (x * 3)[None]], "has shape [1, 2] instead of [2]"),
        (lambda x: {"scores": x * 3, "boxes": x + 1}, "'output:scores'"),
    ],
)
def test_a_lost_extra_none_or_reshaped_output_is_named(function, words):
    program = program_of(Lambda(detector), (randn(2),))
    for result in (
        pt2kit.compare(program, backend=returning(function)),
        pt2kit.compare(program, Lambda(lambda _, x: function(x))),
    ):
        assert not result.ok
        assert words in result.verdict


@pytest.mark.parametrize(
    "function",
    [
        lambda x: {"boxes": x * 3, "scores": x + 1},
        lambda x: (x + 1, x * 3),
        lambda x: [(x + 1).numpy(), np.asarray(x * 3), None],
    ],
)
def test_the_same_outputs_in_another_container_agree(function):
    assert pt2kit.compare(program_of(Lambda(detector), (randn(2),)), backend=returning(function)).ok


def test_a_written_input_beside_the_results_is_understood():
    program = program_of(
        Lambda(lambda _, x, total: x * total.add_(x)), (randn(3), randn(3, seed=2))
    )
    assert pt2kit.compare(program, backend=returning(lambda x, t: [t + x, x * (t + x)])).ok
    assert not pt2kit.compare(program, backend=returning(lambda x, t: [t - x, x * (t + x)])).ok


@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(min_sqnr=40)])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("fill", [-math.inf, -3e38, -1e9, -1e4, 1e4])
def test_masks_and_outliers_do_not_widen_the_tolerance(fill, share, tolerance):
    values, mask = randn(50, 400), torch.rand(50, 400) < share
    reference = values + torch.where(mask, fill, 0)
    for scale, is_ok in ((1.02, False), (1 + 1e-6, True)):
        candidate = values * scale + torch.where(mask, fill, 0)
        assert measure(reference, candidate, tolerance).ok == is_ok
        if tolerance.is_default:
            assert (leaf_difference(reference, candidate) == "") == is_ok


def test_small_probabilities_are_not_held_to_a_tighter_tolerance():
    logits = randn(8, 100) * 8
    assert measure(logits.softmax(1), logits.bfloat16().softmax(1), Tolerance(rtol=0.2)).ok


def test_large_integers_differ_by_one():
    assert measure(torch.tensor([2**60]), torch.tensor([2**60 + 1]), Tolerance()).mismatched == 1


def test_the_sums_of_parts_are_those_of_the_whole():
    a, tolerance = randn(6, 50), Tolerance(atol=0.01, rtol=0)
    b = torch.cat([a[:2], a[2:] + 0.01 * randn(4, 50, seed=2)])
    parts = (
        summed(x, y, tolerance, merges=True) for x, y in zip(a.split(2), b.split(2), strict=True)
    )
    merged = sum(parts, Sums()).errors(tolerance)
    assert merged.sqnr == pytest.approx(20 * math.log10(a.norm() / (a - b).norm()), rel=1e-5)
    assert merged.mismatched == int(((a - b).abs() > 0.01).sum())


def test_a_changed_top_class_is_said():
    x = torch.tensor([[1.0, 1.00001, 0.0], [0.0, 0.0, 1.0]])
    program = program_of(Lambda(lambda _, x: x + 0), (x,))
    nudged = Lambda(lambda _, x: x + torch.tensor([2e-5, 0, 0]))
    result = pt2kit.compare(program, nudged)
    assert (result.ok, result.agreement) == (True, 0.5)
    assert "changes in 1 of 2 rows" in result.verdict and "The two agree" not in result.verdict
    assert not pt2kit.compare(program, nudged, min_agreement=0.9).ok


def test_a_trace_of_other_inputs_is_not_blamed_on_a_module(convnet_file):
    program, (model, (x,)) = pt2kit.load(convnet_file), models.convnet()
    trace = pt2kit.capture(program, (x + 1,))
    for side in (program, model, pt2kit.capture(program)):
        result = pt2kit.compare(side, trace, (x,))
        assert (result.ok, result.comparable, result.culprit) == (False, False, None)
        assert "other inputs" in result.verdict
    assert pt2kit.compare(program, trace, (x + 1,)).ok


def test_a_capture_file_of_other_inputs_is_flagged_in_python(pt2, convnet_file):
    torch.save(randn(2, 3, 8, 8, seed=5), "x.pt")
    pt2("capture", convnet_file, "--input", "x.pt", "-o", "acts.safetensors")
    assert "other inputs" in pt2kit.compare(convnet_file, "acts.safetensors").verdict


def own_generator(exported):
    def run(x):
        with torch.random.fork_rng():
            torch.manual_seed(99)
            return exported.module()(x)

    return run


def test_a_random_module_on_another_runtime_is_not_comparable():
    model = nn.Sequential(nn.Linear(9, 9), nn.Dropout(), nn.Linear(9, 9)).train()
    program = program_of(model, (randn(9, 9),))
    for result in (
        pt2kit.compare(program, backend=own_generator),
        pt2kit.compare(program, pt2kit.capture(program)),
    ):
        assert (result.ok, result.comparable, result.culprit) == (False, False, None)
        assert "'1' draws random numbers" in result.verdict
    model[0].bias.data += 1
    assert pt2kit.compare(program, pt2kit.capture(program_of(model, (randn(9, 9),)))).culprit == "0"


def test_a_back_end_that_ignores_the_program_gets_no_culprit():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    spoilt = copy.deepcopy(model)
    spoilt[1].weight.data *= 1.2
    result = pt2kit.compare(program_of(model, (randn(2, 4),)), backend=returning(spoilt))
    assert (result.ok, result.culprit) == (False, None)
    assert "can't say where" in result.verdict


class Steps(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        a = nn.functional.silu(x)
        b = a.sin() * self.scale  # guilty
        c = b + x.cos()
        return c.tanh()


def marked_line():
    lines, first = inspect.getsourcelines(Steps)
    return first + next(index for index, line in enumerate(lines) if "# guilty" in line)


@pytest.mark.parametrize("form", ["program", "decomposed", "eager"])
def test_the_source_is_the_guilty_nodes(form):
    good, bad = (nn.Sequential(nn.Tanh(), Steps(scale), nn.Tanh()) for scale in (2, 3))
    args = (randn(2, 4),)
    if form != "eager":
        bad = program_of(bad, args, decompose=form == "decomposed")
    result = pt2kit.compare(program_of(good, args), bad)
    assert (result.culprit, result.source.split(":")[1]) == ("1", str(marked_line()))


def test_the_source_is_the_node_that_a_back_end_gets_wrong():
    from tests.judge.test_compare import spoiling

    program = program_of(nn.Sequential(Steps(2)), (randn(2, 4),))
    result = pt2kit.compare(program, backend=spoiling(torch.ops.aten.sin.default))
    assert (result.culprit, result.source.split(":")[1]) == ("0", str(marked_line()))


def test_every_culprit_is_given():
    model, args = models.language_model()
    program = program_of(model, args)
    model.layers[0].norm.eps = model.layers[2].norm.eps = 0.5
    assert pt2kit.compare(program, model).culprits == ("layers.0.norm", "layers.2.norm")


def test_other_sizes_are_tried_and_those_that_are_not_are_said():
    def build(scale):
        return nn.Sequential(nn.Tanh(), Lambda(lambda _, x: x.sum(1) / scale(x)))

    sizes = ({1: torch.export.Dim("length", max=99)},)
    program = program_of(build(lambda x: x.shape[1]), (randn(2, 5),), dynamic_shapes=sizes)
    result = pt2kit.compare(program, build(lambda x: 5))
    assert (result.ok, result.culprit) == (False, "1")
    assert "input:1 = 6" in result.verdict
    assert "input:1 = 1, 5, 6, 99" in pt2kit.compare(program, build(lambda x: x.shape[1])).verdict
    static = program_of(build(lambda x: 5), (randn(2, 5),))
    assert [own.kind for own in pt2kit.compare(program, static).discrepancies] == ["refused"]
    fixed = pt2kit.compare(program, static, other_sizes=False)
    assert fixed.ok and fixed.uncovered == ("the dynamic size input:1 at any value but 5",)
    assert fixed.uncovered[0] in fixed.verdict
