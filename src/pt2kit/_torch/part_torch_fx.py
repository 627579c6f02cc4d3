"""The parts of FX that have no public interface."""

from collections.abc import Mapping
from typing import Any


def reserve_name(node: Any, name: str) -> None:
    """Name a node, so that code generation uses the name and no later node is given it."""
    namespace = node.graph._graph_namespace
    node.name = namespace._obj_to_name[node] = name
    namespace._used_names.add(name)


def rename_traced_arguments(graph: Any, names: Mapping[str, str]) -> None:
    """A graph that flattens nested inputs keeps `forward`'s argument names apart."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is not None:
        arguments = [names.get(name, name) for name in info.orig_args]
        graph._codegen.pytree_info = info._replace(orig_args=arguments)


def current_tracer_graph() -> Any:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode: Any = get_proxy_mode()
    return mode.tracer.graph
