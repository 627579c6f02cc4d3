"""Chooses the fixes: a guarded program first, and then an exact rewrite for each guard it can."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, structs

from pt2kit._export.check.advice import Fault
from pt2kit._export.check.case import Case
from pt2kit._export.check.sizes import resized
from pt2kit._export.repair.attempt import Attempt
from pt2kit._export.repair.attempt import attempt
from pt2kit._export.repair.part_repair_plan import FixPlan
from pt2kit._export.repair.rewrites import SourceRewrite
from pt2kit._export.repair.rewrites import candidates
from pt2kit._export.repair.part_repair_sites import AskingSite
from pt2kit._export.repair.tracer import Assumption
from pt2kit._export.repair.part_repair_verdict import Verdict
from pt2kit._export.repair.part_repair_verdict import other_arm_agrees
from pt2kit._export.repair.part_repair_verdict import verdict_on

_MOST_EXPORTS = 60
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
        self._tried: set[SourceRewrite] = set()
        self._exports = 0

    def best(self) -> JudgedAttempt:
        """Export, and then improve on that until no rewrite is left to try.

        1. Rewrite the tests of types that tracing answers otherwise, as no guard covers those.
        2. If the program is wrong, refuse a size of 1, and then distrust torch's guesses.
        3. For each guard and each test of a size against 1, try its rewrites. Keep one if the
           guard goes, the program is right, and so is the arm that the example didn't take.
        4. Allow a size of 1 again, if a rewrite has made that right.
        """
        forks = [*self._sites("divergence", "type"), *self._sites("hidden-code", "type")]
        types = [rewrite for site in forks for rewrite in candidates(site)]
        best = self._outcome(FixPlan(tuple(dict.fromkeys(types))))
        size_tests = self._sites("size-one", "truth")
        if size_tests and best.verdict.problem:
            small = tuple(size for size in self._case.sizes if size.low <= 1)
            best = self._outcome(structs.replace(best.attempt.plan, at_least_two=small))
        if best.verdict.problem:
            careful = self._outcome(structs.replace(best.attempt.plan, trusts_no_guess=True))
            best = best if careful.verdict.problem else careful
        while self._exports < _MOST_EXPORTS and (rewrite := self._next(best, size_tests)):
            best = self._with(rewrite, best) or best
        if best.attempt.plan.at_least_two and any(
            rewrite.site in size_tests for rewrite in best.attempt.plan.rewrites
        ):
            wider = self._outcome(structs.replace(best.attempt.plan, at_least_two=()))
            best = best if wider.verdict.problem else wider
        return best

    def _sites(self, cause: str, asks: Literal["truth", "type"]) -> list[AskingSite]:
        places = (fault.place for fault in self._faults if fault.cause == cause)
        return [AskingSite(place.file, place.line, asks, "size") for place in places]

    def _next(self, best: JudgedAttempt, size_tests: list[AskingSite]) -> SourceRewrite | None:
        made = best.attempt.plan.rewrites
        done = {(rewrite.site.file, rewrite.span) for rewrite in made}
        sites = [guard.site for guard in best.guards if not guard.by_operator]
        # A pinned number can make the program refuse, and a branch is kept only in a right one.
        sites.sort(key=lambda site: site.asks != "number")
        for site in dict.fromkeys([*sites, *size_tests]):
            for rewrite in candidates(site):
                if rewrite not in self._tried and (site.file, rewrite.span) not in done:
                    self._tried.add(rewrite)
                    return rewrite
        return None

    def _with(self, rewrite: SourceRewrite, best: JudgedAttempt) -> JudgedAttempt | None:
        before = best.attempt.plan
        made = self._attempt(structs.replace(before, rewrites=(*before.rewrites, rewrite)))
        if made.failed and not best.attempt.failed:
            return None
        if any(_is_left(each.site, rewrite) for each in made.assumptions):
            return None
        outcome = self._judged(made)
        if outcome.verdict.problem:
            # While the program is wrong anyway, another guard may be the cause.
            return outcome if best.verdict.problem and not rewrite.is_branch else None
        if rewrite.is_branch:
            flipped = structs.replace(before, rewrites=(*before.rewrites, rewrite.negated()))
            if not other_arm_agrees(self._case, rewrite, self._attempt(flipped)):
                return None
        return outcome

    def _attempt(self, plan: FixPlan) -> Attempt:
        self._exports += 1
        self._on_export(f"export {self._exports}")
        return attempt(self._case, self._faults, plan)

    def _outcome(self, plan: FixPlan) -> JudgedAttempt:
        return self._judged(self._attempt(plan))

    def _judged(self, made: Attempt) -> JudgedAttempt:
        guards = [each for each in made.assumptions if self._is_guard(each)]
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
    return site == own or (rewrite.is_branch and is_same_test and site.subject == own.subject)
