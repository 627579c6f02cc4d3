"""What the tracker says of each axis, beside what eager PyTorch does when its slices change."""

import pytest
import torch
from torch.nn import functional as f

from pt2kit._runtime.axes.tracking import track
from tests.files import program_of
from tests.models import Lambda, randn

SIZE = 3


def ones(*shape):
    return torch.ones(shape)


FUNCTIONS = [
    lambda x, w: x.mean((0, 2)),
    lambda x, w: x.amax(-1, keepdim=True),
    lambda x, w: x.max(1).values,
    lambda x, w: torch.max(x, x.flip(1)),
    lambda x, w: x.var(1) + x.logsumexp(1),
    lambda x, w: x.sort(1).values,
    lambda x, w: x.topk(2).values,
    lambda x, w: x.roll(1, 2),
    lambda x, w: x.roll(1),
    lambda x, w: x[:, 1:],
    lambda x, w: x[..., 0],
    lambda x, w: x[:, None].squeeze(1),
    lambda x, w: x.unbind(1)[2],
    lambda x, w: x.chunk(3, 2)[1],
    lambda x, w: torch.stack([x, -x], 1),
    lambda x, w: torch.cat([x, ones(3, 3, 2)], -1),
    lambda x, w: x.permute(2, 0, 1).mT,
    lambda x, w: x.movedim(0, -1),
    lambda x, w: x.flatten(1).t(),
    lambda x, w: x.flatten().view(3, 3, 3).repeat(2, 1, 1, 2),
    lambda x, w: x @ w[0],
    lambda x, w: w[0] @ x,
    lambda x, w: x @ w[0, 0],
    lambda x, w: w[0, 0] @ x,
    lambda x, w: x @ x.mT,
    lambda x, w: torch.baddbmm(x, x, x),
    lambda x, w: torch.einsum("...j,jk", x, w[0]),
    lambda x, w: torch.einsum("bii->bi", x),
    lambda x, w: f.linear(x, w[0], w[1, 0]),
    lambda x, w: f.conv1d(x, w, padding=1),
    lambda x, w: f.conv2d(x, w[..., None] * w[0], padding="same"),
    lambda x, w: f.avg_pool1d(x, 2, 1),
    lambda x, w: f.max_pool2d(x, 3, 1, 1),
    lambda x, w: f.interpolate(x, scale_factor=2, mode="linear"),
    lambda x, w: f.layer_norm(x, (3, 3)),
    lambda x, w: f.group_norm(x, 1),
    lambda x, w: f.batch_norm(x, w[0, 0], w[0, 1].abs()),
    lambda x, w: f.pad(x, (0, 0, 1, -1)),
    lambda x, w: x.tril(),
    lambda x, w: f.scaled_dot_product_attention(x, x, x),
    lambda x, w: f.scaled_dot_product_attention(x, w[:1], w[1:2], is_causal=True),
    lambda x, w: x.gather(1, x.argsort(1)),
    lambda x, w: x.index_select(1, torch.tensor([2, 0, 0])),
    lambda x, w: x[:, torch.tensor([[2, 0]])],
    lambda x, w: w[0][x.argmax(1)],
    lambda x, w: f.embedding(x.argmax(0), w[0]),
    lambda x, w: x.scatter(2, x.argmin(2, keepdim=True), 0.0),
    lambda x, w: (y := x.clone(), y.__setitem__(y < 0, 0))[0],
    lambda x, w: x + w[0, 0],
    lambda x, w: x * ones(3, 3, 3) + w[:1, :1].expand(3, 3, -1),
    lambda x, w: torch.cdist(x, x),
    lambda x, w: f.unfold(x[:, None], 2),
]


def keeps_apart(function, x, w, axis, position):
    """Whether reordering the slices reorders the result's, and changing one changes no other."""

    def slices(tensor):
        result = function(tensor, w)
        parts = result.unflatten(position.axis, (position.outer, -1, position.inner))
        return parts.movedim(position.axis + 1, 0)

    before = slices(x)
    if len(before) != SIZE or not torch.allclose(
        slices(x.roll(1, axis)), before.roll(1, 0), 0, 1e-4
    ):
        return False
    changed = x.clone()
    changed.select(axis, 0).copy_(randn(SIZE, SIZE, seed=7) * 9)
    return torch.allclose(slices(changed)[1:], before[1:], 0, 1e-4)


@pytest.mark.parametrize("number", range(len(FUNCTIONS)))
def test_each_axis_is_apart_where_eager_keeps_it_so(number):
    function, x, w = FUNCTIONS[number], randn(SIZE, SIZE, SIZE), randn(SIZE, SIZE, SIZE, seed=2)
    program = program_of(Lambda(lambda m, x: function(x, m.w), w=w), (x,))
    (name,) = (value.name for value in program.user_inputs.values())
    for axis in range(3):
        mark = track(program, {name: axis}).marks[program.flow.outputs[0]]
        verdicts = [keeps_apart(function, x, w, axis, position) for position in mark.positions]
        if mark.mixed:
            assert not any(verdicts), axis
        elif not mark.unsure:
            assert verdicts == [True], axis
