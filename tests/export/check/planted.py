"""Three different faults, planted in three layers of a GPT-2."""

import numpy as np
import torch
from torch import nn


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
    """Changes the model, and gives the (module, kind) of each fault."""
    faults = {
        "data-dependent-branch": GuardedGelu(),
        "leaves-torch": NumpyRelu(),
        "state-mutation": WarmingGelu(),
    }
    layers = [len(gpt2.transformer.h) * sixths // 6 for sixths in (1, 3, 5)]
    for layer, act in zip(layers, faults.values(), strict=True):
        gpt2.transformer.h[layer].mlp.act = act.eval()
    return [(f"transformer.h.{n}.mlp.act", kind) for n, kind in zip(layers, faults, strict=True)]
