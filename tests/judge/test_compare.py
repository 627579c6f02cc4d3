import copy
import dataclasses
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._runtime.metrics import Tolerance, measure
from tests import models
from tests.files import ARCHIVES, DATA, program_of
from tests.models import Lambda, assert_identical, randn
from tests.runtime.probes.test_capture import blocks_model

FORMS = {
    "program": program_of,
    "decomposed": lambda model, args: program_of(model, args, decompose=True),
    "eager": lambda model, args: model,
}


def doubled_attention(attn, x):
    return attn.proj(attn.qkv(x)[..., :8] * 2)


FAULTS = {
    "layers.1.mlp.0": lambda m: m.layers[1].mlp[0].weight.data.mul_(1.05),
    "layers.2.norm": lambda m: setattr(m.layers[2].norm, "eps", 0.1),
    "layers.0.mlp.1": lambda m: m.layers[0].mlp.__setitem__(1, nn.ReLU()),
    "layers.1.attn.proj": lambda m: m.layers[1].attn.proj.weight.data.copy_(
        m.layers[1].attn.proj.weight.T.clone()
    ),
    "layers.1.attn": lambda m: setattr(
        m.layers[1].attn,
        "__class__",
        type("Attention", (models.Attention,), {"forward": doubled_attention}),
    ),
}


def faulty(address):
    model, args = models.language_model()
    FAULTS[address](model)
    return model, args


def test_metrics_are_the_textbook_ones():
    a, b = randn(200_000).double(), (randn(200_000) + 0.01 * randn(200_000, seed=2)).double()
    errors, gap = measure(a.float(), b.float(), Tolerance(rtol=0.01, atol=0.001)), (a - b).abs()
    expected = (
        gap.max(),
        gap.max() / a.abs().max(),
        torch.cosine_similarity(a, b, 0),
        20 * (a.norm() / gap.norm()).log10(),
    )
    assert (errors.max_abs, errors.max_rel, errors.cosine, errors.sqnr) == pytest.approx(
        list(map(float, expected)), rel=1e-5
    )
    assert errors.mismatched == pytest.approx(int((gap > 0.001 + 0.01 * a.abs()).sum()), abs=2)


def test_a_shared_mask_is_no_error_but_a_new_nan_is():
    a = torch.tensor([1.0, -math.inf, math.nan, torch.finfo(torch.float32).min])
    half = torch.tensor([1.0, -math.inf, math.nan, torch.finfo(torch.float16).min]).half()
    assert measure(a, half, Tolerance()).ok
    spoiled = measure(a, torch.full((4,), math.nan), Tolerance())
    assert (spoiled.ok, spoiled.nan_count, spoiled.mismatched) == (False, 4, 3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "build",
    [
        models.convnet,
        models.language_model,
        lambda: (nn.Sequential(blocks_model(), nn.Tanh()), (randn(2, 4),)),
    ],
)
def test_no_false_alarm(build, form):
    model, args = build()
    if form == "decomposed" and isinstance(model, nn.Sequential):
        pytest.skip("decomposing drops the no_grad block, which does change the gradients")
    sides = program_of(model, args), FORMS[form](model, args)
    for reference, candidate in (sides, sides[::-1]):
        result = pt2kit.compare(
            reference, candidate, args, grad_of=lambda o: models.tree_leaves(o)[0].square().sum()
        )
        assert (result.ok, result.culprit) == (True, None), result.verdict
        assert {row.kind for row in result.rows} >= {"activation", "output", "gradient"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "forms",
    [("program", "program"), ("program", "decomposed"), ("program", "eager"), ("eager", "program")],
    ids="-".join,
)
@pytest.mark.parametrize("address", FAULTS)
def test_the_culprit_is_the_module_with_the_fault(address, forms):
    reference, candidate = (
        FORMS[forms[0]](*models.language_model()),
        FORMS[forms[1]](*faulty(address)),
    )
    result = pt2kit.compare(reference, candidate, models.language_model()[1])
    assert (result.ok, result.culprit) == (False, address)
    assert address in result.verdict and ".py:" in result.source
    head = next(row for row in result.rows if row.address == "head")
    assert not head.ok and head.own.ok


