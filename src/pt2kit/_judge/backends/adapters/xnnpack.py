"""ExecuTorch with the XNNPACK delegate. What that leaves runs on the portable kernels."""

import graphlib
from pathlib import Path

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import Partition

from pt2kit._judge.backends.adapters import Leftovers, Names
from pt2kit._judge.backends.adapters.portable import interface, load, whole_ranges, write

__all__ = ["convert", "interface", "load"]

_DEQUANTIZES_WEIGHT = "quantized_decomposed.dequantize_per_channel"
_DELEGATE = "executorch_call_delegate"


@whole_ranges()
def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
    edge = to_edge_transform_and_lower(
        exported, partitioner=[_Partitioner()], constant_methods=names.metadata
    )
    root = edge.exported_program().graph_module
    graphs = [module.graph for module in root.modules() if isinstance(module, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
    outside = tuple((_module(node), _operator(node)) for node in calls if _computes(node))
    in_float = {module for module, operator in outside if operator.startswith(_DEQUANTIZES_WEIGHT)}
    leftovers = Leftovers(
        partitions=sum(_operator(node) == _DELEGATE for node in calls),
        nodes=outside,
        integer_layers=frozenset(
            name
            for name, own in names.layers.items()
            if own.activations != "float" and own.module not in in_float
        ),
    )
    write(edge, path)
    return leftovers


class _Partitioner(XnnpackPartitioner):  # type: ignore[misc]
    """It delegates the same nodes. ExecuTorch tries to merge each pair of them, for minutes."""

    def generate_partitions(self, exported: ExportedProgram) -> list[Partition]:
        try:
            stages = _stages(exported.graph, self.get_matched_nodes_from_configs(exported))
        except graphlib.CycleError:  # A group reads what is computed from one of its own nodes.
            return list(super().generate_partitions(exported))
        return [Partition(number, nodes) for number, nodes in enumerate(stages)]


def _stages(graph: fx.Graph, groups: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """Merges the groups of nodes into few, none of which waits for a result of its own.

    A group's stage counts the returns to the delegate on the longest way to it. So any way that
    leaves a stage and comes back ends in a later one.
    """
    numbers = {node: number for number, group in enumerate(groups) for node in group}
    sources: dict[int | fx.Node, set[int | fx.Node]] = {}
    for node in graph.nodes:
        own = numbers.get(node, node)
        read = (source for source in node.all_input_nodes if source.op != "placeholder")
        sources.setdefault(own, set()).update(numbers.get(source, source) for source in read)
        sources[own].discard(own)

    stage: dict[int | fx.Node, int] = {}
    merged: dict[int, list[fx.Node]] = {}
    for own in graphlib.TopologicalSorter(sources).static_order():
        # The delegate's stages are even, and the others odd.
        latest = max((stage[source] for source in sources[own]), default=-1)
        stage[own] = latest + (latest + (not isinstance(own, int))) % 2
        if isinstance(own, int):
            merged.setdefault(stage[own], []).extend(groups[own])
    return list(merged.values())


def _operator(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _computes(node: fx.Node) -> bool:
    """Whether it is a kernel's work, and not a delegate, an unpacking or a size."""
    return _operator(node).count(".") == 2


def _module(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return next((path for path in reversed(paths) if not path.startswith("_empty_nn_module")), "")
