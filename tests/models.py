"""Small models that the tests share, and the eager truth about them."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves


def randn(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Lambda(nn.Module):
    """`function(self, *inputs)` as a model, with the given modules, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Residual(nn.Module):
    """One in-place ReLU called twice, and an in-place residual."""

    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.bn = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv2(self.relu(self.bn(self.conv1(x))))
        y += x
        return self.relu(y)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.Sequential(Residual(4), Residual(4))
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attn = Attention(width)
        self.mlp = nn.Sequential(nn.Linear(width, 16), nn.GELU(), nn.Linear(16, width))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    """Integer inputs, fused attention, a tied head and a dict result."""

    def __init__(self, layers=3):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Block(8) for _ in range(layers))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return {"logits": self.head(hidden), "hidden": hidden}


def convnet():
    torch.manual_seed(0)
    return ConvNet().eval(), (randn(2, 3, 8, 8),)


def language_model():
    torch.manual_seed(0)
    return LanguageModel().eval(), (torch.randint(0, 20, (2, 6)),)


LANGUAGE_MODEL_SIZES = (
    {0: torch.export.Dim("batch", max=32), 1: torch.export.Dim("length", max=64)},
)


@contextmanager
def hooked(model, *, gradients=False):
    """Each call's first tensor as a forward hook sees it, by address.

    With `gradients`, the model goes on with a copy, so that in-place operators can't reach the
    tensor that is kept, and its `.grad` is the gradient at that moment.
    """
    seen, counts = {}, Counter()

    def hook_for(path):
        def hook(module, args, output):
            address = f"{path}@{counts[path]}" if counts[path] else path
            counts[path] += 1
            first = next((v for v in tree_leaves(output) if isinstance(v, torch.Tensor)), None)
            if first is None:
                return None
            if not (gradients and first.requires_grad):
                seen[address] = first.detach().clone()
                return None
            if first is not output:
                first.retain_grad()
                seen[address] = first
                return None
            output.retain_grad()
            seen[address] = output
            return output.clone()

        return hook

    hooks = [m.register_forward_hook(hook_for(path)) for path, m in model.named_modules() if path]
    try:
        yield seen
    finally:
        for handle in hooks:
            handle.remove()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