def test_a_fault_before_an_in_place_operator():
    model, args = models.convnet()
    reference = program_of(model, args)
    model.blocks[1].bn.eps = 1.0
    assert pt2kit.compare(reference, program_of(model, args)).culprit == "blocks.1.bn"


def test_across_a_wrapper_renaming_and_a_dtype():
    reference, (model, args) = program_of(*models.language_model()), faulty("layers.0.mlp.1")
    wrapped = program_of(Lambda(lambda m, ids: m.inner(ids), inner=model), args)
    result = pt2kit.compare(reference, wrapped)
    assert (result.culprit, result.unpaired_candidate) == ("layers.0.mlp.1", ("inner",))
    assert pt2kit.compare(wrapped, reference).culprit == "inner.layers.0.mlp.1"
    layers = [nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)]
    before = program_of(nn.Sequential(*layers), (randn(2, 3),))
    layers[2].bias.data += 1
    renamed = Lambda(lambda m, x: m.c(m.b(m.a(x))), a=layers[0], b=layers[1], c=layers[2])
    assert pt2kit.compare(before, program_of(renamed, (randn(2, 3),))).culprit == "2"
    model, (x,) = models.convnet()
    low = program_of(copy.deepcopy(model).bfloat16(), (x.bfloat16(),))
    result = pt2kit.compare(model, low, (x,))
    assert result.ok and "head" in result.ranking
    assert pt2kit.compare(model, low, (x,), rtol=1e-5).culprit == "stem"


@pytest.mark.parametrize("decompose", [False, True])
def test_a_graph_without_modules_is_paired_by_its_nodes(decompose):
    def build(shift, **options):
        return program_of(
            Lambda(lambda m, x: (nn.functional.silu(x).cos() + shift).exp()), (randn(4),), **options
        )

    assert pt2kit.compare(build(1), build(1, decompose=decompose)).ok
    assert pt2kit.compare(build(1), build(2, decompose=decompose)).culprit == "%add"


def test_random_operators_get_the_same_seed_and_the_callers_is_untouched():
    model = nn.Sequential(nn.Dropout(), nn.Linear(9, 9), nn.Dropout()).train()
    program, state = program_of(model, (randn(9, 9),)), torch.get_rng_state()
    assert pt2kit.compare(program, program).ok and pt2kit.compare(model, program).ok
    assert_identical(torch.get_rng_state(), state)


def test_a_folded_batch_norm_is_paired_with_its_convolution():
    result = pt2kit.compare(ARCHIVES / "special/convnet.pt2", ARCHIVES / "special/convnet_int8.pt2")
    pairs = {row.candidate: row.address for row in result.rows if row.kind == "activation"}
    assert {own: theirs for own, theirs in pairs.items() if own != theirs} == {
        "first.conv": "first.bn",
        "second.conv": "second.bn",
    }
    assert {"first", "second", "head"} <= set(pairs) and result.unpaired_candidate == ()
    assert result.ok and min(row.sqnr for row in result.rows) > 25 and result.ranking


def test_a_spoiled_scale_ranks_first():
    program = pt2kit.load(ARCHIVES / "special/convnet_int8.pt2")
    scale = pt2kit.load(
        torch.export.export(
            Lambda(lambda m, x: x, s=pt2kit.to_module(program)._scale_1 * 1.5), (randn(1),)
        )
    )
    spoiled = dataclasses.replace(
        program, weights={**program.weights, "_scale_1": scale.weights["s"]}
    )
    result = pt2kit.compare(ARCHIVES / "special/convnet.pt2", spoiled)
    assert result.ranking[0] == result.culprit == "second.bn" and "'second.conv'" in result.verdict


class Wrong(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.tanh())
    backward = staticmethod(lambda context, gradient: gradient)


def test_a_wrong_backward_pass():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    program = program_of(model, (randn(2, 3),))
    model[1] = Lambda(lambda m, x: Wrong.apply(x))
    assert pt2kit.compare(program, model).ok
    assert pt2kit.compare(program, model, grad_of=torch.sum).culprit == "1"


