"""With one fault between two programs, the corrected run is spared and nothing else changes."""

import copy
import itertools

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._judge.culprits import search
from pt2kit._judge.culprits.blame import Match
from tests.files import program_of
from tests.models import Lambda, convnet, language_model, randn


@pytest.fixture
def corrected_runs(monkeypatch):
    runs, own_errors = [], Match.own_errors

    def counted(self, *args, **kwargs):
        runs.append(self)
        return own_errors(self, *args, **kwargs)

    monkeypatch.setattr(Match, "own_errors", counted)
    return runs


def by_a_run(monkeypatch, *sides):
    with monkeypatch.context() as patch:
        patch.setattr(search, "lone_own_error", lambda *_: None)
        return pt2kit.compare(*sides)


def scaled(program, *names):
    return pt2kit.with_weights(program, {n: program.weights[n].tensor() * 1.5 + 0.1 for n in names})


@pytest.mark.slow
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("make", [convnet, language_model])
def test_the_result_is_that_of_a_corrected_run(make, decompose, monkeypatch, corrected_runs):
    model, args = make()
    program, spared = program_of(model, args, decompose=decompose), 0
    names = [name for name, _ in model.named_parameters()]
    for changed in (*zip(names), *itertools.pairwise(names[::3])):
        faulty = scaled(program, *changed)
        corrected_runs.clear()
        result = pt2kit.compare(program, faulty)
        spared += not corrected_runs
        assert result == by_a_run(monkeypatch, program, faulty)
    assert spared >= len(names) // 2


def test_another_operator_needs_no_corrected_run(corrected_runs):
    good = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())
    bad = copy.deepcopy(good)
    bad[1] = nn.Tanh()
    result = pt2kit.compare(*(program_of(model, (randn(2, 4),)) for model in (good, bad)))
    assert (result.culprits, corrected_runs) == (("1",), [])


@pytest.mark.parametrize(
    "second",
    [
        lambda y, wrong: y * (2 if wrong else 3),
        lambda y, wrong: y.long().add(1) // (2 if wrong else 3),
        lambda y, wrong: (y[0].mul_(2 if wrong else 3), y.exp())[1],
        lambda y, wrong: (y - y.exp()) if wrong else (y.exp() - y),
    ],
)
def test_a_second_fault_is_still_found(second):
    def model(wrong):
        first = Lambda(lambda _, x: x * (5 if wrong else 4))
        return nn.Sequential(first, nn.Softplus(), Lambda(lambda _, y: second(y + 1, wrong)))

    sides = (program_of(model(wrong), (randn(2, 4),)) for wrong in (False, True))
    assert pt2kit.compare(*sides).culprits == ("0", "2")


def test_a_fault_that_leaves_its_module_by_a_write_is_still_found(monkeypatch):
    def model(factor):
        inner = Lambda(lambda _, x: x.mul_(factor).sin())
        outer = Lambda(
            lambda self, x: self.inner((y := x + 1).view(-1)).sum() + self.last(y),
            inner=inner,
            last=nn.Tanh(),
        )
        return program_of(outer, (torch.ones(2, 2),))

    sides = model(0.2), model(0.3)
    assert pt2kit.compare(*sides) == by_a_run(monkeypatch, *sides)
