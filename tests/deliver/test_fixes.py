"""`lower(fix=True)`, on faults that are planted in stock torch."""

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._deliver.forms.table import FORMS, Form
from tests.judge.backends.setups import altering, exported
from tests.models import Lambda

aten = torch.ops.aten


def refusing(is_refused):
    def backend(program):
        for node in program.graph.nodes:
            if node.op == "call_function" and is_refused(node):
                raise NotImplementedError(f"no kernel for {node.target}")
        return program.module()

    return backend


def without(*targets):
    return refusing(lambda node: node.target in targets)


def forms_used(model, x, backend, **options):
    """The fixed program must equal the model on inputs that the search never saw."""
    report = pt2kit.lower(exported(model, (x,), **options), backend, fix=True)
    assert report.ok, report.findings
    other = torch.cat([x, x]).flip(0) if options else x.flip(0)
    torch.testing.assert_close(pt2kit.run(report.program, other), model(other), rtol=0, atol=1e-4)
    return [fix.form for fix in report.fixes]


def test_a_form_that_changes_the_result_is_dropped(monkeypatch):
    monkeypatch.setitem(FORMS, "aten.erfinv.default", [Form("a rough guess", torch.sinh)])
    program = exported(Lambda(lambda _, x: x.tanh().erfinv()), (torch.randn(5),))
    report = pt2kit.lower(program, altering(aten.erfinv.default, torch.neg), fix=True)
    assert not report.ok and not report.fixes and report.program is program


@pytest.mark.parametrize(("name", "is_promised"), [("erfinv", False), ("log1p", True)])
def test_a_hint_promises_a_fix_only_where_a_form_exists(name, is_promised):
    program = exported(Lambda(lambda _, x: getattr(x.tanh(), name)()), (torch.randn(5),))
    (finding,) = pt2kit.lower(program, without(getattr(aten, name).default)).findings
    assert ("--fix" in finding.hint) == is_promised


def test_the_nodes_that_a_form_leaves_get_forms_too():
    model = Lambda(lambda _, x: x.kthvalue(2).values)
    backend = without(aten.kthvalue.default, aten.topk.default)
    (form,) = forms_used(model, torch.randn(3, 5), backend)
    assert form == "the last of the k smallest, in which aten.topk.default is the start of a sort"


def test_a_write_in_place_reaches_every_view():
    def forward(_, x):
        y = x * 2
        row = y[0]
        y[x.sum(1) > 0] = 0.5
        return y + row

    forms = forms_used(Lambda(forward), torch.randn(6, 4), without(aten.index_put_.default))
    assert forms == ["a choice by the mask"]


def test_a_constant_is_folded():
    model = Lambda(lambda _, x: x * torch.linspace(-0.9, 0.9, 5).erfinv())
    assert forms_used(model, torch.randn(2, 5), without(aten.erfinv.default)) == ["a constant"]


def test_a_resampling_becomes_constant_matrices():
    model = nn.Upsample(size=(3, 7), mode="bicubic")
    (form,) = forms_used(model, torch.randn(2, 1, 5, 4), without(aten.upsample_bicubic2d.vec))
    assert "matrix" in form


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)))

    def forward(self, x):
        turned = torch.view_as_complex(x.unflatten(-1, (3, 2))) * self.turns
        return torch.fft.irfft(turned.conj()) + torch.view_as_real(turned).flatten(1)[:, :4]


@pytest.mark.slow
def test_no_complex_value_is_left_for_a_back_end_without_them():
    backend = refusing(lambda node: "complex" in str(getattr(node.meta.get("val"), "dtype", "")))
    sizes = ({0: torch.export.Dim("batch")},)
    assert forms_used(Rotary(), torch.randn(2, 6), backend, dynamic_shapes=sizes)


@pytest.mark.slow
def test_a_dynamic_size_is_not_baked_into_a_form():
    model, sizes = Lambda(lambda _, x: x.cumprod(0)), torch.export.ShapesCollection()
    sizes[x := torch.rand(4, 2)] = {0: torch.export.Dim("length")}
    forms = forms_used(model, x, without(aten.cumprod.default), dynamic_shapes=sizes)
    assert forms == ["the product of each prefix"]


@pytest.mark.parametrize(
    ("form", "is_refused"),
    [
        ("computed in float64", lambda value: value.dtype == torch.float32),
        ("computed on flat tensors", lambda value: value.dim() > 4),
        ("given contiguous operands", lambda value: not value.is_contiguous()),
    ],
)
def test_a_general_form_suits_an_operator_that_has_no_other(form, is_refused):
    model = Lambda(lambda _, x: x.transpose(0, 1).erfinv())
    backend = refusing(
        lambda node: node.target is aten.erfinv.default and is_refused(node.args[0].meta["val"])
    )
    assert forms_used(model, torch.rand(2, 3, 1, 2, 2) * 0.9, backend) == [form]
