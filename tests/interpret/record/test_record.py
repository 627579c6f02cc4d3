import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import pt2kit
from tests import models
from tests.files import program_of
from tests.interpret.record.cases import BATCH, convnet, eager, images, sentences, tagger


@pytest.mark.parametrize("fixed", [None, 1, 3, 4])
@pytest.mark.parametrize("count", [1, 11])
def test_any_program_takes_any_number_of_samples(tmp_path, fixed, count):
    model, program = convnet(fixed)
    store = pt2kit.record(program, images(count), tmp_path, batch_size=5, shard_size=5)
    expected = eager(model, images(count))
    assert list(store) == list(expected)
    assert_close({address: store[address][:] for address in store}, expected)
    assert store.samples[:].tolist() == list(range(count))


def test_a_batch_beyond_the_exported_range_is_split(tmp_path):
    model, program = convnet()
    store = pt2kit.record(program, [images(40)], tmp_path, select="head")
    assert store.batch_sizes[:].tolist() == [32, 8]
    assert_close(store["head"][:], model(images(40)))


@pytest.mark.parametrize("shape", [None, (1, 4), (4, 4)])
def test_the_batch_axis_is_found_when_other_sizes_equal_it(tmp_path, shape):
    model, program = tagger(shape)
    data = sentences(8, 4)
    store = pt2kit.record(program, data, tmp_path, batch_size=4)
    expected = eager(model, **data)
    assert_close(store["by_time"][:], expected["by_time"].transpose(0, 1))
    assert (store["places"].per, len(store["places"])) == ("batch", len(store.batch_sizes))
    assert_close(store["places"][1], expected["places"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_probabilities_have_rows(tmp_path, dynamic):
    model, (ids,) = models.language_model()
    sizes = models.LANGUAGE_MODEL_SIZES if dynamic else None
    program, ids = program_of(model, (ids,), dynamic_shapes=sizes), torch.randint(0, 20, (5, 6))
    store = pt2kit.record(program, ids, tmp_path, select="layers.0.attn#probs")
    parts = eager(model, ids)["layers.0.attn.qkv"].chunk(3, -1)
    query, key, _ = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
    scores = query @ key.mT / 2 + torch.full((6, 6), -torch.inf).triu(1)
    assert_close(store["layers.0.attn#probs"][:], scores.softmax(-1))


def test_lengths_may_vary(tmp_path):
    model, program = tagger()
    batches = [sentences(2, 3), sentences(3, 7), sentences(1, 3)]
    store = pt2kit.record(program, batches, tmp_path, select="embed")
    expected = [row for batch in batches for row in model.embed(batch["input_ids"])]
    assert_close(store["embed"][:], expected)
    assert_close(store["embed"][2:5], torch.stack(expected[2:5]))


def own_gradient(model, inputs, labels, row, address):
    with models.hooked(model, gradients=True) as seen:
        loss = cross_entropy(model(inputs), labels, reduction="none")[row]
    return loss.detach(), torch.autograd.grad(loss, seen[address])[0][row]


def losses(output, batch):
    return cross_entropy(output, batch[1], reduction="none")


@pytest.mark.parametrize("fixed", [None, 1, 4])
def test_each_row_has_the_gradient_of_its_own_loss(tmp_path, fixed):
    model, program = convnet(fixed)
    x, y = images(6), torch.arange(6) % 5
    data = torch.utils.data.TensorDataset(x, y)
    store = pt2kit.record(program, data, tmp_path, select="blocks.0.conv2", grad_of=losses, keep=1)
    for row in range(6):
        found = store.losses[row], store.gradients["blocks.0.conv2"][row]
        assert_close(found, own_gradient(model, x, y, row, "blocks.0.conv2"))
    assert_close(store.columns["1"][:], y)


def test_gradients_stay_apart_in_a_program_that_mixes_rows(tmp_path):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5, track_running_stats=False))
    x, y = models.randn(4, 3), torch.arange(4)
    with pytest.warns(UserWarning, match="in '1', a row depends on the others"):
        store = pt2kit.record(program_of(model, (x,)), [(x, y)], tmp_path, grad_of=losses)
    assert "depends on the other rows" in repr(store)
    for row in range(4):
        assert_close(store.gradients["0"][row], own_gradient(model, x, y, row, "0")[1])


