"""4 and 8 bits, mixed to a size or a quality."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._deliver.quantize import rounding
from pt2kit.errors import InputError
from tests import pretrained
from tests.deliver.common import checked, decibels, exported, stock
from tests.files import written
from tests.models import Lambda, randn

ANY = {"min_sqnr": 0}


def branches():
    """Three layers of one size, of which the output hardly depends on two."""
    layers = {name: nn.Linear(256, 256) for name in ("faint", "loud", "fainter")}
    return Lambda(lambda m, x: m.faint(x) / 30 + m.loud(x) + m.fainter(x) / 100, **layers)


def divergence(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def llama(dtype=torch.float32):
    config = pretrained.llama().config
    config.update({"hidden_size": 64, "intermediate_size": 96, "head_dim": 16})
    config.update({"initializer_range": 0.15, "tie_word_embeddings": True})
    return pretrained.transformers.LlamaForCausalLM(config).eval().to(dtype)


def test_4_bits_take_half_a_byte_and_a_scale_for_32_weights():
    model, x = nn.Linear(128, 64, bias=False), randn(8, 128)
    small, check = checked(pt2kit.quantize, exported(model, x), bits=4, **ANY)
    assert check.bytes_after == 64 * 128 // 2 + 64 * 4 * 2
    assert 20 < decibels(model(x), stock(small)(x)) < 28  # 16 even levels give 24 dB.


def test_real_inputs_make_the_rounding_better():
    weight, mixing = randn(32, 64), randn(8, 64, seed=3)
    seen, unseen = (
        randn(512, 8, seed=n) @ mixing + randn(512, 64, seed=n + 2) / 10 for n in (4, 5)
    )

    def quality(rounded):
        low, high = rounded.levels << 4 >> 4, rounded.levels >> 4
        floats = torch.cat([low, high], 1) * rounded.scales.float().repeat_interleave(32, 1)
        return decibels(unseen @ weight.T, unseen @ floats.T)

    assert quality(rounding.in_4_bits(weight, seen)) > quality(rounding.in_4_bits(weight, None)) + 6


def test_a_size_is_spent_on_the_layer_that_matters():
    model, x = branches(), randn(8, 256)
    program = exported(model, x)
    in_8_bits = len(written(pt2kit.quantize(program, dynamic=True)))
    most = in_8_bits - 40_000  # 4 bits save 29 kB in a layer.
    small, check = checked(pt2kit.quantize, program, max_size=most)
    assert len(written(small)) <= most
    assert check.bits == {"faint": 4, "loud": 8, "fainter": 4}
    assert decibels(model(x), stock(small)(x)) > 35
    assert "In 4 bits: 2 layers. In 8 bits, 1: 'loud'." in str(check)


def test_a_quality_gets_the_fewest_8_bit_layers():
    program = exported(branches(), randn(8, 256))
    _, check = checked(pt2kit.quantize, program, bits=4, min_sqnr=35)
    assert (check.bits, check.kept) == ({"faint": 4, "loud": 8, "fainter": 4}, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 50_000}, "can't fit in 50"),
        ({"max_size": "1MB"}, "a number of bytes"),
        ({"bits": 3}, "Choose 8 or 4"),
    ],
)
def test_what_cannot_be_had_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        pt2kit.quantize(exported(branches(), randn(2, 256)), **options)


def test_only_the_layer_with_outliers_keeps_float_activations():
    def forward(self, x):
        return self.spiky(x + 3000 * (torch.arange(64) == 0)) + self.plain(x)

    model = Lambda(forward, spiky=nn.Linear(64, 64), plain=nn.Linear(64, 64))
    model.spiky.weight.data[:, 0], x = 0, randn(8, 64)
    small, check = checked(pt2kit.quantize, exported(model, x), bits=4, **ANY)
    assert check.float_activations == ("spiky",)
    assert decibels(model(x), stock(small)(x)) > 20


class Products(nn.Module):
    """One layer in each form that a model may give it."""

    def __init__(self):
        super().__init__()
        self.plain, self.frozen = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.columns, self.rows = nn.Parameter(randn(32, 32) / 6), nn.Parameter(randn(32, 32) / 6)

    def forward(self, x):
        with torch.no_grad():
            x = x + self.frozen(x.transpose(0, 1)).transpose(0, 1)
        x = self.plain(x) @ self.rows.T
        return torch.addmm(self.plain.bias, x.flatten(0, 1), self.columns)


@pytest.mark.parametrize("decomposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_form_of_a_linear_layer_is_quantised(decomposed):
    model, x = Products(), randn(2, 3, 32)
    program = torch.export.export(model, (x,))
    small = pt2kit.quantize(program.run_decompositions() if decomposed else program, dynamic=True)
    matrices = [weight for weight in small.weights.values() if len(weight.spec.shape) == 2]
    assert [weight.spec.dtype for weight in matrices] == ["int8"] * 4
    assert decibels(model(x), stock(small)(x)) > 30


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_decoder_is_as_small_as_its_kl_allows_with_one_table(dtype, tmp_path):
    model, ids = llama(dtype), torch.randint(12, (1, 16))
    program = pt2kit.export(pretrained.saved(model, tmp_path), cache=True, dtype="auto")
    loose, tight = (checked(pt2kit.quantize, program, max_kl=most) for most in (1.0, 0.01))
    assert set(loose[1].bits.values()) == {4}
    assert 8 in tight[1].bits.values()
    assert tight[1].comparison.kl <= 0.01 < loose[1].comparison.kl
    assert len([name for name in loose[0].weights if "lm_head" in name or "embed_t" in name]) == 2

    def scores(small):
        past = {port.name: torch.zeros(1, 2, 0, 16) for port in small.inputs[1:]}
        calls = ({"input_ids": ids[:, :length], **past} for length in range(1, 17))
        return torch.cat([pt2kit.run(small, kwargs=call)["logits"] for call in calls], 1)

    expected = model(ids).logits.float()
    assert divergence(expected, scores(tight[0])) < min(
        0.03, divergence(expected, scores(loose[0]))
    )


@pytest.mark.slow
def test_an_encoder_and_its_decoder_keep_no_float_copy(tmp_path):
    programs = pt2kit.export(pretrained.saved(pretrained.t5(), tmp_path), cache=True)
    for small in pt2kit.quantize(programs, **ANY).values():
        floats = [name for name, weight in small.weights.items() if weight.spec.dtype == "float32"]
        assert not [name for name in floats if name.endswith((".q.weight", ".k.weight"))]
        assert any(name.endswith(".q.weight_int8") for name in small.weights)


@pytest.mark.slow
def test_the_command_writes_a_file_that_stock_torch_with_torchao_runs(pt2):
    model, x = branches(), randn(8, 256)
    pt2kit.save(exported(model, x), "float.pt2")
    check = pt2("edit", "quantize", "float.pt2", "--max-size", "0.2 mb", "-o", "m.pt2", "--json")
    assert sorted(check["check"]["bits"].values()) == [4, 4, 8]
    refusal = pt2("edit", "quantize", "float.pt2", "--max-size", "big", "-o", "m.pt2", status=2)
    assert "like 105MB" in refusal
    code = (
        "import torch, torchao; program = torch.export.load('m.pt2');"
        "torch.save(program.module()(*program.example_inputs[0]), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert decibels(model(x), torch.load("y.pt")) > 35
