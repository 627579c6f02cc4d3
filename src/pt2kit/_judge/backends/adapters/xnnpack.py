"""ExecuTorch with the XNNPACK delegate. What that leaves runs on the portable kernels."""

import graphlib
from pathlib import Path

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import Partition
from torch.fx.passes.infra.pass_base import PassResult

from pt2kit._judge.backends.adapters import Leftovers, Names
from pt2kit._judge.backends.adapters.portable import interface, load, whole_ranges, write

__all__ = ["convert", "interface", "load"]

_DEQUANTIZES_WEIGHT = "quantized_decomposed.dequantize_per_channel"
_QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
_DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_MOVES = """cat constant_pad_nd max_pool2d permute_copy slice_copy view_copy
    upsample_bilinear2d""".split()
_DELEGATE = "executorch_call_delegate"


@whole_ranges()
def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
    edge = to_edge_transform_and_lower(
        exported,
        transform_passes=[_prepare],
        partitioner=[_Partitioner()],
        constant_methods=names.metadata,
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


def _prepare(module: fx.GraphModule) -> PassResult:
    """Puts a functional graph in the form that the delegate counts on."""
    _drop_aliases(module.graph)
    _dequantize_for_each_user(module.graph)
    _match_scales(module.graph)
    module.recompile()
    return PassResult(module, modified=True)


def _drop_aliases(graph: fx.Graph) -> None:
    """The delegate takes none, so each `nn.Identity` would cut it in two."""
    for node in list(graph.nodes):
        is_output = any(user.op == "output" for user in node.users)
        if _operator(node) == "aten.alias_copy.default" and not is_output:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _dequantize_for_each_user(graph: fx.Graph) -> None:
    """An integer kernel swallows the node that feeds it, so a float user needs its own."""
    for node in [own for own in graph.nodes if _operator(own) == _DEQUANTIZE]:
        for user in list(node.users)[1:]:
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.node_copy(node))


def _match_scales(graph: fx.Graph) -> None:
    """A kernel that only moves integers can't rescale them, so its inputs take its result's scale.

    Rounding before such a move gives the same as rounding after it. An interpolation then differs
    by up to one level.
    """
    for node in list(graph.nodes):
        if _operator(node).removeprefix("aten.").partition(".")[0] not in _MOVES:
            continue
        sources, users = node.all_input_nodes, list(node.users)
        is_rounded = len(users) == 1 and _operator(users[0]) == _QUANTIZE
        if not is_rounded or any(_operator(source) != _DEQUANTIZE for source in sources):
            continue
        quantize = users[0]
        numbers = quantize.args[1:]
        for source in (own for own in sources if own.args[1:] != numbers):
            with graph.inserting_before(node):
                levels = graph.call_function(quantize.target, (source, *numbers))
                rescaled = graph.call_function(source.target, (levels, *numbers))
            levels.meta = source.meta | {"val": source.meta["val"].to(quantize.meta["val"].dtype)}
            rescaled.meta = dict(source.meta)
            node.replace_input_with(source, rescaled)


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
