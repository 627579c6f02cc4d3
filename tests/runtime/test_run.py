import collections
import dataclasses
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from tests import models
from tests.files import ARCHIVES, READABLE, altered, in_new_process, program_of, recorded, saved
from tests.models import Lambda, assert_identical, randn, tree_leaves


@pytest.mark.parametrize("name", READABLE)
def test_reference_archives_give_their_recorded_outputs_twice(name):
    program, (inputs, expected) = pt2kit.load(ARCHIVES / name), recorded(name)
    for _ in range(2):
        torch.testing.assert_close(tuple(tree_leaves(pt2kit.run(program, inputs))), expected)
    assert_identical(inputs, recorded(name)[0])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_outputs_are_stocks_bit_for_bit_where_grad_mode_picks_the_kernel(mode):
    def attend(m, x):
        q = m.linear(x.transpose(1, 2))
        return nn.functional.scaled_dot_product_attention(q, q, q, attn_mask=m.bias * 2)

    model = Lambda(attend, linear=nn.Linear(64, 64), bias=nn.Parameter(randn(33, 33)))
    args = (randn(2, 33, 4, 64),)
    data = saved(torch.export.export(model, args))
    stock = torch.export.load(io.BytesIO(data)).module()
    with mode():
        output = pt2kit.run(pt2kit.load(data), args)
        assert_identical(output, stock(*args))
    assert not output.requires_grad


def residual_stack(add):
    def forward(m, x):
        for _ in range(30):
            x = add(m.linear(x), x)
        return x.tanh()

    model, args = Lambda(forward, linear=nn.Linear(16, 16)), (randn(2048, 16),)
    return model, args, program_of(model, args)


def test_a_plain_run_keeps_no_long_autograd_history():
    class Depth(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "tanh":
                self.depth, level = 0, {args[0].grad_fn}
                while level := {f for own in level if own for f, _ in own.next_functions}:
                    self.depth += 1
            return function(*args, **(kwargs or {}))

    model, args, program = residual_stack(torch.add)
    with Depth() as eager:
        expected = model(*args)
    with Depth() as ours:
        output = pt2kit.run(program, args)
    assert 0 < ours.depth < 5 < 60 <= eager.depth
    assert_identical(output, expected.detach())


@pytest.mark.parametrize("add", [torch.add, lambda a, b: (a + b).relu_()])
def test_large_residual_sums_can_still_be_differentiated_and_overwritten(add):
    model, (x,), program = residual_stack(add)
    assert_identical(pt2kit.run(program, (x,)), model(x).detach())
    x.requires_grad_()
    ours = torch.autograd.grad(pt2kit.run(program, (x,)).sum(), x)
    assert_identical(ours, torch.autograd.grad(model(x).sum(), x))


def test_the_result_is_differentiable_when_an_input_requires_grad(convnet_file):
    model, (x,) = models.convnet()
    x.requires_grad_()
    ours = torch.autograd.grad(pt2kit.run(pt2kit.load(convnet_file), (x,)).sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad(model(x).sum(), x))


def test_an_exported_program_runs_on_its_own_weights():
    model, args = models.language_model()
    program = pt2kit.load(torch.export.export(model, args))
    with torch.no_grad():
        model.embed.weight.mul_(2)
    assert_identical(pt2kit.run(program), model(*args))
    assert program.weights["embed.weight"].storage == program.weights["head.weight"].storage


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    spare: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


class Nested(nn.Module):
    def forward(self, items, factor, *, box, mode="add"):
        total = items["a"][0] * factor + items["a"][1] - items["b"] + box.value
        return Box(total), [total.sum(), None, 3], {1: total.shape[0]}


def nested_inputs():
    return ({"a": [randn(3), randn(3, seed=2)], "b": randn(3, seed=3)}, 2.5), {
        "box": Box(randn(3)),
        "mode": "add",
    }


def test_nested_and_keyword_inputs_keep_their_structure():
    args, kwargs = nested_inputs()
    program, expected = program_of(Nested(), args, kwargs), Nested()(*args, **kwargs)
    reordered = {"box": {"value": kwargs["box"].value}, "items": dict(reversed(args[0].items()))}
    for result in (
        pt2kit.run(program),
        pt2kit.run(program, args, kwargs),
        pt2kit.run(program, (), reordered),
    ):
        assert type(result[0]) is Box
        assert_identical((result[0].value, *result[1:]), (expected[0].value, *expected[1:]))


def test_an_unregistered_container_becomes_a_mapping():
    def rename(document):
        signature = document["graph_module"]["module_call_graph"][0]["signature"]
        signature["out_spec"] = signature["out_spec"].replace("builtins.dict", "absent.Output")

    result = pt2kit.run(
        pt2kit.load(altered(ARCHIVES / "torch-2.13/dynamic.pt2", "model.json", rename))
    )
    assert list(result) == ["hidden", "pooled"]
    assert result.hidden is result["hidden"] is result[0]
    assert not hasattr(result, "logits")


def test_a_named_tuple_that_stock_could_not_save_works_from_memory():
    exported = torch.export.export(
        Lambda(lambda m, p: Pair(p.right + 1, p.left * 2)), (Pair(randn(1), randn(2)),)
    )
    result = pt2kit.run(pt2kit.load(exported))
    assert_identical(result.right, randn(1) * 2)
    assert type(result) is Pair


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, lambda a: np.asarray(a).astype(">i8")]
)
def test_numpy_token_ids_stay_integers(language_file, convert):
    model, _ = models.language_model()
    ids = torch.randint(0, 20, (5, 9))
    assert_identical(pt2kit.run(pt2kit.load(language_file), (convert(ids.numpy()),)), model(ids))


