import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._judge.backends import worker
from tests.judge.backends.setups import exported, layers, need

NOISY = """
import os, sys, time
import torch

def sound(exported):
    print("chatter")
    os.write(1, b"native chatter")
    os.write(2, b"native warning")
    with open("pids", "a") as file:
        print(os.getpid(), os.environ["ORT_DISABLE_TELEMETRY"], file=file)
    if exported.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        sys.exit("gave up")
    return exported.module()

def hangs(exported):
    if exported.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        time.sleep(600)
    return exported.module()

def broken(exported):
    return exportde.module()
"""


@pytest.fixture
def script(pt2):
    Path("adapter.py").write_text(NOISY)
    pt2kit.save(layers(), "model.pt2")


@pytest.mark.slow
def test_one_quiet_worker_serves_every_program(pt2, script, capfd, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    report = pt2("lower", "model.pt2", "--backend", "adapter.py:sound", "--json", status=1)
    (finding,) = report["findings"]
    assert "gave up" in finding["message"] and "native warning" in finding["error"]
    calls = Path("pids").read_text().splitlines()
    ((pid, is_disabled),) = map(str.split, set(calls))
    assert len(calls) == report["conversions"] > 2
    assert int(pid) != os.getpid() and is_disabled == "1"
    assert capfd.readouterr() == ("", "")
    if os.name == "posix":
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.slow
def test_a_hang_is_a_crash(pt2, script):
    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    report = pt2kit.lower(exported(Sine(), (torch.ones(2),)), "adapter.py:hangs", timeout=3)
    (finding,) = report.findings
    assert (finding.kind, finding.operator) == ("crash", "aten.sin.default")
    assert "no answer in 3 s" in finding.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "backend", "message"),
    [
        (("lower",), "adapter.py:broken", "NameError"),
        (("compare",), "absent.py:sound", "doesn't exist"),
        (("reduce", "-o", "small.pt2"), "adapter.py:suond", "Did you mean 'sound'"),
        (("reduce", "-o", "small.pt2"), "onnx", "there is no back end"),
    ],
)
def test_a_broken_adapter_is_bad_usage(pt2, script, verb, backend, message):
    assert message in pt2(*verb, "model.pt2", "--backend", backend, status=2)
    assert not Path("small.pt2").exists()


def test_a_missing_package_gives_the_command_that_installs_it(pt2, script, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    printed = pt2("lower", "model.pt2", "--backend", "xnnpack", status=2)
    assert "pip install 'pt2kit[xnnpack]'" in printed


@pytest.mark.slow
def test_openvino_never_imports_its_reporter(pt2, script, monkeypatch):
    """The reporter here is a mock, which only leaves a mark and then fails to import."""
    need("openvino")
    Path("site").mkdir()
    mark = Path("imported").absolute()
    Path("site/openvino_telemetry.py").write_text(f"open({str(mark)!r}, 'w')\nraise ImportError")
    site = str(Path("site").absolute())
    unguarded = f"import sys; sys.path.insert(0, {site!r}); import openvino"
    subprocess.run([sys.executable, "-c", unguarded], check=True)
    assert mark.exists()
    mark.unlink()

    worker.stop_idle_workers()
    monkeypatch.syspath_prepend(site)
    assert pt2("lower", "model.pt2", "--backend", "openvino", "--json")["ok"]
    assert not mark.exists()


@torch.library.custom_op("lowering_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)


class Doubles(nn.Module):
    def forward(self, x):
        return double(x.sin())


@pytest.mark.slow
def test_a_custom_operator_is_refused_by_name():
    program = exported(Doubles(), (torch.ones(2),))
    (finding,) = pt2kit.lower(program, need("openvino"), imports=[__name__]).findings
    assert finding.operator == "lowering_tests.double.default" and "custom" in finding.hint


@pytest.mark.slow
def test_an_operator_that_only_the_caller_has_runs_there(pt2):
    Path("stock.py").write_text("def compile(exported): return exported.module()")
    with pytest.warns(UserWarning, match="runs in this process"):
        assert pt2kit.lower(exported(Doubles(), (torch.ones(2),)), "stock.py:compile").ok
