import pytest
import torch
from torch import nn

from tests.files import program_of
from tests.models import Lambda, randn


def modules(function, **options):
    heads = nn.ModuleDict({"a": nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "b": nn.Linear(4, 4)})
    split = Lambda(lambda m, x: x.chunk(2))
    choose = Lambda(lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    model = Lambda(function, heads=heads, split=split, choose=choose, total=torch.zeros(4))
    program = program_of(model, (randn(4),), **options)
    return {port.name: port.module for port in program.outputs}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"decompose": True}], ids=str)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: (m.heads.a(x), m.heads.b(x)), {"0": "heads.a.1", "1": "heads.b"}),
        (
            lambda m, x: {"logits": m.heads.b(x) + 1, "states": [x, m.heads.a(x)]},
            {"logits": "", "states.0": None, "states.1": "heads.a.1"},
        ),
        (lambda m, x: m.split(x)[1], {"output": "split"}),
        (lambda m, x: (3, None, m.total), {"0": None, "1": None, "2": None}),
        (lambda m, x: m.choose(m.heads.b(x)), {"output": "choose"}),
        (lambda m, x: m.heads.b(m.total.add_(x)), {"output": "heads.b"}),
    ],
    ids=["heads", "dict", "getitem", "constants", "cond", "mutation"],
)
def test_the_module_behind_each_output(function, expected, options):
    assert modules(function, **options) == expected


def test_a_tensor_written_in_the_source_is_a_constant():
    assert modules(lambda m, x: torch.tensor([1.0, 2.0])) == {"output": None}


def test_it_looks_into_blocks_and_branches():
    def inside(m, x):
        with torch.no_grad():
            frozen = m.heads.a(x)
        test = x.sum() > 0
        same = torch.cond(test, lambda t: m.heads.b(t), lambda t: m.heads.b(-t), (x,))
        return frozen, same, torch.cond(test, lambda t: m.heads.b(t), lambda t: t * 2, (x,))

    assert modules(inside, strict=True) == {"0": "heads.a.1", "1": "heads.b", "2": ""}
