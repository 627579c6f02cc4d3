"""Whatever stock torch can export, save, load and run gives the same result here."""

import copy
import io
import random
from collections import Counter

import pytest
import torch
from torch._export.db.examples import all_examples
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import pt2kit
from tests.files import saved
from tests.models import Lambda, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore")
OPERATORS = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
SLICE = set(random.Random(0).sample(range(len(OPERATORS)), 80))
# Of the examples and the slice, 110 pass on torch 2.13. Other releases export a few more or fewer.
LEAST_PASSES = 95
OUTCOMES = Counter()
CALLS = 4  # The last takes the shortcuts of a repeated call.


def assert_same_as_stock(model, args, kwargs=None, dynamic_shapes=None, *, values=True):
    def fresh():
        torch.manual_seed(0)
        return tree_map_only(
            torch.Tensor, lambda t: copy.deepcopy(t.detach()), (args, kwargs or {})
        )

    try:
        data = saved(torch.export.export(model, *fresh(), dynamic_shapes=dynamic_shapes))
        stock = torch.export.load(io.BytesIO(data)).module()
        stock_args, stock_kwargs = fresh()
        expected = tree_leaves(stock(*stock_args, **stock_kwargs))
    except Exception as error:
        pytest.skip(f"stock torch can't: {type(error).__name__}")
    program = pt2kit.load(data)
    for _ in range(CALLS):
        inputs = fresh()
        actual = tree_leaves(pt2kit.run(program, *inputs))
        if not values:
            actual, expected = tree_map_only(torch.Tensor, torch.zeros_like, (actual, expected))
        assert_identical(actual, expected)
    before, after = ([t for t in tree_leaves(v) if torch.is_tensor(t)] for v in (fresh(), inputs))
    assert_identical(after, before)
    assert pt2kit.audit(data).ok
    OUTCOMES["passed"] += 1


@pytest.mark.parametrize("case", all_examples().values(), ids=list(all_examples()))
def test_example_program(case):
    assert_same_as_stock(case.model, case.example_args, case.example_kwargs, case.dynamic_shapes)


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=op.full_name, marks=() if number in SLICE else pytest.mark.exhaustive)
        for number, op in enumerate(OPERATORS)
    ],
)
def test_operator_sample(op):
    samples = list(op.sample_inputs("cpu", torch.float32))
    if not samples:
        pytest.skip("it has no sample")
    sample = random.Random(op.full_name).choice(samples)
    operands = (sample.input, sample.args, sample.kwargs)
    tensors = tuple(leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor))

    def call(_, *inputs):
        given = iter(inputs)
        first, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), operands)
        return op.op(first, *args, **kwargs)

    assert_same_as_stock(
        Lambda(call), tensors, values="empty" not in op.name and "resize" not in op.name
    )


def test_enough_cases_passed(request):
    """A fault in the steps around stock torch would turn every case into a skip. Keep this last."""
    selected = sum(item.path == request.path for item in request.session.items) - 1
    if selected < len(all_examples()) + len(SLICE):
        pytest.skip("only some cases were selected")
    assert OUTCOMES["passed"] >= LEAST_PASSES
