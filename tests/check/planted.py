"""Three different faults, planted in three layers of a GPT-2."""

import numpy as np
import torch
from torch import nn

EXPECTED = [
    ("transformer.h.2.mlp.act", "data-dependent-branch"),
    ("transformer.h.6.mlp.act", "leaves-torch"),
    ("transformer.h.10.mlp.act", "state-mutation"),
]


class GuardedGelu(nn.Module):
    def forward(self, x):
        if x.abs().max() > 1e4:  # fault: data-dependent-branch
            x = x.clamp(-1e4, 1e4)
        return nn.functional.gelu(x)


class NumpyRelu(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.maximum(x.detach().numpy(), 0))  # fault: leaves-torch


class WarmingGelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1  # fault: state-mutation
        return nn.functional.gelu(x) * min(1.0, self.calls / 10)


def plant(gpt2):
    for layer, act in ((2, GuardedGelu()), (6, NumpyRelu()), (10, WarmingGelu())):
        gpt2.transformer.h[layer].mlp.act = act
    return gpt2.eval()
