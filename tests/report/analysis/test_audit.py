import pytest
import torch
from torch import nn

import pt2kit
from tests.files import ARCHIVES, READABLE, members, saved
from tests.models import Lambda, randn


def items(report, kind):
    return [item for finding in report.findings if finding.kind == kind for item in finding.items]


@pytest.mark.parametrize("name", READABLE)
def test_an_ordinary_file_passes(name):
    assert pt2kit.audit(ARCHIVES / name).ok


@pytest.mark.parametrize(
    ("name", "releases"),
    [
        ("2.5/cnn", "only 2.5.1"),
        ("2.6/cnn", "2.6 and later"),
        ("2.6/cond", "2.6 and 2.7"),
        ("2.8/cnn", "2.8 and later"),
        ("2.14/cnn", "2.9 and later"),
    ],
)
def test_which_releases_load_it(name, releases):
    assert pt2kit.audit(ARCHIVES / f"torch-{name}.pt2").loads_in == releases


def test_leaks_and_needs():
    leaks = items(pt2kit.audit(ARCHIVES / "torch-2.13/cnn.pt2"), "leak")
    assert {"/home/user/project/make_archives.py", "float32[2, 3, 8, 8]"} <= set(leaks)
    assert any(leak.endswith("y += x") for leak in leaks)
    needs = items(pt2kit.audit(ARCHIVES / "special/convnet_int8.pt2"), "need")
    assert "quantized_decomposed.quantize_per_tensor.default" in needs


def test_wasted_bytes_are_those_that_no_tensor_reads():
    model = Lambda(lambda m, x: x * m.part, part=nn.Parameter(randn(1000)[10:14]))
    assert pt2kit.audit(saved(torch.export.export(model, (randn(50)[:4],)))).wasted_bytes == 4 * (
        996 + 46
    )


def test_a_flipped_bit_in_a_weight_is_found(pt2, tmp_path):
    source = ARCHIVES / "torch-2.13/cnn.pt2"
    data = bytearray(source.read_bytes())
    data[data.index(members(source)["cnn/data/weights/weight_0"]) + 5] ^= 1
    (tmp_path / "m.pt2").write_bytes(data)
    assert "cnn/data/weights/weight_0" in pt2("audit", "m.pt2", status=1)
    assert pt2("audit", source, "--json")["ok"] is True
