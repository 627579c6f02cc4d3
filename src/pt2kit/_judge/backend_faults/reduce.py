"""Shrinks a program to a few nodes on which a back end still fails in the same way."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults.search import heeds_its_program
from pt2kit._judge.backend_faults.subgraphs import Cutter
from pt2kit._judge.backend_faults.trial import WRONG, Outcome, Trials
from pt2kit._judge.backends.failure import CRASH
from pt2kit._judge.reduce import shrink
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance
from pt2kit._runtime.tensors import sample_of


class NothingToReduce(InputError):
    """The whole program passes."""


class Failing(Struct, frozen=True, kw_only=True):
    """A program that fails, and how. Its first case is its sample inputs."""

    program: Program
    cases: list[Trial]
    outcome: Outcome


def reduce_on_backend(
    trials: Trials,
    program: Program,
    pattern: re.Pattern[str] | None,
    any_failure: bool,
    on_smaller: Callable[[Program], object],
) -> Failing:
    """`pattern` is searched for in the whole message, and replaces the test for sameness."""
    backend = trials.backend
    checked = trials.check(program)
    given, first = checked.given, checked.outcome
    if first is None:
        raise NothingToReduce(
            f"the whole program passes on {backend.name}, so there is nothing to reduce"
        )
    if not heeds_its_program(trials, first):
        raise InputError(
            f"the back end {backend.name!r} ignores the program that it is given",
            "It must compile each smaller program, or nothing can be reduced.",
        )
    if pattern and not pattern.search(first.detail):
        raise InputError(
            f"the failure doesn't match {pattern.pattern!r}, so there is nothing to reduce",
            f"It is: {first.reason}",
        )
    cases = [given, first.case] if first.case and first.case.label != given.label else [given]
    samples = tuple(map(sample_of, given.leaves))
    whole = dataclasses.replace(program, read_samples=lambda: samples)
    best = Failing(program=whole, cases=cases, outcome=first)
    on_smaller(best.program)
    cutter = Cutter(program, cases)
    operators = {step.node.op for step in cutter.steps}

    def counts(outcome: Outcome) -> bool:
        if pattern:
            return pattern.search(outcome.detail) is not None
        return any_failure or _is_same(first, outcome, operators)

    def fails(steps: Sequence[Step]) -> bool:
        nonlocal best
        size = len(best.program.flow.steps)
        advance(backend.conversions, None, f"testing, and {size} nodes still fail")
        piece = cutter.piece(steps, ())
        if piece is None:
            return False
        try:
            outcome = trials.attempt(piece.program, piece.cases)
        except Error:
            return False  # We can't run it ourselves.
        if outcome is None or not counts(outcome):
            return False
        best = Failing(program=piece.program, cases=piece.cases, outcome=outcome)
        on_smaller(best.program)
        return True

    shrink(cutter.steps, fails)
    return best


def _is_same(first: Outcome, other: Outcome, operators: set[str]) -> bool:
    """The same exception or signal, which names one of the same operators if the first named any.

    The rest of a message has names and sizes that change as the program shrinks.
    """
    if (first.kind, first.stage) != (other.kind, other.stage):
        return False
    if first.kind == WRONG:
        return True
    if first.reason.partition(":")[0] != other.reason.partition(":")[0]:
        return False
    before, now = (operators & set(re.findall(r"(?<=[.:])\w+", o.reason)) for o in (first, other))
    return first.kind == CRASH or not before or not before.isdisjoint(now)
