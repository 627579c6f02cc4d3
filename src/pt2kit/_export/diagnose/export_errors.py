"""From an error about a finished graph, or one of strict export, back to a module and a line."""

import ast
import sys
from collections.abc import Callable, Iterator

import torch

from pt2kit._export.check.advice import Fault, describe
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import Subject, try_export
from pt2kit._export.eager.walker import LineLog, SeenCall
from pt2kit._ir.graph.nodes import frames
from pt2kit._runtime.bridge.frames import (
    ROOT,
    Place,
    causes,
    frames_of,
    is_installed,
    is_plumbing,
    parsed,
)
from pt2kit._torch.containers import Args, Kwargs, flatten
from pt2kit._torch.tracing import NEEDS_DATA

_MOST_ROUNDS = 12
# Dynamo follows NumPy, int() and len(), but these stop both sorts of export.
_SHARED = ("data-dependent-branch", "missing-fake-kernel")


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


def unplaced(
    case: Case, cause: str, error: Exception, step: Callable[[torch.export.ExportedProgram], object]
) -> list[Fault]:
    """For an error that came after tracing. `step` does to a program what returned that error."""
    details = {"error": describe(list(causes(error))[-1])}
    if place := node_place(failing_node(error), case):
        return [Fault(cause, place, error, details)]

    def fails(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
        outcome: object = try_export(module, args, kwargs)
        if isinstance(outcome, torch.export.ExportedProgram):
            outcome = step(outcome)
        return isinstance(outcome, Exception) and describe(outcome)[:40] == describe(error)[:40]

    return [Fault(cause, call.place, error, details) for call in deepest_failing(case, fails)]


def _with_inner(node: torch.fx.Node) -> Iterator[torch.fx.Node]:
    """The nodes inside a block such as no_grad say more than the block's own does."""
    for operand in node.all_input_nodes:
        inner = getattr(node.graph.owning_module, str(operand.target), None)
        if operand.op == "get_attr" and isinstance(inner, torch.fx.GraphModule):
            yield from (each for each in inner.graph.nodes if each.op == "call_function")
    yield node


def deepest_failing(
    case: Case, fails: Callable[[torch.nn.Module, Args, Kwargs], bool]
) -> list[SeenCall]:
    """For an error with no place: the deepest calls for which `fails(module, args, kwargs)`."""
    alone = Alone(case.subject, fails)

    def descend(call: SeenCall) -> list[SeenCall]:
        failing = filter(alone.fails, call.children)
        return [deep for child in failing for deep in descend(child)] or [call]

    return descend(case.eager.calls[ROOT])


class Alone:
    """Tries calls on their own, with their recorded inputs, and only one of several alike."""

    def __init__(
        self, subject: Subject, fails: Callable[[torch.nn.Module, Args, Kwargs], bool]
    ) -> None:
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


def strict_faults(case: Case, error: Exception, traced: list[Fault]) -> list[Fault]:
    """Every reason why strict export fails. Dynamo can't be helped past one, so it is run anew.

    `traced` has the faults of non-strict export, which name a cause better than dynamo does.
    """
    subject, eager = case.subject, case.eager
    shared = [fault for fault in traced if fault.kind in _SHARED]
    if any(type(leaf) in case.opaque for leaf in eager.inputs.leaves()):
        return shared  # Dynamo can't even start.
    log = LineLog()
    subject.run(eager.inputs, watch=log.attach)
    faults: list[Fault] = []
    outcome = subject.export(case.visible(eager.inputs), strict=True) if case.opaque else error
    for _ in range(_MOST_ROUNDS):
        if not isinstance(outcome, Exception) or (case.opaque and _line(outcome) is None):
            break
        new = _located(case, log, outcome, traced)
        if all(fault.place in [known.place for known in faults] for fault in new):
            break
        faults += new
        guilty = {fault.place.call[0] for fault in faults}
        if "" in guilty:
            break
        subject.reset()
        for path in guilty:
            _stand_in([call for call in eager.calls.values() if call.id[0] == path])
        outcome = try_export(subject.model, *case.visible(eager.inputs).copied(), strict=True)
    return faults + shared


def _located(case: Case, log: LineLog, error: Exception, traced: list[Fault]) -> list[Fault]:
    """Place an error of strict export, which names a line but no call.

    A known fault on that line is reused. Otherwise the calls that ran the line in eager mode are
    exported alone, to see which fail alike. With no such call, the deepest failing one is blamed.
    """
    line = _line(error)
    same_line = [fault for fault in traced if (fault.place.file, fault.place.line) == line]
    if same_line:
        return [Fault(fault.cause, fault.place, error, fault.details) for fault in same_line]
    cause = "number" if any(isinstance(each, NEEDS_DATA) for each in causes(error)) else "strict"

    def fails(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
        outcome = try_export(module, args, kwargs, strict=True)
        return type(outcome) is type(error) and _line(outcome) == line

    ran = [
        case.eager.calls[id_]
        for id_, moments in log.moments.items()
        if id_ in case.eager.calls and any(moment.next == line for moment in moments)
    ]
    if line is None or not ran:
        calls = deepest_failing(case, fails)
        return [Fault(cause, Place(c.id, *line) if line else c.place, error) for c in calls]
    guilty = list(filter(Alone(case.subject, fails).fails, ran)) if len(ran) > 1 else ran
    return [Fault(cause, Place(call.id, *line), error) for call in guilty or ran[:1]]


def _line(error: BaseException) -> tuple[str, int] | None:
    stack = [(f.filename, f.lineno) for f in getattr(error, "real_stack", None) or ()]
    stack = stack or [(frame.file, frame.line) for frame in frames(str(error))]
    return next((pair for pair in reversed(stack) if not is_plumbing(pair[0])), None)


def _stand_in(calls: list[SeenCall]) -> None:
    """Makes a module return what it did in eager mode for inputs of the same shapes."""
    outputs = {
        tuple(call.inputs.shapes()): call.output.rebuilt()
        for call in calls
        if call.inputs and call.output
    }

    def forward(*args: object, **kwargs: object) -> object:
        leaves = flatten((args, kwargs))[0]
        shapes = tuple(tuple(leaf.shape) for leaf in leaves if hasattr(leaf, "shape"))
        return outputs.get(shapes, first)

    if outputs:
        first = next(iter(outputs.values()))
        calls[0].module.forward = forward


def wrapping_line(forward: object) -> Place | None:
    """The assignment to `forward`, if the file of the function in its partial has just one."""
    file = getattr(getattr(getattr(forward, "func", None), "__code__", None), "co_filename", "")

    def assigns(node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and (node.attr, type(node.ctx)) == (
            "forward",
            ast.Store,
        )

    return _only_line(file, assigns)


def scripting_line(model: torch.jit.ScriptModule) -> Place | None:
    """The call that compiled it, if the user's file that defines its class has just one."""
    parts = str(model._c._type().qualified_name()).split(".")[:-1]
    name = ".".join(part for part in parts if not part.lstrip("_").startswith("torch_"))
    file = getattr(sys.modules.get(name or "__main__"), "__file__", None) or ""

    def compiles(node: ast.expr) -> bool:
        function = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        return function.endswith(("jit.script", "jit.trace", "jit.load"))

    return None if is_installed(file) else _only_line(file, compiles)


def _only_line(file: str, is_wanted: Callable[[ast.expr], bool]) -> Place | None:
    """It ran before the check did, so only the source can say where."""
    nodes = ast.walk(parsed(file))
    lines = {node.lineno for node in nodes if isinstance(node, ast.expr) and is_wanted(node)}
    return Place(ROOT, file, lines.pop()) if len(lines) == 1 else None
