"""pt2 check and pt2 export on the user's own script."""

from pathlib import Path

import pytest
import torch

SCRIPT = """
import random
import torch

class Model(torch.nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, x, gain=2):
        print("the model's own chatter")
        if self.fault == "loud" and x.sum() > 0:  # \x1b[2J
            return x
        return x * (random.random() if self.fault == "silent" else gain)

X = torch.ones(2, 3)

def clean():
    return Model(), (X,), {"gain": 3}, {"x": {0: torch.export.Dim("n")}, "gain": None}

def named():
    return {"model": Model(), "kwargs": {"x": X}}

def loud():
    return torch.nn.Sequential(Model("loud")), X

def silent():
    return Model("silent"), (X,)

def narrow():
    return Model(), (X[:1],), {}, ({0: torch.export.Dim("n")},)

def alone():
    return Model()

def broken():
    return torch.nn.Linear(5, 5), (X,)
"""


@pytest.fixture(autouse=True)
def _script(pt2):
    Path("model.py").write_text(SCRIPT)


def line_of(text):
    return SCRIPT[: SCRIPT.index(text)].count("\n") + 1


def test_a_finding_shows_in_the_tree_with_its_line_and_fix(pt2):
    text = pt2("check", "model.py:loud", status=1)
    assert text.startswith("Sequential  fails through a child\n└─ 0 (Model)  fails\n")
    assert f"[1] model.py:{line_of('if self.fault')}  if self.fault" in text
    assert "1. data-dependent-branch in 0" in text and "Fix: " in text
    assert "\x1b" not in text and "chatter" not in text


def test_json(pt2):
    report = pt2("check", "model.py:loud", "--json", status=1)
    (finding,) = report["findings"]
    assert (finding["module"], finding["line"]) == ("0", line_of("if self.fault"))
    assert finding["error"].startswith("GuardOnDataDependentSymNode")
    assert report["modules"] == {"": "fails through a child", "0": "fails"}
    assert pt2("check", "model.py:named", "--json", "--decompose")["ok"]


def test_a_fault_in_the_example_points_at_the_function(pt2):
    (finding,) = pt2("check", "model.py:narrow", "--json", status=1)["findings"]
    assert (finding["kind"], finding["line"]) == ("dim-specialized", line_of("def narrow"))


def test_export_saves_a_program_that_passed(pt2):
    assert "No findings" in pt2("export", "model.py:clean", "-o", "out.pt2")
    x = torch.randn(5, 3)
    assert torch.equal(torch.export.load("out.pt2").module()(x, gain=3), x * 3)


def test_force_saves_silent_faults_but_cannot_save_loud_ones(pt2):
    pt2("export", "model.py:silent", "-o", "out.pt2", status=1)
    pt2("export", "model.py:loud", "-o", "out.pt2", "--force", status=1)
    assert not Path("out.pt2").exists()
    assert "baked-in-value" in pt2("export", "model.py:silent", "-o", "out.pt2", "--force")
    assert torch.export.load("out.pt2").module()(torch.ones(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "model.py"], "script.py:func"),
        (["check", "model.pt2"], "exported already"),
        (["check", "model.py:alone"], "must return a model and its inputs"),
        (["check", "model.py:broken"], "fails in eager mode"),
        (["check", "model.py:clean", "--text", "hi"], "need a processor"),
        (["export", "model.py:clean", "-o", "model.py"], "also the input"),
    ],
)
def test_bad_usage(pt2, arguments, message):
    assert message in pt2(*arguments, status=2)
