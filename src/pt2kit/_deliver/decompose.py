"""Decomposes a program to Core ATen, and carries its record of module calls over."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping

from msgspec import structs

from pt2kit._edit.portability import retargeted
from pt2kit._edit.rebuild import Rebuild, map_graph
from pt2kit._edit.rename import rename_with_moves
from pt2kit._errors import RunError, first_line
from pt2kit._ir.calls.boundary import is_renaming
from pt2kit._ir.calls.call_records import CallRecord, RecordedSide, call_records, with_records
from pt2kit._ir.graph.aliasing import alias_sources, is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node, Ref
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.weights import Role
from pt2kit._notices import quiet_logs
from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._runtime.executor.machine import KERNEL_ERRORS

_PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


def decompose(program: Program) -> Program:
    """`pt2kit.decompose`, for a program that is loaded.

    Torch does the lowering, and carries only some metadata through it. So each node goes in with a
    mark in its stack trace, and each new node takes the metadata of the one whose mark it has.
    """
    marked, origins = _marked(program)
    exported = as_exported(marked, None, copy=False)
    try:
        with quiet_logs(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            lowered = from_exported(exported.run_decompositions(), program.name)
    except KERNEL_ERRORS as error:
        raise RunError(f"torch can't decompose this program: {first_line(error)}") from error
    if lowered.home_device != program.home_device:
        lowered = retargeted(lowered, program.home_device)

    def restored(node: Node) -> Node:
        origin = origins.get(_marker(node), {})
        own = {k: v for k, v in node.metadata.items() if k not in (*_PROVENANCE, "from_node")}
        return structs.replace(
            node, metadata=own | {k: origin[k] for k in _PROVENANCE if k in origin}, position=-1
        )

    result = dataclasses.replace(
        lowered,
        graph=map_graph(lowered.graph, restored),
        weights={name: program.weights.get(name, new) for name, new in lowered.weights.items()},
        in_tree=program.in_tree,
        out_tree=program.out_tree,
        argument_names=program.argument_names,
        output_names=program.output_names,
        guards=Constraints.of(program).guards_by_position(),
        modules=dict.fromkeys(program.modules),
        read_samples=program.read_samples,
        origin=structs.replace(program.origin, verifiers=lowered.origin.verifiers),
    )
    result = _with_sources(result)
    if call_records(program):
        result = with_records(result, lowered_records(program, marked, lowered, _marker))
    return validate_edit(_with_input_names(result, program))


def _marker(node: Node) -> str:
    return node.metadata.get("stack_trace", "").strip().rpartition("\n")[2].strip()


def _with_sources(program: Program) -> Program:
    """Torch adds nodes that read sizes and write results back. They take a neighbour's line."""
    flow = program.flow
    nodes = []
    for step in flow.root.steps:
        node = step.node
        if "stack_trace" not in node.metadata:
            makers = [flow.values[name].step for name in reversed(step.reads)]
            users = [user for name in step.defines for user in flow.users[name]]
            others = (other.node.metadata for other in (*makers, *users) if other)
            donor = next((metadata for metadata in others if "stack_trace" in metadata), {})
            # A size is read at the very start, which is no part of the module that uses it.
            keys = _PROVENANCE if any(makers) else ("stack_trace",)
            node = structs.replace(
                node, metadata={**{k: donor[k] for k in keys if k in donor}, **node.metadata}
            )
        nodes.append(node)
    return dataclasses.replace(program, graph=structs.replace(program.graph, nodes=tuple(nodes)))


def _marked(program: Program) -> tuple[Program, dict[str, Mapping[str, str]]]:
    """The program with a number for each node's stack trace, which torch passes on to its parts.

    Torch gives the parts of a block the metadata of the block, so each node gets its own block.
    """
    origins: dict[str, Mapping[str, str]] = {}

    def mark(node: Node) -> Node:
        marker = f"node {len(origins)}"
        origins[marker] = node.metadata
        return structs.replace(node, metadata={**node.metadata, "stack_trace": marker})

    graph = program.graph
    if any(step.control and step.control.kind == "block" for step in program.flow.steps):
        graph = Rebuild(program).whole(split_blocks=True)
    modules = dict.fromkeys(program.modules)
    return dataclasses.replace(program, graph=map_graph(graph, mark), modules=modules), origins


def _with_input_names(lowered: Program, program: Program) -> Program:
    now, before = (
        [b.target for b in p.input_bindings if b.role is Role.USER_INPUT]
        for p in (lowered, program)
    )
    names = {
        f"%{a}": b
        for a, b in zip(now, before, strict=True)
        if a != b and a in lowered.flow.root.names
    }
    return rename_with_moves(lowered, names)[0] if names else lowered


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
