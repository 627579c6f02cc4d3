"""Containers around inputs and outputs: their guards, their contexts, and repacking them."""

import collections
import dataclasses
import enum
import math
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils import _pytree as pytree

import pt2kit
from tests.files import altered, in_stock, on_samples, program_of, saved, written
from tests.models import Lambda, randn

AUTO = {0: torch.export.Dim.AUTO}
EVEN, ODD = randn(4, 3), randn(5, 3)


class Side(enum.Enum):
    LEFT = 1


class Wing(enum.Enum):
    LEFT = "port"


class Level(enum.IntEnum):
    LOW = 7


@dataclasses.dataclass
class Batch:
    x: torch.Tensor | None = None
    mask: torch.Tensor | None = None


class Pair:
    def __init__(self, first, second, gain=2):
        self.first, self.second, self.gain = first, second, gain


Point = collections.namedtuple("Point", "a b")
torch.export.register_dataclass(Batch, serialized_type_name="tests.containers.Batch")
pytree._register_namedtuple(Point, serialized_type_name="tests.containers.Point")
pytree.register_pytree_node(
    Pair,
    lambda pair: ([pair.first, pair.second], pair.gain),
    lambda children, gain: Pair(*children, gain),
    serialized_type_name="tests.containers.Pair",
    flatten_with_keys_fn=lambda pair: (
        [(pytree.GetAttrKey(name), getattr(pair, name)) for name in ("first", "second")],
        pair.gain,
    ),
)


def export(function, given, sizes=None):
    model = Lambda(lambda _, value: function(value))
    return torch.export.export(model, (given,), dynamic_shapes=sizes and {"inputs": (sizes,)})


def branching(x):
    return x * 2 if x.shape[0] % 2 == 0 else x + 1


def assert_guarded(program, good, bad):
    assert torch.equal(pt2kit.run(program, (good,)), EVEN * 2)
    with pytest.raises(pt2kit.Error, match="break the guard"):
        pt2kit.run(program, (bad,))


@pytest.mark.parametrize(
    "key",
    [-1, 0.5, -math.inf, None, True, "it's", (1, "a"), Side.LEFT, Level.LOW, (Wing.LEFT, 2)],
    ids=repr,
)
def test_a_guard_on_any_key_is_checked_on_that_input(key):
    def given(x):
        return {"other": ODD, key: x}

    exported = export(lambda d: branching(d[key]), given(EVEN), {"other": AUTO, key: AUTO})
    for source in (exported, saved(exported), written(exported), written(saved(exported))):
        assert_guarded(pt2kit.load(source), given(EVEN), given(ODD))


def test_a_key_that_no_file_can_hold_works_in_memory():
    key = torch.float32
    exported = export(lambda d: branching(d[key]), {key: EVEN}, {key: AUTO})
    assert_guarded(pt2kit.load(exported), {key: EVEN}, {key: ODD})


def test_a_guard_on_a_class_without_field_names_outlives_every_edit():
    exported = export(lambda pair: branching(pair.second), Pair(ODD, EVEN), [AUTO, AUTO])
    program = pt2kit.load(saved(exported))
    renamed = pt2kit.rename(program, {program.inputs[1].name: "z"})
    with pytest.warns(UserWarning, match="without the archive's sample inputs"):
        others = [pt2kit.load(written(renamed)), pt2kit.decompose(program)]
        stock = in_stock(program).module()
    for each in (program, pt2kit.load(exported), renamed, *others):
        assert_guarded(each, Pair(ODD, EVEN), Pair(EVEN, ODD))
    assert torch.equal(stock(Pair(ODD, EVEN)), EVEN * 2)
    with pytest.raises(AssertionError, match="Guard failed"):
        stock(Pair(EVEN, ODD))


def test_a_guard_that_cannot_be_placed_stops_only_a_run():
    data = saved(export(branching, EVEN))
    data = altered(data, "model.json", lambda d: d.update(guards_code=["L['y'].a.size()[0] > 1"]))
    assert pt2kit.inspect(data).guards == ("L['y']['a'].size()[0] > 1",)
    with pytest.raises(pt2kit.Error, match="doesn't support a guard on"):
        pt2kit.run(pt2kit.load(data), (EVEN,))


def ordered(*keys):
    return collections.OrderedDict((key, EVEN) for key in keys)


