"""A call that is repeated reuses its plan, and still gives eager's bits."""

import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pt2kit
from tests.files import needs_torch, program_of, saved
from tests.models import Lambda, assert_identical, convnet, hooked, language_model, randn

CALLS = 3


def warmed(program, *args, verb=pt2kit.run):
    for _ in range(CALLS):
        verb(program, args)
    return program


class Wasteful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout()
        self.scale = nn.Parameter(randn(4))

    def forward(self, x):
        table = torch.arange(x.shape[1]).cos() * self.scale.exp()
        hidden = self.drop(self.linear(x.float())).view(x.shape)
        return (hidden * table).relu()


class Tangle(nn.Module):
    """Random pointwise operators, views, writes and constants, any of which may be returned."""

    STEPS = (
        lambda a, b: a + b,
        lambda a, b: a * b,
        lambda a, b: a - 0.1,
        lambda a, b: a / 3,
        lambda a, b: a.tanh(),
        lambda a, b: a.relu(),
        lambda a, b: a.pow(2),
        lambda a, b: -a,
        lambda a, b: a.t(),
        lambda a, b: a.reshape(3, 3),
        lambda a, b: a[:, :3],
        lambda a, b: a.contiguous(),
        lambda a, b: a.float(),
        lambda a, b: a.double().float(),
        lambda a, b: a[:1].expand(3, 3).sigmoid(),
        lambda a, b: a @ b,
        lambda a, b: torch.arange(9.0).view(3, 3),
        lambda a, b: a.add_(b.clone()),
        lambda a, b: a.relu_(),
        lambda a, b: a.mul_(0.7),
    )

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.register_buffer("weight", randn(3, 3, seed=seed))
        self.layers = nn.ModuleList(Pair(draw.choice(self.STEPS)) for _ in range(16))
        self.picks = [[draw.randrange(max(0, i - 2), i + 2) for _ in "ab"] for i in range(16)]
        self.returned = draw.sample(range(2, 18), 3)

    def forward(self, x):
        values = [x, self.weight]
        for layer, (first, second) in zip(self.layers, self.picks, strict=True):
            values.append(layer(values[first], values[second]))
        return [values[index] for index in self.returned]


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


@pytest.mark.parametrize("seed", range(60))
def test_every_call_of_a_tangle_of_aliases_equals_eager(seed):
    program = program_of(Tangle(seed), (randn(3, 3),))
    picked = [f"layers.{index}" for index in random.Random(seed).sample(range(16), 8)]
    present = pt2kit.capture(program, randn(3, 3)).activations
    picked = [address for address in picked if address in present]
    for call in range(CALLS):
        x = randn(3, 3, seed=call)
        with hooked(model := Tangle(seed)) as seen:
            expected = model(x.clone())
        output, trace = pt2kit.run(program, x), pt2kit.capture(program, x, select=picked)
        assert_identical((output, trace.output, x), (expected, expected, randn(3, 3, seed=call)))
        for address in set(picked) - set(trace.ambiguous):
            assert_identical(trace.activations[address], seen[address])
        for tensor in (*output, *trace.output, *trace.activations.values()):
            tensor.fill_(float("nan"))  # It is the caller's, so no later call may depend on it.


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [convnet, language_model])
@pytest.mark.parametrize("decompose", [False, True])
def test_repeated_captures_give_the_first_ones_bits(make, grad_mode, decompose):
    model, args = make()
    program = program_of(model, args, decompose=decompose)
    with grad_mode():
        traces = [pt2kit.capture(program, args, select="**") for _ in range(CALLS)]
        outputs = [pt2kit.run(program, args) for _ in range(CALLS)]
    for trace, output in zip(traces, outputs, strict=True):
        assert_identical(dict(trace.activations), dict(traces[0].activations))
        assert_identical(output, outputs[0])


def test_one_plan_serves_every_size():
    model = Lambda(lambda _, x: x[:, :4] + torch.arange(x.shape[0])[:, None])
    sizes = ({0: torch.export.Dim.AUTO},)
    program = program_of(model, (randn(3, 6),), dynamic_shapes=(sizes,))
    for rows in (2, 5) * CALLS:
        assert_identical(pt2kit.run(program, randn(rows, 6)), model(randn(rows, 6)))


def first_positives(_, x):
    return x[x > 0][:4].sum() + x


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: torch.ones((x > 0).nonzero().shape[0]).sum() + x,
        first_positives,
        lambda _, x: torch.full((1,), (x > 0).sum().item()) + x,
    ],
)
def test_what_depends_on_data_is_never_taken_for_constant(function):
    if function is first_positives:
        needs_torch("2.10", "slice what has a size that depends on data")
    program = program_of(Lambda(function), (randn(9),))
    for seed in range(2 * CALLS):
        x = randn(9, seed=seed)
        assert_identical(pt2kit.run(program, x), function(None, x))


def test_random_numbers_are_drawn_on_every_call():
    model, x = Lambda(lambda _, x: x + torch.rand(3)), randn(3)
    program = warmed(program_of(model, (x,)), x)
    torch.manual_seed(5)
    expected = [model(x), model(x)]
    torch.manual_seed(5)
    assert_identical([pt2kit.run(program, x), pt2kit.run(program, x)], expected)


@torch.no_grad()
def test_a_live_weight_is_read_on_every_call():
    model, x = Wasteful().eval(), randn(2, 4)
    program = warmed(pt2kit.load(torch.export.export(model, (x,))), x)
    model.scale.mul_(2)
    assert_identical(pt2kit.run(program, x), model(x))


@torch.no_grad()
def test_stale_specs_mislead_no_run():
    x = randn(3)
    exported = torch.export.export(Lambda(lambda _, x: x.half().exp().to(torch.float16)), (x,))
    for node in list(exported.graph.nodes):
        if "assert" in node.name:
            exported.graph.erase_node(node)
    first = next(node for node in exported.graph.nodes if node.name == "to")
    first.args = (first.args[0], torch.float64)
    program = warmed(pt2kit.load(saved(exported)), x)
    assert_identical(pt2kit.run(program, x), x.double().exp().half())


@torch.no_grad()
def test_autocast_and_modes_see_the_whole_program():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    model, x, names = Wasteful().eval(), randn(2, 4), []
    program = warmed(program_of(model, (x,)), x)
    with torch.autocast("cpu"):
        assert_identical(pt2kit.run(program, x), model(x))
    with Names():
        pt2kit.run(program, x)
    assert "exp.default" in names


def test_a_failure_in_a_warm_run_reads_like_any_other():
    model, (ids,) = language_model()
    cold, warm = program_of(model, (ids,)), warmed(program_of(model, (ids,)), ids)
    messages = []
    for program in (cold, warm):
        with pytest.raises(pt2kit.Error) as caught:
            pt2kit.run(program, ids + 10**6)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
