"""A program that we exported knows what each module call took and returned."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from tests.export.repair.hooked import tally

SAMPLE = Path(__file__).parents[2] / "samples" / "formats" / "calls-1.pt2"
X = torch.arange(8.0).view(2, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.skip, self.linear, self.act = nn.Identity(), nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, like, x, *, shift):
        with torch.no_grad():
            frozen = self.linear(x)
        out = torch.zeros(like.shape)
        out[:, :2] = self.act(self.linear(x + shift))[:, :2]
        return {"unused": x.exp(), "pair": (x, out + frozen + self.skip(x)), "out": out}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = Block()

    def forward(self, x):
        result = self.block(x + 1, x * 2, shift=x)
        return result["pair"][1] + result["out"]


@pytest.fixture(scope="module")
def program():
    return pt2kit.export(Model().eval(), (X,))


def assert_all_known(program):
    found = tally(Model().eval(), program, (X,))
    assert (found["wrong"], found["marked"], found["absent"]) == ([], [], [])
    assert {"block.skip", "block", "block#3", "block#in2"} <= set(found["equal"])


def test_every_input_and_output_is_what_a_hook_sees(program):
    assert_all_known(program)


def test_the_record_is_saved_and_stock_torch_ignores_it(program, tmp_path):
    pt2kit.save(program, tmp_path / "a.pt2", strip=True)
    assert_all_known(pt2kit.load(tmp_path / "a.pt2"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.equal(torch.export.load(tmp_path / "a.pt2").module()(X), Model()(X))


def test_a_stored_record_of_version_1_is_read():
    assert_all_known(pt2kit.load(SAMPLE))


def test_the_record_follows_renamed_values(program):
    assert_all_known(pt2kit.rename(program, {"x": "add", "%alias": "mul"}))


def test_the_record_survives_expose(program):
    found = tally(Model().eval(), pt2kit.expose(program, "block.act"), (X,))
    assert not found["wrong"]
    assert {"block.skip", "block", "block#3", "block#in2"} <= set(found["equal"])


def test_after_decomposing_no_recorded_tensor_is_wrong(program):
    found = tally(Model().eval(), pt2kit.decompose(program), (X,))
    assert not found["wrong"]
    assert {"block.skip", "block.linear", "block.linear@1", "block.act"} <= set(found["equal"])


def test_an_identity_can_be_patched(program):
    model = Model().eval()
    model.block.skip.register_forward_hook(lambda *call: call[2] * 0)
    trace = pt2kit.capture(program, (X,), select="block", replace={"block.skip": lambda t: t * 0})
    assert torch.equal(trace.output, model(X))


class MasksWhenTraced(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Masked()

    def forward(self, x):
        return self.inner(x, torch.ones(4) if torch.compiler.is_exporting() else None, x + 1)


class Masked(nn.Module):
    def forward(self, x, mask, y):
        return x * y if mask is None else x * y * mask


def test_a_tensor_that_only_the_trace_passes_comes_last():
    model = MasksWhenTraced().eval()
    found = tally(model, pt2kit.export(model, (X,)), (X,))
    assert found["equal"] == ["inner#in0", "inner#in1", "inner"]


def test_hooks_get_the_real_structure(program):
    seen = []

    def hook(_, args, kwargs, output):
        seen.append((args, kwargs, output))
        return output | {"pair": (output["pair"][0], -output["pair"][1])}

    results = []
    for model in (Model().eval(), pt2kit.to_module(program)):
        model.block.register_forward_hook(hook, with_kwargs=True)
        results.append(model(X))
    torch.testing.assert_close(seen[1], seen[0])
    torch.testing.assert_close(results[1], results[0])
