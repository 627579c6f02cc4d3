"""Each form equals its operator on torch's own samples of that operator."""

import random
from functools import cache

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from pt2kit._deliver.forms.general import forms_of
from pt2kit._deliver.forms.table import FORMS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DTYPES = (torch.float32, torch.int64, torch.complex64)
# The entries of op_db that reach an operator, where they don't have its name.
ENTRIES = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_cdist_forward": "cdist",
    "_conj": "conj",
    "_softmax": "softmax",
    "_safe_softmax": "softmax",
    "index": "__getitem__",
    "inverse": "inv",
    "linalg_inv": "inv",
    "_upsample_bicubic2d_aa": "interpolate",
    "_upsample_bilinear2d_aa": "interpolate",
    "log_sigmoid": "logsigmoid",
    "upsample_bicubic2d": "interpolate",
}
MORE_ARGUMENTS = {"_softmax.default": (False,), "_cdist_forward.default": (None,)}
IN_CI = random.Random(0).sample(sorted(FORMS), 30)
# Of equal values, these may give the index of any.
ANY_OF_TIES = ("kthvalue", "median", "sort", "topk")


@cache
def entries(name):
    from torch.testing._internal.common_methods_invocations import op_db

    def names(op):
        return op.name.replace("fft.", "fft_").rpartition(".")[2], op.aten_name

    found = (op for op in op_db if ENTRIES.get(name, name) in names(op))
    return [op for op in found if not op.name.startswith("masked.")]


def variants(op, sample):
    """The sample's own call, and those near it that reach other overloads."""
    x, args, kwargs = sample.input, sample.args, sample.kwargs
    yield op.op, x, args, kwargs
    if len(args) == 1 and torch.is_tensor(args[0]) and args[0].numel():
        yield op.op, x, (args[0].flatten()[0].item(),), kwargs
    if op.name == "nn.functional.interpolate":
        yield op.op, x, args, kwargs | {"antialias": True}
    if op.name == "nn.functional.max_pool2d":
        yield op.op, x, (2,), {}
    if op.name == "index_put" and x.dim() > 1:
        yield op.op, x, ((x[:, 0].real > 0,), x[0]), kwargs


class Listener(torch.fx.Interpreter):
    def __init__(self, module, target, calls):
        super().__init__(module)
        self.target, self.calls = target, calls

    def call_function(self, target, args, kwargs):
        if target is self.target:
            self.calls.append((args, kwargs))
        return super().call_function(target, args, kwargs)


def calls_of(operator, most):
    """The operator's arguments: as a sample has them if they fit, or else as it reaches it."""
    calls = []
    for op in entries(operator.__name__.partition(".")[0]):
        for dtype in (own for own in DTYPES if own in op.supported_dtypes("cpu")):
            torch.manual_seed(0)
            samples = list(op.sample_inputs("cpu", dtype))
            for sample in random.Random(0).sample(samples, min(most, len(samples))):
                for function, x, args, kwargs in variants(op, sample):
                    calls += reached(operator, function, (x, *args), kwargs)
    return calls


def reached(operator, function, args, kwargs):
    operands = tuple(leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf))

    def traced_calls(callee):
        def call(*tensors):
            given = iter(tensors)
            own_args, own_kwargs = tree_map_only(
                torch.Tensor, lambda _: next(given), (args, kwargs)
            )
            return callee(*own_args, **own_kwargs)

        calls = []
        try:
            Listener(make_fx(call, pre_dispatch=True)(*operands), operator, calls).run(*operands)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return []  # These arguments don't fit it.
        return calls

    def directly(*own, **options):
        return operator(*own, *MORE_ARGUMENTS.get(operator.__name__, ()), **options)

    if "cdist" in operator.__name__:
        args = args[:3]
    return traced_calls(function) or traced_calls(directly)


def compared(operator, function, calls):
    count = 0
    for args, kwargs in calls:
        expected = tree_leaves(operator(*args, **kwargs))
        try:
            actual = tree_leaves(function(*args, **kwargs))
        except NotImplementedError:
            continue
        if operator.__name__.startswith(ANY_OF_TIES) and not args[0].is_floating_point():
            actual, expected = actual[:1], expected[:1]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4, equal_nan=True)
        count += 1
    return count


def operator_of(target):
    _, name, overload = target.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


@pytest.mark.parametrize(
    ("target", "most"),
    [
        *((target, 3) for target in IN_CI),
        *(pytest.param(target, 30, marks=pytest.mark.exhaustive) for target in sorted(FORMS)),
    ],
)
def test_a_form_equals_its_operator(target, most):
    operator = operator_of(target)
    calls = calls_of(operator, most)
    for form in FORMS[target]:
        if not compared(operator, form.function, calls):
            assert compared(operator, form.function, calls_of(operator, 10 * most)), (
                form.description
            )


@pytest.mark.parametrize(
    ("target", "description", "prepare"),
    [
        ("aten.max_pool2d.default", "called with its stride spelled out", torch.clone),
        ("aten.flip.default", "given contiguous operands", lambda x: x.transpose(0, -1)),
        ("aten.gather.default", "computed in float64", torch.clone),
        ("aten.topk.default", "computed in a wider dtype", torch.Tensor.short),
        ("aten.maximum.default", "computed on flat tensors", torch.clone),
        ("aten.cumsum.default", "computed on a matrix", torch.clone),
    ],
)
def test_a_general_form_equals_its_operator(target, description, prepare):
    (form,) = (own for own in forms_of(target) if own.description == description)
    operator = operator_of(target)
    calls = [((prepare(x), *args), kwargs) for (x, *args), kwargs in calls_of(operator, 6)]
    assert compared(operator, form.function, calls)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_a_quotient_is_exact_over_the_whole_range(dtype):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)

    def numbers():
        drawn = torch.randint(limits.min + 1, limits.max, (700,), dtype=dtype)
        drawn >>= torch.randint(0, limits.bits - 1, (700,), dtype=dtype)
        return torch.cat([drawn, torch.tensor([limits.max, -limits.max, 1, -1, 7], dtype=dtype)])

    divisors = numbers()
    divisors = divisors[divisors != 0]
    (form,) = FORMS["aten.floor_divide.default"]
    multiples = numbers()[:, None] // divisors * divisors
    for x in (numbers()[:, None], multiples, multiples + 1, multiples - 1):
        x = x.clamp(min=-limits.max)
        assert torch.equal(form.function(x, divisors), x // divisors)
