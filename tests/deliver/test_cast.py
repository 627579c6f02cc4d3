import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit.errors import InputError
from tests import architectures, models
from tests.deliver.common import checked, decibels, exported, stock
from tests.models import Lambda, randn


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["qwen3", "t5", "bert", "vit"])
@torch.no_grad()
def test_it_is_as_close_as_eager(name, dtype):
    model, inputs = architectures.tiny(name), architectures.inputs(name, 3)
    half = pt2kit.cast(torch.export.export(model, (), inputs), dtype)
    assert {w.spec.dtype for w in half.weights.values() if w.role == "parameter"} == {
        str(dtype)[6:]
    }
    given = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    expected, actual = model(**inputs)[0], stock(half)(**given)[0]
    assert actual.dtype == (torch.float32 if name == "t5" else dtype)  # T5 ends with an upcast.
    assert (
        decibels(expected, actual)
        > decibels(expected, copy.deepcopy(model).to(dtype)(**given)[0]) - 3
    )


class Norm(nn.Module):
    def __init__(self, upcasts):
        super().__init__()
        self.upcasts = upcasts

    def forward(self, x):
        wide = x.float() if self.upcasts else x
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("upcasts", [True, False])
def test_an_overflow_that_rsqrt_hides_stays_in_float32(upcasts):
    model, x = nn.Sequential(nn.Linear(8, 8), Norm(upcasts), nn.Linear(8, 8)), randn(2, 8) * 1000
    half, check = checked(pt2kit.cast, exported(model, x), torch.float16)
    assert check.overflowed == (() if upcasts else ("1",))
    assert decibels(model(x), stock(half)(x.half())) > 50
    assert (decibels(model(x), model.half()(x.half())) > 50) is upcasts


def test_an_overflow_in_one_sample_of_a_dataset_is_found():
    model, rows = nn.Sequential(nn.Linear(8, 8), Norm(False)), randn(20, 8)
    rows[13] *= 1000
    program = exported(model, rows[:1].clone())
    assert checked(pt2kit.cast, program, "float16")[1].overflowed == ()
    assert checked(pt2kit.cast, program, "float16", dataset=rows)[1].overflowed == ("1",)


def test_a_weight_or_a_literal_that_is_too_large_stays_in_float32():
    def forward(self, x):
        return (self.down(self.up(x)) / 1e3).masked_fill(x < -1, -1e9).softmax(-1)

    model, x = Lambda(forward, up=nn.Linear(4, 4), down=nn.Linear(4, 4)), randn(3, 4)
    model.up.weight.data[0, 0], model.down.weight.data[:, 0] = 1e6, 1e-3
    half, check = checked(pt2kit.cast, exported(model, x), "float16")
    assert {"up", "down"} <= set(check.overflowed)
    assert decibels(model(x), stock(half)(x.half())) > 40


def written_in_place(scores, mask):
    scores[mask == 0] = -1e9
    return scores.softmax(1)


MASKINGS = {
    "filled": lambda scores, mask: scores.masked_fill(mask == 0, -1e9).softmax(1),
    "filled in place": lambda scores, mask: scores.masked_fill_(mask == 0, -1e30).softmax(1),
    "an integer": lambda scores, mask: scores.masked_fill(mask == 0, -(2**32) + 1).softmax(1),
    "chosen": lambda scores, mask: torch.where(mask == 1, scores, -1e9).softmax(1),
    "added": lambda scores, mask: (scores + (1.0 - mask) * -1e9).softmax(1),
    "subtracted": lambda scores, mask: (scores - (1.0 - mask) * 1e9).softmax(1),
    "assigned": written_in_place,
    "returned": lambda scores, mask: scores.masked_fill(mask == 0, -1e9),
    "returned in place": lambda scores, mask: scores.masked_fill_(mask == 0, -1e9),
    "pooled": lambda scores, mask: scores.masked_fill(mask == 0, -1e9).amax(1).tanh(),
    "a bound": lambda scores, mask: (scores * mask).clamp(-1e9, 1e9),
}


@pytest.mark.parametrize("has_padding", [False, True])
@pytest.mark.parametrize("case", MASKINGS)
def test_a_mask_literal_works_whether_or_not_the_sample_has_padding(case, has_padding):
    model = Lambda(lambda m, x, mask: MASKINGS[case](m.layer(x), mask), layer=nn.Linear(4, 4))
    x, padded = randn(3, 4), torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]])
    sample = padded if has_padding else torch.ones_like(padded)
    half = pt2kit.cast(exported(model, x, sample), "float16")
    actual = stock(half)(x.half(), padded).float()
    torch.testing.assert_close(actual, model(x, padded), atol=1e-2, rtol=1e-2)


