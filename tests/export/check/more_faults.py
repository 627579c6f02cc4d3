"""Further faults and clean look-alikes, each a small module. Model-labelled.

A guilty line ends in a fault marker that gives its kind. Each module is checked at `body.core`.
"""

import collections
import datetime
import functools
import itertools
import math
import random
import time
import types
import uuid

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.cases.export_faults import Case, D, Net, OpenNet, batch

ROWS = ({0: Dim("rows")},)
ANY_ROWS = ({0: Dim.DYNAMIC},)
BUILDERS = {}


def case(shapes=None, *, last=False, training=False, inner=""):
    """Registers a module class, or a function as the forward of a `Stocked` one.

    With `last`, the module's output is the model's. `inner` is the guilty one of its children.
    """

    def register(item):
        kind = (
            item if isinstance(item, type) else type(item.__name__, (Stocked,), {"forward": item})
        )

        def build():
            torch.manual_seed(0)
            model = (OpenNet if last else Net)(kind())
            return Case(model.train(training), (batch(),), {}, shapes)

        path = ("decoder.last" if last else "body.core") + (inner and f".{inner}")
        BUILDERS[item.__name__] = build, path, item
        return kind

    return register


class Stocked(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(D, D)
        self.table = nn.Parameter(torch.randn(16, D))
        self.register_buffer("total", torch.zeros(D))
        self.plain = torch.ones(D)
        self.calls, self.cached, self.history, self.memo = 0, None, [], {}


# Values that Python needs.
@case()
def while_not_converged(self, x):
    while x.norm() > 1:  # fault: data-dependent-branch
        x = x / 2
    return x


@case()
def assert_on_values(self, x):
    assert torch.isfinite(x).all()  # fault: data-dependent-branch
    return x


@case()
def branch_on_item(self, x):
    if x.sum().item() > 0:  # fault: data-dependent-branch
        return x + 1
    return x - 1


@case()
def branch_on_allclose(self, x):
    if torch.allclose(x, self.total):  # fault: data-dependent-branch
        return self.proj(x)
    return x


@case()
def empty_selection(self, x):
    picked = x[x > 0]
    if picked.numel() == 0:  # fault: data-dependent-branch
        return x
    return x + picked.sum()


@case()
def branch_on_a_buffer(self, x):
    if self.total.sum() == 0:  # fault: data-dependent-branch
        return x
    return x / self.total


@case()
def branch_in_a_helper(self, x):
    def rescale(t):
        return t / t.max() if t.max() > 1 else t  # fault: data-dependent-branch

    return rescale(x)


@case()
def three_in_one_forward(self, x):
    if x.min() < -100:  # fault: data-dependent-branch
        x = x.abs()
    x = torch.from_numpy(np.tanh(x.detach().numpy()))  # fault: leaves-torch
    return self.proj(x) * math.sqrt(x.abs().sum())  # fault: data-dependent-value


@case()
def list_index_from_argmax(self, x):
    gains = [0.5 * n for n in range(D)]
    return x * gains[x[0].argmax()]  # fault: data-dependent-value


@case()
def length_of_nonzero(self, x):
    hits = (x > 0).nonzero()
    return x / len(hits)  # fault: data-dependent-value


@case()
def logs_a_value(self, x):
    print(f"mean {x.mean():.2f}")  # fault: data-dependent-value
    return x


@case()
def tensor_of_tensors(self, x):
    return x + torch.tensor([x.sum(), x.mean()]).sum()  # fault: data-dependent-value


@case()
def legacy_constructor(self, x):
    return x + torch.FloatTensor([x.sum()])  # fault: data-dependent-value


@case()
def one_hot_without_a_count(self, x):
    return x + F.one_hot(x.argmax(1)).sum()  # fault: data-dependent-value


# Other libraries, and torch features that aren't traced.
@case()
def numpy_function_on_a_tensor(self, x):
    return x * float(np.asarray(x.detach()).std())  # fault: leaves-torch


@case()
class NumpyInAnAutogradFunction(nn.Module):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(np.exp(x.detach().numpy()))  # fault: leaves-torch

    def forward(self, x):
        return self.Exp.apply(x)


@case()
def clamps_its_weight(self, x):
    self.table.data.clamp_(-1, 1)  # fault: untraced-op
    return x + self.table[0]


@case()
def assigns_buffer_data(self, x):
    self.total.data = self.total + x.detach().mean(0)  # fault: untraced-op
    return x + self.total


@case()
def seeds_in_forward(self, x):
    torch.manual_seed(3)  # fault: untraced-op
    return x + torch.randn(D)


@case()
def calls_backward(self, x):
    probe = x.detach().requires_grad_()
    probe.sigmoid().sum().backward()  # fault: untraced-op
    return x + 1


_LIBRARY = torch.library.Library("pt2more", "DEF")
_LIBRARY.define("twice(Tensor x) -> Tensor")
_LIBRARY.impl("twice", lambda x: x * 2, "CPU")


@case()
def library_op_without_fake(self, x):
    return torch.ops.pt2more.twice(x.detach())  # fault: missing-fake-kernel


@torch.library.custom_op("pt2more::widen", mutates_args=())
def widen(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, x], 1)


