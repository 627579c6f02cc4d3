"""`to_module(...).half()` computes what the original does after `.half()`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import pt2kit
from tests.files import program_of, written
from tests.models import randn


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        h = x.to(torch.float32)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = Norm(), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))


class Residual(Base):
    def forward(self, x):
        h = x + self.linear(self.norm(x))
        return h, self.norm(h)


class RaisedWeight(Base):
    def forward(self, x):
        h = x.float().square() * (1 + self.norm.weight.float())
        return self.linear((h / 1e5).type_as(x))


class RaisedResult(Base):
    def forward(self, x):
        return self.linear(x).float().square().sum(), x.sum(dtype=torch.float32) * 1e3


class ScaledSquare(Base):
    def forward(self, x):
        h = x.float().square()
        h = h * (self.norm.weight / 1000)
        return h.to(x.dtype)


class Masked(Base):
    def forward(self, x):
        h = self.norm(x)
        least = torch.finfo(h.dtype).min
        mask = torch.full((3, 3), least, dtype=h.dtype).triu(1)
        scores = (h @ h.mT).masked_fill(torch.eye(3).flip(0).triu(1).bool(), least)
        weights = functional.softmax(scores, -1, dtype=torch.float32).to(h.dtype)
        fused = functional.scaled_dot_product_attention(h, self.linear(h), h, mask)
        return weights @ self.linear(h) + fused


class Stateful(Base):
    def forward(self, x):
        before = self.total.float().square().sum().sqrt()
        self.total.add_(x[0, 0])
        return before


class Constant(Base):
    def forward(self, x):
        large = torch.tensor([1e6, 2e6, 3e6, 4e6])
        return (x.float() * large / 1e6).to(x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    "kind", [Norm, Residual, RaisedWeight, RaisedResult, ScaledSquare, Masked, Stateful, Constant]
)
def test_it_keeps_the_models_own_upcasts(kind, decompose, dtype):
    model, x = kind(), randn(2, 3, 4) * 20 + 300
    ours = pt2kit.to_module(program_of(copy.deepcopy(model), (x,), decompose=decompose)).to(dtype)
    model, x = model.to(dtype), x.to(dtype)
    slack = 4 * torch.finfo(dtype).eps
    for _ in range(2):
        torch.testing.assert_close(ours(x), model(x), rtol=slack, atol=slack)
    torch.testing.assert_close(ours.state_dict(), model.state_dict())


def test_it_needs_no_source_and_takes_hooks_and_gradients():
    model, x = Residual(), randn(2, 3, 4) * 20 + 300
    program = pt2kit.load(written(program_of(model, (x,)), strip=True))
    results = []
    for module in (pt2kit.to_module(program).half(), model.half()):
        seen = []
        module.linear.register_forward_hook(lambda _, given, out, s=seen: s.extend((*given, out)))
        output = module(x.half())
        output[0].sum().backward()
        results.append((output, seen, module.linear.weight.grad))
    torch.testing.assert_close(*results, rtol=5e-3, atol=5e-3)
