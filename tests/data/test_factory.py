from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

from pt2kit._data.user_code import model_and_inputs
from pt2kit._errors import InputError

MODEL, X, Y = torch.nn.Identity(), torch.ones(1), torch.zeros(1)
PAIR = namedtuple("Pair", "x y")(X, Y)


@pytest.mark.parametrize(
    ("result", "args", "kwargs"),
    [
        (MODEL, None, None),
        ((MODEL, X), (X,), {}),
        ([MODEL, [X, Y]], (X, Y), {}),
        ((MODEL, PAIR), (PAIR,), {}),
        ((MODEL, {"y": Y}), (), {"y": Y}),
        ((MODEL, ((X,), {"y": Y})), (X,), {"y": Y}),
        ((MODEL, X, {"y": Y}), (X,), {"y": Y}),
        ((MODEL, ((X,), {"y": Y}), {}), ((X,), {"y": Y}), {}),
        ({"model": MODEL, "kwargs": {"y": Y}}, (), {"y": Y}),
        (SimpleNamespace(model=MODEL, args=(X,)), (X,), {}),
    ],
)
def test_every_form_gives_a_model_args_and_kwargs(result, args, kwargs):
    given = model_and_inputs(result, "m.py:f")
    assert (given.model, given.args, given.kwargs) == (MODEL, args, kwargs)
    assert given.has_inputs == (args is not None)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned a NoneType"),
        (MODEL, "must return a model and its inputs"),
        ((X, MODEL), "returned a tuple"),
        ({"model": MODEL, "inputs": X}, "returned 'inputs'"),
        ((MODEL, X, Y), "kwargs must be a dict"),
    ],
)
def test_other_results_are_refused(result, message):
    with pytest.raises(InputError, match=message):
        model_and_inputs(result, "m.py:f", needs_inputs=True)
