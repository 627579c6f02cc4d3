"""ExecuTorch with the XNNPACK delegate. What that leaves runs on the portable kernels."""

from pathlib import Path

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import fx
from torch.export import ExportedProgram

from pt2kit._judge.backends.adapters import Leftovers, Names
from pt2kit._judge.backends.adapters.portable import interface, load, whole_ranges, write

__all__ = ["convert", "interface", "load"]

_DEQUANTIZES_WEIGHT = "quantized_decomposed.dequantize_per_channel"
_DELEGATE = "executorch_call_delegate"


@whole_ranges()
def convert(exported: ExportedProgram, names: Names, path: Path) -> Leftovers:
    edge = to_edge_transform_and_lower(
        exported, partitioner=[XnnpackPartitioner()], constant_methods=names.metadata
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


def _operator(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _computes(node: fx.Node) -> bool:
    """Whether it is a kernel's work, and not a delegate, an unpacking or a size."""
    return _operator(node).count(".") == 2


def _module(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return next((path for path in reversed(paths) if not path.startswith("_empty_nn_module")), "")
