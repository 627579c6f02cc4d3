import copy

import pytest
import torch
from torch import fx, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.passes.shape_prop import ShapeProp

import pt2kit
from pt2kit.fx import propagate_shapes
from tests import models
from tests.models import assert_identical, randn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.gain = models.ConvNet(), nn.Parameter(torch.ones(5))

    def forward(self, x):
        return (self.net(x) * self.gain).max(1), x.size(0)


def stock_meta(gm, *args):
    gm = copy.deepcopy(gm)
    ShapeProp(gm).propagate(*args)
    return [node.meta.get("tensor_meta") for node in gm.graph.nodes]


def test_it_records_what_shape_prop_does():
    gm, x = fx.symbolic_trace(Mixed().eval()), randn(2, 3, 8, 8)
    assert_identical(propagate_shapes(gm, x), gm(x))
    assert [node.meta.get("tensor_meta") for node in gm.graph.nodes] == stock_meta(gm, x)
    assert [node.meta["type"] for node in gm.graph.nodes][-2:] == [int, tuple]


@pytest.mark.parametrize("way", ["own", "given", "detected"])
def test_a_fake_run_writes_to_the_graph_and_not_to_its_weights(way):
    gm, x, mode = fx.symbolic_trace(Mixed().train()), randn(2, 3, 8, 8), FakeTensorMode()
    expected, before = stock_meta(gm, x), copy.deepcopy(gm.state_dict())
    fake = {"own": True, "given": mode, "detected": False}[way]
    (values, _), _ = propagate_shapes(
        gm, mode.from_tensor(x) if way == "detected" else x, fake=fake
    )
    assert isinstance(values, FakeTensor) and (values.fake_mode is mode) == (way != "own")
    assert [node.meta.get("tensor_meta") for node in gm.graph.nodes] == expected
    assert_identical(gm.state_dict(), before)


@pytest.mark.filterwarnings("ignore")
def test_eager_quantised_modules():
    quantized = torch.ao.nn.quantized
    gm = fx.symbolic_trace(
        nn.Sequential(quantized.Quantize(0.5, 3, torch.quint8), quantized.Linear(4, 2))
    )
    propagate_shapes(gm, randn(3, 4))
    first = list(gm.graph.nodes)[1].meta
    assert first["tensor_meta"].qparams == {
        "qscheme": torch.per_tensor_affine,
        "scale": 0.5,
        "zero_point": 3,
    }
    assert first["spec"].quantization.scale == 0.5


def test_a_failure_names_the_node_its_module_and_its_inputs():
    with pytest.raises(
        pt2kit.Error, match=r"(?s)%net_stem .*module 'net.stem'.*x: float32\[2, 9, 8, 8\]"
    ):
        propagate_shapes(fx.symbolic_trace(Mixed()), randn(2, 9, 8, 8))
