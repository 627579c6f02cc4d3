"""What a report says, and what a check leaves behind."""

import copy
import logging
import random
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit.testing import assert_exportable
from tests.cases import export_faults as cases
from tests.cases.export_faults import Case, D, DeepNet, Net, batch
from tests.export.check import more_faults
from tests.export.check.marks import check, found, marked
from tests.files import needs_torch


def summary(report):
    return [(finding.kind, *finding.places) for finding in report.findings]


def test_a_clean_report_holds_stock_exports_program():
    case = cases.clean_static_python()
    report = check(case)
    stock = torch.export.export(case.model, case.args, dynamic_shapes=case.dynamic_shapes)
    assert report.exported.graph_module.code == stock.graph_module.code
    stacks = [
        [n.meta.get("nn_module_stack") for n in e.graph.nodes] for e in (report.exported, stock)
    ]
    assert stacks[0] == stacks[1]
    assert torch.equal(report.exported.module()(batch(9)), case.model(batch(9)))
    assert {"with rows = 1", "on a second call", "after save and load"} <= set(report.verified)


@pytest.mark.parametrize(
    ("kind", "core"),
    [
        ("data-dependent-branch", cases.OverflowGuard),
        ("leaves-torch", cases.NumpySort),
        ("dim-specialized", cases.RowRamp),
        ("dim-specialized", cases.RowEmbedding),
        ("dim-specialized", cases.CentreUnlessAlone),
        ("state-mutation", cases.TurnTaker),
        ("baked-in-value", cases.RandomGain),
        ("wont-reload", cases.SideStatistics),
    ],
)
def test_one_fault_in_twelve_layers_is_one_finding(kind, core):
    model = DeepNet(*(core() for _ in range(12))).eval()
    report = pt2kit.check(model, (batch(),), dynamic_shapes=({0: Dim("rows")},))
    assert summary(report) == [(kind, *(f"trunk.layers.{n}" for n in range(1, 13)))]
    assert "1-12 (" in repr(report)


def test_two_calls_of_one_module_are_told_apart():
    class Scale(nn.Module):
        def forward(self, x, adaptive):
            return x / 2 if adaptive and x.std() > 1 else x

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = Scale()

        def forward(self, x):
            return self.scale(self.scale(x, False), True)

    (finding,) = pt2kit.check(Twice(), (batch(),)).findings
    assert (finding.module, finding.places) == ("scale", ("scale@1",))


def test_a_method_that_is_called_directly_belongs_to_its_module():
    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.guard = cases.OverflowGuard()

        def forward(self, x):
            return self.guard.forward(x)

    assert summary(pt2kit.check(Direct(), (batch(),))) == [("data-dependent-branch", "guard")]


@pytest.mark.slow
def test_silent_faults_are_found_behind_loud_ones_and_each_other():
    cores = [cases.NumpySort(), cases.ScaleByCount(), cases.Cube(), cases.RowRamp()]
    cores += [more_faults.skips_work_when_exporting(), cases.SideStatistics(), cases.FlipWhenOdd()]
    report = check(Case(DeepNet(*cores).eval(), (batch(),), {}, ({0: Dim.DYNAMIC},)))
    marks = ((n, marked(type(core).forward)[0]) for n, core in enumerate(cores, 1))
    assert found(report) == [(f"trunk.layers.{n}", *mark) for n, mark in marks]


