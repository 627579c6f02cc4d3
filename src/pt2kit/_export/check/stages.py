"""The stages of one check, from the first eager run to the last comparison."""

from functools import cache
from typing import Any

from pt2kit._errors import InputError
from pt2kit._export.check.advice import Fault, describe, shortened
from pt2kit._export.check.against_model import Verifier, narrowing_faults
from pt2kit._export.check.case import Case, Evidence
from pt2kit._export.check.reload import reload_faults, round_trip
from pt2kit._export.check.sizes import declared, resized
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.check.tracer import Tracer
from pt2kit._export.diagnose import eager_faults
from pt2kit._export.diagnose.container_types import opaque_types, unsaveable_faults
from pt2kit._export.diagnose.hidden_code import hidden_faults
from pt2kit._export.diagnose.node_lines import unplaced
from pt2kit._export.diagnose.state import state_faults, unmoved_numbers
from pt2kit._export.diagnose.strict import strict_faults
from pt2kit._judge.policy import Criteria
from pt2kit._notices import advance
from pt2kit._runtime.bridge.frames import ROOT, address
from pt2kit._torch import tracing

_STAGES = ("running the model", "exporting", "saving and loading", "comparing with the model")


class Stages:
    def __init__(self, subject: Subject, evidence: Evidence, criteria: Criteria) -> None:
        self._criteria = criteria
        self._subject, self._evidence = subject, evidence

    def run(
        self, example: Example, shapes: Any, more: list[Example], *, strict: bool, decompose: bool
    ) -> None:
        """Add to the evidence, stage by stage.

        0. Run the model eagerly, for the faults that show without a trace.
        1. Export it, going on past each fault. If stock torch makes no program, stop here.
        2. Save the program and load it again.
        3. Compare it with the model, and with `decompose` again after lowering.
        """
        subject, evidence = self._subject, self._evidence
        self._stage(0)
        case = evidence.case = self._case(example, shapes, more)
        evidence.faults += eager_faults.training_faults(subject, case.eager)
        baked = cache(lambda: eager_faults.baked_faults(subject, case.eager))
        if case.eager.used_chance or case.eager.changes:
            evidence.faults += baked()

        self._stage(1)
        tracer, program = self._export(case, strict=strict)
        if changes := state_faults(case, tracing.written_buffers(program), baked):
            others = [
                f for f in evidence.faults if not tracing.is_about_new_attributes(f.exception)
            ]
            evidence.faults = [*others, *changes]
        if evidence.exported is None:
            accepted = [guard for guard in tracer.guards if not guard.cut.stops_export]
            evidence.faults += [*baked(), *narrowing_faults(case, accepted, None)]
        if program is None:
            evidence.faults += hidden_faults(case, ())
            evidence.faults += unsaveable_faults(subject, case.eager, None)
            evidence.notes.append("There was no program to compare, so more faults may follow.")
            return

        self._stage(2)
        subject.reset()
        reloaded = round_trip(program, [cell.tensor for cell in case.eager.written])
        if isinstance(reloaded, Exception):
            faults = reload_faults(case, program, reloaded)
            # A stand-in may be what can't be saved.
            evidence.faults += [f for f in faults if evidence.exported or f.cause != "reload"]
            reloaded = None
        else:
            evidence.faults += unsaveable_faults(subject, case.eager, None)

        comparison = Verifier(tracer, evidence, program, baked)
        comparison.with_model(reloaded, lambda when: self._stage(3, when))
        evidence.faults += hidden_faults(case, evidence.passed)
        if decompose:
            self._stage(3, "after lowering")
            comparison.after_lowering()

    def _stage(self, index: int, detail: str = "") -> None:
        advance(index, len(_STAGES), f"{_STAGES[index]} {detail}".strip())

    def _case(self, example: Example, shapes: object, more: list[Example]) -> Case:
        subject, evidence = self._subject, self._evidence
        eager = self._eager(example)
        evidence.called, evidence.order = set(eager.reached), list(eager.calls)
        case = Case(subject, eager, shapes, declared(subject, example, shapes), self._criteria)
        case.more = [self._eager(inputs) for inputs in more]
        opaque = opaque_types(subject, eager)
        case.opaque = set(opaque)
        evidence.faults += opaque.values()
        evidence.faults += _widen(case)
        case.unmoved = unmoved_numbers(subject, case.eager)
        case.eager.changes += case.unmoved.values()
        return case

    def _eager(self, inputs: Example) -> EagerRun:
        run = self._subject.run(inputs)
        if run.error is None and ROOT in run.calls:
            return run
        if run.error is None:
            raise InputError(
                f"{type(self._subject.model).__name__} replaces __call__ and skips nn.Module's",
                "Put the computation in forward.",
            )
        place = run.failure or self._subject.origin
        inside = f" in {address(place.call)}" if place.call != ROOT else ""
        raise InputError(
            f"the model fails in eager mode {inputs.when}{inside}: {describe(run.error)}",
            f"At {place.file}:{place.line}. Fix the model or its inputs; export wasn't tried.",
        ) from run.error

    def _export(self, case: Case, *, strict: bool) -> tuple[Tracer, Any]:
        """Stock export has the last word on whether what the tracer repaired were faults."""
        evidence, tracer = self._evidence, Tracer(case)
        case.on_call = lambda call: self._stage(1, address(call))
        try:
            stock = repaired = tracer.export()
            if strict or not tracer.is_faithful:
                stock = case.subject.export(case.eager.inputs, case.shapes, strict=strict)
        except KeyboardInterrupt:
            evidence.faults += [] if strict else tracer.faults
            raise
        case.on_call, evidence.traced = lambda _: None, tracer.reached
        if isinstance(stock, Exception):
            evidence.faults += _export_faults(tracer, stock, repaired, strict=strict)
            return tracer, None if isinstance(repaired, Exception) else repaired
        # The model caught the error itself, and its fallback may be just as good.
        for fault in tracer.faults:
            is_certain = fault.cause == "wrong-fake" or (fault.cause == "branch" and not strict)
            if is_certain or not strict or fault.kind == "untraced-op":
                (evidence.faults if is_certain else evidence.suspects).append(fault)
        evidence.exported = stock
        return tracer, stock


