"""Further faults of each kind that a repair knows. Each class says what sort of program it gets."""

import copy
import math

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from tests.cases.export_faults import Case, D, Net, batch

SORTS = {}


def gets(sort, *, dynamic=False):
    def register(kind):
        def build():
            torch.manual_seed(0)
            shapes = ({0: Dim("rows", min=2, max=32)},) if dynamic else None
            more = [(batch(7),)] if dynamic else [(batch(seed=2),)]
            return Case(Net(kind()).eval(), (batch(),), {}, shapes, more)

        SORTS[kind.__name__] = build, sort
        return kind

    return register


@gets("exact")
class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(D, D), nn.Linear(D, D)

    def forward(self, x):
        if x.abs().max() > 20:
            y = self.wide(x)
        elif x.abs().max() > 0.2:
            y = self.narrow(x)
        else:
            y = x
        return y + 1


@gets("exact")
class BothOf(nn.Module):
    def forward(self, x):
        if x.max() > 0 and not x.min() < -5:
            x = x * 2
        return x


@gets("exact")
class ChoosesANumber(nn.Module):
    def forward(self, x):
        gain = 2.0 if x.sum() > 0 else 0.5
        return x * gain


@gets("exact")
class TestsAnItem(nn.Module):
    def forward(self, x):
        if x.abs().max().item() > 10:
            return x / 10
        return x


@gets("exact")
class Asserts(nn.Module):
    def forward(self, x):
        assert torch.isfinite(x).all(), "not finite"
        return x.relu()


@gets("exact")
class CountsRows(nn.Module):
    def forward(self, x):
        return x * len(x[x[:, 0] > 0])


@gets("exact")
class RootOfAnItem(nn.Module):
    def forward(self, x):
        return x / math.sqrt(x.square().sum().item())


@gets("exact")
class ThroughNumpy(nn.Module):
    def forward(self, x):
        array = x.detach().cpu().numpy()
        array = np.clip(array - array.mean(axis=0, keepdims=True), -1, 1) * np.float32(2)
        return torch.tensor(np.tanh(array).astype(np.float32))


@gets("exact")
class NumpyOnATensor(nn.Module):
    def forward(self, x):
        return torch.as_tensor(np.exp(-np.abs(x.detach())))


@gets("exact")
class Copies(nn.Module):
    def forward(self, x):
        return copy.copy(x) + x.data


@gets("exact")
class ListOfTensors(nn.Module):
    def forward(self, x):
        return x * torch.tensor([x.min(), x.max()]).sum()


@gets("exact")
class KeepsATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.average = torch.zeros(D)

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.detach().mean(0)
        return x - self.average


@gets("exact")
class KeepsItsLastInput(nn.Module):
    previous = None

    def forward(self, x):
        y = x if self.previous is None else x - self.previous
        self.previous = x.detach()
        return y


@gets("exact")
class InitialisesOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_ready = False
        self.register_buffer("shift", torch.zeros(D))

    def forward(self, x):
        if not self.is_ready:
            self.shift.copy_(x.detach().mean(0))
            self.is_ready = True
        return x - self.shift


@gets("exact")
class EveryThirdCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls % 3 == 0:
            return -x
        return x


@torch.library.custom_op("pt2repair::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, -x])


@gets("exact", dynamic=True)
class DoublesItsRows(nn.Module):
    def forward(self, x):
        return doubled(x)


@gets("exact", dynamic=True)
class DividesByLength(nn.Module):
    def forward(self, x):
        return x / float(x.shape[0]) + len(x)


@gets("exact")
class KnowsItIsTraced(nn.Module):
    def forward(self, x):
        if torch.compiler.is_compiling():
            return x
        return x.tanh()


@gets("guarded")
class Halves(nn.Module):
    def forward(self, x):
        while x.abs().max() > 0.5:
            x = x / 2
        return x


@gets("exact")
class LoopsOverAList(nn.Module):
    def forward(self, x):
        for column in (x[0] > 0).nonzero().flatten().tolist():
            x = x + x[:, column : column + 1] / 9
        return x


@gets("exact", dynamic=True)
class LoopsOverRows(nn.Module):
    def forward(self, x):
        return torch.stack([x[row] * row for row in range(x.shape[0])])
