import pytest
from msgspec import structs

import pt2kit
from tests import zoo
from tests.report.analysis.test_inspect import counted_flops
from tests.report.analysis.test_shapes import assert_agrees_with_shape_prop, assert_three_ways_agree


def test_parameters_and_flops_are_torchs(real):
    model, summary = zoo.eager(real), pt2kit.inspect(zoo.archive(real))
    assert summary.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert summary.flops == pytest.approx(counted_flops(model, **zoo.inputs(real)), rel=0.01)


def comparable(specs):
    """The stride of an axis of size one means nothing, and torch's fake kernels pick another."""
    return {
        address: structs.replace(
            spec, stride=[s for s, n in zip(spec.stride, spec.shape, strict=True) if n != 1]
        )
        for address, spec in specs.items()
    }


def test_shapes_agree_three_ways_and_with_stock(real):
    zoo.eager(real)  # Stock load needs the output's class to be registered.
    program = pt2kit.load(zoo.archive(real))
    sizes = [{"input_ids:0": n, "attention_mask:0": n, "input_ids:1": 3 * n} for n in (2, 5)]
    for dims in sizes if real == "smollm2" else [{}]:
        inputs, specs, ways = assert_three_ways_agree(program, dims)
        assert all(comparable(other) == comparable(specs) for other in ways)
        assert_agrees_with_shape_prop(zoo.archive(real), inputs, specs)