class Cache(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.register_buffer("past", torch.zeros(3))

    def forward(self, x):
        return self.past.mul_(self.decay).add_(x) * 2


@pytest.mark.parametrize("form", FORMS)
def test_steps_carry_state_and_name_the_first_bad_one(form):
    def build(decay):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 3), Cache(decay)), (randn(3),)

    steps = [randn(3, seed=seed) for seed in range(3)]
    reference, candidate = program_of(*build(0.5)), FORMS[form](*build(0.9))
    assert pt2kit.compare(reference, candidate, other_sizes=False)
    assert pt2kit.compare(reference, candidate).failed_on == "on a second call"
    assert pt2kit.compare(reference, FORMS[form](*build(0.5)), steps=steps)
    result = pt2kit.compare(reference, candidate, steps=steps)
    assert (result.step, result.buffer, result.culprit) == (1, "1.past", "1")


@pytest.mark.parametrize("name", ["stateful", "stateful_core"])
def test_capturing_steps_carries_buffers_and_a_cache_input(name):
    from tests.samples.archives.make_archives import build

    model, (x, cache), _, _ = build(name)
    program = pt2kit.load(ARCHIVES / f"torch-2.13/{name}.pt2")
    traces = pt2kit.capture(
        program, steps=[(x, cache), (-x, cache), (x, cache)], select="weight:total"
    )
    expected = [(model.total.clone(), model(step, cache)) for step in (x, -x, x)]
    torch.testing.assert_close(
        [(t.activations["weight:total"], t.output) for t in traces], expected
    )


@pytest.mark.slow
def test_the_command_takes_archives_models_and_captures(pt2, language_file):
    Path("model.py").write_text(
        "from tests.judge.test_compare import faulty\ndef bad(): return faulty('layers.2.norm')"
    )
    torch.export.save(torch.export.export(*faulty("layers.2.norm")), "bad.pt2")
    pt2("capture", "bad.pt2", "-o", "bad.safetensors")
    for candidate in ("bad.pt2", "model.py:bad", "bad.safetensors"):
        assert (
            pt2("compare", language_file, candidate, "--json", status=1)["culprit"]
            == "layers.2.norm"
        )
    assert pt2("compare", "bad.safetensors", language_file, status=1).startswith("'layers.2.norm'")
    lenient = ("--min-sqnr", 0, "--no-other-sizes")
    assert pt2("compare", language_file, "bad.pt2", *lenient).startswith("The two agree")
    patched = pt2(
        "capture",
        language_file,
        "--patch",
        "layers.2.norm=bad.safetensors",
        "-o",
        "patched.safetensors",
    )
    assert "layers.2.norm" in patched and pt2("compare", "bad.safetensors", "patched.safetensors")
    (row,) = pt2(
        "capture", language_file, "--patch", "layers.2=zero", "--select", "head", "--json"
    )["rows"]
    assert row["min"] == row["max"] == 0


def test_a_capture_file_of_version_1_opens():
    result = pt2kit.compare(
        ARCHIVES / "torch-2.13/cnn.pt2", DATA / "formats/capture-1.safetensors", grad_of=torch.sum
    )
    assert result.ok and len(result.rows) == 22


def spoiling(op, *, unless_exposed=False):
    """A back end that gets one operator wrong."""

    def backend(exported):
        module = exported.module()
        for node in module.graph.find_nodes(op="call_function", target=op):
            if not unless_exposed or (
                len(node.args[0].users) == 1 and node.args[0].op != "placeholder"
            ):
                node.target, node.args, node.kwargs = torch.ops.aten.neg.default, node.args[:1], {}
        module.recompile()
        return module

    return backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "culprit"),
    [
        (lambda exported: exported.module(), None),
        (spoiling(torch.ops.aten.gelu.default), "layers.0.mlp.1"),
        (spoiling(torch.ops.aten.scaled_dot_product_attention.default), "layers.0.attn"),
        (spoiling(torch.ops.aten.gelu.default, unless_exposed=True), "layers.0.mlp"),
    ],
    ids=["sound", "leaf", "own code", "fusion"],
)
def test_a_back_end_is_traced_to_the_module_that_fails_alone(language_file, backend, culprit):
    assert pt2kit.compare(language_file, backend=backend).culprit == culprit


@pytest.mark.slow
def test_aoti(pt2, convnet_file):
    assert pt2("compare", convnet_file, "--backend", "aoti", "--json")["ok"]
