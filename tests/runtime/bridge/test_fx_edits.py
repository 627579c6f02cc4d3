import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import pt2kit
from pt2kit.fx import match_input_names, rename_node, retrace
from tests import models
from tests.models import assert_identical, randn


def difference(left, right):
    return (left - right).relu() + left


def test_a_renamed_node_takes_the_name_from_its_holder():
    gm = fx.symbolic_trace(difference)
    left, _, sub, *_ = gm.graph.nodes
    assert rename_node(sub, "relu") == {"relu": "relu_1"}
    assert rename_node(left, "right") == {"right": "right_1"}
    assert gm.graph.call_method("relu", (sub,)).name not in ("relu", "relu_1")
    gm.graph.erase_node(list(gm.graph.nodes)[-1])
    gm.recompile()
    assert_identical(
        gm(right=randn(3), right_1=randn(3, seed=2)), difference(randn(3), randn(3, seed=2))
    )


@pytest.mark.parametrize("names", [("left", "right"), ("right", "left"), ("sub", "relu")])
def test_input_names_follow_the_reference(names):
    reference = fx.Graph()
    reference.output([reference.placeholder(name) for name in names])
    for gm in (make_fx(difference)(randn(3), randn(3)), fx.symbolic_trace(difference)):
        match_input_names(gm, fx.GraphModule(nn.Module(), reference))
        assert [(n.name, n.target) for n in gm.graph.find_nodes(op="placeholder")] == [
            (n, n) for n in names
        ]
        inputs = (randn(3), randn(3, seed=2))
        assert_identical(gm(**dict(zip(names, inputs, strict=True))), difference(*inputs))


def test_input_counts_must_agree():
    with pytest.raises(pt2kit.Error, match="2 and 1 inputs"):
        match_input_names(fx.symbolic_trace(difference), fx.symbolic_trace(nn.ReLU()))


def test_retracing_keeps_each_nodes_metadata():
    model, (x,) = models.convnet()
    gm = fx.symbolic_trace(model)
    for node in gm.graph.nodes:
        node.meta["custom"] = {"origin": node.name}
    traced = retrace(gm, x, decompositions=torch._decomp.core_aten_decompositions())
    torch.testing.assert_close(traced(x=x), model(x))
    calls = [node for node in traced.graph.nodes if node.op == "call_function"]
    assert [node.meta["custom"]["origin"] for node in calls[-3:]] == ["mean", "head", "head"]
    assert (
        all("custom" in node.meta for node in calls) and "head" in calls[-1].meta["nn_module_stack"]
    )
