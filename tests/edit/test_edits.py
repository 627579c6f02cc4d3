import copy
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit._ir.graph.nodes import source_line
from pt2kit._report.analysis.summary import CORE_ATEN
from tests import models
from tests.files import ARCHIVES, in_stock, on_samples, program_of, recorded, written
from tests.models import Lambda, assert_identical, randn, tree_leaves
from tests.runtime.probes.test_capture import Branches, blocks_model

DYNAMIC = ARCHIVES / "torch-2.13/dynamic.pt2"


@pytest.mark.parametrize("release", ["2.3", "2.5", "2.13"])
def test_renamed_inputs_and_outputs_reach_stock_torch(release):
    program = pt2kit.load(ARCHIVES / f"torch-{release}/dynamic.pt2")
    renamed = pt2kit.rename(
        program, {program.inputs[0].name: "tokens", "mask": "keep", "pooled": "mean_state"}
    )
    (x, pos, mask), expected = recorded(f"torch-{release}/dynamic.pt2")
    exported = in_stock(renamed)
    result = exported.module()(x, pos, keep=mask)
    torch.testing.assert_close(result, dict(zip(("hidden", "mean_state"), expected, strict=True)))
    assert exported.graph_signature.user_inputs[::2] == ("tokens", "keep")
    assert (
        exported.graph_signature.user_outputs[1] == "mean_state"
        and program.inputs[2].name == "mask"
    )


def test_a_swap_carries_the_guards_and_samples():
    class Even(nn.Module):
        def forward(self, a, b):
            return a.sum() - b.sum() if a.shape[0] % 2 == 0 else b.sum()

    program = program_of(
        Even(), (randn(4), randn(3)), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO})
    )
    swapped = pt2kit.rename(program, {"a": "b", "b": "a"})
    assert_identical(on_samples(in_stock(swapped)), Even()(randn(4), randn(3)))
    assert_identical(
        pt2kit.run(swapped, (), {"b": randn(6), "a": randn(5)}), Even()(randn(6), randn(5))
    )
    with pytest.raises(AssertionError, match=r"Guard failed: b.size\(\)\[0\] % 2"):
        in_stock(swapped).module()(randn(5), randn(4))


def test_a_name_that_is_taken_moves_its_holder(pt2):
    with pytest.warns(UserWarning, match="'linear' was taken, so its holder is now 'linear_2'"):
        renamed = pt2kit.rename(pt2kit.load(DYNAMIC), {"x": "linear"})
    reported = {}
    pt2kit.rename(DYNAMIC, {"x": "linear"}, report=reported.__setitem__)  # And it doesn't warn.
    assert reported == {"model": {"linear": "linear_2"}}
    before, after = (
        pt2kit.capture(pt2kit.load(DYNAMIC), select="%linear"),
        pt2kit.capture(renamed, select="%linear_2"),
    )
    assert_identical(*(list(trace.activations.values()) for trace in (before, after)))
    assert pt2("edit", "rename", DYNAMIC, "x=pos", "-o", "m.pt2", "--json")["moved"] == {
        "pos": "pos_1"
    }
    assert [port.name for port in pt2kit.load("m.pt2").inputs] == ["pos", "pos_1", "mask"]


