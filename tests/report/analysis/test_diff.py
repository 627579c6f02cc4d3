import pytest
import torch
from torch import nn

import pt2kit
from tests import models
from tests.files import ARCHIVES, in_new_process, program_of, written
from tests.models import Lambda, randn


def changed(change):
    model, args = models.language_model()
    before = program_of(model, args)
    change(model)
    return pt2kit.diff(before, program_of(model, args)).changes


@pytest.mark.slow
def test_numbering_source_lines_and_the_writer_are_no_changes(language_file):
    again = program_of(*models.language_model(), dynamic_shapes=models.LANGUAGE_MODEL_SIZES)
    renumbered = pt2kit.rename(again, {"%gelu": "gelu_9", "%add": "add_1"})
    assert pt2kit.diff(language_file, written(renumbered, strip=True))
    assert pt2kit.diff(ARCHIVES / "torch-2.14/dynamic.pt2", ARCHIVES / "torch-2.13/dynamic.pt2").ok


@pytest.mark.slow
def test_a_changed_weight_with_its_size():
    (change,) = changed(lambda model: model.layers[1].mlp[0].weight.data.mul_(1.25))
    largest = models.language_model()[0].layers[1].mlp[0].weight.abs().max().item()
    assert (change.kind, change.name) == ("changed", "layers.1.mlp.0.weight")
    assert (change.max_abs, change.relative) == pytest.approx((largest / 4, 0.25), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "module", "expected"),
    [
        (lambda m: setattr(m.layers[0].norm, "eps", 0.5), "layers.0.norm", [("changed", "node")]),
        (
            lambda m: m.layers[0].mlp.__setitem__(1, nn.Tanh()),
            "layers.0.mlp.1",
            [("changed", "module"), ("changed", "node")],
        ),
        (
            lambda m: m.layers[0].mlp.append(nn.PReLU()),
            "layers.0.mlp.3",
            [("added", "module"), ("added", "node"), ("added", "weight")],
        ),
    ],
)
def test_a_change_in_one_layer_shows_that_layer_alone(change, module, expected):
    assert [(c.kind, c.what, c.module) for c in changed(change)] == [
        (*pair, module) for pair in expected
    ]


def test_swapped_operands_and_a_new_signature():
    def build(function, x):
        return program_of(Lambda(function), (x,))

    before = build(lambda m, x: (x.sin(), x.cos(), x.sin() - x)[2], randn(2))
    assert [
        c.name
        for c in pt2kit.diff(
            before, build(lambda m, x: (x.sin(), x.cos(), x - x.sin())[2], randn(2))
        ).changes
    ] == ["%sub"]
    wider = pt2kit.diff(
        before, build(lambda m, x: (x.sin(), x.cos(), x.sin() - x)[2], randn(3).bfloat16())
    )
    assert [(c.before, c.after) for c in wider.changes] == [("float32[2]", "bfloat16[3]")] * 2


@pytest.mark.slow
def test_the_command_needs_no_torch_even_for_bf16(pt2, tmp_path):
    for name, value in (("a", 1.0), ("b", 1.5)):
        model = Lambda(lambda m, x: x * m.gain, gain=torch.full((2,), value, dtype=torch.bfloat16))
        pt2kit.save(program_of(model, (randn(2),)), f"{name}.pt2")
    assert "by up to 0.5 (50.00% of its norm)" in pt2("diff", "a.pt2", "b.pt2", status=1)
    assert "No differences" in pt2("diff", "a.pt2", "a.pt2")
    code = "import sys, pt2kit; print(pt2kit.diff('a.pt2', 'b.pt2').ok, 'torch' in sys.modules)"
    assert in_new_process(code, cwd=tmp_path) == "False False"
