"""Judges a finished program: beside its model, after save and load, and after lowering."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from pt2kit._check.advice import Fault, describe
from pt2kit._check.diagnose.culprits import departures
from pt2kit._check.diagnose.mismatch import explain
from pt2kit._check.diagnose.node_lines import unplaced
from pt2kit._check.evidence import Evidence
from pt2kit._check.subject import EagerRun
from pt2kit._check.tracing.tracer import Tracer
from pt2kit._check.verify.trials import Runnable, is_refusal, narrowing_faults, second_call, trials
from pt2kit._eager.lines import LineLog

_LARGE = 10**7  # weights


class Verifier:
    """`program` is stock export's, or else the tracer's repaired one, which proves less.

    `baked` looks for frozen Python values, and is called only on a mismatch.
    """

    def __init__(
        self, tracer: Tracer, evidence: Evidence, program: Any, baked: Callable[[], list[Fault]]
    ) -> None:
        self._case, self._tracer, self._evidence = tracer.case, tracer, evidence
        self._program, self._baked = program, baked
        self._is_stock = program is evidence.exported
        self._original = Runnable(self._case, program)

    def with_model(self, reloaded: Any, on_trial: Callable[[str], Any]) -> None:
        """The reloaded copy is what users run, so the original is asked only when that differs."""
        case, evidence, guards = self._case, self._evidence, self._tracer.guards
        runnable = Runnable(case, reloaded) if reloaded else self._original
        if self._is_stock:
            evidence.faults += narrowing_faults(case, guards, runnable)
        is_narrow = bool(guards or not self._is_stock) or any(s.mode == "AUTO" for s in case.sizes)
        # The example itself is the easiest trial, so a large model that passes the rest skips it.
        weights = sum(weight.numel() for weight in case.subject.model.parameters())
        is_stateful = bool(case.eager.written or case.eager.changes or case.eager.generators())
        may_skip = self._is_stock and weights > _LARGE and not (is_stateful or evidence.suspects)
        for run in chain(() if may_skip else [case.eager], trials(case, is_narrow=is_narrow)):
            on_trial(run.inputs.when)
            if not run.error:
                self._judge(run, runnable)
            elif not evidence.faults:
                evidence.notes.append(f"Not compared {run.inputs.when}: the model itself fails.")
        if may_skip and not evidence.verified:
            self._judge(case.eager, runnable)
        if is_stateful and case.eager.inputs.when in evidence.verified:
            self._judge_second_call(runnable)
        elif len(evidence.verified) > 1:
            evidence.verified.append("on a second call")
        if evidence.verified and reloaded:
            evidence.verified.append("after save and load")

    def after_lowering(self) -> None:
        case, evidence, eager = self._case, self._evidence, self._case.eager
        case.subject.reset()
        lowered = _lowered(self._program)
        if isinstance(lowered, Exception):
            evidence.faults += unplaced(case, "lowering", lowered, _lowered)
            return
        outcome = Runnable(case, lowered).against(eager)
        error = outcome if isinstance(outcome, Exception) else None
        if not outcome:
            evidence.verified.append("after lowering")
        elif not evidence.faults and (error or not eager.drew_in_torch):  # It may draw otherwise.
            calls = departures(case.subject, lowered, eager.inputs, eager.inputs)
            place = eager.calls[calls[0]].place if calls else case.root
            details = {"error": describe(error) or outcome}
            evidence.faults.append(Fault("lowering", place, error, details))

    def _judge(self, run: EagerRun, runnable: Runnable) -> None:
        evidence, when = self._evidence, run.inputs.when
        outcome = runnable.against(run)
        # A generator that the program keeps makes each copy's answer depend on its earlier calls.
        may_be_reload = self._is_stock and runnable is not self._original and not run.generators()
        if not outcome:
            evidence.passed.append(run.inputs)
            evidence.verified += [when] if self._is_stock else []
        elif may_be_reload and not self._original.against(run):
            error = outcome if isinstance(outcome, Exception) else None
            place = runnable.crash(run, error).place if error else self._case.root
            details = {"error": f"{describe(error) or outcome} {when}"}
            evidence.faults.append(Fault("reload", place, error, details))
        elif isinstance(outcome, Exception):
            self._judge_crash(run, outcome)
        else:
            evidence.faults += [*self._baked(), *evidence.suspects]
            evidence.faults += explain(self._tracer, evidence, self._program, run, outcome)

    def _judge_crash(self, run: EagerRun, error: Exception) -> None:
        evidence = self._evidence
        is_users = any(run is own for own in (self._case.eager, *self._case.more))
        if any(f.kind in ("dim-specialized", "missing-fake-kernel") for f in evidence.faults):
            return
        if is_refusal(error) and not is_users:
            evidence.notes.append(f"The program refuses to run {run.inputs.when}.")
        elif self._is_stock:
            evidence.faults += evidence.suspects or [self._original.crash(run, error)]

    def _judge_second_call(self, runnable: Runnable) -> None:
        evidence = self._evidence
        if any(f.kind in ("state-mutation", "baked-in-value") for f in evidence.faults):
            return
        if not (run := second_call(self._case)).error:
            outcome = runnable.against(run, after=self._case.eager.inputs)
            evidence.verified += [] if outcome else [run.inputs.when]
            if outcome:
                evidence.faults += evidence.suspects or self._lost_writes(run, str(outcome))

    def _lost_writes(self, run: EagerRun, difference: str) -> list[Fault]:
        """The lines that write into the model's tensors, for a program that later goes wrong."""
        case, details = self._case, {"difference": difference, "when": run.inputs.when}
        log = LineLog(None, lambda *_: [cell.has_changed(True) for cell in case.eager.written])
        case.subject.run(case.eager.inputs, watch=log.attach)
        faults = [Fault("generator", place, None, details) for place in run.generators()]
        places = [moment.place for moment in log.changes()] or [case.root]
        return faults or [Fault("lost-write", place, None, details) for place in places]


def _lowered(exported: Any) -> Any:
    try:
        return exported.run_decompositions()
    except Exception as error:  # noqa: BLE001
        return error
