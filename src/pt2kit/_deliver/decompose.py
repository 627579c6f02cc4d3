"""Lowering to Core ATen, with torch's own decompositions."""

import dataclasses
import warnings
from collections.abc import Mapping

from msgspec import structs

from pt2kit._runtime.bridge.from_exported import from_exported
from pt2kit._deliver.part_bridge_lowered_records import lowered_records
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._edit.part_edit_mapping import map_graph
from pt2kit._edit.rebuild import Rebuild
from pt2kit._edit.rename import rename_with_moves
from pt2kit._edit.portability import retargeted
from pt2kit._errors import RunError, first_line
from pt2kit._ir.calls.call_records import call_records
from pt2kit._ir.calls.call_records import with_records
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.weights import Role
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._torch.serde import quiet_logs

_PROVENANCE = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


def decompose(program: Program, *, trust: bool = False) -> Program:
    """`pt2kit.decompose`, for a program that is loaded.

    Torch does the lowering, and carries only some metadata through it. So each node goes in with a
    mark in its stack trace, and each new node takes the metadata of the one whose mark it has.
    """
    marked, origins = _marked(program)
    exported = as_exported(marked, None, trust, copy=False)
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