def _widen(case: Case) -> list[Fault]:
    """Goes on with a larger example, if a dynamic size is 0 or 1 and export objects to it."""
    declared = (size for size in case.sizes if size.mode != "AUTO")
    small = [size for size in declared if size.axes[0].length(size.example) < 2]
    example = case.eager.inputs
    error = case.subject.export(case.visible(example), case.shapes) if small else None
    if not isinstance(error, Exception):
        return []
    details = {"size": " and ".join(size.name for size in small), "value": small[0].example}
    wider = resized(example, dict.fromkeys(small, 2))
    run = case.subject.run(Example(wider.args, wider.kwargs))
    if run.error or any(size.high < 2 for size in small):
        case.shapes, case.sizes = None, []
    else:
        case.eager = run
        for size in small:
            size.example = 2
    return [Fault("example-size", case.subject.origin, error, details)]


def _export_faults(
    tracer: Tracer, error: Exception, repaired: object, *, strict: bool
) -> list[Fault]:
    """Why stock export raised `error`, and what it would have raised next."""
    case = tracer.case
    about_sizes = tracing.is_about_sizes(error)
    forward = case.subject.model.forward
    if not hasattr(forward, "__code__") and not tracer.reached:
        details = {"type": type(forward).__name__}
        return [Fault("wrapped-forward", case.subject.origin, error, details)]
    if strict and not about_sizes:
        return strict_faults(case, error, tracer.faults)
    guards = [guard for guard in tracer.guards if guard.cut.stops_export]
    faults = [*(() if strict else tracer.faults)]
    faults += [guard.fault(None, error if about_sizes else None) for guard in guards]
    if about_sizes and not guards:
        others = tracer.questions.other_guards if tracer.questions else []
        named = [place for text, place in others if tracing.names_guard(error, text)]
        place = next(iter(named or [place for _, place in others]), case.subject.origin)
        reasons = [text.strip() for text in str(error).splitlines() if text.strip()[:2] == "- "]
        details = {"error": shortened(reasons[0][2:]) if reasons else describe(error)}
        faults.append(Fault("unproven" if named else "sizes", place, error, details))
    elif not faults and (isinstance(repaired, Exception) or not case.opaque):
        cause = repaired if isinstance(repaired, Exception) else error
        faults = unplaced(case, "error", cause, lambda exported: exported)
    if len(faults) == 1 and not case.opaque:
        faults[0].exception = faults[0].exception or error
    return faults
