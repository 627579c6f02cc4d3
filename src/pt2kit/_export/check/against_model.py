"""Judges a finished program: beside its model, after save and load, and after lowering."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from pt2kit._export.check.advice import Fault, describe
from pt2kit._export.check.case import Case, DeclaredSpace, Evidence
from pt2kit._export.check.guards import Guard
from pt2kit._export.check.sides import (
    ExportJudge,
    Finish,
    ModelSide,
    StockSide,
    given_trial,
    is_refusal,
)
from pt2kit._export.check.sizes import Size, resized
from pt2kit._export.check.subject import EagerRun, Example
from pt2kit._export.check.tracer import Tracer
from pt2kit._export.diagnose.export_errors import failing_node, node_place, unplaced
from pt2kit._export.diagnose.mismatch import departures, explain
from pt2kit._export.eager.values import comparable, difference
from pt2kit._export.eager.walker import LineLog
from pt2kit._torch.containers import flatten
from pt2kit._torch.pytree import keyed_children

_MOST_ELEMENTS = 1 << 22  # of the inputs, when a guard is tried far from the example's size
_FARTHEST = 4100
_WITH_FAST_PATHS = (
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
    torch.nn.MultiheadAttention,
)


class Verifier:
    """`program` is stock export's, or else the tracer's repaired one, which proves less.

    `baked` looks for frozen Python values, and is called only on a mismatch.
    """

    def __init__(
        self,
        tracer: Tracer,
        evidence: Evidence,
        program: torch.export.ExportedProgram,
        baked: Callable[[], list[Fault]],
    ) -> None:
        self._case, self._tracer, self._evidence = tracer.case, tracer, evidence
        self._program, self._baked = program, baked
        self._is_stock = program is evidence.exported
        example = self._case.eager.inputs
        self._space = DeclaredSpace(self._case, example.call, program)
        self._original = self._judge_of(program)

    def _judge_of(self, program: torch.export.ExportedProgram) -> ExportJudge:
        case, space = self._case, self._space
        return ExportJudge(ModelSide(case, space), StockSide(case, space, program), space)

    def with_model(
        self, reloaded: torch.export.ExportedProgram | None, on_trial: Callable[[str], object]
    ) -> None:
        """The reloaded copy is what users run, so the original is asked only when that differs."""
        case, evidence = self._case, self._evidence
        judge = self._judge_of(reloaded) if reloaded else self._original
        if self._is_stock:
            evidence.faults += narrowing_faults(case, self._tracer.guards, judge)
        for run in (case.eager, *case.more):
            on_trial(run.inputs.when)
            if finish := judge.finish(given_trial(run.inputs)):
                self._look_into(finish, judge, run)
        has_known_state = any(
            f.kind in ("state-mutation", "baked-in-value") for f in evidence.faults
        )
        second_call = case.eager.inputs.when in evidence.verified and not has_known_state
        for trial in judge.made_up(second_call=second_call):
            on_trial(trial.label)
            if finish := judge.finish(trial):
                self._look_into(finish, judge, None)
        if not evidence.faults:
            evidence.notes += judge.notes()
        if evidence.verified and reloaded:
            evidence.verified.append("after save and load")

    def after_lowering(self) -> None:
        case, evidence, eager = self._case, self._evidence, self._case.eager
        case.subject.reset()
        lowered = _lowered(self._program)
        if isinstance(lowered, Exception):
            evidence.faults += unplaced(case, "lowering", lowered, _lowered)
            return
        finish = self._judge_of(lowered).finish(given_trial(eager.inputs))
        if finish is None:
            return
        if finish.agrees:
            evidence.verified.append("after lowering")
        elif not evidence.faults and (finish.error or not eager.drew_in_torch):  # Draws may differ.
            calls = departures(case.subject, lowered, eager.inputs, eager.inputs)
            place = eager.calls[calls[0]].place if calls else case.root
            details = {"error": describe(finish.error) or finish.difference}
            evidence.faults.append(Fault("lowering", place, finish.error, details))

    def _look_into(self, finish: Finish, judge: ExportJudge, given: EagerRun | None) -> None:
        """Note a trial that passed, or find the faults behind one that didn't."""
        evidence, when = self._evidence, finish.trial.label
        if finish.agrees:
            evidence.passed.append(finish.inputs)
            evidence.verified += [when] if self._is_stock else []
            return
        run = given or self._case.subject.run(finish.inputs)
        problem = describe(finish.error) or finish.difference
        # A generator that the program keeps makes each copy's answer depend on its earlier calls.
        may_be_reload = self._is_stock and judge is not self._original and not run.generators()
        if len(finish.trial.calls) > 1:
            evidence.faults += evidence.suspects or self._lost_writes(run, problem)
        elif may_be_reload and (own := self._original.finish(finish.trial)) and own.agrees:
            place = self._crash(judge, run, finish.error).place if finish.error else self._case.root
            details = {"error": f"{problem} {when}"}
            evidence.faults.append(Fault("reload", place, finish.error, details))
        elif finish.error:
            evidence.faults += self._refusal_faults(finish, run, finish.error)
        elif fast_path := self._fast_path_fault(run, problem):
            evidence.faults.append(fast_path)
        else:
            evidence.faults += [*self._baked(), *evidence.suspects]
            evidence.faults += explain(self._tracer, evidence, self._program, run, problem)

    def _refusal_faults(self, finish: Finish, run: EagerRun, error: Exception) -> list[Fault]:
        """A program that fails where the model runs is faulty, unless that is known already."""
        evidence = self._evidence
        is_known = any(
            f.kind in ("dim-specialized", "missing-fake-kernel") for f in evidence.faults
        )
        if is_known or not self._is_stock:
            return []
        for guard in self._tracer.guards if is_refusal(error) else ():
            size = guard.cut.size
            value = finish.trial.sizes.get(size.name, size.example)
            low, high = sorted((size.example, value))
            if any(low <= witness <= high for witness in guard.cut.witnesses):
                return [guard.fault(value)]
        return evidence.suspects or [self._crash(self._original, run, error)]

    def _crash(self, judge: ExportJudge, run: EagerRun, error: Exception) -> Fault:
        """The fault for a program's error, at the line of the node that fails."""
        case, place = self._case, None
        if isinstance(error, SyntaxError) and (kind := _enum_of_keys(run.inputs)):
            return Fault("enum-key", case.subject.origin, error, {"type": kind.__name__})
        case.subject.reset()
        try:
            leaves = flatten(case.visible(run.inputs).copied())[0]
            torch.fx.Interpreter(judge.stock.module).run(*leaves, enable_io_processing=False)
        except Exception as again:  # noqa: BLE001
            place = node_place(failing_node(again), case)
        cause = "sizes" if place is None and is_refusal(error) else "crash"
        return Fault(cause, place or case.root, error, {"when": run.inputs.when})

    def _fast_path_fault(self, run: EagerRun, problem: str) -> Fault | None:
        """`run` was watched, which turns the fast paths off, as tracing does."""
        calls = [call for call in run.calls.values() if isinstance(call.module, _WITH_FAST_PATHS)]
        if not calls or run.error or run.used_chance:
            return None
        self._case.subject.reset()
        with self._case.subject.running():
            output, inputs = self._original.model.call(run.inputs.call)
        if not difference(run.result, comparable((output, *inputs))):
            return None
        details = {"difference": problem, "when": run.inputs.when}
        return Fault("fast-path", calls[0].site, None, details)

    def _lost_writes(self, run: EagerRun, difference: str) -> list[Fault]:
        """The lines that write into the model's tensors, for a program that later goes wrong."""
        case, details = self._case, {"difference": difference, "when": run.inputs.when}
        log = LineLog(None, lambda *_: [cell.has_changed(True) for cell in case.eager.written])
        case.subject.run(case.eager.inputs, watch=log.attach)
        faults = [Fault("generator", place, None, details) for place in run.generators()]
        places = [moment.place for moment in log.changes()] or [case.root]
        return faults or [Fault("lost-write", place, None, details) for place in places]


