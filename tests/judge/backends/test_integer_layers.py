"""One quantised program, on each runtime's own integer kernels."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import pt2kit
from tests.deliver.common import decibels
from tests.judge.backends.setups import exported, need
from tests.models import randn

pytestmark = pytest.mark.slow
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte", "executorch": ".pte"}
FULL_RANGE = Path(__file__).parents[2] / "samples" / "archives" / "special" / "convnet_int8.pt2"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.inner, self.last = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 32, 1)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = torch.max_pool2d(self.norm(self.stem(x)).relu_(), 2, 2)
        inner = torch.ops.aten.alias(self.inner(x))  # as `export` records an nn.Identity
        inner += torch.ops.aten.alias(x)
        return self.head(self.last(inner.relu_()).mean((2, 3)))


class Tied(nn.Module):
    """With a table that is also the head, a width that isn't whole groups, and an outlier."""

    def __init__(self, outlier):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 64), nn.Linear(64, 100, bias=False)
        self.up, self.down = nn.Linear(64, 40), nn.Linear(40, 64)
        self.head.weight = self.table.weight
        self.up.weight.data[:, 0] = 0
        self.outlier = outlier

    def forward(self, ids):
        x = self.table(ids)
        hidden = self.up(x + self.outlier * (torch.arange(64) == 0))
        return self.head(x + 4 * self.down(functional.gelu(hidden))).mean(1)


@functools.cache
def quantized(scheme):
    """The model, an input, the quantised program and its number of layers."""
    torch.manual_seed(0)
    if scheme == "static":
        model, rows, options = Residual(), randn(32, 3, 12, 12), {}
    else:
        model, rows = Tied(outlier=300 if scheme == "4 bits" else 0), torch.randint(100, (32, 7))
        options = {"bits": 4, "min_sqnr": 10} if scheme == "4 bits" else {"dynamic": True}
    program = exported(model, (rows[:2].clone(),))
    return model, rows[2:4].clone(), pt2kit.quantize(program, rows, **options), 3 + (not options)


@pytest.mark.parametrize("scheme", ["static", "dynamic", "4 bits"])
@pytest.mark.parametrize("backend", SUFFIXES)
def test_every_layer_runs_in_integers_and_gives_the_model_s_result(backend, scheme, tmp_path):
    model, x, small, count = quantized(scheme)
    out = tmp_path / f"model{SUFFIXES[backend]}"
    report = pt2kit.lower(small, need(backend), out=out, search_time=0)
    assert report.ok, report
    if backend == "executorch":  # Its portable kernels compute in float.
        assert (report.integer_layers, len(report.float_layers)) == (0, count)
    else:
        assert (report.integer_layers, report.float_layers) == (count, ())
        assert f"In integers: {count} of {count} layers." in str(report)
    result = torch.as_tensor(pt2kit.run(out, (x.numpy(),)))
    assert decibels(model(x), result) > (17 if scheme == "4 bits" else 28)


class Spiky(nn.Module):
    """One input is huge, and the bias cancels its share. So its column must not be rounded."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 32)
        self.layer.bias.data = -2000 * self.layer.weight.data[:, 5]

    def forward(self, x):
        return self.layer(x + 2000 * (torch.arange(128) == 5))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "xnnpack"])
def test_an_outlier_goes_round_the_integer_kernel(backend, tmp_path):
    model, rows, out = Spiky(), randn(256, 128), tmp_path / f"m{SUFFIXES[backend]}"
    x = randn(2, 128, seed=1)
    small = pt2kit.quantize(exported(model, (x,)), rows, bits=4, min_sqnr=15)
    assert sum(own.spec.numel for own in small.weights.values()) < 32 * 128
    assert decibels(model(x), pt2kit.run(small, x)) > 18
    report = pt2kit.lower(small, need(backend), out=out, search_time=0)
    assert report.ok and (report.integer_layers, report.float_layers) == (1, ()), report
    assert decibels(model(x), pt2kit.run(out, x)) > 18


def test_a_residual_sum_stays_in_integers(tmp_path):
    need("onnxruntime")
    import onnxruntime

    pt2kit.lower(quantized("static")[2], "onnxruntime", out=tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    assert b"QLinearAdd" in (tmp_path / "optimised.onnx").read_bytes()


class Branches(nn.Module):
    """One value has an integer and a float user, and two with different scales are joined."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.last = (nn.Conv2d(n, 8, 1) for n in (3, 8, 16))

    def forward(self, x):
        x = self.stem(x)
        return self.last(torch.cat([self.inner(x), x], 1)) + x.erf()


def test_xnnpack_takes_branches_between_integer_layers(tmp_path):
    model, rows = Branches(), randn(32, 3, 6, 6)
    small = pt2kit.quantize(exported(model, (rows[:2].clone(),)), rows)
    report = pt2kit.lower(small, need("xnnpack"), out=tmp_path / "m.pte", search_time=0)
    assert report.ok and report.integer_layers == 3, report
    assert decibels(model(rows[:2]), pt2kit.run(tmp_path / "m.pte", rows[:2].clone())) > 28


def test_a_kept_layer_is_named():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    small = pt2kit.quantize(exported(model, (randn(2, 32),)), dynamic=True, keep="2")
    report = pt2kit.lower(small, need("onnxruntime"))
    assert (report.integer_layers, report.float_layers) == (1, ("2",))


def test_an_onnx_file_holds_a_tied_table_once_and_packed(tmp_path):
    pt2kit.lower(quantized("4 bits")[2], need("onnxruntime"), out=tmp_path / "m.onnx")
    import onnx

    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
    tables = [own.nbytes for own in weights if own.shape[:1] == (100,)]
    assert sorted(tables) == [100 * 2 * 2, 100 * 64 // 2]


@pytest.mark.parametrize("source", ["static", "dynamic", FULL_RANGE])
def test_no_kernel_can_overflow_on_a_processor_without_vnni(source, tmp_path):
    """There, two products of a uint8 and an int8 are added in 16 bits."""
    small = quantized(source)[2] if isinstance(source, str) else source
    assert pt2kit.lower(small, need("onnxruntime"), out=tmp_path / "m.onnx")
    import onnx

    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
    matrices = [own for own in weights if own.ndim > 1 and own.dtype in (np.int8, np.uint8)]
    assert matrices
    for signed in (own for own in matrices if own.dtype == np.int8):
        assert 2 * 255 * np.abs(signed.astype(int)).max() < 2**15