def test_a_difference_in_a_second_output_is_blamed_on_its_maker():
    class Both(nn.Module):
        def forward(self, x):
            if torch.compiler.is_exporting():  # fault: trace-divergence
                return x + 1, x.sin()
            return x + 1, x.cos()

    class Joins(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = Both()

        def forward(self, x):
            return torch.mul(*self.both(x))

    assert found(check(Case(Net(Joins()), (batch(),)))) == [("body.core.both", *marked(Both)[0])]


def test_every_module_has_a_verdict():
    case = cases.multi_parent_after_child()
    case.model.spare = nn.Linear(1, 1)
    modules = check(case).modules
    assert list(modules) == [path for path, _ in case.model.named_modules()]
    assert modules["body.core"] == modules["body.core.squelch"] == "fails"
    assert modules[""] == modules["body"] == "fails through a child"
    assert modules["body.core.refine"] == modules["head"] == "exports"
    assert modules["spare"] == "never called"


@pytest.mark.parametrize(
    "build",
    [cases.branch_on_any, cases.weight_dot_data, cases.pad_when_ragged, cases.dataclass_input],
)
def test_the_exception_is_the_one_that_stock_export_raises(build):
    if build is cases.weight_dot_data:
        needs_torch("2.10", "tell that `.data` isn't traced")
    case = build()
    with pytest.raises(Exception) as stock:
        torch.export.export(case.model, case.args, case.kwargs, dynamic_shapes=case.dynamic_shapes)
    assert type(check(build()).findings[0].exception) is stock.type


def test_more_inputs_at_a_size_that_was_not_declared():
    report = pt2kit.check(Net(cases.Gate()), (batch(),), more_inputs=[(batch(6),)])
    assert summary(report) == [("dim-specialized", "")]


def test_a_guard_that_always_holds_but_cannot_be_proved_has_its_line():
    class Pads(nn.Module):
        def forward(self, x):
            x = x * 2
            return x[: x.shape[0] // 4 + 1].sum(0) + x  # fault: dim-specialized

    report = check(Case(Net(Pads()), (batch(8),), {}, ({0: Dim("rows", min=8)},)))
    assert found(report) == [("body.core", *marked(Pads)[0])]


class Pairs(nn.Module):
    def forward(self, x, other):
        if isinstance(other, list):
            other.append(x + 1)  # fault: state-mutation
            return x
        return x - 2 * other


def test_faults_in_how_the_inputs_are_passed():
    x = batch()
    assert found(pt2kit.check(Pairs(), (x, [x * 2]))) == [("", *marked(Pairs)[0])]
    assert "one tensor twice" in pt2kit.check(Pairs(), (x, x)).findings[0].message
    assert pt2kit.check(Pairs(), (x, x.clone())).ok
    assert pt2kit.check(
        Pairs(), (x, 3), dynamic_shapes=(None, Dim.DYNAMIC), more_inputs=[(x, 5)]
    ).ok


def test_a_large_models_weights_come_back_from_the_trial_save():
    model = nn.Sequential(nn.Linear(D, 4000), nn.Linear(4000, 3000)).eval()
    report = pt2kit.check(model, (batch(),))
    assert report.ok and "after save and load" in report.verified
    assert report.exported.state_dict["1.weight"] is model[1].weight
    model.append(more_faults.exact_type_test().eval())
    assert summary(pt2kit.check(model, (batch(),))) == [("trace-divergence", "2")]


def test_a_lazy_module_is_reported_and_left_lazy():
    model = nn.Sequential(nn.LazyLinear(3))
    assert summary(pt2kit.check(model, (batch(),))) == [("state-mutation", "0")]
    assert model[0].has_uninitialized_params()


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300, 300))
        self.norm, self.lazy = nn.BatchNorm1d(D), cases.CalibrateOnce()
        self.flip, self.seen, self.rng = cases.CondFlip(), [], random.Random(0)

    def forward(self, x):
        x.mul_(2)
        self.weight.data.clamp_(-1, 1)
        self.seen.append(self.rng.random() + random.random() + np.random.rand())
        self.latest = x
        return self.flip(self.lazy(self.norm(x))) + torch.rand(D) * self.weight[0, 0]


