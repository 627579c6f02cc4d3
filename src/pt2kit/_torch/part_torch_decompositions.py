"""Torch's own decompositions of one operator, and tracing a function in place of an FX node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx


def decompositions_of(namespace: str, name: str, overload: str) -> list[Callable[..., Any]]:
    """The registered decomposition, and then the composite kernel, as far as it has them."""
    from torch._decomp import decomposition_table

    packet = getattr(getattr(torch.ops, namespace), name, None)
    operator = getattr(packet, overload, None)
    if operator is None:
        return []
    found = [decomposition_table[operator]] if operator in decomposition_table else []
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if operator.has_kernel_for_dispatch_key(composite):
        found.append(operator.decompose)
    return found


def trace_in_place_of(node: fx.Node, function: Callable[..., Any]) -> fx.GraphModule:
    """The function on the node's arguments, as a graph of the node's inputs, with their sizes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        by_source = dict(zip(sources, values, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), by_source.__getitem__)
        return function(*args, **kwargs)

    # Decompositions cast with a prim, which few back ends know.
    def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)

    table = {torch.ops.prims.convert_element_type.default: cast}
    values = [source.meta["val"] for source in sources]
    traced: fx.GraphModule = make_fx(call, table, tracing_mode="symbolic")(*values)
    traced.graph.eliminate_dead_code()
    return traced