@pytest.mark.filterwarnings("ignore:in '1'")
def test_a_short_batch_is_not_filled_where_rows_mix(tmp_path):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5, track_running_stats=False))
    x = models.randn(6, 3)
    with pytest.raises(pt2kit.Error, match="filling it would change '1'"):
        pt2kit.record(program_of(model, (x[:4],)), x, tmp_path)


def test_a_reduced_loss_is_refused(tmp_path):
    with pytest.raises(pt2kit.Error, match="one float for each of 2 rows"):
        pt2kit.record(convnet()[1], images(4), tmp_path, grad_of=lambda out, _: out.sum())


def padded(batch, left, right):
    return {name: nn.functional.pad(value, (left, right)) for name, value in batch.items()}


POOLS = {
    "mean": lambda x: x.mean(1),
    "max": lambda x: x.amax(1),
    "first": lambda x: x[:, 0],
    "last": lambda x: x[:, -1],
}


@pytest.mark.parametrize("how", POOLS)
@pytest.mark.parametrize("shape", [None, (2, 6)])
def test_padding_changes_no_pooled_value(tmp_path, how, shape):
    model, program = tagger(shape)
    real = sentences(2, 3)
    batches = [padded(real, 0, 3), padded(real, 3, 0), padded(real, 1, 2)]
    store = pt2kit.record(program, batches, tmp_path, pool=how)
    expected = POOLS[how](eager(model, **real)["by_time"].transpose(0, 1))
    assert_close(store["by_time"][:], expected.repeat(3, 1))
    assert store["head"][:].shape == (6, 3)


@pytest.mark.parametrize(("how", "expected"), [("mean", 3), ("max", 4)])
def test_padding_that_isnt_finite_is_left_out(tmp_path, how, expected):
    data = {"input": torch.tensor([[2, 4, torch.nan]]), "real": torch.tensor([[1, 1, 0]])}
    program = program_of(nn.Sequential(nn.ReLU()), (data["input"],))
    assert pt2kit.record(program, data, tmp_path, pool=how, mask="real")["0"][0] == expected


def test_a_fixed_token_axis_is_told_from_an_equal_width(tmp_path):
    model, program = tagger((2, 8))
    real = sentences(2, 5)
    store = pt2kit.record(program, [padded(real, 0, 3)], tmp_path, select="embed", pool="mean")
    assert_close(store["embed"][:], model.embed(real["input_ids"]).mean(1))


def test_heads_are_not_taken_for_as_many_tokens(tmp_path):
    def forward(self, ids):
        return self.heads(self.embed(ids).mean(1))

    model = models.Lambda(forward, embed=nn.Embedding(20, 16), heads=nn.Unflatten(1, (8, 2)))
    ids = sentences(4, 8)["input_ids"]
    store = pt2kit.record(program_of(model, (ids,)), ids, tmp_path, pool="mean")
    assert_close(store["heads"][:], model(ids))
    assert_close(store["embed"][:], model.embed(ids).mean(1))


def test_a_token_axis_that_the_file_cant_tell_must_be_given(tmp_path):
    def forward(self, ids):
        windows = self.embed(ids).unflatten(1, (2, 4)).transpose(1, 2)
        return self.act(windows.flatten(1, 2))

    model = models.Lambda(forward, embed=nn.Embedding(20, 8), act=nn.Tanh())
    ids = sentences(2, 8)["input_ids"]
    program, options = program_of(model, (ids,)), {"select": "act", "pool": "mean"}
    with pytest.raises(pt2kit.Error, match="can't tell which axis of 'act'"):
        pt2kit.record(program, ids, tmp_path, **options)
    store = pt2kit.record(program, ids, tmp_path, **options, token_axes=1)
    assert_close(store["act"][:], model(ids).mean(1))


