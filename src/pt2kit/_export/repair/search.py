"""Chooses the fixes: a guarded program first, and then an exact rewrite for each guard it can."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from time import process_time
from typing import Literal

import torch
from msgspec import Struct, structs

from pt2kit._export.check.advice import Fault, describe
from pt2kit._export.check.case import Case, DeclaredSpace
from pt2kit._export.check.reload import round_trip
from pt2kit._export.check.sides import ExportJudge, ModelSide, StockSide, given_trial, is_refusal
from pt2kit._export.check.sizes import resized
from pt2kit._export.diagnose.container_types import own_output_types
from pt2kit._export.repair import source
from pt2kit._export.repair.attempt import Attempt, attempt, cite_lines
from pt2kit._export.repair.plain_containers import plain, restored
from pt2kit._export.repair.rewrites import (
    AskingSite,
    FixPlan,
    SourceRewrite,
    candidates,
    conversions,
    loop_candidates,
)
from pt2kit._export.repair.tracer import Assumption
from pt2kit._judge.trial_inputs import Trial
from pt2kit._runtime.containers import Inputs

_FARTHEST_TRIED = 600  # the largest size tried only because a guard names it


class Verdict(Struct):
    """`problem` is '' if the program was never wrong. It may have `refused` some runs.

    `tried` are the runs that stand for ordinary use: not repeats, nor those aimed at a guard.
    """

    problem: str = ""
    verified: list[str] = []
    refused: dict[str, str] = {}
    notes: list[str] = []
    tried: list[str] = []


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
    untied, at_guards = [], _at_guards(case, attempt)
    for finish in judge.finishes([*given, *made_up, *at_guards]):
        when = finish.trial.label
        if finish.trial not in at_guards and _is_ordinary(finish.trial, judge.space):
            verdict.tried.append(when)
        if finish.error:
            is_example = finish.trial in (example, *repeated)
            is_guard = _is_guard(finish.error)
            if not is_guard and _needs_equal_sizes(judge, finish.trial):
                untied.append(f"The program fails {when}, unless the sizes equal to it change too.")
                continue
            if is_example or not is_guard:
                return Verdict(f"the program fails {when}: {describe(finish.error)}")
            verdict.refused[when] = describe(finish.error)
        elif finish.difference:
            return Verdict(f"the program is wrong {when}: {finish.difference}")
        elif when not in verdict.verified:
            verdict.verified.append(when)
    verdict.verified.append("after save and load")
    verdict.notes = [*untied, *judge.notes()]
    return verdict


def _is_ordinary(trial: Trial, space: DeclaredSpace) -> bool:
    """A batch of 1 is, and an image 2 pixels wide is not."""
    lengths = (size for size in space.sizes if not size.is_batch)
    is_tiny = any(2 * trial.sizes.get(size.name, size.given) < size.given for size in lengths)
    return len(trial.calls) == 1 and not is_tiny


def _needs_equal_sizes(judge: ExportJudge, trial: Trial) -> bool:
    """A model may take a mask of another batch than its ids by luck, as when it skips the mask."""
    together = trial.fallback
    if together is None or not together.label.startswith(f"{trial.label} and"):
        return False
    finish = judge.finish(together)
    return finish is None or finish.agrees or (finish.error is not None and _is_guard(finish.error))


def _is_guard(error: Exception) -> bool:
    return is_refusal(error) or "Runtime assertion" in str(error)


def other_arm_agrees(case: Case, rewrite: SourceRewrite, negated: Attempt) -> bool:
    """Whether model and program agree when both are forced the other way at a branch."""
    if negated.failed:
        return False
    example = given_trial(case.eager.inputs, plain)
    with source.in_use([rewrite], as_eager=True):
        finish = _judge(case, negated.exported, [example]).finish(example)
    return finish is not None and finish.agrees


def _judge(
    case: Case,
    program: torch.export.ExportedProgram,
    given: list[Trial],
    graph: torch.export.ExportedProgram | None = None,
) -> ExportJudge:
    """Trials are in the plain form that the program takes, and the model gets its own classes.

    `given` are the trials of the example and of `more_inputs`, for which it gets the originals.
    """
    originals = [(run.inputs.args, run.inputs.kwargs) for run in (case.eager, *case.more)]
    by_call = {id(trial.calls[0]): own for trial, own in zip(given, originals, strict=False)}

    def as_given(call: Inputs) -> Iterable[object]:
        return by_call.get(id(call)) or restored(originals[0], tuple(call), torch.Tensor.numpy)

    space = DeclaredSpace(case, given[0].calls[0], graph)
    as_returned = partial(plain, opened=own_output_types(case.eager))
    model = ModelSide(case, space, as_given, as_returned, may_return_entries=True)
    return ExportJudge(model, StockSide(case, space, program), space)


def _at_guards(case: Case, attempt: Attempt) -> list[Trial]:
    """The sizes just beyond those that the trace assumed."""
    cuts = [each.cut for each in attempt.assumptions if each.cut] + attempt.waived
    sizes = {
        (cut.size, cut.witnesses[0]): None for cut in cuts if cut.witnesses[0] < _FARTHEST_TRIED
    }
    return [given_trial(resized(case.eager.inputs, {size: n}), plain) for size, n in sizes]


_MOST_EXPORTS = 60
# The search may take this many CPU seconds, or as long as this many of its first export if longer.
_SEARCH_SECONDS, _SEARCH_EXPORTS = 180, 15
_FARTHEST = 4100  # the largest size at which the model is asked whether it has the same limit


class JudgedAttempt(Struct):
    """The best attempt. `guards` are those of its assumptions that some valid input can fail."""

    attempt: Attempt
    verdict: Verdict
    guards: list[Assumption]


class FixSearch:
    def __init__(self, case: Case, faults: list[Fault], on_export: Callable[[str], object]) -> None:
        self._case, self._faults, self._on_export = case, faults, on_export
        self._is_repeatable = not any(fault.kind == "baked-in-value" for fault in faults)
        self._tried: set[object] = set()
        self._exports, self._deadline = 0, math.inf

    def best(self) -> JudgedAttempt:
        """Export, and then improve on that until no rewrite is left to try.

        1. Rewrite the tests of types that tracing answers otherwise, as no guard covers those.
        2. If the program is wrong, refuse a size of 1, branch on the first call, trace a loop that
           was unrolled, and then distrust torch's guesses.
        3. For each guard and each test of a size against 1, try its rewrites. Keep one if the
           guard goes, the program is right, and so is the arm that the example didn't take.
        4. Allow a size of 1 again, if a rewrite has made that right.
        5. Drop operators' guards against a length of 1, if the program is right at that length.
        """
        forks = [*self._sites("divergence", "type"), *self._sites("hidden-code", "type")]
        types = [rewrite for site in forks for rewrite in candidates(site)]
        start = process_time()
        best = self._outcome(FixPlan(tuple(dict.fromkeys(types))))
        self._deadline = start + max(_SEARCH_SECONDS, _SEARCH_EXPORTS * (process_time() - start))
        size_tests = self._sites("size-one", "truth")
        if size_tests and best.verdict.problem:
            small = tuple(size for size in self._case.sizes if size.low <= 1)
            best = self._outcome(structs.replace(best.attempt.plan, at_least_two=small))
        if best.verdict.problem and any(each.is_set_once for each in best.attempt.kept):
            plan = structs.replace(best.attempt.plan, branches_on_first_call=True)
            branching = self._judged(self._unstuck(plan))
            best = best if branching.verdict.problem else branching
        if best.verdict.problem:
            best = self._with_a_loop(best)
        if best.verdict.problem:
            careful = self._outcome(structs.replace(best.attempt.plan, trusts_no_guess=True))
            best = best if careful.verdict.problem else careful
        while self._may_go_on():
            if batch := self._conversions(best):
                best = self._with_all(batch, best) or best
            elif rewrite := self._next(best, size_tests):
                was_wrong = bool(best.verdict.problem)
                best = self._with(rewrite, best) or best
                if was_wrong and not best.verdict.problem:
                    self._tried.clear()  # They were blamed for what another line did.
            else:
                break
        else:
            note = f"The search for exact fixes reached its limit after {self._exports} exports."
            best.verdict.notes.append(note)
        if best.attempt.plan.at_least_two and any(
            rewrite.site in size_tests for rewrite in best.attempt.plan.rewrites
        ):
            wider = self._outcome(structs.replace(best.attempt.plan, at_least_two=()))
            best = best if wider.verdict.problem else wider
        if any(each.cut and each.cut.excludes_one and each.by_operator for each in best.guards):
            wider = self._outcome(structs.replace(best.attempt.plan, allows_one=True))
            is_tried = all(cut.witnesses[0] < _FARTHEST_TRIED for cut in wider.attempt.waived)
            best = wider if is_tried and not wider.verdict.problem else best
        return best

    def _may_go_on(self) -> bool:
        """Exports get slower as rewrites leave more sizes symbolic, so the time is limited too."""
        return self._exports < _MOST_EXPORTS and process_time() < self._deadline

    def _conversions(self, best: JudgedAttempt) -> list[SourceRewrite]:
        """Every `int` and `float` on the lines that pin a size, if they are several and untried.

        Each hides the next, and none needs a choice, so one export does for them all.
        """
        done = {(own.site.file, own.span) for own in best.attempt.plan.rewrites}
        found: dict[object, SourceRewrite] = {}
        for guard in best.guards:
            for own in conversions(guard.site) if not guard.by_operator else ():
                key = own.site.file, own.span
                if key not in done and key not in self._tried:
                    found[key] = own
        if len(found) < 2:
            return []
        self._tried.update(found)
        return list(found.values())

    def _with_all(self, rewrites: list[SourceRewrite], best: JudgedAttempt) -> JudgedAttempt | None:
        plan = best.attempt.plan
        outcome = self._outcome(structs.replace(plan, rewrites=(*plan.rewrites, *rewrites)))
        return None if outcome.verdict.problem else outcome

    def _with_a_loop(self, wrong: JudgedAttempt) -> JudgedAttempt:
        """Unrolling fixes a count that came from data, and torch may stumble over that later."""
        loops = {
            (own.site.file, own.span): own
            for guard in wrong.guards
            for own in loop_candidates(guard.site)
        }
        for rewrite in loops.values():
            outcome = self._with(rewrite, wrong)
            if outcome and not outcome.verdict.problem:
                return outcome
        return wrong

    def _sites(self, cause: str, asks: Literal["truth", "type"]) -> list[AskingSite]:
        places = (fault.place for fault in self._faults if fault.cause == cause)
        return [AskingSite(place.file, place.line, asks, "size") for place in places]

    def _next(self, best: JudgedAttempt, size_tests: list[AskingSite]) -> SourceRewrite | None:
        made = best.attempt.plan.rewrites
        done = {(rewrite.site.file, rewrite.span) for rewrite in made}
        by_python = {guard.site for guard in best.guards if not guard.by_operator}
        sites = [guard.site for guard in best.guards]
        # A pinned number can make the program refuse, and a branch is kept only in a right one.
        sites.sort(key=lambda site: site.asks != "number" and not loop_candidates(site))
        for site in dict.fromkeys([*sites, *size_tests]):
            is_pythons = site in by_python or site in size_tests
            for rewrite in candidates(site) if is_pythons else loop_candidates(site):
                key = site.file, rewrite.span, rewrite.template, rewrite.style, rewrite.is_outlined
                if key not in self._tried and (site.file, rewrite.span) not in done:
                    self._tried.add(key)
                    return rewrite
        return None

    def _with(self, rewrite: SourceRewrite, best: JudgedAttempt) -> JudgedAttempt | None:
        before = best.attempt.plan
        made = self._unstuck(structs.replace(before, rewrites=(*before.rewrites, rewrite)))
        if made.failed and not best.attempt.failed:
            return None
        if any(_is_left(each.site, rewrite) for each in made.assumptions):
            return None
        # An operator in an arm may put the same guard back, which an outlined branch avoids.
        answered = {own.condition for own in best.guards if own.site == rewrite.site}
        if rewrite.is_branch and any(
            own.by_operator and own.condition in answered for own in made.assumptions
        ):
            return None
        outcome = self._judged(made)
        if outcome.verdict.problem:
            # While the program is wrong anyway, another guard may be the cause.
            return outcome if best.verdict.problem and rewrite.template else None
        if rewrite.is_branch:
            flipped = structs.replace(before, rewrites=(*before.rewrites, rewrite.negated()))
            if not other_arm_agrees(self._case, rewrite, self._attempt(flipped)):
                return None
        return outcome

    def _unstuck(self, plan: FixPlan) -> Attempt:
        """A block can only be traced once all that Python asks inside it is rewritten too."""
        made = self._attempt(plan)
        while made.failed and made.stuck and self._may_go_on():
            done = {(own.site.file, own.span) for own in made.plan.rewrites}
            usable = (own for own in candidates(made.stuck) if not own.is_branch)
            inner = next((own for own in usable if (own.site.file, own.span) not in done), None)
            if inner is None:
                break
            made = self._attempt(structs.replace(plan, rewrites=(*made.plan.rewrites, inner)))
        return made

    def _attempt(self, plan: FixPlan) -> Attempt:
        self._exports += 1
        self._on_export(f"export {self._exports}")
        return attempt(self._case, self._faults, plan)

    def _outcome(self, plan: FixPlan) -> JudgedAttempt:
        return self._judged(self._attempt(plan))

    def _judged(self, made: Attempt) -> JudgedAttempt:
        guards = [each for each in made.assumptions if self._is_guard(each)]
        if not made.failed:
            cite_lines(made.exported, guards)
        verdict = verdict_on(self._case, made, is_repeatable=self._is_repeatable)
        return JudgedAttempt(made, verdict, guards)

    def _is_guard(self, assumption: Assumption) -> bool:
        """An operator's limit on a size loses nothing if the model has that limit too."""
        cut = assumption.cut
        if cut is None or cut.pins or not assumption.by_operator or cut.witnesses[0] > _FARTHEST:
            return not assumption.is_free
        inputs = resized(self._case.eager.inputs, {cut.size: cut.witnesses[0]})
        return self._case.subject.takes(inputs)


def _is_left(site: AskingSite, rewrite: SourceRewrite) -> bool:
    """Whether Python still asks what the rewrite was to answer, or part of the same test."""
    own = rewrite.site
    is_same_test = (site.file, site.line, site.asks) == (own.file, own.line, own.asks)
    return site == own or (not rewrite.template and is_same_test and site.subject == own.subject)
