"""Why a program that exported gives other results than its model."""

from typing import Any

import torch

from pt2kit._check.advice import Fault
from pt2kit._check.culprit import departures
from pt2kit._check.lines import LineLog, parting, parting_step
from pt2kit._check.places import ROOT, CallId, Place
from pt2kit._check.subject import Run
from pt2kit._check.tracer import Plan, Tracer
from pt2kit._check.walker import Call
from pt2kit._torch.containers import flatten


def explain(
    plan: Plan,
    tracer: Tracer,
    exported: Any,
    run: Run,
    difference: str,
    known: list[Fault],
    *,
    is_stock: bool,
) -> list[Fault]:
    """The faults behind a mismatch in `run`, but for those in modules with `known` ones.

    If the program isn't stock export's, a difference counts only with a line to show for it.
    """
    details = {"difference": difference, "when": run.inputs.when}
    excused = {fault.place.call[0] for fault in known if fault.kind != "train-mode"}
    calls = departures(plan.subject, exported, run.inputs, plan.visible(run.inputs))
    is_located = bool(calls)
    if not calls and is_stock and not excused:
        calls = [
            id_ for id_, call in run.calls.items() if parting_step(call, tracer.calls.get(id_))
        ]
    calls += [child for call in calls for child in _vanished(run.calls.get(call), tracer)]
    calls = [call for call in calls if call[0] not in excused and call in run.calls]
    causes = _causes(plan, tracer, run, calls) if calls else {}
    faults = [Fault(cause, place, None, details) for cause, place in causes.values()]
    if not is_stock:
        return faults
    if unseen := _unseen(plan, run):
        return [Fault(cause, place, None, details) for cause, place in unseen] + faults
    rest = [call for call in calls if call not in causes] if is_located else []
    if not faults and not excused:
        faults = [
            Fault("mismatch", _likeliest(run.calls[c]), None, details) for c in rest[:1] or [ROOT]
        ]
    return faults


def _vanished(call: Call | None, tracer: Tracer) -> list[CallId]:
    """Calls inside this one that may have left no node, so that their parent got the blame."""
    found = []
    for child in call.children if call else ():
        traced = tracer.calls.get(child.id)
        if traced and len(traced.steps) < len(child.steps):
            found.append(child.id)
        found += _vanished(child, tracer)
    return found


def _causes(
    plan: Plan, tracer: Tracer, run: Run, calls: list[CallId]
) -> dict[CallId, tuple[str, Place]]:
    """Holds the lines of three runs together: on these inputs, on the example, and traced."""
    here, example, traced = LineLog(calls), LineLog(calls), LineLog(calls)
    plan.subject.run(run.inputs, watch=here.attach)
    plan.subject.run(plan.eager.inputs, watch=example.attach)
    again = Tracer(plan)
    traced.attach(again)
    again.export()
    is_resized = _shapes(run) != _shapes(plan.eager)
    found = {}
    for id_ in calls:
        call, usual = run.calls[id_], plan.eager.calls.get(id_)
        traced_parts = parting(here, traced, id_) or parting_step(call, tracer.calls.get(id_))
        size_parts = (
            parting(here, example, id_) or parting_step(call, usual) or _other_rank(call, usual)
        )
        if is_resized and size_parts and traced_parts in (None, size_parts):
            found[id_] = "size-one", size_parts
        elif traced_parts:
            found[id_] = "divergence", traced_parts
    return found


def _shapes(run: Run) -> list[Any]:
    return [getattr(v, "shape", None) for v in flatten((run.inputs.args, run.inputs.kwargs))[0]]


def _other_rank(one: Call, other: Call | None) -> Place | None:
    """The operator whose result has other axes at another size, as a bare squeeze() does."""
    for key, step in one.steps.items():
        twin = other.steps.get(key) if other else None
        if twin and twin.result and step.result:
            if list(map(len, step.result.shapes())) != list(map(len, twin.result.shapes())):
                return step.place
    return None


def _unseen(plan: Plan, run: Run) -> list[tuple[str, Place]]:
    """Uses of torch's random state that leave the same trace as eager mode, but not its effect."""
    if run.reseeded:
        log = LineLog(None, lambda *_: torch.initial_seed())
        plan.subject.run(run.inputs, watch=log.attach)
        return [("reseed", moment.place) for moment in log.changes()]
    steps = (step for call in run.calls.values() for step in call.steps.values())
    return [("generator", step.place) for step in steps if step.has_generator]


def _likeliest(call: Call) -> Place:
    """A write in place, since a trace loses those most easily, or else the call itself."""
    for step in call.steps.values():
        if step.name == "__setitem__" or (step.name.endswith("_") and not step.name.endswith("__")):
            return step.place
    return call.place
