"""Loops, branches and derivatives that become part of the graph, beside the eager model."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit.errors import ExportError
from tests.cases.export_faults import Case
from tests.export.repair.test_repair import export
from tests.files import needs_torch

pytestmark = pytest.mark.slow
ROWS = ({0: Dim.DYNAMIC},)


@pytest.fixture(autouse=True)
def _recent_torch():
    needs_torch("2.13", "trace a block that uses an outer size")
    torch.manual_seed(0)


def assert_exact(model, example, others, shapes=None):
    exported, report = export(Case(model.eval(), (example,), dynamic_shapes=shapes))
    assert {fix.sort for fix in report.fixes} == {"exact"}
    module = exported.module()
    with torch.no_grad():
        for x in (example, *others):
            torch.testing.assert_close(module(x), model(x))
    return exported


def of_lengths(*lengths):
    return [torch.randn(length, 4) for length in lengths]


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(4, 5, bias=False),
        lambda: nn.GRU(4, 5),
        lambda: nn.RNN(4, 5, nonlinearity="relu"),
    ],
)
def test_a_recurrent_net_takes_any_length(build):
    others = [torch.randn(length, 2, 4) for length in (1, 9)]
    assert_exact(build(), torch.randn(5, 2, 4), others, ROWS)


class OverTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        state, seen = torch.zeros(4), []
        for step in range(x.shape[0]):
            state = self.mix(state).tanh() + x[step]
            seen.append(state * 2)
        return torch.stack(seen, dim=-1), state


class WritesRows(nn.Module):
    def forward(self, x):
        out, total = torch.zeros_like(x), torch.zeros(4)
        for index, row in enumerate(x):
            total += row
            out[index] = total * index
        return out


class WritesColumns(nn.Module):
    def forward(self, x):
        out, total = torch.zeros(x.shape[0] + 1, x.shape[0], 4), torch.zeros(4)
        for step in range(x.shape[0]):
            total = total / 2 + x[step]
            out[:, step] = total
        return out


class StartsFromALiteral(nn.Module):
    def forward(self, x):
        count, total = torch.tensor(0), torch.zeros(4)
        for row in x:
            if count > 2:
                total = total + row
            count = count + 1
        return total


class EachRow(nn.Module):
    def forward(self, x):
        each = [row.softmax(0) for row in x]
        return torch.cat(each) + torch.cat(list(x))


@pytest.mark.parametrize("build", [OverTime, WritesRows, StartsFromALiteral, EachRow])
def test_a_loop_over_a_dynamic_size(build):
    assert_exact(build(), torch.randn(5, 4), of_lengths(1, 2, 11), ROWS)


def test_a_loop_writes_along_a_later_axis():
    shapes = ({0: Dim.DYNAMIC(max=12)},)
    assert_exact(WritesColumns(), torch.randn(5, 4), of_lengths(1, 2, 11), shapes)


class Packs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        output, state = self.layer(packed)
        return nn.utils.rnn.pad_packed_sequence(output, True, -1.0), state


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences_take_any_lengths(kind):
    def call(steps, *lengths):
        return torch.randn(len(lengths), steps, 4), torch.tensor(lengths)

    model = Packs(kind(4, 3, bidirectional=True)).eval()
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    module = export(Case(model, call(5, 2, 5, 3), dynamic_shapes=shapes), "exact")[0].module()
    with torch.no_grad():
        for args in (call(9, 4, 1, 7, 4), call(3, 1, 1), call(1, 1)):
            torch.testing.assert_close(module(*args), model(*args))
        with pytest.raises(RuntimeError, match="lengths of packed sequences"):
            module(*call(3, 2, 0))


class EachPiece(nn.Module):
    def forward(self, x):
        x = torch.cat([piece.softmax(0) for piece in x.chunk(3)])
        total = torch.zeros(4)
        for piece in x.T.split(4, dim=1):
            total = total * 2 + piece.amax(1)
        return x, total


def test_a_loop_over_the_pieces_of_a_dynamic_size():
    assert_exact(EachPiece(), torch.randn(12, 4), of_lengths(1, 2, 4, 5, 13), ROWS)


class Pastes(nn.Module):
    def paste(self, row):
        width = int(row[1].abs() * 2 + 1)
        start = max((row[2] * 2).long(), 0)
        line = torch.zeros(64)
        line[start : start + width] = torch.arange(width) * row[3]
        return line

    def forward(self, x):
        lines = [self.paste(row) for row in x[x[:, 0] > 0].clamp(-9, 9)]
        if len(lines) > 0:
            return torch.stack(lines)
        return x.new_empty(0, 64)


def test_a_loop_over_detections_may_run_no_step():
    x = torch.randn(4, 4)
    x[:, 0] = torch.tensor([1, -1, 1, 1])
    assert_exact(Pastes(), x, [-x, x.abs(), -x.abs(), 3 * x])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({f"e{index}": nn.Linear(4, 4) for index in range(3)})

    def forward(self, x):
        mask = nn.functional.one_hot(x[:, :3].argmax(1), 3).T
        out = torch.zeros_like(x)
        for index in (mask.sum(1) > 0).nonzero():
            (rows,) = torch.where(mask[index[0]])
            out.index_add_(0, rows, self.experts[f"e{index[0]}"](x[rows]))
            out += 1  # An idle expert must not do this.
        return out


class SkipsIdle(Experts):
    def forward(self, x):
        choice = x[:, :3].argmax(1)
        order = choice.argsort()
        shares = x[order].split(nn.functional.one_hot(choice, 3).sum(0).tolist())
        done = []
        for expert, share in zip(self.experts.values(), shares, strict=True):
            if share.shape[0] == 0:
                continue
            done.append(expert(share))
        return torch.cat(done)[order.argsort()]


@pytest.mark.parametrize("build", [Experts, SkipsIdle])
def test_any_experts_may_be_idle(build):
    others = [torch.eye(4)[[0] * 6], torch.eye(4)[[1, 2] * 3]]
    assert_exact(build(), torch.randn(6, 4) + 9 * torch.eye(4)[[0, 1, 2] * 2], others)


class Shortcut(nn.Module):
    def forward(self, x):
        kept = x[x[:, 0] > 0]
        if kept.numel() == 0:
            return torch.empty(0, 4)
        return kept - kept.max()


def test_a_result_may_be_empty():
    one = -torch.ones(6, 4)
    one[2] = 3
    assert_exact(Shortcut(), torch.randn(6, 4), [-torch.ones(6, 4), one])


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(4, 4), nn.Softplus())

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.energy(x).square().sum(), x)
        return -gradient


def test_a_derivative_is_traced():
    assert_exact(Forces(), torch.randn(5, 4), of_lengths(1, 8), ROWS)


class SizesAsData(nn.Module):
    def forward(self, x):
        return x * torch.as_tensor([[x.shape[0], 2]], dtype=torch.long).prod()


def test_sizes_in_a_tensor_stay_dynamic():
    assert_exact(SizesAsData(), torch.randn(5, 4), of_lengths(1, 8), ROWS)


class CountsInPython(nn.Module):
    def forward(self, x):
        seen = {"steps": 0}
        total = torch.zeros(4)
        for row in x:
            seen["steps"] += 1
            total = total + row / seen["steps"]
        return total


def test_a_loop_that_changes_python_objects_is_not_traced_once():
    with pytest.raises(ExportError, match="fixes the size x.shape"):
        pt2kit.export(CountsInPython().eval(), (torch.randn(5, 4),), dynamic_shapes=ROWS, fix=True)
