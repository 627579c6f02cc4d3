"""From an error about a finished graph back to a module and a line."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pt2kit._export.check.advice import Fault, describe
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import Subject, try_export
from pt2kit._export.eager.walker import SeenCall
from pt2kit._ir.graph.nodes import frames
from pt2kit._runtime.bridge.frames import ROOT, Place, causes, frames_of, is_plumbing


def failing_node(error: BaseException) -> torch.fx.Node | None:
    """The node that torch was working on when it raised."""
    for cause in causes(error):
        for frame, _ in frames_of(cause):
            for name in ("node", "n"):
                node = frame.f_locals.get(name)
                if isinstance(node, torch.fx.Node) and node.op == "call_function":
                    return node
    return None


def node_place(node: torch.fx.Node | None, case: Case) -> Place | None:
    """The line that the tracer noted, if the node kept its name, or else the one torch noted."""
    for candidate in _with_inner(node) if node else ():
        noted = case.nodes.get(candidate.name)
        stack = frames(candidate.meta.get("stack_trace") or "")
        own = [frame for frame in stack if not is_plumbing(frame.file)]
        for key, (path, _) in reversed((candidate.meta.get("nn_module_stack") or {}).items()):
            count = key.rpartition("@")[2]
            call = case.eager.calls.get((path, int(count) if count.isdecimal() else 0))
            if noted and noted.call[0] == path:
                return noted
            if call and (own or call.parent):
                return Place(call.id, own[-1].file, own[-1].line) if own else call.site
    return None


def unplaced(case: Case, cause: str, error: Exception, step: Callable[[Any], Any]) -> list[Fault]:
    """For an error that came after tracing. `step` does to a program what returned that error."""
    details = {"error": describe(list(causes(error))[-1])}
    if place := node_place(failing_node(error), case):
        return [Fault(cause, place, error, details)]

    def fails(*call: Any) -> bool:
        outcome = try_export(*call)
        outcome = outcome if isinstance(outcome, Exception) else step(outcome)
        return isinstance(outcome, Exception) and describe(outcome)[:40] == describe(error)[:40]

    return [Fault(cause, call.place, error, details) for call in deepest_failing(case, fails)]


def _with_inner(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    """The nodes inside a block such as no_grad say more than the block's own does."""
    for operand in node.all_input_nodes:
        inner = getattr(node.graph.owning_module, str(operand.target), None)
        if operand.op == "get_attr" and isinstance(inner, torch.fx.GraphModule):
            yield from (each for each in inner.graph.nodes if each.op == "call_function")
    yield node


def deepest_failing(case: Case, fails: Callable[[Any, Any, Any], bool]) -> list[SeenCall]:
    """For an error with no place: the deepest calls for which `fails(module, args, kwargs)`."""
    alone = Alone(case.subject, fails)

    def descend(call: SeenCall) -> list[SeenCall]:
        failing = filter(alone.fails, call.children)
        return [deep for child in failing for deep in descend(child)] or [call]

    return descend(case.eager.calls[ROOT])


class Alone:
    """Tries calls on their own, with their recorded inputs, and only one of several alike."""

    def __init__(self, subject: Subject, fails: Callable[[Any, Any, Any], bool]) -> None:
        self._subject, self._fails = subject, fails
        self._known: dict[str, bool] = {}

    def fails(self, call: SeenCall) -> bool:
        if call.inputs is None:
            return False
        self._subject.reset()
        settings = [
            (type(module), [(k, v) for k, v in vars(module).items() if isinstance(v, bool | str)])
            for module in call.module.modules()
        ]
        flags = [leaf for leaf in call.inputs.leaves if isinstance(leaf, int | float | str | None)]
        key = repr((call.module, settings, flags, call.inputs.shapes()))
        if key not in self._known:
            self._known[key] = self._fails(call.module, *call.inputs.rebuilt())
        return self._known[key]
