"""Finished artefacts, made without pt2kit, as sides of a comparison."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._errors import InputError
from tests.backends.setups import exported, need


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.act = nn.ReLU()
        self.mix = nn.Linear(6, 6)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return x + self.mix(self.act(self.norm(self.conv(x))))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), Block()).eval()


@pytest.fixture(scope="module")
def args():
    return (torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0)),)


def to_onnx(model, args, path, **options):
    need("onnxruntime")
    torch.onnx.export(model, args, path, dynamo=True, verbose=False, **options)
    return path


@pytest.mark.parametrize("module", ["1.conv", "2.mix", "0.mix"])
def test_a_spoilt_weight_is_traced_to_its_module(model, args, module, tmp_path):
    spoilt = copy.deepcopy(model)
    spoilt.get_submodule(module).weight.data[1] *= 1.05
    path = to_onnx(spoilt, args, tmp_path / "model.onnx", external_data=module == "2.mix")
    for reference in (exported(model, args), model):
        result = pt2kit.compare(reference, path, args)
        assert not result.ok and result.culprit == module, result.verdict
    assert pt2kit.compare(exported(spoilt, args), path).ok


def test_without_scopes_no_module_is_blamed(model, args, tmp_path):
    path = to_onnx(nn.Sequential(*reversed(model)), args, tmp_path / "model.onnx")
    import onnx

    proto = onnx.load(path)
    for node in proto.graph.node:
        del node.metadata_props[:]
    onnx.save(proto, path)
    result = pt2kit.compare(exported(model, args), path)
    assert not result.ok and result.culprit is None and "can't say where" in result.verdict


@pytest.mark.parametrize(
    ("name", "backend"),
    [("model.onnx", "onnxruntime"), ("model.pte", "executorch"), ("model.xml", "openvino")],
)
def test_a_file_that_is_absent_or_damaged_is_bad_input(model, args, name, backend, tmp_path):
    need(backend)
    path, program = Path(tmp_path, name), exported(model, args)
    with pytest.raises(InputError, match="doesn't exist"):
        pt2kit.compare(program, path)
    path.write_bytes(b"not a model at all")
    with pytest.raises(InputError, match=f"{backend} can't load"):
        pt2kit.compare(program, path)
