"""Changes to a finished program that let stock torch load it back."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import torch

from pt2kit._torch.tracing import SYMBOLIC


def _nodes(exported: Any) -> Iterator[torch.fx.Node]:
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from list(module.graph.nodes)


def escape_names(exported: Any, names: set[str]) -> None:
    """Respell these names of submodules in each node's module stack. Weights keep theirs."""

    def escaped(text: str) -> str:
        for name in names:
            text = text.replace(name, re.sub(r"\W", "_", name))
        return text

    for node in _nodes(exported):
        if stack := node.meta.get("nn_module_stack"):
            node.meta["nn_module_stack"] = {
                escaped(key): (escaped(path), kind) for key, (path, kind) in stack.items()
            }


def give_blocks_results(exported: Any) -> None:
    """Make each no_grad or autocast block that returns nothing return a zero.

    Such a block can't just go, since it may write to a buffer.
    """
    for node in _nodes(exported):
        is_block = getattr(node.target, "__name__", "").startswith("wrap_with_")
        if not is_block or node.users or node.meta.get("val"):
            continue
        owner: Any = node.graph.owning_module
        body = getattr(
            owner, next(str(n.target) for n in node.all_input_nodes if n.op == "get_attr")
        )
        output = body.graph.output_node()
        with body.graph.inserting_before(output):
            zero = body.graph.call_function(torch.ops.aten.zeros.default, ([],))
        values: list[Any] = [each.meta.get("val") for each in _nodes(exported)]
        with next(value.fake_mode for value in values if hasattr(value, "fake_mode")):
            value = torch.zeros(())
        output.args = ((zero,),)
        with node.graph.inserting_after(node):
            result = node.graph.call_function(operator.getitem, (node, 0))
        zero.name = result.name = f"{node.name}_result"
        zero.meta, result.meta = node.meta | {"val": value}, node.meta | {"val": value}
        node.meta["val"] = (value,)
        body.recompile()
        owner.recompile()


def drop_constant_reads(exported: Any) -> None:
    """Remove each `.item()` of a literal. Tracing used its value, and left a node with none."""
    for node in _nodes(exported):
        is_read = node.target is torch.ops.aten.item.default and not node.users
        if is_read and not isinstance(node.meta.get("val"), SYMBOLIC):
            owner: Any = node.graph.owning_module
            node.graph.erase_node(node)
            owner.recompile()