def test_a_decoder_of_the_same_length_is_not_pooled_by_the_encoders_mask(tmp_path):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Embedding(20, 3), nn.Embedding(20, 3)

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            memory = self.encoder(input_ids) * attention_mask[..., None]
            return self.decoder(decoder_input_ids) @ memory.mT

    model, real = Pair(), sentences(2, 3)
    data = padded(real, 0, 2) | {"decoder_input_ids": sentences(2, 5)["input_ids"]}
    program = program_of(model, (), data)
    store = pt2kit.record(program, data, tmp_path, pool="mean")
    assert_close(store["decoder"][:], model.decoder(data["decoder_input_ids"]).mean(1))
    assert_close(store["encoder"][:], model.encoder(real["input_ids"]).mean(1))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, y, x_real=None, y_padding=None):
        left, right = self.left(x), self.right(y)
        if x_real is None:
            return left, right
        return left * x_real[..., None], right.masked_fill(y_padding[..., None], 0)


@pytest.mark.parametrize("length", [4, 5])
def test_each_input_is_pooled_by_its_own_mask_whatever_its_name(tmp_path, length):
    model, x, y = TwoTowers(), torch.randn(2, 4, 4), torch.randn(2, length, 4)
    data = {
        "x": x,
        "y": y,
        "x_real": (torch.arange(4) < 3).long().repeat(2, 1),
        "y_padding": (torch.arange(length) >= 2).repeat(2, 1),
    }
    store = pt2kit.record(program_of(model, (), data), data, tmp_path, pool="mean")
    assert_close(store["left"][:], model.left(x[:, :3]).mean(1))
    assert_close(store["right"][:], model.right(y[:, :2]).mean(1))


def test_a_mask_that_may_belong_to_either_input_is_refused_once_it_pads(tmp_path):
    model, x, y = TwoTowers(), torch.randn(2, 3, 4), torch.randn(2, 3, 4)
    data = {"x": x, "y": y, "attention_mask": torch.ones(2, 3).long()}
    program = program_of(model, (x, y))
    store = pt2kit.record(program, data, tmp_path / "whole", pool="mean")
    assert_close(store["right"][:], model.right(y).mean(1))
    data["attention_mask"][0, 2] = 0
    with pytest.raises(pt2kit.Error, match="belongs to the tokens of 'right'"):
        pt2kit.record(program, data, tmp_path / "padded", pool="mean")


@pytest.mark.parametrize("reshape", [lambda h: h[:, 1:], lambda h: h.flatten(0, 1), nn.Flatten()])
def test_tokens_that_cant_be_pooled_are_an_error(tmp_path, reshape):
    def forward(self, ids):
        return self.act(reshape(self.embed(ids)))

    model = models.Lambda(forward, embed=nn.Embedding(20, 3), act=nn.Tanh())
    ids = sentences(2, 5)["input_ids"]
    with pytest.raises(pt2kit.Error, match="can't pool 'act'"):
        pt2kit.record(program_of(model, (ids,)), ids, tmp_path, pool="mean")


def test_a_loss_that_changed_only_for_a_later_shard_is_refused(tmp_path):
    program = program_of(nn.Sequential(nn.Linear(2, 2)), (torch.randn(2, 2),))
    data, weights = torch.arange(24.0).view(12, 2), {"rare": 1.0}

    def loss(output, batch):
        return output.sum(1) * torch.where(batch[:, 0] == 10, weights["rare"], 1.0)

    pt2kit.record(program, data, tmp_path, grad_of=loss, shard_size=4)
    weights["rare"] = 3.0
    with pytest.raises(pt2kit.Error, match="shard-000001"):
        pt2kit.record(program, data, tmp_path, grad_of=loss, shard_size=4)
    assert pt2kit.record(program, data, tmp_path, grad_of=loss, shard_size=4, recheck=False).rows


