"""Rarer loops and transforms, which stock torch saves and runs."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.out_dtype import out_dtype

import pt2kit
from tests.files import needs_torch, program_of, saved, with_graph
from tests.models import Lambda, assert_identical, randn


def writing_while(_, x):
    total = torch.zeros(3, 3)

    def body(i, t):
        total.add_(t)
        return i + 1, t * 2

    return torch.while_loop(lambda i, _: i < 3, body, (torch.tensor(0), x))[1] + total


def writing_scan(_, x):
    total = torch.zeros(3)

    def body(carry, row):
        total.add_(row)
        return carry + row, carry * total

    return scan(body, torch.zeros(3), x)[1]


def writing_map(_, x):
    y = x.clone()
    return map_rows(lambda row: row.add_(1) * 2, y) + y


def integer_product(_, x):
    levels = (x * 40).to(torch.int8)
    return out_dtype(torch.ops.aten.mm.default, torch.int32, levels, levels)


PROGRAMS = {
    "while": (writing_while, "2.13"),
    "scan": (writing_scan, "2.14"),
    "map": (writing_map, "2.14"),
    "jvp": (lambda _, x: torch.func.jvp(lambda t: t.sin() @ t, (x,), (x * 2,)), "2.13"),
    "out_dtype": (integer_product, "2.9"),
}


@pytest.mark.parametrize("name", PROGRAMS)
@torch.no_grad()
def test_it_is_sound_and_runs_as_eager_does(name):
    function, release = PROGRAMS[name]
    needs_torch(release, "export this")
    model, x = Lambda(function), randn(3, 3)
    data = saved(torch.export.export(model, (x,)))
    assert pt2kit.audit(data).ok
    assert_identical(pt2kit.run(pt2kit.load(data)), model(x))
    assert_identical(pt2kit.capture(pt2kit.load(data), select="%*").output, model(x))


def test_a_failure_inside_jvp_leaves_no_level_open():
    needs_torch("2.13", "export this")
    model = Lambda(lambda _, x, i: torch.func.jvp(lambda t: t[i], (x,), (x,))[1])
    program = program_of(model, (randn(3), torch.tensor([1])))
    with pytest.raises(pt2kit.Error, match="failed"):
        pt2kit.run(program, (randn(3), torch.tensor([7])))
    assert_identical(pt2kit.run(program), randn(3)[1:2])


@pytest.mark.parametrize("length", [1, 2, 5, 8])
def test_an_associative_scan(length):
    def as_associative(graph):
        """Before torch 2.14, only a GPU can export the operator, so a scan stands in for it."""
        (node,) = (node for node in graph["nodes"] if node["target"].endswith(".scan"))
        body, _, items, shared = node["inputs"][:4]
        node["target"] = "torch.ops.higher_order.associative_scan"
        node["inputs"], node["outputs"] = [body, items, shared], node["outputs"][1:]
        del body["arg"]["as_graph"]["graph"]["outputs"][0]

    x = randn(length, 3)
    if torch.__version__ >= "2.14":
        program = program_of(Lambda(lambda _, x: associative_scan(torch.mul, x, 0)), (x,))
    else:
        model = Lambda(lambda _, x: scan(lambda a, b: (a * b, a * b), torch.ones(3), x)[1])
        program = pt2kit.load(with_graph(saved(torch.export.export(model, (x,))), as_associative))
    torch.testing.assert_close(pt2kit.run(program), x.cumprod(0))


def test_a_scan_over_no_rows_gives_its_start():
    needs_torch("2.10", "export this with dynamic sizes")
    model = Lambda(
        lambda _, x, start: scan(lambda c, row: (c + row, (c * row).repeat(2)), start, x)
    )
    size = torch.export.Dim.AUTO
    sizes = (({0: size, 1: size}, {0: size}),)
    program = program_of(model, (randn(4, 3), randn(3)), dynamic_shapes=sizes)
    assert_identical(pt2kit.run(program, (randn(0, 5), randn(5))), (randn(5), torch.empty(0, 10)))
