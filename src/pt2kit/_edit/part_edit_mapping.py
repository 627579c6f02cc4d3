"""Applies one change throughout a graph and its subgraphs."""

from collections.abc import Callable

from msgspec import structs

from pt2kit._ir.graph.nodes import Graph
from pt2kit._ir.graph.nodes import Node
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Subgraph
from pt2kit._ir.graph.nodes import map_leaves
from pt2kit._ir.program import ModuleSignature, Program
from pt2kit._ir.spec import Spec


def map_operands(node: Node, change: Callable[[Operand], Operand]) -> Node:
    """The node with `change` applied to each leaf of its arguments and results."""
    arguments = tuple(structs.replace(a, value=map_leaves(a.value, change)) for a in node.arguments)
    return structs.replace(node, arguments=arguments, results=map_leaves(node.results, change))


def map_graph(
    graph: Graph,
    change_node: Callable[[Node], Node],
    change_spec: Callable[[Spec], Spec] | None = None,
) -> Graph:
    def inside(operand: Operand) -> Operand:
        if isinstance(operand, Subgraph):
            return Subgraph(operand.name, map_graph(operand.graph, change_node, change_spec))
        return operand

    nodes = (map_operands(node, inside) if node.subgraphs else node for node in graph.nodes)
    specs = (
        {name: change_spec(spec) for name, spec in graph.specs.items()}
        if change_spec
        else graph.specs
    )
    return structs.replace(graph, nodes=tuple(map(change_node, nodes)), specs=specs)


def map_signatures(
    program: Program, change: Callable[[Operand], Operand]
) -> dict[str, ModuleSignature | None]:
    """The program's modules, with `change` applied to the values in their preserved signatures."""
    return {
        path: call
        and structs.replace(
            call, inputs=map_leaves(call.inputs, change), outputs=map_leaves(call.outputs, change)
        )
        for path, call in program.modules.items()
    }
