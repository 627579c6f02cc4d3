"""Each known case, rewritten as its hint says, gives no finding.

A rewrite comes with the words of the hint that it follows, so that the two can't drift apart.
"""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.cases import export_faults as cases
from tests.cases.export_faults import D, batch
from tests.export.check.marks import check, skip_if_torch_gets_it_right


def forward(function):
    """A rewrite that gives the guilty module another forward."""

    def rewrite(case, module):
        module.__class__ = type("Rewritten", (type(module),), {"forward": function})

    return rewrite


def with_buffers(function, **buffers):
    def rewrite(case, module):
        for name, value in buffers.items():
            delattr(module, name) if hasattr(module, name) else None
            module.register_buffer(name, value.clone())
        forward(function)(case, module)

    return rewrite


def with_fake(name):
    """The operator under another name, since a fake can't be taken back."""
    operator = torch.library.custom_op(
        f"pt2fixed::{name}", mutates_args=(), schema="(Tensor x) -> Tensor"
    )(lambda x: getattr(cases, name)(x))
    torch.library.register_fake(f"pt2fixed::{name}", lambda x, *rest: torch.empty_like(x))
    return forward(lambda self, x: operator(x))


def declared(rewrite, dim):
    def both(case, module):
        rewrite(case, module)
        case.dynamic_shapes = ({0: dim},)

    return both


def every_expert(self, x):
    choice = self.router(x).argmax(-1)
    return sum((choice == e)[:, None] * (x @ self.experts[e]) for e in range(3))


def ramp(self, x):
    steps = ((x > 0).sum() + 2).item()
    torch._check(steps >= 0)
    return x + (torch.arange(steps) / (steps - 1)).square().sum()


def refine(self, x):
    x = self.squelch(x)
    count = (x[0] > 0).sum() + 1
    for i in range(D + 1):
        x = torch.where(i < count, self.refine(x).tanh(), x)
    return x


def warm_up(self, x):
    self.calls.add_(1)
    return x * ((self.calls + 1) / 10).clamp(max=1)


def calibrate(self, x):
    self.offset.copy_(torch.where(self.is_set, self.offset, x.detach().mean(0)))
    self.is_set.fill_(True)
    return x - self.offset


def take_turns(self, x):
    self.turn.add_(1)
    return x[:, (torch.arange(D) - self.turn) % D]


def plain_cache(self, x):
    keys, values = self.kv(x).chunk(2, -1)
    return (x @ keys.T).softmax(-1) @ values, (keys, values)


@dataclass
class Request(cases.Request):
    """Registering the case's own class would cure it for every other test."""


torch.export.register_dataclass(Request, serialized_type_name="my.Request")


def register_request(case, module):
    case.kwargs["request"] = Request(**vars(case.kwargs["request"]))


def rename(case, module):
    module.branches = nn.ModuleDict({"low_high": module.branches["low,high"]})


def rows(x):
    return torch.full((), x.shape[0])


def entropy(self, x):
    return torch.distributions.Normal(x, F.softplus(x) + 0.1, validate_args=False).entropy()