def _lowered(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram | Exception:
    try:
        lowered: torch.export.ExportedProgram = exported.run_decompositions()
    except Exception as error:  # noqa: BLE001
        return error
    return lowered


def _enum_of_keys(inputs: Example) -> type | None:
    """Torch prints the keys of the inputs into code, which an enum's members are not."""
    pending: list[Any] = [inputs.args, inputs.kwargs]
    while pending:
        for key, child in keyed_children(pending.pop()) or ():
            if isinstance(key, Enum):
                return type(key)
            pending.append(child)
    return None


def narrowing_faults(case: Case, guards: list[Guard], judge: ExportJudge | None) -> list[Fault]:
    """A guard that export accepts is a fault if the model takes a size that the program won't."""
    faults: list[Fault] = []
    lost: dict[tuple[Size, int], bool] = {}
    leaves = case.eager.inputs.leaves()
    elements = sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor))

    def is_lost(size: Size, value: int) -> bool:
        if (size, value) not in lost:
            inputs = resized(case.eager.inputs, {size: value})
            lost[size, value] = case.subject.takes(inputs)
            if judge and lost[size, value]:
                finish = judge.finish(given_trial(inputs))
                lost[size, value] = finish is not None and not finish.agrees
        return lost[size, value]

    for guard in guards:
        size = guard.cut.size
        far = min(_FARTHEST, _MOST_ELEMENTS * size.example // max(elements, 1))
        # An operator's own limits are many, and mostly the model's too, so only near ones count.
        limit = max(2 * size.example + 1, 0 if guard.operator else far, *case.given_lengths(size))
        for value in [value for value in guard.cut.witnesses if value <= limit][:2]:
            if is_lost(size, value):
                faults.append(guard.fault(value))
                break
    return faults