def test_keep_and_ties(language_file):
    half = pt2kit.cast(language_file, torch.bfloat16, keep="type:LayerNorm")
    wide = {name for name, weight in half.weights.items() if weight.spec.dtype == "float32"}
    assert wide == {name for name in half.weights if ".norm." in name}
    assert half.weights["head.weight"].storage is half.weights["embed.weight"].storage


def test_state_and_branches_go_on_working():
    def forward(self, x):
        self.total.add_(self.layer(x).sum(0))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + self.total,))

    model = Lambda(forward, layer=nn.Linear(4, 4), total=torch.zeros(4))
    module = stock(pt2kit.cast(exported(model, randn(2, 4)), torch.float16))
    for x in (randn(2, 4).abs(), -randn(2, 4).abs()):
        assert decibels(model(x), module(x.half())) > 45


def test_the_search_keeps_the_layer_that_matters_and_not_the_one_with_the_most_error():
    def forward(self, x):
        return self.fragile(x) - 64 + self.plain(x) + self.noisy(x) / 1e4

    model = Lambda(forward, **{name: nn.Linear(8, 8) for name in ("noisy", "fragile", "plain")})
    model.fragile.bias.data += 64
    rows, unseen = randn(32, 8), randn(4, 8, seed=2)
    program, stages = exported(model, unseen), []
    half, check = checked(
        pt2kit.cast,
        program,
        "bfloat16",
        dataset=rows,
        min_sqnr=35,
        progress=lambda *a: stages.append(a[2]),
    )
    assert check.kept == ("fragile",)
    assert check.sqnr_without_kept < 25
    assert decibels(model(unseen), stock(half)(unseen.bfloat16())) > 35
    assert "ranking the layers" in stages
    with pytest.raises(InputError, match="the target can't be met"):
        pt2kit.cast(program, "bfloat16", dataset=rows, min_sqnr=100)


def test_an_underflow_stays_in_float32_by_default():
    model, x = nn.Sequential(Lambda(lambda _, x: x * 1e-9 * 1e9), nn.Linear(16, 10)), randn(8, 16)
    program = exported(model, x)
    half = pt2kit.cast(program, "float16")
    assert half.weights["1.weight"].spec.dtype == "float16"
    assert decibels(model(x), stock(half)(x.half())) > 50
    assert pt2kit.compare(program, half)


def test_an_overflow_at_another_size_is_found():
    model = Lambda(lambda _, x: x / x.pow(2).sum(1, keepdim=True).sqrt())
    sizes = (({1: torch.export.Dim("length", max=4096)},),)
    half = pt2kit.cast(exported(model, randn(1, 8, 4) * 5, dynamic=sizes), "float16")
    x = randn(1, 4000, 4) * 5
    assert decibels(model(x), stock(half)(x.half())) > 50


def test_a_missed_target_exits_1_and_is_written_only_by_force(pt2, convnet_file):
    command = ("edit", "cast", convnet_file, "--dtype", "bfloat16", "--max-kl", "0", "-o", "m.pt2")
    assert "Wrote nothing" in pt2(*command, status=1)
    report = pt2(*command, "--json", status=1)
    assert (report["path"], report["check"]["ok"]) == ("", False)
    assert report["check"]["comparison"]["discrepancies"][0]["kind"] == "kl"
    assert not Path("m.pt2").exists()
    pt2(*command, "--force", status=1)
    assert pt2kit.load("m.pt2").weights["head.weight"].spec.dtype == "bfloat16"


def test_the_command(pt2, convnet_file):
    report = pt2("edit", "cast", convnet_file, "--dtype", "float16", "-o", "m.pt2", "--json")
    assert report["check"]["bytes_after"] < 0.52 * report["check"]["bytes_before"]
    model, (x,) = models.convnet()
    actual = torch.export.load("m.pt2").module()(x.half())
    assert report["check"]["sqnr"] == pytest.approx(decibels(model(x), actual), abs=0.1)
    assert "no float32" in pt2(
        "edit", "cast", "m.pt2", "--dtype", "float16", "-o", "n.pt2", status=2
    )
