"""A mask is known by what the graph does with it, and a cache by its form."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pt2kit
from pt2kit._data.decoder import cache_inputs
from pt2kit._ir.program import signature_only
from pt2kit._ir.sizes.symbolic import Symbol
from pt2kit._ir.spec import Spec
from pt2kit._runtime.masks import padding_masks

REAL = torch.arange(5) < torch.tensor([[5], [2], [3]])
LOWEST = torch.finfo(torch.float32).min
ADDITIVE = torch.zeros(3, 5).masked_fill(~REAL, LOWEST)


class Uses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.embed, self.head, self.use = nn.Embedding(9, 4), nn.Linear(4, 9), use
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, ids, other):
        return self.head(self.use(self, self.embed(ids), other))


def exported(use, other):
    ids = torch.arange(15).view(3, 5) % 9
    model = Uses(use).eval()
    return model, ids, torch.export.export(model, (ids, other))


def attend(x, bias):
    return (x @ x.mT + bias).softmax(-1) @ x


def fill(x, hidden):
    return (x @ x.mT).masked_fill(hidden, -1e4).softmax(-1) @ x


def written(x, m):
    bias = torch.zeros(3, 5, 5)
    bias[:, :, :5] = bias.masked_fill(m[:, None] == 0, LOWEST)
    return attend(x, bias)


MASKS = {
    "product": (lambda s, x, m: x * m[..., None], REAL.long(), "keeps"),
    "float product": (lambda s, x, m: x * m.unsqueeze(-1), REAL.float(), "keeps"),
    "inverted product": (lambda s, x, m: x * (1 - m[..., None].float()), (~REAL).long(), "pads"),
    "fill": (lambda s, x, m: fill(x, m[:, None]), ~REAL, "pads"),
    "fill at zero": (lambda s, x, m: fill(x, m[:, None] == 0), REAL.long(), "keeps"),
    "no padding in the example": (lambda s, x, m: fill(x, m[:, None]), REAL & False, "pads"),
    "where": (lambda s, x, m: torch.where(m[..., None], x, torch.tensor(0.0)), REAL, "keeps"),
    "made additive": (lambda s, x, m: attend(x, (1.0 - m[:, None]) * -1e4), REAL.float(), "keeps"),
    "written to a slice": (lambda s, x, m: written(x, m), REAL.long(), "keeps"),
    "additive": (lambda s, x, m: attend(x, m[:, None]), ADDITIVE, "additive"),
    "additive with axes": (lambda s, x, m: attend(x, m), ADDITIVE[:, None], "additive"),
    "fused and causal": (
        lambda s, x, m: F.scaled_dot_product_attention(
            x, x, x, m[:, None] & torch.ones(5, 5, dtype=torch.bool).tril()
        ),
        REAL,
        "keeps",
    ),
    "encoder": (lambda s, x, m: s.encoder(x, src_key_padding_mask=m), ~REAL, "pads"),
    "float encoder": (lambda s, x, m: s.encoder(x, src_key_padding_mask=m), ADDITIVE, "additive"),
    "positions too": (
        lambda s, x, m: (x + s.embed(m.cumsum(1) * m)) * m[..., None],
        REAL.long(),
        "keeps",
    ),
    "counted": (lambda s, x, m: x / (~m).sum(1)[:, None, None], ~REAL, "pads"),
}
OTHERS = {
    "weights": (lambda s, x, m: x * m[..., None], torch.rand(3, 5)),
    "segment ids": (lambda s, x, m: x * (m > 0)[..., None] + s.embed(m), REAL.long()),
    "a choice": (lambda s, x, m: x * m[..., None] + x.sin() * ~m[..., None], REAL),
    "a state of zeros": (lambda s, x, m: x + m, torch.zeros(3, 5, 4)),
    "a gate of ones": (lambda s, x, m: x * m, torch.ones(3, 5, 4)),
    "causal": (lambda s, x, m: s.encoder(x, src_mask=m), torch.ones(5, 5).triu(1).bool()),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_mask_and_its_polarity_are_found(name, is_decomposed):
    use, values, polarity = MASKS[name]
    program = exported(use, values)[2]
    program = pt2kit.load(program.run_decompositions() if is_decomposed else program)
    ((found, mask),) = padding_masks(program).items()
    assert (found, mask.polarity, mask.covers) == ("other", polarity, ("ids",))
    assert torch.equal(mask.values(mask.real(values), values.dtype), values)


@pytest.mark.parametrize("name", OTHERS)
def test_other_inputs_are_no_masks(name):
    assert not padding_masks(pt2kit.load(exported(*OTHERS[name])[2]))


@pytest.mark.parametrize("name", ["product", "fill", "additive", "additive with axes"])
def test_explain_record_and_seeded_inputs_read_the_mask(tmp_path, name):
    use, values, _ = MASKS[name]
    model, ids, program = exported(use, values)
    why = pt2kit.explain(program, (ids, values[[1, 1, 1]]), method="gradient-x-input")
    assert why.position == 1
    store = pt2kit.record(program, {"ids": ids, "other": values}, tmp_path, pool="mean")
    torch.testing.assert_close(store["head"][1], model(ids, values)[1, :2].mean(0))
    (_, seeded), _ = pt2kit.seeded_inputs(program)
    assert torch.equal(seeded, values[:1].expand_as(values))


@pytest.mark.parametrize(
    ("name", "shape", "has_ids", "is_cache"),
    [
        ("past_keys_0", (1, 2, "n", 8), False, True),
        ("keys", (1, 2, "n", 8), True, True),
        ("keys", (1, 2, "n", 8), False, False),
        ("cross_keys_0", (1, 2, "n", 8), True, False),
        ("pixel_values", (1, 3, "n", "m"), True, False),
        ("pixel_values", (1, 3, 8, 8), True, False),
    ],
)
def test_a_cache_is_told_from_an_image(name, shape, has_ids, is_cache):
    sizes = tuple(Symbol(size) if isinstance(size, str) else size for size in shape)
    inputs = {name: Spec(shape=sizes, dtype="float32")}
    if has_ids:
        inputs["input_ids"] = Spec(shape=(1, 4), dtype="int64")
    assert [port.name for port in cache_inputs(signature_only(inputs))] == [name] * is_cache
