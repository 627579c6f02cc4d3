"""Faults that the real back ends have. No mock stands in, except for the crash."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from tests.cases import backend_faults as cases
from tests.cases import backend_reports as reports
from tests.judge.backends.setups import exported, line_of, need

OPERATORS = {
    "pool_with_own_divisor": "aten.avg_pool2d.default",
    "sorted_search": "aten.searchsorted.Tensor",
    "round_to_tenths": "aten.round.decimals",
    "round_in_shared_module": "aten.round.decimals",
    "tanh_gelu": "aten.gelu.default",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATORS)
def test_a_faulty_operator_is_found_and_routed_around(name, tmp_path):
    backend, module, kind = cases.EXPECTED[name]
    model, args = getattr(cases, name)()
    program = exported(model, args)
    suffix = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}[backend]
    out = tmp_path / f"model{suffix}"
    report = pt2kit.lower(program, need(backend), out=out, fix=True)

    (fix,) = report.fixes
    finding = fix.finding
    assert (finding.module, finding.kind, finding.operator) == (module, kind, OPERATORS[name])
    guilty = type(model.get_submodule(module))
    is_own = inspect.getmodule(guilty) is cases
    line = line_of(guilty, "# fault") if is_own else line_of(cases.Stage, "self.core(")
    assert (finding.file, finding.line) == (cases.__file__, line)
    assert len(finding.places) == (2 if name == "round_in_shared_module" else 1)

    assert report.ok and report.files[0] == str(out)
    other = (torch.randn_like(args[0]),)
    torch.testing.assert_close(pt2kit.run(report.program, other), model(*other))
    assert pt2kit.compare(model, out, args, outputs_only=True).ok
    untouched = {step.name for step in program.flow.steps}
    assert untouched <= {step.name for step in report.program.flow.steps}


QUICK_REPORTS = ("large_integer_division", "write_by_short_mask")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_REPORTS else pytest.mark.exhaustive)
        for name in reports.EXPECTED
        if name != "mean_of_channels_last"  # An artefact is contiguous, so that can't arise.
    ],
)
def test_a_reported_fault_has_its_line_and_is_fixed(name):
    backend, module, _ = reports.EXPECTED[name]
    model, args = getattr(reports, name)()
    report = pt2kit.lower(exported(model, args), need(backend), fix=True)
    finding = report.fixes[0].finding
    line = line_of(type(model.get_submodule(module)), "# fault")
    assert report.ok and (finding.module, finding.line) == (module, line)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), cases.CLEAN.items())
def test_a_look_alike_gives_no_finding(name, backend):
    report = pt2kit.lower(exported(*getattr(cases, name)()), need(backend))
    assert report.ok and not report.findings and report.size > 0 and report.milliseconds > 0
    is_random = name == "clean_random_noise"
    assert bool(report.verified) != is_random
    assert any("random" in note for note in report.notes) == is_random


@pytest.mark.slow
def test_a_layout_is_blamed_on_no_layer():
    model, args = cases.channels_last_at_run_time()
    program = exported(model, args)
    (finding,) = pt2kit.lower(program, need("executorch"), cases.other_layout(args)).findings
    assert (finding.module, finding.kind, finding.operator) == ("", "wrong", "")
    assert "'x' is channels_last, and must be contiguous" in finding.message
    assert pt2kit.lower(program, "executorch", args).ok


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x + self.function(x)


ABORTING = """
import os
import openvino, torch