CONTEXTS = {
    "None field": (Batch(EVEN), Batch(EVEN, EVEN), "'mask', which was None"),
    "look-alike": (Batch(EVEN), types.SimpleNamespace(x=EVEN, mask=EVEN), "'mask', which was None"),
    "no leaves": ([EVEN, Batch()], [EVEN, Batch(EVEN)], "'x', which was None"),
    "static data": (Pair(EVEN, EVEN), Pair(EVEN, EVEN, 5), "context 2, but has 5"),
    "other class": (Pair(EVEN, EVEN), Batch(EVEN, EVEN), "must be a tests.containers.Pair"),
    "maxlen": (collections.deque([EVEN], 2), collections.deque([EVEN], 3), "maxlen 2, not 3"),
    "order": (ordered("a", "b"), ordered("b", "a"), "must have the keys"),
    "fields": (Point(EVEN, ODD), collections.namedtuple("Point", "b a")(EVEN, ODD), "the fields"),
    "factory": (
        collections.defaultdict(int, a=EVEN),
        collections.defaultdict(list, a=EVEN),
        "factory 'int', not 'list'",
    ),
}


@pytest.mark.parametrize("case", CONTEXTS)
def test_an_input_with_another_context_is_refused(case):
    original, other, message = CONTEXTS[case]
    exported = export(lambda value: pytree.tree_leaves(value)[0] + 1, original)
    for source in (exported, saved(exported), written(exported)):
        program = pt2kit.load(source)
        assert torch.equal(pt2kit.run(program, (original,)), EVEN + 1)
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.run(program, (other,))


def test_a_script_cannot_slip_another_context_past_the_command(pt2):
    Path("m.pt2").write_bytes(saved(export(lambda batch: batch.x + 1, Batch(EVEN))))
    Path("make.py").write_text(
        f"from {__name__} import *\ndef f():\n    return {{'inputs_0': Batch(EVEN, EVEN)}}\n"
        "def g():\n    return Batch(EVEN, EVEN)\n"
    )
    for function in "fg":
        assert "was None" in pt2("run", "m.pt2", "--input", f"make.py:{function}", status=2)


def test_repacking_keeps_what_built_in_containers_hold():
    def function(given):
        x = given["queue"][0] + 1
        groups = collections.defaultdict(collections.OrderedDict, a=x)
        return collections.deque([x], 5), groups, {Side.LEFT: x, Wing.LEFT: -x, "LEFT": x}

    given = collections.defaultdict(list, queue=collections.deque([EVEN], 3))
    exported = export(function, given)
    for source in (exported, saved(exported)):
        stock = in_stock(source)
        assert stock.call_spec == exported.call_spec
        for queue, groups, sides in (
            stock.module()(given),
            pt2kit.run(pt2kit.load(written(source))),
        ):
            assert (queue.maxlen, groups.default_factory) == (5, collections.OrderedDict)
            assert list(sides) == [Side.LEFT, Wing.LEFT, "LEFT"]
            assert torch.equal(sides[Wing.LEFT], -(EVEN + 1))


def test_a_factory_of_the_users_is_kept_but_never_handed_out():
    exported = export(lambda x: collections.defaultdict(ordered, a=x + 1), EVEN)
    program = pt2kit.load(saved(exported))
    assert on_samples(in_stock(program)).default_factory is ordered
    assert pt2kit.run(program).default_factory is None
    assert type(on_samples(pt2kit.to_exported(program))) is dict


@pytest.mark.parametrize("kind", ["class", "sparse"])
def test_every_verb_goes_on_without_samples_that_it_cannot_read(pt2, kind):
    from click.testing import CliRunner

    from pt2kit import _cli

    def function(model, given):
        return model.head(given.first if kind == "class" else given.coalesce().to_dense())

    given = Pair(EVEN, ODD) if kind == "class" else EVEN.to_sparse()
    model = Lambda(function, head=torch.nn.Linear(3, 2))
    Path("m.pt2").write_bytes(saved(torch.export.export(model, (given,))))
    for command in (
        "run m.pt2 -o out.safetensors",
        "capture m.pt2",
        "shapes m.pt2 --run",
        "compare m.pt2 m.pt2",
        "pack m.pt2 --device cpu -o out.pt2",
        "edit extract m.pt2 head -o out.pt2",
        "edit rename m.pt2 output=y -o out.pt2",
        "edit expose m.pt2 head -o out.pt2",
    ):
        result = CliRunner().invoke(_cli.pt2, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert result.stderr.count("went on without the archive's sample inputs") == 1, command
    assert load_file("out.safetensors")["output"].shape == (4, 2)
    assert torch.equal(torch.export.load("out.pt2").module()(given)[0], model(given))


def test_a_choice_between_conditions_is_a_size_like_any_other():
    def function(_, x):
        rows, columns = x.shape
        return x * torch.sym_ite(torch.sym_ite(rows > 5, columns > 2, columns > 7), 1, 2)

    sizes = {"inputs": (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)}
    program = program_of(Lambda(function), (EVEN,), dynamic_shapes=sizes)
    for x in (EVEN, randn(6, 3)):
        assert torch.equal(pt2kit.run(program, (x,)), function(None, x))
        assert torch.equal(in_stock(program).module()(x), function(None, x))