WHERE, ITEM, TORCH, BUFFER = "torch.where", ".item() without", "torch operator", "register_buffer"
PEAK = forward(lambda self, x: x / x.detach().abs().max().item())
REWRITES = {
    "OverflowGuard": (
        WHERE,
        forward(lambda _, x: torch.where((x.abs() > 50).any(), x.clamp(-50, 50), x)),
    ),
    "GaussianScore": ("validate_args=False", forward(entropy)),
    "SparseMixture": ("every possible entry", forward(every_expert)),
    "KeepLeading": (ITEM, forward(lambda _, x: x * (torch.arange(D) < (x[0] > 0).sum().item()))),
    "RampBias": ("torch.arange(n.item())", forward(ramp)),
    "GridOffsets": (
        "pass the Python int",
        forward(lambda _, x: x + torch.linspace(-1, 1, x.shape[1])),
    ),
    "MedianCentre": (TORCH, forward(lambda _, x: x - x.detach().median(0).values)),
    "ForeignCopy": (TORCH, forward(lambda _, x: x.detach().clone())),
    "FrozenProjection": (".detach()", forward(lambda self, x: x @ self.weight.detach())),
    "ForceField": ("formula", forward(lambda _, x: -x.detach().exp())),
    "RequestNet": ("register_dataclass(Request", register_request),
    "CachingAttention": ("plain tuple", forward(plain_cache)),
    "SoftSign": ("register_fake('pt2cases::soft_sign'", with_fake("soft_sign")),
    "RowEmbedding": (
        "table[: x.shape[0]]",
        declared(forward(lambda self, x: x + self.table[: x.shape[0]]), Dim("rows", max=4)),
    ),
    "Net": ("2 or more", lambda case, _: setattr(case, "args", (batch(2),))),
    "PadToFour": (
        "(-n) % k",
        declared(forward(lambda _, x: F.pad(x, (0, 0, 0, (-x.shape[0]) % 4))), Dim.DYNAMIC),
    ),
    "FlipWhenOdd": (
        "torch.full((), n) % 2",
        forward(lambda _, x: torch.where(rows(x) % 2 == 1, x.flip(1), x)),
    ),
    "CentreUnlessAlone": (
        "torch.full((), n) == 1",
        forward(lambda _, x: torch.where(rows(x) == 1, x, x - x.mean(0))),
    ),
    "WarmUp": (BUFFER, with_buffers(warm_up, calls=torch.zeros(()))),
    "CalibrateOnce": (
        "first-call flag",
        with_buffers(calibrate, offset=torch.zeros(D), is_set=torch.tensor(False)),
    ),
    "StraightThroughRound": (
        "(new - y).detach()",
        forward(lambda _, x: 2 * x + ((2 * x).round() - 2 * x).detach()),
    ),
    "RandomGain": ("uniform_", forward(lambda _, x: x * torch.empty(()).uniform_(0.5, 1.5))),
    "ScaleByCount": (
        "(int, torch.SymInt)",
        forward(lambda _, x: x / x.shape[0] if isinstance(x.shape[0], (int, torch.SymInt)) else x),
    ),
    "BestEffortScale": (ITEM, PEAK),
    "NoisyFeatures": ("model.eval()", lambda case, _: case.model.eval()),
    "BestTwo": ("tuple(result)", forward(lambda _, x: tuple(x.topk(2)))),
    "NamedBranches": ("'low_high'", rename),
    "SideStatistics": ("Remove the block", forward(lambda _, x: x.relu())),
    "SignFlip": (
        "torch.cond",
        forward(lambda _, x: torch.cond(x.mean() < 0, torch.neg, torch.clone, (x,))),
    ),
    "NumpySort": (TORCH, forward(lambda _, x: x.detach().sort().values)),
    "Cube": ("register_fake", with_fake("cube")),
    "ZeroIfQuiet": (WHERE, forward(lambda _, x: torch.where(x.abs().max() < 1e-3, 0, x))),
    "RepeatRefine": ("fixed bound", forward(refine)),
    "Limiter": (WHERE, forward(lambda _, x: torch.where(x.std() > 2, x / x.std(), x.clamp(-2, 2)))),
    "PeakNormalise": (ITEM, PEAK),
    "TurnTaker": (BUFFER, with_buffers(take_turns, turn=torch.tensor(0))),
    "NanScrub": (WHERE, forward(lambda _, x: torch.where(x.isnan().any(), x.nan_to_num(), x))),
    "RowRamp": (
        "x.shape[0] for len(x)",
        forward(lambda _, x: x + torch.arange(x.shape[0])[:, None]),
    ),
    "NumpyNoise": ("torch.rand", forward(lambda _, x: x + torch.rand(D))),
}
FAULTY = [build for build in cases.CASES if cases.EXPECTED[build.__name__]]


@pytest.mark.slow
@pytest.mark.parametrize("build", FAULTY, ids=lambda build: build.__name__)
def test_following_the_hints_leaves_no_finding(build):
    case = build()
    skip_if_torch_gets_it_right(build, report := check(case))
    findings = report.findings
    assert len(findings) == len(cases.EXPECTED[build.__name__])
    for finding in findings:
        module = case.model.get_submodule(finding.module)
        words, rewrite = REWRITES[type(module).__name__]
        assert words in finding.hint
        rewrite(case, module)
    report = check(case)
    assert report.ok, report


def test_declaring_only_the_sizes_that_work_is_a_fix_too():
    case = replace(cases.pad_when_ragged(), dynamic_shapes=({0: 4 * Dim("n")},), more_inputs=[])
    assert check(case).ok
