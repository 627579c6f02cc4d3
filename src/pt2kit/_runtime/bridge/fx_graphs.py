"""Renaming and retracing plain FX graphs."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from pt2kit._edit.part_edit_naming import check_name
from pt2kit._edit.part_edit_naming import displaced
from pt2kit._edit.part_edit_naming import report_moves
from pt2kit._errors import InputError
from pt2kit._torch.part_torch_fx import current_tracer_graph
from pt2kit._torch.part_torch_fx import rename_traced_arguments
from pt2kit._torch.part_torch_fx import reserve_name

_MEASURED = ("val", "tensor_meta", "example_value", "unbacked_bindings", "type", "spec")


def rename_node(node: fx.Node, name: str) -> dict[str, str]:
    """Give the node this very name. Its holder moves to the next free numbered one.

    A placeholder's target follows its name, so call `recompile()` afterwards.

    Args:
        node: A node of a `torch.fx` graph.
        name: Its new name.

    Returns:
        The holder's move as `{old: new}`, if there was one.

    Raises:
        InputError: The name isn't valid.

    Example:
        gm = torch.fx.symbolic_trace(torch.nn.Linear(4, 2))
        pt2kit.fx.rename_node(next(iter(gm.graph.nodes)), "features")
    """
    return _rename(node.graph, {node.name: name})


def match_input_names(gm: fx.GraphModule, reference: fx.GraphModule) -> fx.GraphModule:
    """Give the placeholders the names and targets of the reference's, and recompile.

    Args:
        gm: The module to change, in place.
        reference: The module whose names it takes.

    Returns:
        `gm`.

    Raises:
        InputError: They differ in their number of inputs.

    Example:
        gm = torch.fx.symbolic_trace(lambda x: x + 1)
        pt2kit.fx.match_input_names(gm, torch.fx.symbolic_trace(lambda image: image))
    """
    own, theirs = (g.find_nodes(op="placeholder") for g in (gm.graph, reference.graph))
    if len(own) != len(theirs):
        raise InputError(
            f"the graphs have {len(own)} and {len(theirs)} inputs, so their names can't be matched"
        )
    _rename(gm.graph, {a.name: b.name for a, b in zip(own, theirs, strict=True)})
    for node, model in zip(own, theirs, strict=True):
        node.target = model.target
    gm.recompile()
    return gm


def _rename(graph: fx.Graph, wanted: Mapping[str, str]) -> dict[str, str]:
    for old, new in wanted.items():
        if old != new:
            check_name(new)
    moves = displaced((node.name for node in graph.nodes), wanted)
    names = {**wanted, **moves}
    targets = {}
    for node in graph.nodes:
        if node.name in names:
            reserve_name(node, names[node.name])
            if node.op == "placeholder":
                stars = "*" * str(node.target).count("*")
                targets[str(node.target)] = node.target = stars + node.name
    rename_traced_arguments(graph, targets)
    report_moves(moves)
    return moves


def retrace(
    gm: fx.GraphModule, *args: Any, decompositions: Mapping[Any, Callable[..., Any]] | None = None
) -> fx.GraphModule:
    """`make_fx`, with each new node given the metadata of the node that it came from.

    Args:
        gm: The module to trace.
        args: Its inputs. They keep their names, unless nesting changes their number.
        decompositions: A table of decompositions, as `make_fx` takes.

    Returns:
        A new `GraphModule`.

    Raises:
        Exception: Whatever the graph or `make_fx` raises on these inputs.

    Example:
        gm = torch.fx.symbolic_trace(torch.nn.Linear(4, 2))
        traced = pt2kit.fx.retrace(gm, torch.zeros(3, 4))
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    def call(*inputs: Any) -> Any:
        return _Tagger(gm).run(*inputs)

    traced: fx.GraphModule = make_fx(call, decomposition_table=decompositions)(*args)
    own, theirs = (module.graph.find_nodes(op="placeholder") for module in (traced, gm))
    if len(own) == len(theirs):
        _rename(traced.graph, {a.name: b.name for a, b in zip(own, theirs, strict=True)})
        for node, model in zip(own, theirs, strict=True):
            node.meta = _provenance(model) | node.meta
    traced.meta = gm.meta | traced.meta
    traced.recompile()
    return traced


def _provenance(node: fx.Node) -> dict[str, Any]:
    return {key: value for key, value in node.meta.items() if key not in _MEASURED}


class _Tagger(fx.Interpreter):
    """Runs under the tracer, and marks the nodes that each of its own gives rise to."""

    def run_node(self, n: fx.Node) -> Any:
        graph = current_tracer_graph()
        last = next(iter(reversed(graph.nodes)), None)
        result = super().run_node(n)
        for node in reversed(graph.nodes):
            if node is last:
                break
            node.meta |= _provenance(n)
        return result
