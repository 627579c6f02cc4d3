"""The judge's verdict on a repaired program, as stock torch loads it, beside the model."""

from typing import Any

import torch
from msgspec import Struct

from pt2kit._export.check.advice import describe
from pt2kit._export.check.case import Case
from pt2kit._export.check.sizes import resized
from pt2kit._export.check.reload import round_trip
from pt2kit._export.check.sides import ExportJudge
from pt2kit._export.check.sides import ModelSide
from pt2kit._export.check.sides import StockSide
from pt2kit._export.check.sides import given_trial
from pt2kit._export.check.sides import is_refusal
from pt2kit._export.check.space import DeclaredSpace
from pt2kit._judge.sides.protocol import Arguments
from pt2kit._judge.trial_inputs import Trial
from pt2kit._export.repair import source
from pt2kit._export.repair.attempt import Attempt
from pt2kit._export.repair.plain_containers import plain
from pt2kit._export.repair.plain_containers import restored
from pt2kit._export.repair.rewrites import SourceRewrite

_FARTHEST_TRIED = 600  # the largest size tried only because a guard names it


class Verdict(Struct):
    """`problem` is '' if the program was never wrong. It may have `refused` some runs."""

    problem: str = ""
    verified: list[str] = []
    refused: dict[str, str] = {}
    notes: list[str] = []


def verdict_on(case: Case, attempt: Attempt, *, is_repeatable: bool) -> Verdict:
    """The example must pass. Any other run must pass or be refused, which makes a fix guarded.

    `is_repeatable` is false for a model that uses the clock or Python's random numbers.
    """
    if attempt.failed:
        return Verdict(f"export fails: {describe(attempt.exported)}")
    loaded = round_trip(attempt.exported, [cell.tensor for cell in case.eager.written])
    if isinstance(loaded, Exception):
        return Verdict(f"the program doesn't survive save and load: {describe(loaded)}")
    given = [given_trial(run.inputs, plain) for run in (case.eager, *case.more)]
    judge, example, verdict = _judge(case, loaded, given, attempt.exported), given[0], Verdict()
    made_up = list(judge.made_up(second_call=is_repeatable))
    repeated = [trial for trial in made_up if len(trial.calls) > 1]
    if repeated and attempt.kept:  # A buffer that stands for Python state must follow other data.
        others = [trial for trial in made_up if len(trial.calls) == 1 and not trial.changes_sizes]
        calls = [trial.calls[0] for trial in (*others, example) * 2]
        made_up.append(Trial(label=f"over {len(calls)} calls", calls=calls))
    for finish in judge.finishes([*given, *made_up, *_at_guards(case, attempt)]):
        when = finish.trial.label
        if finish.error:
            is_example = finish.trial in (example, *repeated)
            is_guard = is_refusal(finish.error) or "Runtime assertion" in str(finish.error)
            if is_example or not is_guard:
                return Verdict(f"the program fails {when}: {describe(finish.error)}")
            verdict.refused[when] = describe(finish.error)
        elif finish.difference:
            return Verdict(f"the program is wrong {when}: {finish.difference}")
        elif when not in verdict.verified:
            verdict.verified.append(when)
    verdict.verified.append("after save and load")
    verdict.notes = judge.notes()
    return verdict


def other_arm_agrees(case: Case, rewrite: SourceRewrite, negated: Attempt) -> bool:
    """Whether model and program agree when both are forced the other way at a branch."""
    if negated.failed:
        return False
    example = given_trial(case.eager.inputs, plain)
    with source.in_use([rewrite], as_eager=True):
        finish = _judge(case, negated.exported, [example]).finish(example)
    return finish is not None and finish.agrees


def _judge(case: Case, program: Any, given: list[Trial], graph: Any = None) -> ExportJudge:
    """Trials are in the plain form that the program takes, and the model gets its own classes.

    `given` are the trials of the example and of `more_inputs`, for which it gets the originals.
    """
    originals = [(run.inputs.args, run.inputs.kwargs) for run in (case.eager, *case.more)]
    by_call = {id(trial.calls[0]): own for trial, own in zip(given, originals, strict=False)}

    def as_given(call: Arguments) -> Any:
        return by_call.get(id(call)) or restored(originals[0], call, torch.Tensor.numpy)

    space = DeclaredSpace(case, given[0].calls[0], graph)
    model = ModelSide(case, space, as_given, plain)
    return ExportJudge(model, StockSide(case, space, program), space)


def _at_guards(case: Case, attempt: Attempt) -> list[Trial]:
    """The sizes just beyond those that the trace assumed."""
    cuts = [each.cut for each in attempt.assumptions if each.cut]
    sizes = {(cut.size, cut.witnesses[0]): None for cut in cuts if cut.witnesses[0] < _FARTHEST_TRIED}
    return [given_trial(resized(case.eager.inputs, {size: n}), plain) for size, n in sizes]