def test_names_like_another_program(pt2):
    old = ARCHIVES / "torch-2.3/dynamic.pt2"
    pt2("edit", "rename", old, "--like", DYNAMIC, "-o", "m.pt2")
    assert [port.name for port in pt2kit.load("m.pt2").inputs] == ["x", "pos", "mask"]
    assert "3 and 1" in pt2(
        "edit", "rename", old, "--like", ARCHIVES / "torch-2.13/cnn.pt2", "-o", "m.pt2", status=2
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"maks": "m"}, "Did you mean 'mask'"),
        ({"x": "a b"}, "can't be a name"),
        ({"x": "class"}, "can't be a name"),
        ({"x": "a", "pos": "a"}, "both be named"),
    ],
)
def test_a_bad_rename_is_refused(names, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.rename(pt2kit.load(DYNAMIC), names)


def test_editing_one_program_in_place_keeps_the_others(pt2):
    pt2kit.save(dict.fromkeys("ab", pt2kit.load(DYNAMIC)), "both.pt2")
    pt2("edit", "rename", "both.pt2", "--program", "b", "x=y", "-o", "both.pt2")
    assert [program.inputs[0].name for program in pt2kit.load_all("both.pt2").values()] == [
        "x",
        "y",
    ]


def programs():
    language = program_of(*models.language_model(), dynamic_shapes=models.LANGUAGE_MODEL_SIZES)
    return {
        "convnet": lambda: program_of(*models.convnet()),
        "language": lambda: language,
        "blocks": lambda: program_of(nn.Sequential(blocks_model()), (randn(2, 4),)),
        "int8": lambda: pt2kit.load(ARCHIVES / "special/convnet_int8.pt2"),
        "stateful": lambda: pt2kit.load(ARCHIVES / "torch-2.13/stateful_core.pt2"),
        "old": lambda: pt2kit.load(ARCHIVES / "torch-2.6/cnn.pt2"),
    }


@pytest.fixture(scope="module", params=["convnet", "language", "blocks", "int8", "stateful", "old"])
def program(request):
    return programs()[request.param]()


@pytest.mark.slow
def test_every_extracted_call_returns_what_capture_saw(program):
    for address, expected in list(pt2kit.capture(program).activations.items())[:14]:
        part = pt2kit.extract(program, address if "@" in address else f"{address}@0")
        assert_identical(tree_leaves(on_samples(in_stock(part)))[0], expected)
        assert address.partition("@")[0] in {
            key.partition("@")[0] for key in pt2kit.capture(part).activations
        }


def test_an_extracted_block_has_only_its_weights_and_stays_dynamic(language_file):
    model, _ = models.language_model()
    part = pt2kit.extract(pt2kit.load(language_file), "layers.1")
    assert set(part.weights) == {f"layers.1.{name}" for name in model.layers[1].state_dict()}
    assert_identical(in_stock(part).module()(randn(5, 11, 8)), model.layers[1](randn(5, 11, 8)))
    with pytest.raises(pt2kit.Error, match="at most 32"):
        pt2kit.run(part, (randn(33, 2, 8),))
    assert list(pt2kit.extract(pt2kit.load(language_file), "head").weights) == ["head.weight"]


def test_sizes_that_were_read_outside_the_part_are_read_from_its_inputs():
    part = pt2kit.extract(pt2kit.load(DYNAMIC), start="norm", end="proj")
    assert [str(port.spec) for port in part.inputs] == ["float32[s31, s27, 8]", "bool[s31, s27]"]
    assert in_stock(part).module()(randn(4, 7, 8), torch.ones(4, 7, dtype=torch.bool)).shape == (
        28,
        8,
    )


def test_everything_between_two_addresses(pt2, convnet_file):
    model, (x,) = models.convnet()
    pt2("edit", "extract", convnet_file, "--from", "blocks.0", "-o", "tail.pt2")
    pt2("edit", "extract", convnet_file, "--to", "blocks.0", "-o", "head.pt2")
    head, tail = (torch.export.load(f"{name}.pt2") for name in ("head", "tail"))
    assert_identical((tail.module()(head.module()(x)), on_samples(tail)), (model(x),) * 2)
    assert not any("blocks.0" in name for name in tail.state_dict)
    assert "order" in pt2(
        "edit", "extract", convnet_file, "--from", "head", "--to", "stem", "-o", "m.pt2", status=2
    )
    assert "2 calls" in pt2("edit", "extract", convnet_file, "blocks.*", "-o", "m.pt2", status=2)


def test_a_call_with_a_branch_and_a_call_inside_one():
    model, x = nn.Sequential(Branches()), randn(2, 4).abs()
    program = program_of(model, (x,), strict=True)
    assert_identical(
        in_stock(pt2kit.extract(program, "0")).module()(-x), model[0].no(model[0].both(-x * 2))
    )
    assert_identical(
        on_samples(in_stock(pt2kit.extract(program, "0.yes"))), model[0].yes(model[0].both(x))
    )
    with pytest.raises(pt2kit.Error, match="inside a branch"):
        pt2kit.expose(program, "0.yes")


def test_exposed_tensors_are_those_that_capture_gives(program):
    picks = ["**", "**#in0", "%*"]
    trace = pt2kit.capture(program, select=picks)
    output, tensors = on_samples(in_stock(pt2kit.expose(program, picks)))
    assert_identical((output, tensors), (trace.output, dict(trace.activations)))


def test_fused_attention_can_be_exposed_at_any_size(language_file):
    program, ids = pt2kit.load(language_file), torch.randint(0, 20, (3, 9))
    _, tensors = in_stock(pt2kit.expose(program, "**.attn#probs")).module()(ids)
    torch.testing.assert_close(
        tensors, dict(pt2kit.capture(program, (ids,), select="**.attn#probs").activations)
    )


@pytest.mark.slow
def test_decomposing_keeps_addresses_names_and_source_lines(program):
    lowered = pt2kit.decompose(program)
    before, after = pt2kit.capture(program), pt2kit.capture(pt2kit.load(written(lowered)))
    torch.testing.assert_close(
        (after.output, dict(after.activations)),
        (before.output, dict(before.activations)),
        rtol=1e-4,
        atol=1e-4,
    )
    torch.testing.assert_close(on_samples(in_stock(lowered)), after.output)
    assert lowered.inputs == program.inputs
    aten = {step.node.target for step in lowered.flow.steps if step.node.target.startswith("aten.")}
    assert all(target in CORE_ATEN or "assert" in target for target in aten)
    lines = [
        {source_line(step.node) for step in p.flow.steps if step.defines}
        for p in (lowered, program)
    ]
    assert lines[0] <= lines[1]


def test_an_exported_program_owns_its_weights(convnet_file):
    program = pt2kit.load(convnet_file)
    before = pt2kit.run(program)
    for tensor in pt2kit.to_exported(program).state_dict.values():
        tensor.data.zero_()
    assert_identical(pt2kit.run(program), before)


LAYERS = [
    lambda: nn.Linear(3, 3),
    nn.Tanh,
    lambda: nn.ReLU(inplace=True),
    lambda: nn.LayerNorm(3),
    lambda: Lambda(lambda m, x: sum(x.max(0)[:1]) + x),
]
NAMES = st.sampled_from(
    ["input", "linear", "linear_1", "tanh", "add", "max_1", "getitem", "sum", "x", "p_0_weight"]
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4), st.data())
def test_random_edits_leave_unique_names_and_unchanged_values(layers, data):
    model, x = nn.Sequential(nn.Linear(3, 3), *(layer() for layer in layers)), randn(2, 3)
    program = program_of(copy.deepcopy(model), (x,))
    for edit in data.draw(
        st.lists(
            st.sampled_from(["rename", "rename", "expose", "extract", "decompose", "save"]),
            max_size=4,
        )
    ):
        addresses = list(pt2kit.capture(program).activations)
        if edit == "rename":
            old = data.draw(
                st.lists(st.sampled_from(list(program.flow.root.names)), unique=True, max_size=3)
            )
            new = data.draw(st.lists(NAMES, unique=True, min_size=len(old), max_size=len(old)))
            program = pt2kit.rename(program, {f"%{a}": b for a, b in zip(old, new, strict=True)})
        elif edit == "expose" and addresses:
            program = pt2kit.expose(program, data.draw(st.sampled_from(addresses)))
        elif edit == "extract" and len(addresses) > 1:
            program = pt2kit.extract(
                program, start=addresses[0], end=f"output:{program.outputs[0].name}"
            )
        elif edit in ("decompose", "save"):
            program = (
                pt2kit.decompose(program) if edit == "decompose" else pt2kit.load(written(program))
            )
    exported = in_stock(program)
    names = [node.name for node in exported.graph.nodes]
    assert len(set(names)) == len(names)
    for result in (on_samples(exported), pt2kit.run(program)):
        torch.testing.assert_close(tree_leaves(result)[0], model(x))


def test_what_an_edit_breaks_is_not_blamed_on_the_file(convnet_file, monkeypatch):
    def losing_weights(program, names):
        return dataclasses.replace(program, weights={})

    monkeypatch.setattr("pt2kit._edit.rename._rename_outputs", losing_weights)
    with pytest.raises(pt2kit.Error, match="edit gave an invalid program") as caught:
        pt2kit.rename(pt2kit.load(convnet_file), {"x": "image"})
    assert "damaged" not in str(caught.value)
