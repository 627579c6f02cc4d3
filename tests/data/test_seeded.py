import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._runtime.seeded_inputs import seeded_inputs
from tests.files import ARCHIVES, READABLE, program_of
from tests.models import Lambda, assert_identical


@pytest.mark.parametrize("name", READABLE)
def test_seeded_inputs_run(name):
    program = pt2kit.load(ARCHIVES / name)
    inputs = seeded_inputs(program, 3)
    assert_identical(inputs, seeded_inputs(program, 3))
    assert [x.shape for x in inputs] == [port.spec.example for port in program.inputs]
    pt2kit.run(program, inputs)


def test_ids_fit_the_smallest_table_that_they_index():
    def lookup(m, ids):
        return m.large(ids).sum() + m.small(ids.view(-1) + 2).sum()

    model = Lambda(lookup, large=nn.Embedding(50, 2), small=nn.Embedding(7, 2))
    (ids,) = seeded_inputs(program_of(model, (torch.zeros(20, 20, dtype=torch.int64),)))
    assert ids.unique().tolist() == [0, 1, 2, 3, 4]


def test_one_size_sets_those_that_are_tied_to_it():
    program = pt2kit.load(ARCHIVES / "torch-2.13/dynamic.pt2")
    shapes = [x.shape for x in seeded_inputs(program, dims={"pos:0": 10, "mask:0": 2})]
    assert shapes == [(2, 9, 8), (10, 8), (2, 9)]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"x:2": 3}, "it is 8"),
        ({"x:0": 99}, "at most 16"),
        ({"y:0": 2}, "no input 'y'"),
        ({"x:5": 2}, "no axis"),
    ],
)
def test_an_impossible_size_is_refused(dims, message):
    with pytest.raises(pt2kit.Error, match=message):
        seeded_inputs(pt2kit.load(ARCHIVES / "torch-2.13/dynamic.pt2"), dims=dims)
