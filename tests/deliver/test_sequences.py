"""Any sequence of edits leaves true specs, and a file that stock torch runs alike."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pt2kit
from pt2kit.errors import InputError
from tests import models
from tests.deliver.common import exported, stock
from tests.models import tree_leaves


def batch(program):
    return f"{program.inputs[0].name}:0"


EDITS = {
    "free": lambda p: pt2kit.resize(p, {batch(p): (1, 16)}),
    "narrow": lambda p: pt2kit.resize(p, {batch(p): (3, 6)}),
    "pin": lambda p: pt2kit.resize(p, {batch(p): 3}),
    "cast": lambda p: pt2kit.cast(p, torch.bfloat16, keep="head"),
    "rewrite": lambda p: pt2kit.rewrite(p, "**.1", lambda x: x.mT.contiguous().mT.tanh()),
    "widen": lambda p: pt2kit.rewrite(p, "head", lambda x: torch.cat([x, x], -1)),
    "rename": lambda p: pt2kit.rename(p, {f"input:{p.inputs[0].name}": "given"}),
    "expose": lambda p: pt2kit.expose(p, "head"),
    "decompose": pt2kit.decompose,
    "weights": lambda p: pt2kit.with_weights(p, {n: w.tensor() * 2 for n, w in p.weights.items()}),
}


@functools.cache
def start(name):
    model, args = getattr(models, name)()
    if name == "language_model":
        del model.layers[1:]
    return exported(model, *args)


@pytest.mark.slow
@settings(max_examples=15, deadline=None)
@given(
    st.sampled_from(["convnet", "language_model"]),
    st.lists(st.sampled_from(sorted(EDITS)), min_size=2, max_size=5, unique=True),
)
def test_specs_equal_a_real_run(model, edits):
    program = start(model)
    for name in edits:
        try:
            program = EDITS[name](program)
        except InputError as error:
            assert "can't widen" in error.message
    args, kwargs = pt2kit.seeded_inputs(program)
    seen = pt2kit.capture(program, args, kwargs, select="%*").activations
    sizes = {size.symbol: size.value for size in pt2kit.inspect(program).sizes}
    for name in filter(program.flow.is_tensor, program.flow.values):
        spec, tensor = program.flow.spec(name).at(sizes), seen[f"%{name}"]
        assert (spec.shape, f"torch.{spec.dtype}") == (tensor.shape, str(tensor.dtype)), name
    expected = tree_leaves(pt2kit.run(program, args, kwargs))
    torch.testing.assert_close(tree_leaves(stock(program)(*args, **kwargs)), expected)