@pytest.mark.slow
def test_the_model_inputs_and_process_are_left_as_they_were():
    model, x = Untidy(), batch()
    torch.distributions.Distribution.set_default_validate_args(True)

    def everything():
        return (
            [
                (name, id(t), t.tolist(), t.requires_grad)
                for name, t in model.state_dict(keep_vars=True).items()
            ],
            [(sorted(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()],
            (list(model.seen), model.rng.getstate(), model.lazy.offset, x.tolist()),
            (random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()),
            (torch.distributions.Distribution._validate_args, torch.is_grad_enabled()),
            (
                nn.Module._call_impl,
                time.time,
                sys.gettrace(),
                sys.stderr,
                logging.root.manager.disable,
            ),
        )

    before = copy.copy(everything())
    kinds = {finding.kind for finding in pt2kit.check(model, (x,)).findings}
    # torch 2.9's export accepts the write through `.data`, and the other faults hide its effect.
    untraced = {"untraced-op"} if torch.__version__ >= "2.10" else set()
    assert kinds == {"train-mode", "state-mutation"} | untraced
    assert everything() == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_without_gradients(mode):
    with mode():
        assert check(cases.clean_buffer_update()).ok
        assert len(check(cases.multi_loud_hides_quiet()).findings) == 4


def test_torch_makes_no_noise(capfd):
    check(cases.multi_loud_hides_quiet())
    assert capfd.readouterr() == ("", "")


def test_an_eager_failure_is_an_error_that_names_the_place():
    with pytest.raises(pt2kit.Error, match="fails in eager mode on the example in stem") as caught:
        pt2kit.check(Net(cases.Gate()), (torch.ones(2, 5),))
    assert "export_faults.py:" in caught.value.hint
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.relu, {}, "takes an nn.Module"),
        (nn.ReLU(), {"kwargs": [1]}, "kwargs must be a dict"),
        (nn.ReLU(), {"more_inputs": batch()}, "list of args tuples"),
        (nn.ReLU(), {"dynamic_shapes": {"other": {0: Dim.AUTO}}}, "doesn't fit the inputs"),
        (nn.ReLU(), {"dynamic_shapes": ({5: Dim.AUTO},)}, "axis 5 of input"),
        (nn.Linear(D, 1), {"more_inputs": [(torch.ones(1),)]}, r"on more_inputs\[0\]"),
    ],
)
def test_bad_arguments(model, options, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.check(model, (batch(),), **options)


def test_ctrl_c_reports_what_was_found():
    def progress(done, total, detail):
        if detail == "exporting trunk.layers.3":
            raise KeyboardInterrupt

    case = cases.multi_three_siblings()
    report = check(case, progress=progress)
    assert report.interrupted and not report.ok and report.exported is None
    assert [finding.module for finding in report.findings] == ["trunk.layers.1", "trunk.layers.2"]
    assert report.modules["trunk.layers.3"] == "not judged"
    assert "Interrupted, with 2 findings" in repr(report)
    assert len(check(case).findings) == 3


class Unfollowable(nn.Module):
    def __init__(self, active=True):
        super().__init__()
        self.active = active

    def forward(self, x):
        return x * len(sys._current_frames().get(0, "ab")) if self.active else x  # fault: other


@pytest.mark.slow
def test_strict_export_is_judged_by_its_own_rules():
    cores = Unfollowable(False), Unfollowable(), cases.SignFlip(), cases.Cube()
    assert check(Case(DeepNet(*cores[:2]).eval(), (batch(),))).ok
    report = check(Case(DeepNet(*cores).eval(), (batch(),)), strict=True)
    marks = ((n, marked(type(core))[0]) for n, core in enumerate(cores[1:], 2))
    assert found(report) == [(f"trunk.layers.{n}", *mark) for n, mark in marks]
    assert check(cases.silent_isinstance_int(), strict=True).ok  # Dynamo calls a size an int.


@pytest.mark.slow
def test_lowering_is_judged_on_request():
    library = torch.library.Library("pt2lower", "DEF")
    library.define("bump_(Tensor(a!) x) -> Tensor(a!)")
    library.impl("bump_", lambda x: x.add_(1), "CPU")
    library.impl("bump_", lambda x: x, "Meta")

    class ReturnsWhatItWrote(nn.Module):
        def forward(self, x):
            y = x.detach() * 2
            return torch.ops.pt2lower.bump_(y)  # fault: other

    case = Case(Net(ReturnsWhatItWrote()).eval(), (batch(),))
    assert check(case).ok
    assert found(check(case, decompose=True)) == [("body.core", *marked(ReturnsWhatItWrote)[0])]
    assert (
        "after lowering" in check(replace(case, model=Net(cases.Gate())), decompose=True).verified
    )


def test_assert_exportable():
    model = Net(cases.Gate()).eval()
    assert torch.equal(assert_exportable(model, (batch(),)).module()(batch()), model(batch()))
    with pytest.raises(AssertionError, match=r"(?s)baked-in-value in body\.core.*random\.uniform"):
        assert_exportable(Net(cases.RandomGain()), (batch(),))
