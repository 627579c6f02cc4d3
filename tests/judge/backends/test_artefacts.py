"""Finished artefacts, made without pt2kit, as sides of a comparison."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._errors import InputError
from tests.judge.backends.setups import exported, need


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


@pytest.mark.slow
@pytest.mark.parametrize("module", ["1.conv", "2.mix", "0.mix"])
def test_a_spoilt_weight_is_traced_to_its_module(model, args, module, tmp_path):
    spoilt = copy.deepcopy(model)
    spoilt.get_submodule(module).weight.data[1] *= 1.05
    path = to_onnx(spoilt, args, tmp_path / "model.onnx", external_data=module == "2.mix")
    for reference in (exported(model, args), model):
        result = pt2kit.compare(reference, path, args)
        assert not result.ok and result.culprit == module, result.verdict
    assert pt2kit.compare(exported(spoilt, args), path).ok


@pytest.mark.slow
def test_without_scopes_no_module_is_blamed(model, args, tmp_path):
    path = to_onnx(nn.Sequential(*reversed(model)), args, tmp_path / "model.onnx")
    import onnx

    proto = onnx.load(path)
    for node in proto.graph.node:
        del node.metadata_props[:]
    onnx.save(proto, path)
    result = pt2kit.compare(exported(model, args), path)
    assert not result.ok and result.culprit is None and "can't say where" in result.verdict


@pytest.mark.slow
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


RUNTIMES = [("onnxruntime", ".onnx"), ("openvino", ".xml"), ("xnnpack", ".pte")]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "suffix"), RUNTIMES)
def test_a_file_shows_its_own_precision(backend, suffix, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    program = exported(model, (torch.randn(2, 16),))
    half, path = pt2kit.cast(program, torch.float16), tmp_path / f"half{suffix}"
    assert pt2kit.lower(half, need(backend), out=path)
    results = [pt2kit.compare(side, path) for side in (program, half)]
    assert [(result.ok, result.is_lossy) for result in results] == [(True, True), (True, False)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "suffix"), [RUNTIMES[0], RUNTIMES[2]])
def test_an_int8_file_that_lower_passed_passes_against_either_archive(backend, suffix, tmp_path):
    data, path = torch.rand(16, 16), tmp_path / f"int8{suffix}"
    program = exported(nn.Sequential(nn.Linear(16, 16)), (data[:2].clone(),))
    need("xnnpack")
    small = pt2kit.quantize(program, data)
    assert pt2kit.lower(small, need(backend), out=path)
    assert all(pt2kit.compare(side, path) for side in (program, small))


@pytest.mark.slow
def test_two_files_can_be_compared(pt2):
    sizes = ({0: torch.export.Dim("batch", max=8)},)
    first, second = (
        exported(nn.Linear(8, 4), (torch.randn(2, 8),), dynamic_shapes=sizes) for _ in "ab"
    )
    assert pt2kit.lower(first, need("onnxruntime"), out="a.onnx")
    assert pt2kit.lower(second, "onnxruntime", out="b.onnx")
    assert pt2kit.lower(first, need("xnnpack"), out="a.pte")
    torch.save(torch.randn(3, 8), "x.pt")
    assert pt2("compare", "a.pte", "a.pte", "--input", "x.pt", "--json")["ok"]
    assert not pt2("compare", "a.onnx", "b.onnx", "--input", "x.pt", "--json", status=1)["ok"]
    assert pt2kit.compare("a.onnx", "a.onnx", dataset=torch.randn(20, 8)).compared == 20
    assert "an artefact has no sample inputs" in pt2("compare", "a.onnx", "b.onnx", status=2)


@pytest.mark.slow
def test_the_programs_of_an_archive_are_written_side_by_side(pt2):
    x = torch.randn(2, 4)
    programs = {
        "model": exported(nn.Linear(4, 4), (x,)),
        "encoder": exported(nn.Linear(4, 3), (x,)),
    }
    pt2kit.save(programs, "both.pt2")
    report = pt2("lower", "both.pt2", "--backend", need("onnxruntime"), "-o", "m.onnx", "--json")
    assert report["files"] == ["m.onnx", "m.encoder.onnx"] and pt2kit.compare("both.pt2", "m.onnx")
    Path("m.encoder.onnx").unlink()
    assert not pt2kit.compare("both.pt2", "m.onnx")


def test_a_convolution_takes_its_whole_batch_on_executorch():
    sizes = ({0: torch.export.Dim("batch", max=64)},)
    program = exported(nn.Conv2d(3, 4, 3), (torch.randn(2, 3, 8, 8),), dynamic_shapes=sizes)
    report = pt2kit.lower(program, need("xnnpack"))
    assert report.ok and "with input:0 = 64" in report.verified


@pytest.mark.slow
def test_an_empty_row_of_attention_is_found_from_an_example_without_padding():
    class Attention(nn.Module):
        def forward(self, x, real):
            allowed = real[:, None, :, None] & real[:, None, None, :]
            return x + nn.functional.scaled_dot_product_attention(x, x, x, allowed)

    program = exported(Attention(), (torch.randn(2, 4, 8, 8), torch.ones(2, 8, dtype=torch.bool)))
    (finding,) = pt2kit.lower(program, need("onnxruntime")).findings
    assert "attention" in finding.operator and "with padding" in finding.message


@pytest.mark.slow
def test_a_package_is_right_for_one_row():
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    report = pt2kit.lower(exported(nn.Tanh(), (torch.randn(2, 3),), dynamic_shapes=sizes), "aoti")
    assert report.ok and "with input:0 = 1" in report.verified
