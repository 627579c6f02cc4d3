import numpy as np
import pytest
import torch
from torch import nn

import pt2kit
from pt2kit.errors import InputError
from tests import architectures, models
from tests.deliver.common import checked, decibels, exported, stock
from tests.models import Lambda, randn


@pytest.mark.slow
def test_a_convnet_is_int8_and_keeps_its_addresses(convnet_file):
    model, (x,) = models.convnet()
    small = pt2kit.quantize(convnet_file, randn(16, 3, 8, 8, seed=2))
    assert not [
        w for w in small.weights.values() if len(w.spec.shape) > 1 and w.spec.dtype != "int8"
    ]
    assert 25 < decibels(model(x), stock(small)(x)) < 70
    before, after = (
        pt2kit.capture(p, select="blocks.*").activations for p in (convnet_file, small)
    )
    assert min(decibels(before[address], after[address]) for address in before) > 25


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [True, False])
@torch.no_grad()
def test_a_transformer_keeps_its_dynamic_sizes(dynamic):
    model, rows = architectures.tiny("bert"), architectures.inputs("bert", 8)
    sizes = {name: {0: torch.export.Dim.DYNAMIC} for name in rows}
    small = pt2kit.quantize(
        torch.export.export(model, (), rows, dynamic_shapes=sizes),
        rows,
        dynamic=dynamic,
        keep="pooler",
    )
    assert small.weights["pooler.dense.weight"].spec.dtype == "float32"
    assert sum(name.endswith("_int8") for name in small.weights) == 12 + 3  # with the embeddings
    unseen = architectures.inputs("bert", 3)
    assert 30 < decibels(model(**unseen)[0], stock(small)(**unseen)[0]) < 100


def test_a_norm_is_folded_into_a_convolution_that_has_no_bias():
    model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    model[1].running_mean += 0.5
    x = randn(2, 3, 4, 4)
    small = pt2kit.quantize(exported(model, x), randn(32, 3, 4, 4, seed=2))
    assert 25 < decibels(model(x), stock(small)(x)) < 70


def norm(kind=nn.BatchNorm2d):
    made = kind(4)
    made.running_var.fill_(16)
    made.running_mean.fill_(0.5)
    return made


def beside_a_skip(self, x):
    hidden = self.conv(x)
    return self.norm(hidden) + hidden


def weight_normed():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))
    layer.parametrizations.weight.original0.data *= 3
    return nn.Sequential(layer, norm())


IMAGE = (4, 3, 3)
NORMED = {
    "after a linear": (lambda: nn.Sequential(nn.Linear(4, 4), norm(nn.BatchNorm1d)), (4,), ()),
    "across time": (lambda: nn.Sequential(nn.Linear(4, 4), norm(nn.BatchNorm1d)), (4, 4), ()),
    "kept": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), norm()), IMAGE, "type:BatchNorm2d"),
    "beside a skip": (
        lambda: Lambda(beside_a_skip, conv=nn.Conv2d(4, 4, 1), norm=norm()),
        IMAGE,
        (),
    ),
    "with weight norm": (weight_normed, IMAGE, ()),
    "twice": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), norm(), norm()), IMAGE, ()),
    "of a shared layer": (lambda: nn.Sequential(*[nn.Conv2d(4, 4, 1), norm()] * 2), IMAGE, ()),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", NORMED)
def test_a_norm_is_applied_exactly_once(case, dynamic):
    make, shape, keep = NORMED[case]
    if dynamic and shape == IMAGE:
        pytest.skip("convolutions stay in float")
    model, x = make(), randn(8, *shape) / 2
    small = pt2kit.quantize(
        exported(model, x), randn(64, *shape, seed=2), keep=keep, dynamic=dynamic
    )
    assert any(weight.spec.dtype == "int8" for weight in small.weights.values())
    assert decibels(model(x), stock(small)(x)) > 25