def compile(exported):
    if exported.graph.find_nodes(op="call_function", target=torch.ops.aten.atan.default):
        print("no kernel for this")
        os.abort()
    model = openvino.convert_model(exported)
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda *inputs: compiled([x.numpy() for x in inputs]).to_tuple()
"""


@pytest.mark.slow
def test_three_refusals_and_a_crash_come_in_one_run(pt2):
    need("openvino")
    Path("aborting.py").write_text(ABORTING)
    functions = (
        lambda x: x.cummax(-1).values,
        torch.atan,
        torch.tanh,
        lambda x: torch.digamma(x.abs() + 1),
        lambda x: x.logcumsumexp(-1),
    )
    model = nn.Sequential(nn.Linear(8, 8), *map(Calls, functions))
    pt2kit.save(exported(model, (torch.randn(2, 8),)), "model.pt2")
    report = pt2("lower", "model.pt2", "--backend", "aborting.py:compile", "--json", status=1)
    assert [(f["module"], f["kind"], f["operator"]) for f in report["findings"]] == [
        ("1", "refused", "aten.cummax.default"),
        ("2", "crash", "aten.atan.default"),
        ("4", "refused", "aten.digamma.default"),
        ("5", "refused", "aten.logcumsumexp.default"),
    ]
    refusal, crash = report["findings"][:2]
    assert "No conversion rule found for operations: aten.cummax" in refusal["message"]
    assert "SIGABRT" in crash["message"] and "no kernel for this" in crash["error"]


@pytest.mark.slow
def test_a_file_that_fails_is_written_only_by_force(pt2):
    pt2kit.save(exported(*cases.round_to_tenths()), "model.pt2")
    Path("model.xml").write_text("the old one")
    command = ("lower", "model.pt2", "--backend", need("openvino"), "-o", "model.xml")
    assert "wasn't written" in pt2(*command, status=1)
    assert Path("model.xml").read_text() == "the old one" and not Path("model.bin").exists()
    assert "has not passed" in pt2(*command, "--force", "--html", "page.html", status=1)
    assert "<net" in Path("model.xml").read_text() and Path("model.bin").exists()
    assert not pt2("compare", "model.pt2", "model.xml", "--json", status=1)["ok"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)

    def forward(self, x, scale, absent=None, *, shift):
        y = self.norm(self.linear(x)) * scale + shift
        return {"y": y, "none": None, "three": 3, "positive": y > 0}


@pytest.mark.slow
def test_a_table_of_runtimes_at_several_sizes(pt2):
    batch = {0: torch.export.Dim("batch", max=9)}
    sizes = {"x": batch, "scale": None, "absent": None, "shift": batch}
    inputs = {"kwargs": {"shift": torch.randn(3, 8)}, "dynamic_shapes": sizes}
    pt2kit.save(exported(Mixed(), (torch.randn(3, 8), 2, None), **inputs), "model.pt2")
    names = [need(name) for name in ("onnxruntime", "openvino", "xnnpack")]
    Path("out").mkdir()
    table = pt2("lower", "model.pt2", *(f"--backend={n}" for n in names), "-o", "out", "--json")
    for report in table["reports"]:
        sized = [trial for trial in report["verified"] if trial.startswith("with x:0")]
        assert sized == ["with x:0 = 4", "with x:0 = 1", "with x:0 = 9"]
        assert report["size"] == sum(Path(file).stat().st_size for file in report["files"])
        assert pt2("compare", "model.pt2", report["files"][0], "--json")["ok"]
    delegated = table["reports"][2]
    outside = {entry["module"]: entry["operators"] for entry in delegated["undelegated"]}
    assert outside["norm"] == ["aten.native_layer_norm.default"] and "linear" not in outside
    assert delegated["partitions"] == 2


@pytest.mark.slow
def test_a_size_without_a_bound_is_said_to_be_limited():
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = exported(nn.Linear(8, 8), (torch.randn(3, 8),), dynamic_shapes=sizes)
    report = pt2kit.lower(program, need("executorch"))
    assert report.ok and "input:0 up to 32" in report.notes[0]
    (finding,) = pt2kit.lower(program, "executorch", torch.randn(33, 8)).findings
    assert finding.kind == "refused" and "input:0 is 33, and its limit is 32" in finding.message


class Spectral(nn.Module):
    def forward(self, x, unused):
        spectrum = torch.fft.rfft(x)
        return torch.round(torch.fft.irfft(spectrum * spectrum), decimals=1)


@pytest.mark.slow
def test_complex_values_and_unused_inputs_are_not_blamed():
    program = exported(Spectral(), (torch.randn(2, 8), torch.ones(1)))
    (finding,) = pt2kit.lower(program, need("openvino")).findings
    assert finding.operator == "aten.round.decimals"


def test_bfloat16_goes_in_and_out_of_openvino():
    program = exported(nn.Linear(8, 8).bfloat16(), (torch.randn(2, 8).bfloat16(),))
    assert pt2kit.lower(program, need("openvino")).ok


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.full((1,), 5.0))

    def forward(self, x):
        self.count.add_(1)
        return x * self.count


@pytest.mark.slow
def test_state_that_an_artefact_loses_is_a_finding():
    program = exported(nn.Sequential(nn.Tanh(), Counter()), (torch.randn(3),))
    assert pt2kit.lower(program, need("executorch")).ok
    (finding,) = pt2kit.lower(program, need("onnxruntime")).findings
    assert (finding.module, finding.line) == ("1", line_of(Counter, "add_"))
    assert "second call" in finding.message


@pytest.mark.slow
def test_an_aoti_package_is_written_and_needs_trust(pt2, convnet_file):
    assert pt2("lower", convnet_file, "--backend", "aoti", "-o", "built.pt2", "--json")["ok"]
    assert "--trust" in pt2("compare", convnet_file, "built.pt2", status=2)
    assert pt2("compare", convnet_file, "built.pt2", "--trust", "--json")["ok"]
