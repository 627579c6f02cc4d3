import torch
from torch import nn

import pt2kit
from tests.models import Lambda, randn


def test_unused_weights_are_reported_and_dropped(pt2):
    model = Lambda(
        lambda m, x: m.used(x),
        used=nn.Linear(4, 4),
        idle=nn.Linear(64, 64),
        twin=nn.Linear(4, 4, bias=False),
    )
    model.twin.weight = model.used.weight
    torch.export.save(torch.export.export(model, (randn(2, 4),)), "m.pt2")
    size = 4 * (64 * 64 + 64)
    summary = pt2kit.inspect("m.pt2")
    assert (summary.unused_weights, summary.unused_bytes) == (("idle.weight", "idle.bias"), size)
    assert "No node reads 'idle.weight'" in pt2("inspect", "m.pt2")
    assert f"{size:,} bytes of weights that no node reads" in pt2("audit", "m.pt2")
    packed = pt2("pack", "m.pt2", "--drop-unused", "-o", "m.pt2", "--json")
    assert packed["savings"]["weights that no node reads"] == size
    loaded = torch.export.load("m.pt2")
    assert set(loaded.state_dict) == {"used.weight", "used.bias", "twin.weight"}
    torch.testing.assert_close(loaded.module()(randn(2, 4)), model(randn(2, 4)))