widen.register_fake(lambda x: torch.empty_like(x))


@case()
def fake_of_the_wrong_shape(self, x):
    return widen(x.detach())[:, :D]  # fault: missing-fake-kernel


# What the model returns.
@case(last=True)
def returns_a_namespace(self, x):
    result = types.SimpleNamespace(scores=x, best=x.argmax())  # fault: unregistered-type
    result.extra = x + 1
    return result


@case(last=True)
def returns_a_distribution(self, x):
    return torch.distributions.Normal(x, 1.0, validate_args=False)  # fault: unregistered-type


Pair = collections.namedtuple("Pair", "low high")


@case(last=True)
def returns_a_named_tuple(self, x):
    return Pair(x - 1, x + 1)  # fault: wont-reload


@case(last=True)
def returns_max_with_indices(self, x):
    return {"best": x.max(1)}  # fault: wont-reload


# Dynamic sizes.
@case(ROWS)
def loops_over_rows(self, x):
    return torch.stack([self.proj(row) for row in x])  # fault: dim-specialized


@case(ROWS)
def hard_coded_reshape(self, x):
    return x.reshape(4, 2, 4).softmax(-1).flatten(1)  # fault: dim-specialized


@case(ANY_ROWS)
def int_of_a_size(self, x):
    rows = int(x.size(0))  # fault: dim-specialized
    return x.view(rows, 2, -1).flip(1).view(rows, -1)


@case(ROWS)
def table_shorter_than_the_range(self, x):
    return x + self.table[: x.shape[0]]  # fault: dim-specialized


@case(ANY_ROWS)
def other_path_when_long(self, x):
    if x.shape[0] > 100:  # fault: dim-specialized
        return x / 2
    return x


@case(ROWS)
def two_pins_in_one_forward(self, x):
    x = x * math.log(len(x))  # fault: dim-specialized
    for _ in range(x.shape[0]):  # fault: dim-specialized
        x = x.tanh()
    return x


@case(ROWS)
def size_as_a_key(self, x):
    return x * {4: 0.5}.get(x.shape[0], 1.0)  # fault: dim-specialized


@case(ROWS, last=True)
def bare_squeeze(self, x):
    x = x.sum(1, keepdim=True).squeeze()
    return x + 1 if x.dim() else x  # fault: dim-specialized


@case(ROWS)
def centres_only_several(self, x):
    if x.shape[0] > 1:  # fault: dim-specialized
        x = x - x.mean(0)
    return x


# Python state.
@case()
def keeps_hidden_state(self, x):
    self.calls += 1
    self.plain = self.plain * 0.5 + x.mean(0)  # fault: state-mutation
    return x + self.plain


@case()
def appends_to_a_history(self, x):
    self.history.append(x)  # fault: state-mutation
    return torch.stack(self.history).sum(0)


@case()
def changes_after_many_calls(self, x):
    self.calls += 1  # fault: state-mutation
    return x if self.calls < 1000 else x * 2


@case()
def remembers_the_first_input(self, x):
    first = self.memo.setdefault("first", x.detach())  # fault: state-mutation
    return x - first.mean(0)


@case()
def keeps_its_first_noise(self, x):
    if self.cached is None:
        self.cached = torch.randn(D)  # fault: state-mutation
    return x + self.cached


STEPS = 0


@case()
def counts_in_a_global(self, x):
    global STEPS
    STEPS += 1  # fault: state-mutation
    return x * STEPS


