"""Whatever changes a program's results is a difference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_flatten

import pt2kit
from pt2kit._report.analysis.graph_diff import paired
from tests.files import program_of, written
from tests.models import Lambda, randn

X = randn(3)


def either(flag, first, second):
    return (second, first) if flag else (first, second)


def constants(flag):
    def function(m, x):
        a, b = either(flag, m.mean, m.std)
        return (x - a) / b

    model = Lambda(function)
    model.mean, model.std = randn(3, seed=2), randn(3, seed=3)
    return model


def in_order(first, second, **members):
    """Two modules that are called in either order."""

    def build(flag):
        def function(m, x):
            state = m.state if members else x
            return {name: getattr(m, name)(state) for name in either(flag, "a", "b")}["b"]

        own = {name: tensor.clone() for name, tensor in members.items()}
        return Lambda(function, a=Lambda(first), b=Lambda(second), **own)

    return build


def holding(function, first, second):
    return lambda flag: Lambda(function, held=torch.tensor([second if flag else first]))


def choosing(first, second, **members):
    return lambda flag: Lambda(second if flag else first, **members)


def in_autocast(m, x, inside):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.a(x).float() if inside == "a" else m.b(x).float()
    return y + m.b(x) if inside == "a" else m.a(x) + y


def branches(flag):
    def function(m, x):
        return torch.cond(x.sum() > 0, *either(flag, lambda y: m.a(y), lambda y: m.b(y)), (x,))

    return Lambda(function, a=nn.Tanh(), b=nn.Sigmoid())


def sharing(flag):
    base = torch.zeros(3)
    return Lambda(lambda m, x: (m.a.add_(x), m.b + 1)[1], a=base, b=base[:] if flag else base + 0)


def around(flag):
    base = torch.tensor([1.0, 2.0 + flag])
    return Lambda(lambda m, x: m.held.as_strided((2,), (1,)) + x[0], held=base[:1])


def written_back(flag):
    def function(m, x):
        for buffer, value in zip(either(flag, m.a, m.b), (x.sin(), x.cos()), strict=True):
            buffer.copy_(value)
        return x + 1

    return Lambda(function, a=torch.zeros(3), b=torch.zeros(3))


CASES = {
    "constants": constants,
    "read and write": in_order(lambda m, s: s[:2].add_(1), lambda m, s: s * 2, state=X),
    "two writes": in_order(lambda m, s: s.add_(1), lambda m, s: s.mul_(2), state=X),
    "draws": in_order(lambda m, x: torch.rand_like(x), lambda m, x: torch.randn_like(x)),
    "int64": holding(lambda m, x: x + m.held % 7, 2**60, 2**60 + 1),
    "zero's sign": holding(lambda m, x: x / m.held, 0.0, -0.0),
    "keyword": choosing(lambda m, x: x.clamp(min=x[0]), lambda m, x: x.clamp(max=x[0])),
    "container": choosing(lambda m, x: (x + 1,), lambda m, x: [x + 1]),
    "literal": choosing(lambda m, x: (x + 1, "s1"), lambda m, x: (x + 1, "s2")),
    "block": choosing(
        lambda m, x: in_autocast(m, x, "a"),
        lambda m, x: in_autocast(m, x, "b"),
        a=nn.Linear(3, 3),
        b=nn.Linear(3, 3),
    ),
    "branches": branches,
    "shared memory": sharing,
    "storage": around,
}


def result_of(program):
    torch.manual_seed(0)
    return repr(tree_flatten(pt2kit.run(program, (X.clone(),))))


@pytest.mark.parametrize("case", CASES)
def test_programs_whose_results_differ_are_told_apart(case):
    old, again, new = (program_of(CASES[case](flag), (X.clone(),)) for flag in (0, 0, 1))
    assert result_of(old) != result_of(new)
    assert not pt2kit.diff(old, new) and not pt2kit.diff(new, old)
    assert pt2kit.diff(old, again).changes == pt2kit.diff(old, written(old)).changes == ()


def test_a_functional_graph_that_writes_back_elsewhere():
    old, new = (program_of(written_back(flag), (X,), decompose=True) for flag in (0, 1))
    assert not pt2kit.diff(old, new)


def test_the_size_of_an_integers_change_is_exact():
    old, new = (program_of(CASES["int64"](flag), (X,)) for flag in (0, 1))
    assert [change.max_abs for change in pt2kit.diff(old, new).changes] == [1]


def test_a_subclass_is_compared_beyond_its_tensors():
    def build(note):
        weight = TwoTensor(X.clone(), X.clone())
        weight.note = note
        model = Lambda(lambda m, x: x + m.held)
        model.register_buffer("held", weight)
        return program_of(model, (X,))

    assert pt2kit.diff(build(1), build(1))
    assert [change.name for change in pt2kit.diff(build(1), build(2)).changes] == ["held"]


@pytest.mark.slow
def test_each_call_of_a_reused_module_is_compared_with_its_own():
    def build(gain):
        def function(m, x):
            for _ in range(60):
                x = m.cell(x).sin() * gain
            return x

        return program_of(Lambda(function, cell=Lambda(lambda m, x: (x + gain).tanh())), (X,))

    changes = pt2kit.diff(build(1), build(2)).changes
    assert [change.kind for change in changes] == ["changed"] * 120


@given(st.lists(st.integers(0, 9), max_size=300), st.integers(0, 300), st.integers(0, 200))
def test_an_insertion_of_any_length_leaves_the_rest_paired(items, place, length):
    longer = [*items[:place], *range(-length, 0), *items[place:]]
    pairs = list(paired(items, longer))
    assert [i for i, _ in pairs if i is not None] == list(range(len(items)))
    assert [j for _, j in pairs if j is not None] == list(range(len(longer)))
    assert [longer[j] for i, j in pairs if i is not None and j is not None] == items
