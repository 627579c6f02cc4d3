import pytest
import torch
from torch import nn
from torch.fx.passes.shape_prop import ShapeProp

import pt2kit
from pt2kit._runtime.seeded_inputs import seeded_inputs
from tests.files import ARCHIVES, READABLE, program_of, saved
from tests.models import Lambda, randn


def assert_three_ways_agree(program, dims):
    inputs = seeded_inputs(program, dims=dims)
    real = pt2kit.shapes(program, inputs)
    ways = pt2kit.shapes(program, inputs, fake=True), pt2kit.shapes(program, dims=dims)
    for other in ways:
        assert set(real) <= set(other)
        for address, spec in real.items():
            if other[address].numel is not None:
                assert (other[address].shape, other[address].dtype) == (spec.shape, spec.dtype), (
                    address
                )
    return inputs, real, ways


def assert_agrees_with_shape_prop(path, inputs, specs):
    exported = torch.export.load(path)
    state = exported.state_dict | exported.constants
    lifted = [state[spec.target] for spec in exported.graph_signature.input_specs if spec.target]
    ShapeProp(exported.graph_module).propagate(*lifted, *(x.clone() for x in inputs))
    nodes = [n for n in exported.graph.nodes if n.meta["type"] is torch.Tensor and n.op != "output"]
    for node in nodes:
        meta, spec = node.meta["tensor_meta"], specs[f"%{node.name}"]
        assert (spec.shape, spec.stride, spec.requires_grad) == (
            meta.shape,
            meta.stride,
            meta.requires_grad,
        ), node
        assert f"torch.{spec.dtype}" == str(meta.dtype)
    assert nodes


# Torch 2.6 and 2.7 recorded the dtypes inside an autocast block as if there were no autocast.
@pytest.mark.parametrize(
    "name", [name for name in READABLE if name not in ("torch-2.6/cond.pt2", "torch-2.7/cond.pt2")]
)
def test_real_fake_and_symbolic_shapes_agree(name):
    program = pt2kit.load(ARCHIVES / name)
    for dims in ({"x:0": 3}, {"x:0": 7, "x:1": 9}) if "dynamic" in name else ({},):
        dims = {key.replace("x", program.inputs[0].name): size for key, size in dims.items()}
        assert_three_ways_agree(program, dims)


@pytest.mark.parametrize("name", ["cnn", "tied", "dynamic", "cond"])
def test_whole_specs_agree_with_each_other_and_with_stock(name):
    path = ARCHIVES / f"torch-2.13/{name}.pt2"
    inputs, real, ways = assert_three_ways_agree(
        pt2kit.load(path), {"x:1": 9} if name == "dynamic" else {}
    )
    for other in ways:
        assert {address: other[address] for address in real} == dict(real)
    assert_agrees_with_shape_prop(path, inputs, real)


def test_formulas_scalars_and_tuples(pt2):
    specs = pt2kit.shapes(
        pt2kit.load(ARCHIVES / "torch-2.13/dynamic.pt2"),
        dims={},
        select=["input:pos", "op:sym_size", "%split"],
    )
    assert [str(spec) for spec in specs.values()] == [
        "float32[s27 + 1, 8]",
        "int s27",
        "int s31",
        *["float32[s31, s27, 8]"] * 3,
    ]
    report = pt2(
        "shapes",
        ARCHIVES / "torch-2.13/dynamic.pt2",
        "--dim",
        "x:0=4",
        "--select",
        "proj",
        "--json",
    )
    assert report["specs"]["proj"]["shape"] == [20, 8]


@pytest.mark.parametrize("way", [{}, {"fake": True}, {"dims": {}}], ids=str)
def test_quantisation_parameters(way):
    import torch.ao.quantization.fx._decomposed

    path = ARCHIVES / "special/convnet_int8.pt2"
    exported, specs = torch.export.load(path), pt2kit.shapes(pt2kit.load(path), **way)
    node = next(node for node in exported.graph.nodes if node.name == "quantize_per_tensor")
    per_tensor, per_channel = (
        specs[a].quantization for a in ("%quantize_per_tensor", "%b__frozen_param0")
    )
    assert (per_tensor.scheme, per_tensor.scale, per_tensor.zero_point) == (
        "per_tensor_affine",
        *node.args[1:3],
    )
    assert (per_channel.scheme, per_channel.axis) == ("per_channel_affine", 0)
    assert list(per_channel.scale) == exported.state_dict["_scale_0"].tolist()


def test_a_fake_run_needs_no_weights():
    with torch.device("meta"):
        exported = torch.export.export(nn.Linear(10**5, 10**6), (torch.zeros(2, 10**5),))
    assert pt2kit.shapes(pt2kit.load(saved(exported)), fake=True)["%linear"].shape == (2, 10**6)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2, 3, 4, 4), "channels_last"), ((2, 1, 4, 4), "contiguous"), ((2, 3, 1, 1), "contiguous")],
)
def test_a_tensor_that_fits_two_memory_formats_is_called_contiguous(shape, expected):
    program = program_of(
        Lambda(lambda m, x: x.clone(memory_format=torch.channels_last)), (randn(*shape),)
    )
    for way in ({}, {"fake": True}, {"dims": {}}):
        assert pt2kit.shapes(program, **way)["%clone"].memory_format == expected


@pytest.mark.parametrize("way", [{"fake": True}, {"dims": {"input_ids:1": 6}}], ids=str)
def test_attention_probabilities_have_a_spec(language_file, way):
    assert pt2kit.shapes(pt2kit.load(language_file), select="layers.0#probs", **way)[
        "layers.0#probs"
    ].shape == (2, 2, 6, 6)
