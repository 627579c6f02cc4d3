"""Makes a fixed size dynamic, by finding the literals that stand for it.

What comes out is a proposal. `trials` holds it to the original.
"""

import dataclasses
from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from pt2kit._edit.surgery import Surgery, is_in_reach, reachable_steps
from pt2kit._errors import RunError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand, Ref
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Expr, Symbol, Term, evaluate
from pt2kit._ir.spec import Spec
from pt2kit._runtime.axes import rules
from pt2kit._runtime.axes.fixed_size import Bounds
from pt2kit._runtime.axes.rules import Position
from pt2kit._runtime.axes.tracking import Tracked, track
from pt2kit._runtime.batch.batch_axes import step_text

_SIZE_ARGUMENTS = ("size", "shape", "sizes", "repeats")
_COPIES_A_SHAPE = ("expand_as", "view_as", "reshape_as")
_ASSUMPTIONS = (("positive", True), ("integer", True))


class Literal(Struct, frozen=True):
    """A step's `argument`, or one `item` of it, that is a multiple of the size."""

    step: Step
    argument: str
    item: int | None = None

    @property
    def operand(self) -> Operand:
        whole = self.step.node.argument(self.argument)
        return whole if self.item is None else whole[self.item]


def with_constants(program: Program, inputs: Mapping[str, int], *, all_of_them: bool) -> Tracked:
    """Follow a batch from the inputs, and from the constants that are made for each of its rows.

    A constant of one row often fits by broadcasting, so without `all_of_them` only the counters
    that index the rows are taken.
    """
    seeds: dict[str, int | Position] = dict(inputs)
    while True:
        tracked = track(program, seeds)
        more: dict[str, int | Position] = {}
        more |= dict(_counters(program, tracked)) | dict(_copied_shapes(program, tracked))
        if all_of_them:
            more |= dict(_fills(program, tracked))
        if more.keys() <= seeds.keys():
            return tracked
        seeds |= more


def _counters(program: Program, tracked: Tracked) -> Iterator[tuple[str, int]]:
    """The `arange` of each `x[arange(batch), ...]`."""
    flow, links = program.flow, tracked.links
    for step in flow.steps:
        mark = tracked.marks.get(step.reads[0]) if step.node.op.startswith("index") else None
        indices = step.node.argument("indices", ())
        for position in mark.positions[:1] if mark else ():
            index = step.value(indices[position.axis]) if position.axis < len(indices) else None
            size = links.shape(step.reads[0])[position.axis]
            if index and links.is_counter(index) and links.spec(index).numel == size:
                while (maker := flow.values[index].step) and maker.node.op != "arange":
                    index = maker.reads[0]
                yield index, 0


def _copied_shapes(program: Program, tracked: Tracked) -> Iterator[tuple[str, int]]:
    """Such as `zeros_like(x)`, which has the batch though it doesn't depend on the rows."""
    for step in program.flow.steps:
        op = rules.bare_name(step.node)
        if (op.endswith("_like") or op in _COPIES_A_SHAPE) and step.name not in tracked.marks:
            mark = tracked.marks.get(step.reads[-1 if op in _COPIES_A_SHAPE else 0])
            if mark and mark.positions and mark.positions[0].is_whole:
                yield step.name, mark.positions[0].axis


def _fills(program: Program, tracked: Tracked) -> Iterator[tuple[str, Position]]:
    """The constants that line up with the batch, where a size in the graph gave them that axis."""
    for step in program.flow.steps:
        position, op = tracked.implied.get(step.name), rules.bare_name(step.node)
        if position is None or step.name in tracked.marks:
            continue
        shape = tracked.links.shape(step.name)
        is_expanded = op in ("expand", "broadcast_to")
        if is_expanded:  # Only an axis that was 1, or wasn't there, can grow.
            before = (1,) * len(shape) + tracked.links.shape(step.reads[0])
            is_expanded = before[position.axis - len(shape)] == 1
        is_made = rules.is_fill(op) or is_expanded or (op == "repeat" and position.outer == 1)
        if is_made and any(_sizes_at(step, position, len(shape))):
            yield step.name, position


def _sizes_at(step: Step, position: Position, rank: int) -> Iterator[Literal]:
    """The argument that gives the result's size on that axis."""
    node, axis = step.node, position.axis
    op = rules.bare_name(node)
    if op == "arange":
        yield Literal(step, "end")
    elif op == "native_group_norm" and axis == 0:
        yield Literal(step, "N")
    elif op in ("slice", "narrow") and node.argument("dim", 0) % rank == axis:
        name = "end" if op == "slice" else "length"
        end = node.argument(name)
        if type(end) is int and 0 < end == step.scope.graph.spec_of(node.results[0]).shape[axis]:
            yield Literal(step, name)
    elif op in rules.RESHAPES or rules.is_fill(op) or op in ("expand", "broadcast_to", "repeat"):
        name = next((n for n in _SIZE_ARGUMENTS if type(node.argument(n)) is tuple), "")
        sizes = node.argument(name, ())
        if op == "unflatten":
            axis -= node.argument("dim") % (rank - len(sizes) + 1)
        if 0 <= axis < len(sizes) and sizes[axis] != -1:
            yield Literal(step, name, axis)


