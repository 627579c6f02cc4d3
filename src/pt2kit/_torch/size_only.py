"""Values of an ExportedProgram that depend on its inputs' sizes alone, such as a causal mask."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram


def operator_name(node: fx.Node) -> str:
    """That of an ATen operator without its overload, as in `mul`, and else ""."""
    is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
    return str(node.target).split(".")[1] if is_aten else ""


def is_same_shape(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whatever the sizes are. Comparing the symbols themselves would add a guard."""
    return list(map(str, first)) == list(map(str, second))


@contextmanager
def rewriting(exported: ExportedProgram) -> Iterator[None]:
    """Within it, the signature follows a replaced output. Afterwards, dead nodes are gone."""
    module = exported.graph_module
    for node in list(module.graph.nodes):
        if operator_name(node) == "_assert_tensor_metadata":  # It would keep its operand alive.
            module.graph.erase_node(node)
    with module._set_replace_hook(exported.graph_signature.get_replace_hook()):
        yield
    module.graph.eliminate_dead_code()
    module.recompile()


class _NeedsData(Exception):
    """The value depends on more than sizes and weights."""


class SizeOnlyValues:
    def __init__(self, exported: ExportedProgram) -> None:
        signature = exported.graph_signature
        stored = {**exported.state_dict, **exported.constants}
        self._weights = {
            s.arg.name: stored[s.target] for s in signature.input_specs if s.target in stored
        }
        self._module = exported.graph_module
        self._ranges = exported.range_constraints
        self._written: set[fx.Node] = set()
        for node in exported.graph.nodes:
            if operator_name(node) and node.target._schema.is_mutable:
                self._note_write(node)

    def _note_write(self, written: fx.Node) -> None:
        """It may write to any value that it is a view of."""
        node: Any = written
        self._written.add(node)
        while operator_name(node) and any(own.alias_info for own in node.target._schema.returns):
            node = node.args[0]
            self._written.add(node)

    def at(
        self, node: fx.Node, symbols: Sequence[Any], wishes: Sequence[int]
    ) -> tuple[Any, list[int]] | None:
        """The node's value and the symbols', which are as near to the wishes as their ranges allow.

        None if the value depends on anything else.
        """
        sizes, values = {}, []
        for symbol, wish in zip(symbols, wishes, strict=True):
            if isinstance(symbol, torch.SymInt):
                bounds = self._ranges.get(symbol.node.expr)
                wish = sizes[symbol.node.expr] = int(min(wish, bounds.upper)) if bounds else wish
            values.append(symbol if isinstance(symbol, int) else wish)
        interpreter = fx.Interpreter(self._module, garbage_collect_values=False)
        try:
            with torch.no_grad():
                return self._computed(node, interpreter, sizes), values
        except (_NeedsData, RuntimeError, IndexError, TypeError):
            return None

    def _computed(
        self, node: fx.Node, interpreter: fx.Interpreter, sizes: Mapping[object, int]
    ) -> object:
        if node not in interpreter.env:
            if isinstance(symbol := node.meta.get("val"), torch.SymInt):
                value = int(symbol.node.expr.subs(sizes))
            elif node in self._written or (
                node.op == "placeholder" and node.name not in self._weights
            ):
                raise _NeedsData
            elif node.op == "placeholder":
                value = self._weights[node.name]
            else:
                for operand in node.all_input_nodes:
                    self._computed(operand, interpreter, sizes)
                value = interpreter.run_node(node)
            interpreter.env[node] = value
        return interpreter.env[node]
