"""The record of module calls, carried over to the values of a decomposed program."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import structs

from pt2kit._ir.graph.aliasing import alias_sources
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.calls.boundary import is_renaming
from pt2kit._ir.calls.call_records import CallRecord
from pt2kit._ir.calls.call_records import RecordedSide
from pt2kit._ir.calls.call_records import call_records
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program


def lowered_records(
    program: Program, marked: Program, lowered: Program, marker: Callable[[Node], str]
) -> list[CallRecord]:
    """`marked` is the program with a marker on each node, which its parts in `lowered` have too.

    A write in place becomes a new value, so a tensor that was written to through another name
    before the call saw it is given up.
    """
    names = _new_names(program, marked, lowered, marker)
    flow, records = program.flow, call_records(program)

    def carried(side: RecordedSide, time: int) -> RecordedSide:
        def new(old: str) -> str:
            old = flow.synonyms.get(old, "")
            if old not in names:
                return ""
            maker = flow.values[old].step
            made = maker.index if maker else -1
            is_stale = any(made < index <= time for index in program.calls.memory.writers(old))
            return "" if is_stale else names[old]

        return structs.replace(side, values=tuple(map(new, side.values)))

    return [
        structs.replace(
            record,
            inputs=carried(record.inputs, call.entry.index - 1),
            outputs=carried(record.outputs, call.steps[-1].index),
        )
        for call in program.calls.all
        if (record := records.get((call.path, call.frame.number)))
    ]


def _new_names(
    program: Program, marked: Program, lowered: Program, marker: Callable[[Node], str]
) -> dict[str, str]:
    """A step's results are those of the last of its parts that makes tensors like them."""
    parts: dict[str, list[Step]] = defaultdict(list)
    for step in lowered.flow.steps:
        parts[marker(step.node)].append(step)
    names = _input_names(program, lowered)
    for step, twin in zip(_operators(program), _operators(marked), strict=True):
        if _writes_to_view(program, step):
            continue
        # The parts of a node in a block have the marker of the block, which holds only that node.
        blocks = [s.node for s in twin.scope.lineage() if s.node and s.kind == "block"]
        own = [part for node in (*blocks, twin.node) for part in parts[marker(node)]]
        wanted = _outlines(program, step)
        if alike := [part for part in own if _outlines(lowered, part) == wanted]:
            names.update(zip(step.defines, alike[-1].defines, strict=True))
        elif is_renaming(program, step) and not program.calls.memory.writers(step.reads[0]):
            names[step.defines[0]] = names.get(step.reads[0], "")
    return names


def _input_names(program: Program, lowered: Program) -> dict[str, str]:
    weights = {name: value for value, name in lowered.weight_inputs.items()}
    names = {v: weights[name] for v, name in program.weight_inputs.items() if name in weights}
    pairs = zip(program.user_inputs.values(), lowered.user_inputs.values(), strict=True)
    return names | {a.name: b.name for a, b in pairs if isinstance(a, Ref) and isinstance(b, Ref)}


def _operators(program: Program) -> list[Step]:
    return [s for s in program.flow.steps if not (s.control and s.control.kind == "block")]


def _outlines(program: Program, step: Step) -> list[object]:
    """Each result's dtype and fixed sizes. Lowering may name a dynamic size anew."""
    specs = map(program.flow.spec, step.defines)
    return [(s.dtype, [n if type(n) is int else None for n in s.shape]) for s in specs]


def _writes_to_view(program: Program, step: Step) -> bool:
    """Such a step's last parts rebuild the view's base, which is not its result."""
    maker: Step | None = step
    while maker and is_in_place(maker.node) and maker.reads:
        maker = program.flow.values[maker.reads[0]].step
    return maker is not None and maker is not step and bool(alias_sources(maker))
