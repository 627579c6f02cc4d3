"""Every reason why strict export fails. Dynamo can't be helped past one, so it is run anew."""

from typing import Any

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.subject import try_export
from pt2kit._export.diagnose.node_lines import Alone, deepest_failing
from pt2kit._export.eager.walker import LineLog, SeenCall
from pt2kit._ir.graph.nodes import frames
from pt2kit._runtime.bridge.frames import Place, causes, is_plumbing
from pt2kit._torch.containers import flatten
from pt2kit._torch.tracing import NEEDS_DATA

_MOST_ROUNDS = 12
# Dynamo follows NumPy, int() and len(), but these stop both sorts of export.
_SHARED = ("data-dependent-branch", "missing-fake-kernel")


def strict_faults(case: Case, error: Exception, traced: list[Fault]) -> list[Fault]:
    """`traced` has the faults of non-strict export, which name a cause better than dynamo does."""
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

    def fails(*call: Any) -> bool:
        outcome = try_export(*call, strict=True)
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

    def forward(*args: Any, **kwargs: Any) -> Any:
        leaves = flatten((args, kwargs))[0]
        shapes = tuple(tuple(leaf.shape) for leaf in leaves if hasattr(leaf, "shape"))
        return outputs.get(shapes, first)

    if outputs:
        first = next(iter(outputs.values()))
        calls[0].module.forward = forward