def batch_literals(program: Program, tracked: Tracked) -> list[Literal]:
    found: list[Literal] = []
    for step in program.flow.steps:
        mark = tracked.marks.get(step.name)
        if mark and mark.positions and not step.control:
            is_repeat_of_rows = step.node.op == "repeat" and step.reads[0] in tracked.marks
            if not is_repeat_of_rows:
                found += _sizes_at(step, mark.positions[0], len(tracked.links.shape(step.name)))
    return found


def length_literals(program: Program, tracked: Tracked, length: int) -> list[Literal]:
    """Masks and positions are made from the length alone, so an equal size has to count there."""
    found = []
    for step in program.flow.steps:
        if step.control or not step.defines or not program.flow.is_tensor(step.name):
            continue
        shape, mark = tracked.links.shape(step.name), tracked.marks.get(step.name)
        positions = [Position(axis) for axis, size in enumerate(shape) if size == length]
        if mark and mark.positions and not mark.lost and step.node.op != "expand":
            positions = list(mark.positions)
        literals = (own for at in positions for own in _sizes_at(step, at, len(shape)))
        found += [own for own in literals if type(own.operand) is Ref or own.operand % length == 0]
    return list(dict.fromkeys(found))


def freed(
    program: Program, inputs: Mapping[str, int], literals: list[Literal], bounds: Bounds
) -> Program:
    """The program with a new symbol on these axes of its inputs, and in place of the literals."""
    for literal in literals:
        if not is_in_reach(literal.step):
            place = step_text(program, literal.step)
            raise RunError(f"the size is fixed inside a branch or loop, in {place}")
    flow, surgery = program.flow, Surgery(program)
    first, first_axis = next(iter(inputs.items()))
    span = flow.spec(first).shape[first_axis]
    assert isinstance(span, int)
    taken = Constraints.of(program).example_sizes()
    name = next(f"s{n}" for n in range(len(taken) + 1) if f"s{n}" not in taken)
    symbol, (low, high) = Symbol(name, _ASSUMPTIONS), bounds
    example = max(span, low, 2)
    for value, axis in inputs.items():
        spec = _with_size(flow.spec(value), axis, symbol, min(example, high or example))
        surgery.specs[surgery.ref(value).name] = spec

    # As export does, the size is read once at the start, and its multiples are made there too.
    def number(target: str, **arguments: Operand) -> Ref:
        result = surgery.fresh(target.split(".")[1], Spec(kind="int"))
        return surgery.add(-1, target, arguments, result)

    multiples: dict[int, Ref] = {}

    def times(factor: int) -> Ref:
        if not multiples:
            multiples[1] = number("aten.sym_size.int", self=surgery.ref(first), dim=first_axis)
        if factor not in multiples:
            multiples[factor] = number("_operator.mul", a=multiples[1], b=factor)
        return multiples[factor]

    def scaled(step: Step, old: Operand) -> Operand:
        if type(old) is int and old % span == 0:
            return times(old // span)
        operand = surgery.operand(step, old)
        for op, other in (("mul", times(1)), ("floordiv", span))[: 1 if span == 1 else 2]:
            result = surgery.fresh(op, Spec(kind="int"))
            operand = surgery.call_before(
                step, f"_operator.{op}", {"a": operand, "b": other}, result
            )
        return operand

    changed: dict[tuple[int, str], list[Operand]] = {}
    for literal in literals:
        step, new = literal.step, scaled(literal.step, literal.operand)
        if literal.item is not None:
            whole = surgery.operand(step, step.node.argument(literal.argument))
            items = changed.setdefault((step.index, literal.argument), list(whole))
            items[literal.item] = new
            new = tuple(items)
        surgery.change(step, literal.argument, new)
    for step in reachable_steps(program):
        if step.node.op == "_assert_tensor_metadata" and step.node.argument("size") is not None:
            surgery.drop(step)
    return dataclasses.replace(surgery.finish(), ranges={**program.ranges, name: bounds})


def _with_size(spec: Spec, axis: int, symbol: Symbol, example: int) -> Spec:
    """The axes keep their order in memory."""
    shape = (*spec.shape[:axis], symbol, *spec.shape[axis + 1 :])
    examples = list(spec.example or spec.shape)
    examples[axis] = example
    is_last = (spec.memory_format or "").startswith("channels_last")
    order = [0, *range(2, len(shape)), 1] if is_last else list(range(len(shape)))
    strides: dict[int, Term] = {}
    step: Term = 1
    for own in reversed(order):
        strides[own] = step
        step = shape[own] if step == 1 else evaluate(Expr("Mul", (step, shape[own])), {})
    stride = tuple(strides[own] for own in range(len(shape)))
    return structs.replace(
        spec, shape=shape, stride=stride, storage_offset=0, example=tuple(examples)
    )
