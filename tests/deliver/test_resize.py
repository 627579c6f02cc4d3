import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit.errors import InputError
from tests import architectures, models
from tests.deliver.common import exported, stock
from tests.files import needs_torch
from tests.models import Lambda, randn, tree_leaves


def assert_close(actual, expected):
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.TRANSFORMERS)
@torch.no_grad()
def test_a_batch_of_one_is_freed(name):
    model, sample = architectures.tiny(name), architectures.inputs(name, 1)
    program = pt2kit.load(torch.export.export(model, (), sample))
    module = stock(pt2kit.resize(program, {f"{next(iter(sample))}:0": (1, 64)}))
    for rows in (1, 3, 16):
        inputs = architectures.inputs(name, rows)
        assert_close(module(**inputs), model(**inputs))


def with_token(self, x):
    x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
    return self.attention(x, x, x)[0][torch.arange(len(x)), x[..., 0].argmax(1)]


FREEABLE = {
    "a class token and a counter": lambda: Lambda(
        with_token,
        token=nn.Parameter(randn(1, 1, 4)),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "a recurrent state": lambda: Lambda(lambda m, x: m.rnn(x), rnn=nn.LSTM(4, 3, batch_first=True)),
    "a filled buffer": lambda: Lambda(
        lambda _, x: torch.zeros(len(x), 2, 4).add_(x).view(len(x), -1)
    ),
    "a copied shape": lambda: Lambda(
        lambda _, x: torch.ones_like(x).view(len(x), -1) * x[:, 0, :1]
    ),
    "rows merged behind time": lambda: Lambda(lambda _, x: x.transpose(0, 1).reshape(-1, 4).sin()),
}


@pytest.mark.parametrize("rows", [1, 2, 4])
@pytest.mark.parametrize("case", FREEABLE)
def test_any_fixed_batch_is_freed_though_other_sizes_equal_it(case, rows):
    if case == "a recurrent state":
        needs_torch("2.10", "record the shapes of an LSTM's states")
    model = FREEABLE[case]()
    module = stock(pt2kit.resize(exported(model, randn(rows, 2, 4)), {"inputs_0:0": (1, None)}))
    for x in (randn(1, 2, 4), randn(7, 2, 4)):
        assert_close(module(x), model(x))


def test_a_batch_on_another_axis_is_freed():
    needs_torch("2.10", "export a recurrent layer that is the whole model")
    model = nn.GRU(4, 3)
    module = stock(pt2kit.resize(exported(model, randn(5, 1, 4)), {"input:1": (1, 8)}))
    assert_close(module(randn(5, 6, 4)), model(randn(5, 6, 4)))


def test_only_a_draw_that_is_used_stands_in_the_way():
    program = torch.export.export(nn.Tanh(), (randn(1, 4),))
    *_, tanh, output = program.graph.nodes
    with program.graph.inserting_before(output):
        draw = program.graph.call_function(torch.ops.aten.rand.default, ([],))
    draw.meta["val"] = tanh.meta["val"].new_empty(())
    freed = pt2kit.resize(pt2kit.load(program), {"input:0": (1, 8)})
    assert_close(pt2kit.run(freed, randn(5, 4)), randn(5, 4).tanh())

    noisy = Lambda(lambda _, x: x + torch.rand([]))
    with pytest.raises(InputError, match="draws random numbers"):
        pt2kit.resize(exported(noisy, randn(1, 4)), {"inputs_0:0": (1, 8)})


def test_a_fixed_batch_becomes_another():
    model, (x,) = models.convnet()
    program = pt2kit.resize(exported(model, x), {"x:0": 3})
    assert program.inputs[0].spec.shape == (3, 3, 8, 8)
    assert_close(stock(program)(randn(3, 3, 8, 8)), model(randn(3, 3, 8, 8)))


@pytest.mark.parametrize("rows", [1, 2])
def test_rows_that_mix_are_refused_with_the_line(rows):
    model = Lambda(lambda _, x: x - x.mean(0))
    with pytest.raises(InputError, match=r"affect each other in %mean .*models.py:\d+"):
        pt2kit.resize(exported(model, randn(rows, 4)), {"inputs_0:0": (1, 8)})


def test_an_output_that_may_lack_the_batch_is_refused():
    program = exported(Lambda(lambda _, x: (x.sin(), torch.zeros(len(x), 3))), randn(1, 4))
    with pytest.raises(InputError, match="folded the size into the number 1 in %zeros"):
        pt2kit.resize(program, {"inputs_0:0": (1, 8)})


def test_a_constant_for_one_size_is_refused():
    model = Lambda(lambda m, x: x + m.offsets, offsets=randn(2, 4))
    with pytest.raises(InputError, match="a constant was made for one size in %add"):
        pt2kit.resize(exported(model, randn(2, 4)), {"inputs_0:0": (1, 8)})


def test_random_numbers_and_images_of_other_sizes_are_refused():
    with pytest.raises(InputError, match="draws random numbers"):
        pt2kit.resize(
            exported(Lambda(lambda _, x: x + torch.rand(4)), randn(1, 4)), {"inputs_0:0": 2}
        )
    model, (x,) = models.convnet()
    with pytest.raises(InputError, match="an image of another size"):
        pt2kit.resize(exported(model, x), {"x:2": (4, 8)})


@pytest.mark.parametrize("name", ["bert", "qwen3"])
@torch.no_grad()
def test_a_length_is_freed_below_the_old_one(name):
    model = architectures.tiny(name)
    program = pt2kit.load(torch.export.export(model, (), architectures.padded_text(1, 11)))
    module = stock(pt2kit.resize(program, {"input_ids:0": (1, 8), "input_ids:1": (2, 11)}))
    inputs = architectures.padded_text(3, 7)
    assert_close(module(**inputs), model(**inputs))
    with pytest.raises(InputError, match="at most 11"):
        pt2kit.resize(program, {"input_ids:1": (2, 20)})


def test_a_length_is_refused_where_padding_would_show():
    model = Lambda(lambda _, x: x.softmax(1))
    with pytest.raises(InputError, match="short inputs and padded ones differ"):
        pt2kit.resize(exported(model, randn(1, 6, 4)), {"inputs_0:1": (2, 6)})


def test_pinning_folds_the_arithmetic_and_follows_guards():
    model = Lambda(lambda _, a, b: (a + b).reshape(a.shape[0] * 2, -1))
    sizes = (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    program = pt2kit.resize(
        exported(model, randn(3, 4), randn(3, 4), dynamic=sizes), {"inputs_0:0": 5}
    )
    assert [node.operator for node in pt2kit.nodes(program)] == [
        "aten.add.Tensor",
        "aten.reshape.default",
    ]
    assert not pt2kit.inspect(program).sizes
    assert_close(stock(program)(randn(5, 4), randn(5, 4)), model(randn(5, 4), randn(5, 4)))


def test_an_input_that_no_guard_ties_follows_if_it_has_to():
    model = Lambda(lambda _, a, b: a + b[torch.arange(a.shape[0])])
    sizes = (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    program = exported(model, randn(3, 4), randn(3, 4), dynamic=sizes)
    program = pt2kit.resize(program, {"inputs_0:0": 5})
    assert [port.spec.shape for port in program.inputs] == [(5, 4), (5, 4)]


def test_a_range_is_narrowed_in_stock_too_and_never_widened(language_file):
    program = pt2kit.resize(language_file, {"input_ids:1": (8, 16)})
    module = stock(program)
    assert module(torch.ones(2, 16, dtype=torch.long))["logits"].shape == (2, 16, 20)
    for length in (7, 17):
        with pytest.raises((AssertionError, RuntimeError), match=r"input_ids|shape\[1\]"):
            module(torch.ones(2, length, dtype=torch.long))
    with pytest.raises(InputError, match=r"can't widen input_ids:1 beyond 8\.\.16"):
        pt2kit.resize(program, {"input_ids:1": (8, 32)})


@pytest.mark.parametrize("size", [0, (5, 2), "3", True, (1, 2, 3)])
def test_a_size_that_makes_no_sense_is_refused(language_file, size):
    with pytest.raises(InputError, match="can't read the size"):
        pt2kit.resize(language_file, {"input_ids:0": size})


@pytest.mark.parametrize(
    ("is_dynamic", "size"), [(False, (1, 8)), (True, 5), (True, (2, 4)), (True, (6, 9))]
)
def test_what_it_writes_passes_compare(is_dynamic, size):
    sizes = ({0: Dim("rows", max=16)},) if is_dynamic else None
    program = exported(nn.Linear(4, 3), randn(3, 4), dynamic=sizes)
    result = pt2kit.compare(program, pt2kit.resize(program, {"input:0": size}))
    assert result.ok, result.verdict


def test_the_command(pt2, convnet_file):
    assert "unlike" in pt2("edit", "resize", convnet_file, "--dim", "x:0=1..", "-o", "m.pt2")
    assert torch.export.load("m.pt2").module()(randn(9, 3, 8, 8)).shape == (9, 5)
    assert "LOW..HIGH" in pt2("edit", "resize", "m.pt2", "--dim", "x:0", "-o", "m.pt2", status=2)
