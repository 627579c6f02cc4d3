"""Why a program that exported gives other results than its model."""

import torch

from pt2kit._errors import Error
from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case, Evidence, decoded
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.check.tracer import Tracer
from pt2kit._export.eager.walker import LineLog, SeenCall, parting, parting_step
from pt2kit._ir.select.addresses import Address
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.eager import EagerSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._runtime.bridge.frames import ROOT, CallId, Place
from pt2kit._runtime.containers import Inputs
from pt2kit._torch.containers import flatten

# These faults don't change what the program gives for the example.
_HARMLESS = ("train-mode", "wont-reload", "unregistered-type", "data-dependent-branch")


def explain(
    tracer: Tracer,
    evidence: Evidence,
    program: torch.export.ExportedProgram,
    run: EagerRun,
    difference: str,
) -> list[Fault]:
    """The faults behind a mismatch in `run`, beyond those that are known.

    If the program isn't stock export's, a difference counts only with a line to show for it.
    """
    case, details = tracer.case, {"difference": difference, "when": run.inputs.when}
    is_stock = program is evidence.exported
    harmless = _HARMLESS if run is case.eager else _HARMLESS[:-1]
    excused = {fault.place.call[0] for fault in evidence.faults if fault.kind not in harmless}
    excused |= {path for path, _ in tracer.repaired if not is_stock}
    located = departures(case.subject, program, run.inputs, case.visible(run.inputs))
    calls = [*located, *(c for call in located for c in _vanished(run.calls.get(call), tracer))]
    if not calls and is_stock and not excused:
        calls = [c for c, call in run.calls.items() if parting_step(call, tracer.calls.get(c))]
    calls = [call for call in calls if call[0] not in excused and call in run.calls]
    calls += [call for call in _alike(calls, run, tracer) if call[0] not in excused]
    causes = [
        *_unseen(case, run),
        *_altered_containers(case, run),
        *(_partings(tracer, run, calls) if calls else ()),
    ]
    if is_stock and not causes and not excused:
        causes = [("mismatch", _likeliest(run.calls[calls[0] if located else ROOT]))]
        tensors = [id(v) for v in case.eager.inputs.leaves() if isinstance(v, torch.Tensor)]
        if run is not case.eager and len(set(tensors)) < len(tensors):
            causes = [("shared-input", case.subject.origin)]
    return [Fault(cause, place, None, details) for cause, place in causes]


def _alike(guilty: list[CallId], run: EagerRun, tracer: Tracer) -> list[CallId]:
    """Other calls that part from the trace at a guilty one's line. The first may hide the rest."""
    parts = {id_: parting_step(call, tracer.calls.get(id_)) for id_, call in run.calls.items()}
    lines = {id_: place.at(ROOT) for id_, place in parts.items() if place}
    known = {lines.get(id_) for id_ in guilty}
    return [id_ for id_, line in lines.items() if line in known and id_ not in guilty]


def _vanished(call: SeenCall | None, tracer: Tracer) -> list[CallId]:
    """Calls inside this one that may have left no node, so that their parent got the blame."""
    found = []
    for child in call.children if call else ():
        traced = tracer.calls.get(child.id)
        if traced and child.steps and not traced.steps:
            found.append(child.id)
        found += _vanished(child, tracer)
    return found


def _partings(tracer: Tracer, run: EagerRun, calls: list[CallId]) -> list[tuple[str, Place]]:
    """Holds the lines of three runs together: on these inputs, on the example, and traced."""
    case = tracer.case
    here, example, traced = LineLog(calls), LineLog(calls), LineLog(calls)
    case.subject.run(run.inputs, watch=here.attach)
    case.subject.run(case.eager.inputs, watch=example.attach)
    again = Tracer(case)
    traced.attach(again)
    again.export()
    shapes = ([getattr(v, "shape", None) for v in r.inputs.leaves()] for r in (run, case.eager))
    is_resized = next(shapes) != next(shapes)
    found = []
    for id_ in calls:
        call = run.calls[id_]
        by_tracing = parting(here, traced, id_) or parting_step(call, tracer.calls.get(id_))
        by_size = parting(here, example, id_) or parting_step(call, case.eager.calls.get(id_))
        if is_resized and by_size and by_tracing in (None, by_size):
            found.append(("size-one", by_size))
        elif by_tracing:
            found.append(("divergence", by_tracing))
    return found


def _unseen(case: Case, run: EagerRun) -> list[tuple[str, Place]]:
    """Uses of torch's random state that trace as they run, but don't have the same effect."""
    if not run.reseeded:
        return [("generator", place) for place in run.generators()]
    log = LineLog(None, lambda *_: torch.initial_seed())
    case.subject.run(run.inputs, watch=log.attach)
    return [("reseed", moment.place) for moment in log.changes()]


def _altered_containers(case: Case, run: EagerRun) -> list[tuple[str, Place]]:
    """The lines that change a list or dict that the caller passed in."""
    if not run.altered_containers:
        return []
    log: LineLog = LineLog(None, lambda *_: [id(leaf) for leaf in flatten(log.walker.arguments)[0]])
    case.subject.run(run.inputs, watch=log.attach)
    return [("input-mutation", moment.place) for moment in log.changes()]


def _likeliest(call: SeenCall) -> Place:
    """A write in place, since a trace loses those most easily, or else the call itself."""
    for step in call.steps.values():
        if step.name == "__setitem__" or (step.name.endswith("_") and step.name[-2] != "_"):
            return step.place
    return call.place


def departures(
    subject: Subject, exported: torch.export.ExportedProgram, inputs: Example, visible: Example
) -> list[CallId]:
    """Every call whose own code makes a difference, in order. Empty if that can't be told.

    The program is the reference, and the model is corrected, because only a model can go on with a
    tensor of another shape. `visible` are the inputs as the program takes them.
    """
    try:
        program = ProgramSide(decoded(exported))
        call = Inputs(*visible.copied())
        sites = program.sites(call)  # The program has the model's own addresses.
        match = Match(program, EagerSide(subject.model, Inputs(*inputs.copied())), sites, sites)
        tolerance = Judge(program, program).policy(call).tolerance
        subject.reset()
        with subject.running():
            found = match.own_errors([call], tolerance, by_shape=True)
    except Error:
        return []
    finally:
        subject.reset()
    failing = (
        b for b in match.blames(found, tolerance) if not b.errors.ok and b.key.kind != "state"
    )
    owners = (
        Address.parse(blame.owner if blame.key.kind == "activation" else "") for blame in failing
    )
    return list(
        dict.fromkeys((owner.name, owner.call) for owner in owners if owner.kind == "module")
    )
