import pytest
import torch
from torch import nn

import pt2kit
from tests.files import ARCHIVES, program_of, with_graph
from tests.models import Lambda, assert_identical, randn

LAYERS = ["layers.0", "layers.1", "layers.2"]


@pytest.mark.parametrize(
    ("select", "skip", "expected"),
    [
        ("layers.*", (), LAYERS),
        ("layers.*", "layers.1", ["layers.0", "layers.2"]),
        (["head", "embed", "head@0"], (), ["embed", "head"]),
        ("**.mlp", (), [f"{layer}.mlp" for layer in LAYERS]),
        ("**.head", (), ["head"]),
        (
            "layers.0.**",
            "**.mlp.*",
            [f"layers.0.{n}" for n in ("norm", "attn.qkv", "attn.proj", "attn", "mlp")],
        ),
        ("type:Block", (), LAYERS),
        ("type:torch.nn.*.*.Embedding", (), ["embed"]),
        ("depth:1", (), ["embed", *LAYERS, "head"]),
        ("is:leaf", "layers.**", ["embed", "head"]),
        ("op:embedding", (), ["%embedding"]),
        ("%gelu*", (), ["%gelu", "%gelu_1", "%gelu_2"]),
        (["output:*", "input:*"], (), ["input:input_ids", "output:logits", "output:hidden"]),
        (
            "weight:layers.1.norm.*",
            (),
            ["weight:layers.1.norm.weight", "weight:layers.1.norm.bias"],
        ),
        (["layers.1", "layers.1#in0"], (), ["layers.1#in0", "layers.1"]),
        ("**.attn#probs", "layers.0.attn", ["layers.1.attn#probs", "layers.2.attn#probs"]),
    ],
)
def test_what_each_selector_picks(language_file, select, skip, expected):
    assert (
        list(pt2kit.capture(pt2kit.load(language_file), select=select, skip=skip).activations)
        == expected
    )


def test_an_operator_is_picked_in_place_or_not(convnet_file):
    assert len(pt2kit.capture(pt2kit.load(convnet_file), select="op:relu").activations) == 4


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("layer.1", "no module matches 'layer.1'\n  Did you mean 'layers.1'"),
        ("layer.*", r"Did you mean 'layers.\*'"),
        ("mlp", r"Did you mean '\*\*.mlp'"),
        ("layers", r"no call of its own.*\n.*'layers.\*'"),
        ("head@1", "The calls are 'head@0'"),
        ("head#1", "shows 1 output"),
        ("head#probs", "holds no attention"),
        ("type:Linaer", "'type:Linear'"),
        ("op:softmax", "#probs"),
        ("weight:head.wieght", "'weight:head.weight'"),
        ("typo:Linear", "unknown prefix"),
        ("head#", "can't read"),
        ("", "can't read"),
        ("*" * 99 + "z", "no module matches"),
        ("%gelu#1", "only to module calls"),
        (3, "is a string"),
    ],
)
def test_a_selector_that_picks_nothing_says_why(language_file, select, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.capture(pt2kit.load(language_file), select=select)


def test_special_characters_in_a_name_are_escaped():
    parts = nn.ModuleDict({"a#1": nn.Tanh(), "a*": nn.Sigmoid(), "a": nn.ReLU()})
    program = program_of(
        Lambda(lambda m, x: [p(x) for p in m.parts.values()], parts=parts), (randn(2),)
    )
    assert list(pt2kit.capture(program).activations) == [r"parts.a\#1", r"parts.a\*", "parts.a"]
    (value,) = pt2kit.capture(program, select=r"parts.a\*").activations.values()
    assert_identical(value, torch.sigmoid(randn(2)))


@pytest.mark.parametrize(
    "entry",
    [
        "getattr_L__fn_____0___b,getattr(getattr(L['fn'], '0'), '1').b,m.Leaf",
        "L__self___0,L['self']._modules['0'][1].b,m.Leaf",
        "1400,_export_root.0.1.b,m.Leaf",
    ],
)
def test_paths_that_strict_export_left_as_source(entry):
    def mangle(graph):
        graph["nodes"][0]["metadata"]["nn_module_stack"] = entry

    program = pt2kit.load(with_graph(ARCHIVES / "torch-2.13/cnn.pt2", mangle))
    assert list(pt2kit.capture(program, select="type:Leaf").activations) == ["0.1.b"]