def test_a_dynamic_token_axis_is_told_from_an_equal_width(tmp_path):
    model, program = tagger()
    data = padded(sentences(2, 5), 0, 3)
    store = pt2kit.record(program, [data], tmp_path, select="embed", pool="max:2")
    assert_close(store["embed"][:], model.embed(data["input_ids"]).amax(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_axes_and_a_smaller_dtype(tmp_path, dtype):
    model, program = convnet(1)
    options = {"select": "stem", "pool": "max:2,-1", "dtype": dtype}
    store = pt2kit.record(program, images(3), tmp_path, **options)
    assert_close(store["stem"][:], model.stem(images(3)).amax((2, 3)).to(dtype))


def test_a_pooling_function_gives_grad_cam(tmp_path):
    def cam(activation, gradient, batch=None):
        return (activation * gradient.mean((2, 3), keepdim=True)).sum(1).relu()

    model, program = convnet(4)
    options = {"select": "blocks.0", "grad_of": lambda out, _: out[:, 2], "pool": cam}
    store = pt2kit.record(program, images(6), tmp_path, **options)
    with models.hooked(model, gradients=True) as seen:
        model(images(6))[:, 2].sum().backward()
    assert_close(store["blocks.0"][:], cam(seen["blocks.0"], seen["blocks.0"].grad))


def test_statistics_are_those_of_the_real_tokens(tmp_path):
    model, program = tagger((4, 9))
    real = sentences(30, 6)
    store = pt2kit.record(program, padded(real, 1, 2), tmp_path, stats=True, shard_size=8)
    values = eager(model, **real)["by_time"].double().flatten()
    found = store.stats["by_time"]
    assert found.count == values.numel()
    expected = [f(values.numpy()) for f in (np.min, np.max, np.mean, np.std)]
    assert [found.min, found.max, found.mean, found.std] == pytest.approx(expected, abs=1e-6)
    below = [(values < edge).sum() for edge in found.edges[1:-1]]
    assert found.counts.cumsum()[:-1].tolist() == below
    assert found.quantile(0.9) == pytest.approx(values.quantile(0.9).item(), rel=0.04)
    with pytest.raises(pt2kit.Error, match="only statistics"):
        store["by_time"]


def test_statistics_count_what_isnt_finite_apart(tmp_path):
    data = torch.tensor([[1.0, torch.nan], [3.0, -torch.inf]])
    program = program_of(nn.ReLU(), (data,))
    found = pt2kit.record(program, data, tmp_path, select="input:*", stats=True).stats
    found = found["input:input"]
    assert (found.count, found.non_finite, found.mean, found.std) == (2, 2, 2.0, 1.0)


def test_random_operators_draw_the_same_and_leave_the_caller_alone(tmp_path):
    model = nn.Sequential(nn.Dropout(0.5)).train()
    program = program_of(model, (torch.ones(2, 64),), dynamic_shapes=({0: BATCH},))
    before = torch.get_rng_state()
    first = pt2kit.record(program, torch.ones(4, 64), tmp_path / "a", batch_size=2)["0"][:]
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    again = pt2kit.record(program, torch.ones(4, 64), tmp_path / "b", batch_size=2)["0"][:]
    assert torch.equal(first, again)
    assert not torch.equal(first[:2], first[2:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "median"}, "can't read the pooling"),
        ({"pool": "mean"}, "no token axis"),
        ({"pool": "mean:0"}, "is its batch axis"),
        ({"pool": "mean:2,3"}, "axis 2 of 'head'"),
        ({"pool": lambda a, g, b: a.mean()}, "pool must return a tensor with the batch's"),
        ({"keep": "label"}, "no column 'label'"),
        ({"dtype": "int8"}, "can't store 'int8'"),
        ({"dtype": "float16"}, "which float16 can't hold"),
        ({"batch_size": 0}, "whole number from 1"),
        ({"select": "steam"}, "Did you mean 'stem'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.record(convnet()[1], images(3) * 1e6, tmp_path / "acts", **options)
    assert not list(tmp_path.iterdir())


def test_a_small_disk_is_warned_of_before_the_work(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    # Ten rows of 4 * 8 * 8 floats, and an index for each.
    with pytest.warns(UserWarning, match="needs about 10.3 kB more, but its disk has 5.00 kB"):
        pt2kit.record(convnet()[1], images(10), tmp_path, select="stem")