@case()
class CountsInItsClass(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1  # fault: state-mutation
        return x + self.calls


@case()
class HasASchedule(nn.Module):
    def __init__(self):
        super().__init__()
        self.schedule = types.SimpleNamespace(temperature=2.0)

    def forward(self, x):
        y = (x / self.schedule.temperature).softmax(-1)
        self.schedule.temperature *= 0.9  # fault: state-mutation
        return y


# Values that are frozen.
@case()
def rare_layer_drop(self, x):
    if random.random() < 0.02:  # fault: baked-in-value
        return x
    return self.proj(x)


@case()
def reads_the_clock(self, x):
    phase = time.time() % 60  # fault: baked-in-value
    y = self.proj(x)
    return y + math.sin(phase)


@case()
def reads_the_date(self, x):
    return x * datetime.datetime.now().microsecond  # fault: baked-in-value


@case()
def salts_with_a_uuid(self, x):
    salt = uuid.uuid4().int % 10**6  # fault: baked-in-value
    return x * salt


@case()
def numpy_permutation(self, x):
    order = np.random.permutation(D)  # fault: baked-in-value
    return x[:, torch.from_numpy(order)]


@case()
class OwnsAGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return x * self.rng.uniform(1, 2)  # fault: baked-in-value


@case()
class ReadsAnIterator(nn.Module):
    def __init__(self):
        super().__init__()
        self.ticks = itertools.count(1)

    def forward(self, x):
        return x * next(self.ticks)  # fault: baked-in-value


@case()
def makes_a_torch_generator(self, x):
    generator = torch.Generator().manual_seed(1)
    return x + torch.randn(D, generator=generator)  # fault: baked-in-value


# Another path while tracing.
@case()
def skips_work_when_exporting(self, x):
    y = self.proj(x)
    if not torch.compiler.is_exporting():  # fault: trace-divergence
        y = y.clamp(-0.1, 0.1)
    return y


@case()
def exact_type_test(self, x):
    return x.relu() if type(x) is torch.Tensor else x.tanh()  # fault: trace-divergence


@case()
def diverges_after_a_branch(self, x):
    if x.isnan().any():  # fault: data-dependent-branch
        return x
    if torch.compiler.is_compiling():  # fault: trace-divergence
        x = x.half().float().round()
    return x * 2


# Training behaviour.
@case(training=True, inner="norm")
class NormInTraining(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.idle = nn.BatchNorm1d(D), nn.Dropout(0.0)

    def forward(self, x):
        x = self.idle(x)
        return self.norm(x)  # fault: train-mode


@case(training=True)
def noise_in_training(self, x):
    if self.training:  # fault: train-mode
        x = x + torch.randn_like(x)
    return x


# The rest.
@case()
def unused_autocast_block(self, x):
    with torch.autocast("cpu"):  # fault: wont-reload
        x.exp()
    return x.relu()


@case()
def refuses_to_be_exported(self, x):
    if torch.compiler.is_exporting():
        raise NotImplementedError("later")  # fault: other
    return x


# Clean look-alikes.
@case(training=True)
def training_makes_no_difference(self, x):
    return F.dropout(self.proj(x), 0.0, self.training)


@case()
def counts_for_a_log(self, x):
    self.calls += 1
    self.history.append(tuple(x.shape))
    return self.proj(x)


@case(ROWS)
def caches_a_constant(self, x):
    if self.cached is None:
        self.cached = torch.arange(D) / D
    return x + self.cached


@functools.cache
def _gain(width):
    return width**-0.5


@case()
def memoised_function(self, x):
    return x * _gain(x.shape[1])


@case()
def times_itself(self, x):
    start = time.perf_counter()
    y = self.proj(x)
    self.elapsed = time.perf_counter() - start
    return y


@case()
def draws_only_for_training(self, x):
    chance = random.random()
    return x if self.training and chance < 0.5 else self.proj(x)


@case()
def seeded_numpy_constant(self, x):
    return x + torch.tensor(np.random.default_rng(0).normal(size=D), dtype=x.dtype)


@case()
def updates_its_buffer(self, x):
    self.total.copy_(0.9 * self.total + x.detach().mean(0))
    return x - self.total


@case()
def writes_a_plain_tensor(self, x):
    self.plain.add_(1)
    return x * self.plain


@case(ROWS)
def masks_and_selects(self, x):
    return torch.where(x > 0, x, 0.1 * x) + x[x > 0].sum()


@case(({0: Dim("rows", max=15)},))
def table_covers_the_range(self, x):
    return x + self.table[: x.shape[0]]


@case(({0: 2 * Dim("pairs", max=32)},))
def declared_even(self, x):
    return x.roll(x.shape[0] // 2, 0)


@case(({0: Dim.AUTO},))
def size_left_to_torch(self, x):
    return x / len(x)


@case(({0: Dim("rows", min=2)},))
def one_is_not_declared(self, x):
    return x if x.shape[0] == 1 else x - x.mean(0)


@case(ANY_ROWS)
def rejects_what_the_program_would(self, x):
    if x.shape[0] % 2:
        raise ValueError("rows come in pairs")
    return x


@case()
def same_result_by_another_path(self, x):
    return x + x if torch.compiler.is_exporting() else x * 2


@case()
def falls_back_to_the_same(self, x):
    try:
        return torch.from_numpy(x.detach().numpy() * 2)
    except Exception:
        return x * 2


@case()
def handles_its_own_error(self, x):
    try:
        return x * self.memo["gain"]
    except KeyError:
        return x.relu()


@case()
def reads_metadata_through_data(self, x):
    return x * self.table.data.shape[0]


@case()
def uses_its_no_grad_block(self, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


@case()
def maps_over_rows(self, x):
    return x + torch.vmap(torch.dot)(x, x)[:, None]


@case()
def checks_in_the_graph(self, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return x + torch.ones(count).sum()


@case()
def loops_in_the_graph(self, x):
    return torch.while_loop(lambda t: t.norm() > 1, lambda t: (t / 2,), (x.detach(),))[0]


@case()
def cond_calls_a_child(self, x):
    return torch.cond(x.sum() > 0, lambda t: self.proj(t), lambda t: t.sin(), (x,))


@case(ROWS)
class TorchLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(D, 2, 16)
        self.first = self.second = nn.utils.parametrizations.weight_norm(nn.Linear(D, D))

    def forward(self, x):
        return self.second(self.first(self.encoder(x)))


@case()
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(D, D)
        self.norm = nn.utils.spectral_norm(nn.Linear(D, D))

    def forward(self, x):
        return self.norm(self.lstm(x)[0])
