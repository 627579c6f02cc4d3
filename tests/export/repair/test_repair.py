"""A repaired program is right in stock torch, and the model is left as it was."""

import importlib.util
import io
import subprocess
import warnings
from pathlib import Path

import pytest
import torch

import pt2kit
from pt2kit.errors import ExportError, InputError
from tests.cases import export_faults as cases
from tests.export.check import marks
from tests.export.repair import kinds, stock
from tests.files import needs_torch

UNREPAIRED = ("raw_pointer_kernel", "fixed_table_pins_dim")
REPAIRED = [build for build in stock.JUDGED if build.__name__ not in UNREPAIRED]


def export(case, fix=True):
    """The program as stock torch loads it, and the report."""
    reports = []
    inputs = {"dynamic_shapes": case.dynamic_shapes, "more_inputs": case.more_inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = pt2kit.export(
            case.model, case.args, case.kwargs, **inputs, fix=fix, on_report=reports.append
        )
        pt2kit.save(program, file := io.BytesIO())
        file.seek(0)
        return torch.export.load(file), reports[0]


def assert_repaired(build, sort):
    case = build()
    before = [(dict(vars(m)), list(m._buffers), type(m).forward.__code__) for m in _own(case)]
    exported, report = export(case)
    if not report.fixes:
        marks.skip_if_torch_gets_it_right(build, report)
    assert ("guarded" if any(fix.sort == "guarded" for fix in report.fixes) else "exact") == sort
    assert report.fixes
    has_grad = not any("no_grad" in note for note in report.notes)
    with warnings.catch_warnings(), torch.set_grad_enabled(has_grad):
        warnings.simplefilter("ignore")
        assert stock.outcome(build, exported) in {"exact", sort}
    after = [(dict(vars(m)), list(m._buffers), type(m).forward.__code__) for m in _own(case)]
    assert after == before


def _own(case):
    return list(case.model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("build", REPAIRED, ids=lambda build: build.__name__)
def test_the_known_faults(build):
    if build is cases.pad_when_ragged:
        needs_torch("2.10", "keep the size free in the rewrite, so the repair is only guarded")
    assert_repaired(build, "exact")


@pytest.mark.slow
@pytest.mark.parametrize("name", kinds.SORTS)
def test_further_faults_of_each_kind(name):
    if name == "DividesByLength":
        needs_torch("2.10", "keep the size free in the rewrite, so the repair is only guarded")
    assert_repaired(*kinds.SORTS[name])


@pytest.mark.parametrize("name", [*UNREPAIRED, "silent_python_random", "dropout_left_on"])
def test_what_has_no_fix_stays_a_finding(name):
    with pytest.raises(ExportError) as raised:
        export(getattr(cases, name)())
    findings = raised.value.report.findings
    assert [(f.module, f.kind) for f in findings] == cases.EXPECTED[name]


def test_nothing_is_repaired_unasked():
    with pytest.raises(ExportError, match="fix=True") as raised:
        export(cases.weight_dot_data(), fix=False)
    assert raised.value.report.findings[0].fix.sort == "exact"


def test_exact_allows_no_guard():
    with pytest.raises(ExportError, match="rows == 4"):
        export(cases.fixed_table_pins_dim(), fix="exact")


def test_a_guard_is_announced_and_refuses_in_the_users_terms():
    case = kinds.SORTS["Halves"][0]()
    with pytest.warns(UserWarning, match=r"x.abs\(\).max\(\) > 0.5"):
        program = pt2kit.export(case.model, case.args, fix=True)
    with pytest.raises(RuntimeError, match=r"holds only if `x.abs\(\).max\(\) > 0.5`"):
        pt2kit.run(program, (case.args[0] * 100,))


@pytest.mark.parametrize(("model", "fix"), [("model.pt2", False), (torch.nn.ReLU(), "all")])
def test_bad_arguments(model, fix):
    with pytest.raises(InputError):
        pt2kit.export(model, (torch.ones(2),), fix=fix)


SCRIPT = """\
from torch import nn, ones

class Model(nn.Module):
    def forward(self, x):
        width = int(x.sum())  # é
        if x.dim() == 3:
            x = x[0]
        elif x.max() > 5:
            x = x / 2
        return x * width

def build():
    return Model().eval(), (ones(2, 3),)
"""


@pytest.mark.slow
def test_the_printed_patch_makes_the_source_export(pt2):
    Path("patched.py").write_text(SCRIPT, "utf-8")
    printed = pt2("export", "patched.py:build", "--diff", "-o", "model.pt2")
    assert Path("patched.py").read_text("utf-8") == SCRIPT
    subprocess.run(["git", "apply", "-p0"], input=printed.encode(), check=True)
    spec = importlib.util.spec_from_file_location("after_patch", "patched.py")
    spec.loader.exec_module(patched := importlib.util.module_from_spec(spec))
    assert pt2kit.check(*patched.build()).ok
    x = torch.full((2, 3), 8.0)
    assert torch.equal(pt2kit.run("model.pt2", (x,)), x / 2 * 48)


class Remembers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = {0: 0}

    def forward(self, x):
        self.calls[0] += 1
        return x * 2 if self.calls[0] > 1000 else x + 1


def test_state_that_no_buffer_can_hold_stays_a_finding():
    with pytest.raises(ExportError, match="state-mutation"):
        pt2kit.export(Remembers().eval(), (torch.zeros(2),), fix=True)
