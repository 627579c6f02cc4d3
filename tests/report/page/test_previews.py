import math

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit._interpret.previews import BUDGET, previews
from pt2kit._report.page.document import INFINITE, NAN
from tests.models import randn


def previews_of(tensors):
    return previews(pt2kit.Trace(None, tensors, {}, (), ()))


def pixels(picture):
    shape = (len(picture.labels), picture.height, picture.width)
    return np.frombuffer(picture.pixels, np.uint8).reshape(shape)


def test_a_small_tensor_is_shown_whole():
    tensor = randn(1, 5, 7).clamp(-1, 1)
    (preview,) = previews_of({"a": tensor})
    picture = preview.picture
    shown = picture.low + pixels(picture) / (INFINITE - 1) * (picture.high - picture.low)
    np.testing.assert_allclose(shown, tensor, atol=0.005)
    assert preview.histogram == np.histogram(tensor, len(preview.histogram))[0].tolist()


def test_one_nan_survives_the_choice_of_sample_channel_and_pixel():
    tensor = randn(3, 64, 200, 200)
    tensor[2, 41, 199, 0], tensor[2, 7, 0, 199] = math.nan, -math.inf
    (preview,) = previews_of({"a": tensor})
    picture, tiles = preview.picture, pixels(preview.picture)
    assert "sample 2 of 3" in picture.caption
    assert picture.height < 200
    assert np.argwhere(tiles == NAN).tolist() == [[picture.labels.index(41), picture.height - 1, 0]]
    assert tiles[picture.labels.index(7), 0, -1] == INFINITE
    assert (preview.summary.nan_count, preview.infinite) == (1, 1)
    assert sum(preview.histogram) == tensor.numel() - 2


def test_attention_has_a_tile_for_each_head(language):
    (preview,) = previews(pt2kit.capture(language, select="layers.0.attn#probs"))
    tiles = pixels(preview.picture)
    assert (preview.picture.kind, tiles.shape) == ("heads", (2, 6, 6))
    assert not np.triu(tiles, 1).any()
    assert tiles[:, 0, 0].tolist() == [INFINITE - 1] * 2


def test_many_tensors_share_the_budget():
    found = previews_of(dict.fromkeys(map(str, range(150)), randn(1, 16, 50, 50)))
    assert BUDGET / 2 < sum(len(preview.picture.pixels) for preview in found) <= BUDGET


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2.0),
        torch.zeros(2, 0, 3),
        torch.zeros(3, 3),
        torch.full((2, 2), math.nan),
        torch.eye(3).bool(),
        torch.eye(3).to_sparse(),
        torch.eye(3).bfloat16(),
        torch.eye(3).cfloat(),
        torch.eye(3) * 1e-42,
        torch.eye(3) * torch.finfo().min + torch.finfo().max * torch.eye(3).flip(0).tril(-1),
        torch.tensor([[1.0, 1.0000001]]),
        torch.tensor([[2**62, 2**62 + 2**11]]),
        torch.tensor([[1e308, -1e308]], dtype=torch.float64),
        randn(2, 2, 2, 3, 3),
        randn(1, 100_000),
    ],
)
def test_every_finite_value_of_an_odd_tensor_is_counted(tensor):
    (preview,) = previews_of({"a": tensor})
    assert sum(preview.histogram) == int(tensor.to_dense().isfinite().sum())
    assert (preview.picture is not None) == (tensor.ndim >= 2 and tensor.numel() > 0)
