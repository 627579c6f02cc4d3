"""Faults whose place is easy to find, and whose cause is not. Each hint is then followed."""

import enum
import importlib

import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
Side = enum.Enum("Side", "LEFT RIGHT")


class Calling(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_tensor = isinstance(member, torch.Tensor)
            self.register_buffer(name, member) if is_tensor else self.add_module(name, member)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def only_finding(model, example=X, **options):
    (finding,) = pt2kit.check(model, (example,), **options).findings
    return finding


def test_the_length_of_a_selection():
    assert "x.shape[0]" in only_finding(Calling(lambda _, x: x * len(x[x > 0]))).hint
    assert pt2kit.check(Calling(lambda _, x: x * x[x > 0].shape[0]), (X,)).ok


def test_a_test_for_emptiness():
    finding = only_finding(Calling(lambda _, x: x if x[x > 0].numel() == 0 else -x))
    assert "size that depends on data" in finding.message
    assert "torch.where(torch.full((), n) == 0" in finding.hint
    fixed = Calling(lambda _, x: torch.where(torch.full((), x[x > 0].numel()) == 0, x, -x))
    assert pt2kit.check(fixed, (X,)).ok


def test_a_sparse_buffer():
    links = torch.eye(5).to_sparse()
    finding = only_finding(Calling(lambda own, x: torch.sparse.mm(own.links, x), links=links))
    assert "links is a sparse tensor" in finding.message
    assert ".to_dense()" in finding.hint
    fixed = Calling(lambda own, x: torch.mm(own.links, x), links=links.to_dense())
    assert pt2kit.check(fixed, (X,)).ok


def test_a_recurrent_layer():
    model = Calling(lambda own, x: own.cell(x)[0], cell=nn.LSTM(4, 2))
    findings = pt2kit.check(model, (X,), dynamic_shapes=({0: Dim("steps", max=9)},)).findings
    if not findings:
        pytest.skip("this torch keeps the length dynamic")
    assert "pad to one length" in findings[0].hint
    assert pt2kit.check(model, (X,)).ok


def test_keys_that_are_members_of_an_enum():
    model = Calling(lambda _, views: sum(views.values()))
    views = {Side.LEFT: X, Side.RIGHT: -X * 3}
    findings = pt2kit.check(model, (views,)).findings
    if not findings:
        pytest.skip("this torch takes such keys")
    assert [(f.kind, ".name" in f.hint) for f in findings] == [("unregistered-type", True)]
    by_name = {key.name: value for key, value in views.items()}
    assert pt2kit.check(model, (by_name,)).ok
    program = pt2kit.export(model, (views,), fix=True)
    assert torch.equal(pt2kit.run(program, (by_name,)), model(views))


LIBRARY = """
import torch

def pool(x, size=None):
    count = int(x.argmax()) + 1 if size is None else size
    return x.new_ones(count)

class Gate(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x
"""


@pytest.fixture
def library(tmp_path, monkeypatch, request):
    folder, name = tmp_path / "site-packages", f"library_of_{request.node.name}"
    folder.mkdir()
    (folder / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)


def test_a_library_that_counts(library):
    assert "size=" in only_finding(Calling(lambda _, x: library.pool(x))).hint
    assert pt2kit.check(Calling(lambda _, x: library.pool(x, size=2)), (X,)).ok


def test_a_librarys_own_module_gets_a_stub(library):
    model = Calling(lambda own, x: own.gate(x), gate=library.Gate())
    finding = only_finding(model)
    assert finding.library == library.__name__
    assert finding.reached_from.startswith(f"{__file__}:")
    exec(finding.stub.replace("original(*args, **kwargs)", "args[1] * args[1].sum().sign()"), {})
    assert pt2kit.check(model, (X,)).ok


def test_state_that_is_a_view_is_no_finding():
    def step(own, x):
        own.right.add_(x * own.linear.weight.sum())
        return own.left + own.right

    both = torch.zeros(2, 5, 4)
    assert pt2kit.check(Calling(step, left=both[0], right=both[1], linear=nn.Linear(1, 1)), (X,)).ok
