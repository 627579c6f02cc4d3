"""Faults that the given inputs don't show, and that made-up ones must."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from tests.files import program_of
from tests.models import Lambda, randn


def wrong_when(condition):
    def backend(exported):
        module = exported.module()
        return lambda *args: module(*args) + bool(condition(*args))

    return backend


def verdicts(program, backend):
    """Those of both verbs, which must be the same."""
    result = pt2kit.compare(program, backend=backend, outputs_only=True)
    report = pt2kit.lower(program, backend, search_time=0)
    assert (report.ok, report.comparison.failed_on) == (result.ok, result.failed_on)
    return result


def square(**bounds):
    sizes = [({0: Dim("height", **bounds), 1: Dim("width", **bounds)},)]
    return program_of(Lambda(lambda _, x: x.sin()), (randn(8, 8),), dynamic_shapes=sizes)


@pytest.mark.parametrize(
    ("condition", "label"),
    [
        (lambda x: x.shape[0] != x.shape[1], "with inputs_0:0 = 9"),
        (lambda x: x.shape[1] == 1, "with inputs_0:1 = 1"),
        (lambda x: x.shape[1] == 300, "with inputs_0:1 = 300"),
        (lambda x: x.abs().max() > 10, "on values 10 times as large"),
        (lambda x: x[0, 0] != randn(8, 8)[0, 0], "on other values"),
    ],
)
def test_each_size_alone_and_other_values(condition, label):
    assert verdicts(square(max=300), wrong_when(condition)).failed_on == label


def test_a_size_with_no_bound_is_tried_large():
    result = verdicts(square(), wrong_when(lambda x: False))
    assert (result.sizes["inputs_0:0"], result.uncovered) == ((1, 8, 9, 2048), ())


def test_what_the_reference_refuses_is_not_covered():
    model = Lambda(lambda m, x: x + m.places(torch.arange(x.shape[0])), places=nn.Embedding(200, 2))
    program = program_of(model, (randn(4, 2),), dynamic_shapes=[({0: Dim("length")},)])
    result = verdicts(program, wrong_when(lambda x: False))
    assert (result.ok, result.uncovered) == (True, ("inputs_0:0 above 128",))


@pytest.mark.parametrize("count", [2, 6])
def test_sizes_that_must_be_equal_move_together(count):
    inputs = tuple(randn(5, seed=seed) for seed in range(count))
    sizes = [({0: Dim.DYNAMIC},) * count]
    program = program_of(Lambda(lambda _, *xs: sum(xs)), inputs, dynamic_shapes=sizes)
    assert not verdicts(program, wrong_when(lambda *xs: len(xs[0]) == 1))
    assert verdicts(program, wrong_when(lambda *xs: False)).uncovered == ()


@pytest.mark.parametrize("pads", [False, True])
def test_a_mask_is_padded(pads):
    def forward(_, x, flags):
        return x.masked_fill((flags if pads else ~flags)[..., None], 0).sum(1)

    flags = torch.full((2, 5), not pads)
    program = program_of(Lambda(forward), (randn(2, 5, 3), flags))
    result = verdicts(program, wrong_when(lambda x, own: not torch.equal(own, flags)))
    assert result.failed_on == "with padding"


def test_other_ids_are_tried():
    program = program_of(nn.Embedding(50, 4), (torch.zeros(2, 8, dtype=torch.int64),))
    assert not verdicts(program, wrong_when(lambda ids: ids.max() > 25))


@pytest.mark.slow
def test_both_arms_of_a_branch_are_tried_or_the_verdict_says_not():
    def branching(test):
        model = Lambda(lambda _, x: torch.cond(test(x), torch.exp, torch.sin, (x,)))
        return program_of(model, (torch.rand(2, 4),))

    program = branching(lambda x: x.sum() > 0)
    assert verdicts(program, wrong_when(lambda x: x.sum() <= 0)).failed_on == "on negated inputs"
    assert verdicts(program, wrong_when(lambda x: False)).uncovered == ()
    (gap,) = verdicts(branching(lambda x: x.sum() == 7), wrong_when(lambda x: False)).uncovered
    assert gap.startswith("the true arm of the branch")


def test_a_crash_at_another_size_is_a_failure():
    def backend(exported):
        return lambda x: exported.module()(x.view(8, 8))

    result = verdicts(square(max=20), backend)
    assert [own.kind for own in result.discrepancies] == ["refused"]


def test_a_model_that_is_chaotic_on_made_up_values_raises_no_alarm():
    def forward(_, x):
        return (x.exp() * 3).sin()

    program = program_of(Lambda(forward), (randn(50) * 0.6,))
    in_float64 = lambda exported: lambda x: forward(None, x.double()).float()  # noqa: E731
    result = verdicts(program, in_float64)
    assert result.ok and "10 times as large" in result.uncovered[0]


def test_a_side_that_refuses_a_batch_gives_a_verdict():
    def picky(_, x):
        assert x.max() < 50, "too large"
        return x * 2

    program, data = program_of(Lambda(lambda _, x: x * 2), (randn(2, 3),)), randn(6, 3)
    data[5] = 99
    result = pt2kit.compare(program, Lambda(picky), dataset=data)
    assert (result.ok, result.failed_on) == (False, "on samples 4 to 5")
    assert not pt2kit.compare(Lambda(picky), program, dataset=data).comparable


def test_outputs_only_looks_at_nothing_else():
    def build(scale):
        return program_of(Lambda(lambda _, x: x * scale / scale), (randn(4),))

    assert [row.kind for row in pt2kit.compare(build(2), build(4), outputs_only=True).rows] == [
        "output"
    ]


def test_an_address_that_a_trace_guessed_is_never_the_culprit(tmp_path):
    class Two(nn.Module):
        def forward(self, x):
            first, second = x.sin(), x.cos()
            return second, first

    def forward(m, x):
        pair = m.two(x)
        return pair[0] - 2 * pair[1]

    model, x = Lambda(forward, two=Two()).eval(), randn(2, 4)
    known = pt2kit.capture(pt2kit.export(model, (x,)), (x,))
    guessed = pt2kit.capture(program_of(model, (x,)), (x,))
    assert guessed.ambiguous == ("two",)
    result = pt2kit.compare(known, guessed)
    assert result.ok and "'two'" in result.uncovered[0]


def test_every_program_of_an_archive_is_judged(pt2):
    x = randn(2, 4)
    decoder = program_of(nn.Linear(4, 4), (x,))
    for name in ("a.pt2", "b.pt2"):
        pt2kit.save({"model": decoder, "encoder": program_of(nn.Linear(4, 3), (x,))}, name)
    pt2kit.save(decoder, "alone.pt2")
    result = pt2kit.compare("a.pt2", "b.pt2")
    assert (result.ok, result.program, [own.ok for own in result.others]) == (
        False,
        "encoder",
        [True],
    )
    assert "'encoder' is missing" in pt2("compare", "a.pt2", "alone.pt2", status=1)
    assert pt2("compare", "a.pt2", "b.pt2", "--program", "model")

    def backend(exported):
        module = exported.module()
        return lambda *args: (y := module(*args)) + (y.shape[-1] == 3)

    report = pt2kit.lower("a.pt2", backend, search_time=0)
    assert (report.ok, report.findings, report.others[0].ok) == (False, (), False)
    assert not pt2kit.compare("a.pt2", backend=backend, outputs_only=True)


def test_an_option_that_cannot_apply_is_an_error(pt2, convnet_file):
    words = ["compare", convnet_file, convnet_file]
    assert "--steps can't go with" in pt2(
        *words, "--steps", "os:getcwd", "--input", "x.npy", status=2
    )
    assert "without a dataset" in pt2(*words, "--labels", "label", status=2)
    assert "can't go with --test" in pt2(
        "reduce", convnet_file, "--test", "false", "-o", "x.pt2", "--rtol", 1, status=2
    )


def test_float32_is_not_rounded_further_while_judging(convnet_file):
    seen = []

    def forward(_, x):
        seen.append((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return x

    torch.set_float32_matmul_precision("high")
    try:
        pt2kit.compare(Lambda(forward), Lambda(forward), (randn(2),))
        assert set(seen) == {("highest", False)}
        assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("error", "is_ok"), [(5e-4, True), (5e-3, False)])
def test_a_narrow_miss_on_made_up_inputs_decides_nothing(error, is_ok):
    def forward(_, x):
        return x.sin() * 0.01 + 1

    def backend(exported):
        def run(x):
            result = forward(None, x)
            result[0, 0] += error if len(x) == 1 else 0
            return result

        return run

    sizes = (({0: torch.export.Dim("rows", max=8)},),)
    program = program_of(Lambda(forward), (randn(4, 2000),), dynamic_shapes=sizes)
    result = pt2kit.compare(program, backend=backend, outputs_only=True)
    assert result.ok == is_ok
    assert any("rounding may be the cause" in gap for gap in result.uncovered) == is_ok
    assert not pt2kit.compare(program, None, randn(1, 2000), backend=backend, outputs_only=True)