@pytest.mark.slow
def test_a_fault_before_any_rounding_is_refused(monkeypatch):
    fuse = torch.nn.utils.fusion.fuse_conv_bn_weights
    monkeypatch.setattr(
        torch.nn.utils.fusion, "fuse_conv_bn_weights", lambda w, *rest: fuse(2 * w, *rest)
    )
    model = nn.Sequential(nn.Conv2d(4, 4, 1), norm())
    with pytest.raises(pt2kit.Error, match="before any rounding"):
        pt2kit.quantize(exported(model, randn(2, *IMAGE)), randn(16, *IMAGE))


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda h: h[:, :4].mul_(30),
        lambda h: h.view(-1, 2, 4).transpose(1, 2).add_(20),
        lambda h: h.__setitem__((slice(None), 0), 25.0),
    ],
)
def test_calibration_sees_a_write_through_a_view(write):
    def forward(self, x):
        hidden = self.first(x)
        before = self.second(hidden)
        write(hidden)
        return self.third(hidden) + before

    model = Lambda(forward, **{name: nn.Linear(8, 8) for name in ("first", "second", "third")})
    x = randn(8, 8) / 2
    small, check = checked(pt2kit.quantize, exported(model, x), randn(64, 8, seed=2))
    assert check.kept == check.float_activations == ()
    assert decibels(model(x), stock(small)(x)) > 25


def with_outlier():
    """`quiet` has the most error of its own, but the output hardly depends on it."""
    layers = {name: nn.Linear(8, 8) for name in ("quiet", "fragile", "plain")}

    def forward(self, x):
        spiky = torch.cat([x[:, :1] * 0 + 1, x[:, 1:] * 0], 1)
        return self.quiet(x + 300 * spiky) / 1e4 + self.fragile(x + 30 * spiky) + self.plain(x)

    for name in ("quiet", "fragile"):
        layers[name].weight.data[:, 0] = 0
    return Lambda(forward, **layers)


@pytest.mark.slow
def test_the_search_and_compare_rank_by_the_effect_on_the_output():
    model, rows, unseen = with_outlier(), randn(256, 8), randn(16, 8, seed=2)
    program = exported(model, unseen)
    small, check = checked(pt2kit.quantize, program, rows, min_sqnr=33)
    assert (check.float_activations, check.kept) == (("fragile",), ())
    assert decibels(model(unseen), stock(small)(unseen)) > 33
    result = pt2kit.compare(model, pt2kit.quantize(program, rows), (unseen,), sensitivity=True)
    assert result.ranking[0] == "quiet"
    assert [effect.address for effect in result.sensitivity] == ["fragile", "plain", "quiet"]


@pytest.mark.slow
def test_by_default_activations_stay_in_float_until_compare_passes():
    model, rows, unseen = with_outlier(), randn(256, 8), randn(16, 8, seed=2)
    model.function = lambda m, x: m.fragile(x + 5000 * (torch.arange(8) == 0)) + m.plain(x)
    program = exported(model, unseen)
    small, check = checked(pt2kit.quantize, program, rows)
    assert (check.float_activations, check.kept) == (("fragile",), ())
    assert decibels(model(unseen), stock(small)(unseen)) > 30
    assert pt2kit.compare(program, small)
    assert pt2kit.compare(program, small, dataset=rows)


@pytest.mark.slow
def test_a_ruined_model_is_refused_unless_forced():
    model, rows = nn.Linear(16, 10, bias=False), randn(64, 16)
    model.weight.data[:, 0], rows[:, 0] = 5000, 0
    program = exported(model, rows[:8].clone())
    with pytest.raises(InputError, match="the target can't be met"):
        pt2kit.quantize(program, rows)
    with pytest.warns(UserWarning, match="misses its target"):
        forced = pt2kit.quantize(program, rows, force=True)
    assert not pt2kit.compare(program, forced)


@pytest.mark.slow
def test_a_language_model_needs_no_dataset(language_file):
    small, check = checked(pt2kit.quantize, language_file)
    assert check.inputs == "text that the model wrote itself"
    assert check.comparison.kl == pt2kit.compare(language_file, small).kl


@pytest.mark.slow
def test_the_command(pt2, convnet_file):
    np.save("rows.npy", randn(12, 3, 8, 8).numpy())
    options = ("--dataset", "rows.npy", "--min-agreement", "1", "-o", "m.pt2", "--json")
    check = pt2("edit", "quantize", convnet_file, *options)["check"]
    assert (check["agreement"], check["inputs"]) == (1, "6 held out of 12 samples")
    assert "largest effect" in pt2("compare", convnet_file, "m.pt2", "--sensitivity")
    assert "needs a dataset" in pt2("edit", "quantize", convnet_file, "-o", "m.pt2", status=2)


@pytest.mark.slow
def test_a_program_with_nothing_to_quantise_is_refused():
    with pytest.raises(InputError, match="no linear layer"):
        pt2kit.quantize(exported(nn.Tanh(), randn(2, 4)), randn(4, 4))