X, POS, MASK = randn(3, 5, 8), randn(6, 8), torch.ones(3, 5, dtype=torch.bool)


@pytest.mark.parametrize("release", ["2.5", "2.8", "2.13"])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X.double(), POS), {"mask": MASK}, r"float32\[.*but is float64\[3, 5, 8\]"),
        ((X[0], POS), {"mask": MASK}, r"but has \[5, 8\]\n.*batch dimension is missing"),
        ((X[..., :7], POS), {"mask": MASK}, r"but has \[3, 5, 7\]\n.*Axis 2 was fixed at 8"),
        ((X, POS[1:]), {"mask": MASK}, "axis 0 of input .* must be 6, but is 5"),
        ((X, POS), {"mask": MASK[1:]}, "axis 0 of input 'mask' must be 3, but is 2"),
        ((randn(17, 5, 8), POS), {"mask": MASK[:1].expand(17, 5)}, "at most 16, but is 17"),
        ((X, POS), {"masks": MASK}, "no input 'masks'\n.*Did you mean 'mask'"),
        ((X, POS), {}, "'mask' is missing"),
        ((X, POS, MASK, X), {}, "takes 3 argument"),
        ((X, POS, MASK), {"mask": MASK}, "given twice"),
        ((X, POS), {"mask": [1]}, "'mask' must be a tensor.*but is a list"),
    ],
)
def test_a_bad_input_is_named(release, args, kwargs, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.run(pt2kit.load(ARCHIVES / f"torch-{release}/dynamic.pt2"), args, kwargs)


def test_a_value_fixed_at_export_is_enforced():
    args, kwargs = nested_inputs()
    with pytest.raises(pt2kit.Error, match="'factor' must be 2.5, but is 3"):
        pt2kit.run(program_of(Nested(), args, kwargs), (args[0], 3), kwargs)


def even_or_odd(tensor):
    return tensor + 1 if tensor.shape[0] % 2 == 0 else tensor - 1


SIGNATURES = {
    "plain": (lambda self, x: even_or_odd(x), lambda t: ((t,), {})),
    "nested": (lambda self, d: even_or_odd(d["k"][1]), lambda t: (({"k": [t[:1] * 2, t]},), {})),
    "args": (lambda self, x, *rest: even_or_odd(rest[0]), lambda t: ((t[:1] * 2, t), {})),
    "keyword": (lambda self, x, *, z: even_or_odd(z), lambda t: ((t[:1] * 2,), {"z": t})),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("signature", SIGNATURES)
def test_an_input_that_would_take_the_other_branch_is_refused(signature, strict):
    forward, inputs = SIGNATURES[signature]
    model, example = type("Model", (nn.Module,), {"forward": forward})(), torch.zeros(4)
    sizes = torch.export.ShapesCollection()
    sizes[example] = (Dim.AUTO,)
    program = program_of(model, *inputs(example), dynamic_shapes=sizes, strict=strict)
    assert pt2kit.run(program, *inputs(torch.zeros(6))).tolist() == [1] * 6
    with pytest.raises(pt2kit.Error, match=r"guard .*shape\[0\] % 2 == 0.* is 7"):
        pt2kit.run(program, *inputs(torch.zeros(7)))


def test_a_derived_size_is_solved_and_enforced():
    model = Lambda(lambda m, x: x.view(-1, 2))
    program = program_of(model, (randn(6),), dynamic_shapes=(((2 * Dim("half", max=9),),),))
    assert pt2kit.run(program, (randn(8),)).shape == (4, 2)
    for size, message in ((7, r"of the form 2\*s"), (20, "at most 18")):
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.run(program, (randn(size),))


def test_a_failed_node_is_named_with_its_module_source_and_inputs(language_file):
    with pytest.raises(pt2kit.Error) as caught:
        pt2kit.run(pt2kit.load(language_file), (torch.full((2, 3), 99),))
    for part in ("%embedding", "module 'embed'", "models.py:", "self.embed(", "int64[2, 3]"):
        assert part in str(caught.value)


def test_a_failure_inside_a_block_leaves_torchs_modes_as_they_were():
    def pick(m, x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return x[index]

    program = program_of(Lambda(pick), (randn(2), torch.tensor([0])))
    with pytest.raises(pt2kit.Error, match="out of bounds"):
        pt2kit.run(program, (randn(2), torch.tensor([5])))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_runtime_check_is_enforced():
    with pytest.raises(pt2kit.Error, match="<= 7"):
        pt2kit.run(pt2kit.load(ARCHIVES / "torch-2.13/unbacked.pt2"), (randn(8), torch.tensor(8)))


def test_an_input_in_another_memory_order_works_where_a_view_needs_the_original():
    program, x = (
        program_of(Lambda(lambda m, x: x.contiguous().view(-1)), (randn(3, 3),)),
        randn(3, 3).T,
    )
    assert_identical(pt2kit.run(program, (x,)), x.flatten())


def test_each_value_is_freed_after_its_last_use():
    alive = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if "sin" in str(function):
                made.append(weakref.ref(result))
                alive.append(sum(reference() is not None for reference in made))
            return result

    made, program = [], program_of(Lambda(lambda m, x: x.sin().sin().sin().sin()), (randn(2),))
    with Watch(), torch.no_grad():
        pt2kit.run(program, (randn(2),))
    assert alive == [1, 2, 2, 2]


@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: m.state[1:].add_(x[1:]) + m.state.sum(),
        lambda m, x: nn.functional.dropout(m.state, training=False).mul_(2) + m.state,
        lambda m, x: nn.functional.batch_norm(x.expand(2, 3), m.state, m.state + 1, training=True),
        lambda m, x: x.mul_(2) + m.state.unsqueeze_(0),
        lambda m, x: torch.add(x, 1, out=m.state),
    ],
)
def test_writes_reach_neither_the_file_nor_the_caller(write, tmp_path):
    def build():
        return Lambda(write, state=torch.ones(3))

    torch.export.save(torch.export.export(build(), (randn(3),)), tmp_path / "m.pt2")
    program, x = pt2kit.load(tmp_path / "m.pt2"), randn(3)
    first = pt2kit.run(program, (x,))
    assert_identical((pt2kit.run(program, (x,)), x), (first, randn(3)))


def test_a_write_through_an_undeclared_alias_is_caught(tmp_path):
    with torch.library._scoped_library("sly", "DEF") as library:
        library.define("same(Tensor x) -> Tensor")
        library.impl("same", lambda x: x, "CPU")
        library.impl("same", torch.empty_like, "Meta")
        same = torch.ops.sly.same
        model = Lambda(lambda m, x: same(m.state).add_(1) + same(x).add_(1), state=torch.ones(2))
        torch.export.save(torch.export.export(model, (torch.zeros(2),)), tmp_path / "m.pt2")
        program, x = pt2kit.load(tmp_path / "m.pt2"), torch.zeros(2)
        assert [pt2kit.run(program, (x,)).tolist() for _ in range(2)] == [[3, 3]] * 2
        assert x.tolist() == [0, 0]


def test_inputs_that_share_memory_see_each_others_writes():
    program = program_of(Lambda(lambda m, a, b: a.add_(1).sum() + b), (randn(2), randn(2)))
    base = torch.zeros(3)
    assert pt2kit.run(program, (base[:2], base[1:])).tolist() == [3, 2]
    assert base.tolist() == [0, 0, 0]


@pytest.mark.parametrize("keep_graph", [False, True])
def test_every_tensor_handed_out_can_be_written(tmp_path, keep_graph):
    model = Lambda(lambda m, x: (m.weight.t(), m.weight, x + 1), weight=nn.Parameter(randn(2, 2)))
    path = tmp_path / "m.pt2"
    torch.export.save(torch.export.export(model, (randn(2),)), path)
    before, program = path.read_bytes(), pt2kit.load(path)
    trace = pt2kit.capture(program, select=["%*", "weight:**"], keep_graph=keep_graph)
    for tensor in (*pt2kit.run(program), *trace.output, *trace.activations.values()):
        tensor.detach().zero_()
    assert_identical(pt2kit.run(program), model(randn(2)))
    assert path.read_bytes() == before


@pytest.mark.slow
def test_running_needs_neither_sympy_nor_dynamo():
    code = """
import sys, pt2kit
pt2kit.capture(pt2kit.load(sys.argv[1]))
print([name for name in ("sympy", "torch._dynamo") if name in sys.modules])
"""
    assert in_new_process(code, ARCHIVES / "torch-2.13/dynamic.pt2") == "[]"
