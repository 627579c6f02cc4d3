"""TorchBind objects, with the classes that torch ships for its own tests."""

import io

import pytest
import torch
from torch import nn

import pt2kit
from tests.files import saved
from tests.models import assert_identical, randn

X, Y = randn(2), randn(2, seed=2)


class Delay(nn.Module):
    """Answers with the input of the call before, or with its own when `waiting` is 0."""

    def __init__(self, waiting=1):
        super().__init__()
        self.queue = torch.classes._TorchScriptTesting._TensorQueue(torch.zeros(2))
        for _ in range(waiting):
            self.queue.push(torch.ones(2))
        self.act = nn.Tanh()

    def forward(self, x):
        self.queue.push(x * 2)
        return self.act(self.queue.pop())


@pytest.fixture(scope="module", autouse=True)
def _classes():
    implementations = pytest.importorskip("torch.testing._internal.torchbind_impls")
    try:
        implementations.init_torchbind_implementations()
    except OSError:
        pytest.skip("this build of torch has no test classes")


@pytest.fixture(params=["file", "functional", "memory"])
def load(request):
    def program(model):
        exported = torch.export.export(model, (X,))
        if request.param == "functional":
            exported = exported.run_decompositions()
        return pt2kit.load(exported if request.param == "memory" else saved(exported), trust=True)

    return program


def test_a_pickled_object_needs_trust():
    program = pt2kit.load(saved(torch.export.export(Delay(), (X,))))
    with pytest.raises(pt2kit.Error, match="trust=True"):
        pt2kit.run(program, (X,))


def test_every_run_starts_from_the_saved_state(load):
    program = load(Delay())
    for x in (X, Y):
        assert_identical(pt2kit.run(program, (x,)), Delay()(x))
        assert_identical(pt2kit.capture(program, (x,)).activations["act"], Delay()(x))


def test_each_module_carries_a_state_of_its_own(load):
    program = load(Delay())
    for _ in range(2):
        module, model = pt2kit.to_module(program), Delay()
        assert_identical([module(X), module(Y)], [model(X), model(Y)])


def test_a_partial_run_keeps_the_calls_that_change_the_object(load):
    trace = pt2kit.capture(load(Delay(0)), (X,), select="act", output=False)
    assert_identical(trace.activations["act"], Delay(0)(X))


def test_compare_carries_the_object_from_step_to_step(load):
    one, two = load(Delay(1)), load(Delay(2))
    assert pt2kit.compare(one, two, steps=[X]).ok
    assert not pt2kit.compare(one, two, steps=[X, Y]).ok


def test_stock_torch_loads_the_object_that_we_saved(load, tmp_path):
    program = load(Delay())
    pt2kit.run(program, (Y,))
    pt2kit.save(program, tmp_path / "delay.pt2")
    stock = torch.export.load(io.BytesIO((tmp_path / "delay.pt2").read_bytes())).module()
    assert_identical(stock(X), Delay()(X))
