"""One check, from the first eager run to the last comparison. What it learns stays readable."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pt2kit._check import unsteady, verify
from pt2kit._check.advice import Fault, describe
from pt2kit._check.boundary import opaque_types, unsaveable_faults
from pt2kit._check.culprit import departures
from pt2kit._check.mismatch import explain
from pt2kit._check.nodes import deepest_failing, failing_node, node_place
from pt2kit._check.places import ROOT, CallId, address
from pt2kit._check.reload import reload_faults, round_trip
from pt2kit._check.sizes import declared, resized, with_other_values
from pt2kit._check.strict import strict_faults
from pt2kit._check.subject import Inputs, Run, Subject, try_export
from pt2kit._check.tracer import Plan, Tracer
from pt2kit._check.verify import Runnable
from pt2kit._errors import InputError
from pt2kit._torch.containers import flatten
from pt2kit._torch.tracing import is_about_sizes

Progress = Callable[[int, int, str], Any]
_STAGES = ("running the model", "exporting", "saving and loading", "comparing with the model")


class Inquiry:
    def __init__(
        self, subject: Subject, progress: Progress, *, strict: bool, decompose: bool
    ) -> None:
        self.subject, self._progress = subject, progress
        self._strict, self._decompose = strict, decompose
        self.faults: list[Fault] = []
        self.called: set[str] | None = None
        self.traced: set[str] = set()
        self.order: list[CallId] = []
        self.verified: list[str] = []
        self.notes: list[str] = []
        self.exported: Any = None
        self._suspects: list[Fault] = []  # They are faults only if the program proves wrong.

    def run(self, example: Inputs, shapes: Any, more: list[Inputs]) -> None:
        self._stage(0)
        eager = self._eager(example)
        self.called, self.order = set(eager.reached), list(eager.calls)
        self._plan = plan = Plan(
            self.subject, eager, shapes, declared(self.subject.model, example, shapes)
        )
        self._more = [self._eager(inputs) for inputs in more]
        self._prepare_sizes()
        self._judge_eager()
        self._stage(1)
        plan.on_call = lambda call: self._stage(1, address(call))
        self._tracer = Tracer(plan)
        try:
            repaired = self._tracer.export()
        except KeyboardInterrupt:
            self.faults += self._tracer.faults
            raise
        plan.on_call = lambda _: None
        self._judge_export(repaired)
        self.traced = self._tracer.reached
        program = self.exported or (None if isinstance(repaired, Exception) else repaired)
        if self.exported is None:
            self.faults += self._baked
            self.faults += verify.narrowing_faults(plan, self._accepted_guards(), None)
        if program is None:
            self.faults += unsaveable_faults(self.subject, plan.eager, None)
            self.notes.append("Nothing could be saved or compared, so more faults may follow.")
            return
        self._stage(2)
        reloaded = round_trip(program)
        if isinstance(reloaded, Exception):
            faults = reload_faults(self.subject, plan.eager, program, reloaded)
            self.faults += [f for f in faults if self.exported or f.cause != "reload"]
            reloaded = None
        self._stage(3)
        self._compare(program, reloaded)
        if self._decompose:
            self._judge_lowering(program)

    def _stage(self, index: int, detail: str = "") -> None:
        self._progress(index, len(_STAGES), f"{_STAGES[index]} {detail}".strip())

    def _eager(self, inputs: Inputs) -> Run:
        run = self.subject.run(inputs)
        if run.error is None and ROOT in run.calls:
            return run
        if run.error is None:
            raise InputError(
                f"{type(self.subject.model).__name__} replaces __call__, and never reaches forward",
                "Put the computation in forward.",
            )
        place = run.failure or self.subject.origin
        inside = f" in {address(place.call)}" if place.call != ROOT else ""
        raise InputError(
            f"the model fails in eager mode {inputs.when}{inside}: {describe(run.error)}",
            f"At {place.file}:{place.line}. Fix the model or its inputs first; export wasn't tried.",
        ) from run.error

    def _prepare_sizes(self) -> None:
        """Notes the sizes of more_inputs, and widens an example whose dynamic size is 0 or 1."""
        plan = self._plan
        count = len(flatten((plan.eager.inputs.args, plan.eager.inputs.kwargs))[0])
        for run in self._more:
            leaves = flatten((run.inputs.args, run.inputs.kwargs))[0]
            for size in plan.sizes if len(leaves) == count else ():
                shape = getattr(leaves[size.axes[0].leaf], "shape", ())
                plan.also.setdefault(size, set()).update(shape[size.axes[0].axis :][:1])
        small = [
            s
            for s in plan.sizes
            if s.mode != "AUTO" and any(a.length(s.example) < 2 for a in s.axes)
        ]
        error = self.subject.export(plan.eager.inputs, plan.shapes) if small else None
        if not isinstance(error, Exception):
            return
        details = {"size": " and ".join(size.name for size in small), "value": small[0].example}
        self.faults.append(Fault("example-size", self.subject.origin, error, details))
        wider = self.subject.run(resized(plan.eager.inputs, dict.fromkeys(small, 2)))
        if wider.error or any(size.high < 2 for size in small):
            plan.shapes, plan.sizes = None, []
            return
        plan.eager = wider
        for size in small:
            size.example = 2

    def _judge_eager(self) -> None:
        subject, plan, eager = self.subject, self._plan, self._plan.eager
        opaque = opaque_types(subject, eager)
        plan.opaque = set(opaque)
        self.faults += opaque.values()
        self.faults += unsteady.training_faults(subject, eager)
        if eager.used_chance or eager.changes:
            self.faults += self._baked
        if eager.changes:
            others = [with_other_values(eager.inputs), *(run.inputs for run in self._more)]
            others += [resized(eager.inputs, {s: s.others()[0]}) for s in plan.sizes if s.others()]
            noisy = {fault.place.call[0] for fault in self._baked}
            is_noisy = bool(noisy) and unsteady.differs(eager, subject.run(eager.inputs))
            self.faults += unsteady.state_faults(
                subject, eager, others, noisy if is_noisy else set()
            )

    @cached_property
    def _baked(self) -> list[Fault]:
        return unsteady.baked_faults(self.subject, self._plan.eager)

    def _accepted_guards(self) -> list[Any]:
        return [g for g in self._tracer.guards if self.exported or not g.cut.stops_export]

    def _judge_export(self, repaired: Any) -> None:
        """Stock export has the last word on whether what the tracer repaired were faults."""
        plan, tracer = self._plan, self._tracer
        before = len(self.faults)
        self.faults += tracer.faults  # So that they are reported on Ctrl-C.
        stock = repaired
        if self._strict or not tracer.is_faithful:
            stock = self.subject.export(plan.eager.inputs, plan.shapes, strict=self._strict)
        del self.faults[before:]
        if not isinstance(stock, Exception):
            self.exported = stock
            certain = ("data-dependent-branch",) if not self._strict else ()
            self.faults += [
                f for f in tracer.faults if f.kind in certain or f.cause == "wrong-fake"
            ]
            self._suspects = [fault for fault in tracer.faults if fault not in self.faults]
            return
        size_error = stock if is_about_sizes(stock) else None
        cuts = [g.fault(None, size_error) for g in tracer.guards if g.cut.stops_export]
        if self._strict and not size_error:
            found = strict_faults(plan, stock, tracer.faults)
            self.faults += [
                f for f in found if not plan.opaque or f.place.call != ROOT or f.cause != "strict"
            ]
            return
        found = [*(() if self._strict else tracer.faults), *cuts]
        for fault in found:
            fault.exception = fault.exception or (stock if len(found) == 1 else None)
        self.faults += found
        if size_error and not cuts:
            place = next(iter(tracer.other_guards[::-1]), self.subject.origin)
            self.faults.append(Fault("sizes", place, stock, {"error": _size_reason(stock)}))
        elif not found and isinstance(repaired, Exception):
            self.faults += self._unplaced("error", repaired, lambda exported: exported)

    def _unplaced(self, cause: str, error: Exception, step: Callable[[Any], Any]) -> list[Fault]:
        """For an error that came after tracing. `step` does to a program what raised it."""
        eager = self._plan.eager
        if place := node_place(failing_node(error), eager):
            return [Fault(cause, place, error)]

        def fails(*call: Any) -> bool:
            outcome = try_export(*call)
            outcome = outcome if isinstance(outcome, Exception) else step(outcome)
            return isinstance(outcome, Exception) and describe(outcome)[:40] == describe(error)[:40]

        return [
            Fault(cause, call.place, error) for call in deepest_failing(self.subject, eager, fails)
        ]

    def _compare(self, program: Any, reloaded: Any) -> None:
        plan = self._plan
        original = Runnable(plan, program)
        runnable = Runnable(plan, reloaded) if reloaded else original
        if self.exported:
            self.faults += verify.narrowing_faults(plan, self._accepted_guards(), runnable)
        for run in verify.trials(plan, self._more, self.notes):
            self._stage(3, run.inputs.when)
            outcome = runnable.against(run)
            if outcome and reloaded and self.exported and not original.against(run):
                self._blame_reload(runnable, run, outcome)
            elif isinstance(outcome, Exception):
                self._blame_crash(original, run, outcome)
            elif outcome:
                self._blame_mismatch(program, run, outcome)
            elif self.exported:
                self.verified.append(run.inputs.when)
        if self.exported and (plan.eager.written or plan.eager.changes) and not self.faults:
            run = verify.second_call(plan)
            if run.error or not runnable.against(run, after=plan.eager.inputs):
                self.verified += [] if run.error else [run.inputs.when]
            else:
                self.faults += self._suspects or verify.lost_write_faults(plan)
        elif len(self.verified) > 1 and not self.faults:
            self.verified.append("on a second call")
        if self.verified and reloaded:
            self.verified.append("after save and load")

    def _blame_reload(self, runnable: Runnable, run: Run, outcome: str | Exception) -> None:
        place, error = self._plan.eager.calls[ROOT].place, None
        if isinstance(outcome, Exception):
            place, error, outcome = runnable.crash(run, outcome).place, outcome, describe(outcome)
        self.faults.append(Fault("reload", place, error, {"error": f"{outcome} {run.inputs.when}"}))

    def _blame_crash(self, original: Runnable, run: Run, error: Exception) -> None:
        is_own = run is self._plan.eager or any(run is other for other in self._more)
        if verify.is_refusal(error) and not is_own:
            self.notes += [] if self.faults else [f"The program refuses to run {run.inputs.when}."]
        elif self.exported and not any(f.kind == "dim-specialized" for f in self.faults):
            self.faults += self._suspects or [original.crash(run, error)]

    def _blame_mismatch(self, program: Any, run: Run, difference: str) -> None:
        self.faults += [*self._baked, *self._suspects]
        is_stock = self.exported is not None
        self.faults += explain(
            self._plan, self._tracer, program, run, difference, self.faults, is_stock=is_stock
        )

    def _judge_lowering(self, program: Any) -> None:
        self._stage(3, "after lowering")
        self.subject.reset()
        lowered = _lowered(program)
        if isinstance(lowered, Exception):
            self.faults += self._unplaced("lowering", lowered, _lowered)
        elif not self.faults:
            eager = self._plan.eager
            outcome = Runnable(self._plan, lowered).against(eager)
            # Lowering may draw random numbers in another order.
            if not outcome or (isinstance(outcome, str) and eager.drew_in_torch):
                self.verified += [] if outcome else ["after lowering"]
            else:
                error = outcome if isinstance(outcome, Exception) else None
                calls = departures(self.subject, lowered, eager.inputs, eager.inputs) or [ROOT]
                details = {"error": describe(error) or outcome}
                self.faults.append(Fault("lowering", eager.calls[calls[0]].place, error, details))


def _lowered(exported: Any) -> Any:
    try:
        return exported.run_decompositions()
    except Exception as error:  # noqa: BLE001
        return error


def _size_reason(error: Exception) -> str:
    """Torch lists its reasons after a headline."""
    reasons = [line.strip()[2:] for line in str(error).splitlines() if line.strip()[:2] == "- "]
    return reasons[0][:300] if reasons else describe(error)
