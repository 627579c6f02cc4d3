"""What a traced tensor or symbol is for the example, found by running the graph built so far."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from pt2kit._export.eager.values import is_dense
from pt2kit._torch import live_graph, tracing
from pt2kit._torch.containers import flatten
from pt2kit._torch.memory import storage_id


class ExampleValues:
    """Nothing runs until a value is asked for, and each node runs once.

    The nodes run in a thread of their own, since tracing is a state of the thread.
    """

    def __init__(self, worker: ThreadPoolExecutor) -> None:
        self._worker = worker
        self._tracer = live_graph.tracer()
        self._given: dict[Node, tuple[torch.Tensor, bool]] = {}
        self._values: dict[Node, Any] = {}
        self._symbols: dict[Any, Any] = {}
        self.traced_numbers: dict[Any, Any] = {}
        self.varying_symbols: set[Any] = set()
        self._varying: set[Node] = set()
        self._varying_memory: set[int] = set()

    def give(self, traced: object, real: Any, *, varies: bool) -> None:
        """Pair an input of the graph with its value. One that `varies` isn't a fixed weight."""
        if isinstance(traced, torch.Tensor) and (node := live_graph.node_of(traced, self._tracer)):
            self._given[node] = real, varies

    def real(self, value: Any) -> Any:
        """The example's value of a traced tensor or number. Anything else as it is."""
        if isinstance(value, tracing.SYMBOLIC):
            number = tracing.expression_of(value).xreplace(self.symbols())
            return float(number) if isinstance(value, torch.SymFloat) else int(number)
        if not live_graph.is_traced(value):
            return value
        node = live_graph.node_of(value, self._tracer)
        self.run(self._catch_up)
        return self._values[node] if node else live_graph.constant_of(value)

    def varies(self, tensor: torch.Tensor) -> bool:
        """Whether an input, the model's state or a random draw has a part in the tensor."""
        node = live_graph.node_of(tensor, self._tracer)
        self.run(self._catch_up)
        return node is not None and self.run(lambda: self._varies(node)) is True

    def symbols(self) -> dict[Any, Any]:
        self.run(self._catch_up)
        return self._symbols

    def run(self, function: Callable[[], Any]) -> Any:
        """Call a function on real tensors, out of the tracer's sight."""
        return self._worker.submit(function).result()

    def _catch_up(self) -> None:
        for node in self._tracer.graph.nodes:
            if node in self._values:
                continue
            is_last = node.next.op == "root"
            if is_last and node.op == "call_function" and "val" not in node.meta:
                return  # The operator that is asking.
            value = self._values[node] = self._computed(node)
            known = set(self._symbols)
            self._bind(node.meta.get("val"), value)
            is_given = self._given.get(node, (None, False))[1]
            if is_given or self._draws(node) or any(map(self._varies, node.all_input_nodes)):
                self._varying.add(node)
                self._varying_memory.update(_memory(value))
                self.varying_symbols.update(self._symbols.keys() - known)

    def _computed(self, node: Node) -> Any:
        if node in self._given:
            real, varies = self._given[node]
            return real.detach().clone() if varies else real.detach()
        if node.op == "placeholder":
            value = node.meta.get("val")
            return None if isinstance(value, torch.Tensor) else tracing.example_value(value)
        if node.op == "get_attr":
            value = live_graph.constant_of(attrgetter(str(node.target))(self._tracer.root))
            return value.detach().clone() if isinstance(value, torch.Tensor) else value
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    def _draws(self, node: Node) -> bool:
        is_off = "dropout" in str(node.target) and node.args[-1] is False
        return live_graph.draws(node.target) and not is_off

    def _varies(self, node: Node) -> bool:
        """Memory counts too, since a write through a view is no edge of the graph."""
        memory = _memory(self._values[node])
        return node in self._varying or not self._varying_memory.isdisjoint(memory)

    def _bind(self, traced: Any, real: Any) -> None:
        for ours, theirs in zip(flatten(traced)[0], flatten(real)[0], strict=False):
            pairs = [(ours, theirs)]
            if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
                pairs = list(zip(ours.shape, theirs.shape, strict=False))
            for number, value in pairs:
                symbol = tracing.expression_of(number)
                if isinstance(symbol, sympy.Eq) and symbol.rhs == 1:  # How a bool is kept.
                    symbol = symbol.lhs
                if symbol is not None and symbol.is_Symbol and isinstance(value, int | float):
                    exact = sympy.Float(value) if type(value) is float else sympy.Integer(+value)
                    self._symbols.setdefault(symbol, exact)
                    self.traced_numbers.setdefault(symbol, number)


def _memory(value: Any) -> list[int]:
    return [storage_id(leaf) for leaf in flatten(value)[0] if is_dense(leaf) and leaf.numel()]
