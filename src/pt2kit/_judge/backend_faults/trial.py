"""One program on one back end: convert it, run it, and ask the judge."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct, structs

from pt2kit._data.decoder import ENCODER
from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._judge.backends.adapters import Leftovers
from pt2kit._judge.backends.backend import DEFAULT_SEARCH_TIME, Backend
from pt2kit._judge.backends.failure import Failure
from pt2kit._judge.backends.host import median_milliseconds
from pt2kit._judge.backends.reading import TextToRead, scores_along
from pt2kit._judge.judge import Judge
from pt2kit._judge.language_models import LanguageModel
from pt2kit._judge.policy import Criteria
from pt2kit._judge.sides.compiled import CompiledSide, feed_for
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Side, judging
from pt2kit._judge.trial_inputs import Trial
from pt2kit._judge.trial_sets import Data, dataset_trials, text_trial, trial_set
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._report.text.comparison import describe, reasons
from pt2kit._runtime.containers import SAMPLES, Inputs, call_of
from pt2kit._runtime.executor.operators import draws_numbers, kernels, random_sources
from pt2kit._runtime.executor.plan import memory_of
from pt2kit._runtime.run import run
from pt2kit._runtime.seeded_inputs import example_inputs

WRONG = "wrong"


class Outcome(Struct, frozen=True, kw_only=True):
    """How a trial failed. `kind` is "refused", "crash" or "wrong".

    `stage` is "convert", "load" or "run". `case` is the one that it ran on, if it got that far.
    `wrong` says of each wrong output, by name, how wrong it is.
    """

    kind: str
    stage: str
    reason: str
    detail: str = ""
    case: Trial | None = None
    wrong: dict[str, str] = {}

    @staticmethod
    def of(failure: Failure, case: Trial | None = None) -> "Outcome":
        return Outcome(
            kind=failure.kind,
            stage=failure.stage,
            reason=failure.reason,
            detail=failure.detail,
            case=case,
        )


class BackendQuestion(Struct, frozen=True, kw_only=True):
    """What the judge is asked of a back end. With `skips_random`, no random value counts."""

    call: Inputs = SAMPLES
    data: Data | None = None
    criteria: Criteria = Criteria()
    makes_up: bool = True
    stops_early: bool = True
    skips_random: bool = True
    search_time: float = DEFAULT_SEARCH_TIME

    def __post_init__(self) -> None:
        if not self.search_time >= 0:
            raise InputError(f"the search's time can't be {self.search_time} seconds")


class Checked(Struct, frozen=True, kw_only=True):
    """The verdict on one artefact of the whole program, and `outcome` if that is a failure.

    `given` are real inputs, and `cases` those to search with.
    """

    result: Comparison
    outcome: Outcome | None
    given: Trial
    cases: list[Trial]
    leftovers: Leftovers | None = None


class Trials:
    """`whole` is the program that the user gave. Its parts are held to the same tolerance.

    An `Outcome` of None means that all is well. A program that we can't run ourselves raises.
    """

    def __init__(self, backend: Backend, whole: Program, question: BackendQuestion) -> None:
        self.backend = backend
        self.question = question
        self._whole = self._side(whole)
        self._artefact = CompiledSide(self._whole, backend)
        self._time_left = question.search_time
        judge = Judge(self._whole, self._artefact, question.criteria)
        self.policy = judge.policy(question.call).for_parts()

    def check(
        self, program: Program, path: Path | None = None, metadata: Mapping[str, str] | None = None
    ) -> Checked:
        """Convert the whole program, or a fixed form of it, and judge that against the original."""
        question, whole = self.question, self._whole.program
        self._artefact = CompiledSide(self._side(program), self.backend, self._whole.program)
        shape_only = incomparable_outputs(whole) if question.skips_random else ()
        judge = Judge(self._whole, self._artefact, question.criteria, shape_only=shape_only)
        data = dataset_trials(judge, question.data) if question.data else None
        trials = trial_set(judge, question.call, data=data, makes_up=question.makes_up)
        assert trials.maker is not None
        given = self._cast(trials.first)
        self.expected(whole, given)  # Bad inputs are no fault of the back end.
        try:
            leftovers = self._artefact.convert(path, metadata)
            result = judge.verdict(trials, stops_early=question.stops_early)
            outcome = _outcome(judge, result, self._cast(judge.suspect or given))
        except Failure as failure:
            refusal = Discrepancy(kind="refused", detail=failure.reason)
            result, leftovers = Comparison(ok=False, discrepancies=(refusal,)), None
            outcome = Outcome.of(failure)
        cases = [given]
        if outcome or shape_only:
            # Other sizes may show further faults, and the large ones cost too much to repeat.
            others = (own for own in trials.maker.other_sizes() if not own.is_large)
            cases += [self._cast(own) for own in others if self.can_run(whole, own)]
        if outcome and outcome.case and outcome.case.label not in [own.label for own in cases]:
            cases.append(outcome.case)
        return Checked(
            result=result, outcome=outcome, given=given, cases=cases, leftovers=leftovers
        )

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Within it, the back end raises `OutOfTime` once the search has had its time."""
        self.backend.deadline = time.monotonic() + self._time_left
        try:
            yield
        finally:
            self._time_left = self.backend.deadline - time.monotonic()
            self.backend.deadline = math.inf

    def attempt(self, program: Program, cases: Iterable[Trial]) -> Outcome | None:
        """Convert a part, and run it on each case until one fails."""
        self._artefact = CompiledSide(self._side(program), self.backend, self._whole.program)
        try:
            self._artefact.convert()
        except Failure as failure:
            return Outcome.of(failure)
        return next(filter(None, (self.run(program, case) for case in cases)), None)

    def run(self, program: Program, case: Trial) -> Outcome | None:
        """Run the last artefact beside `program`, from its first state."""
        judge = Judge(self._side(program), self._artefact, shape_only=incomparable_outputs(program))
        with judging():
            result = judge.held_to(self.policy).on_trial(case, False, is_aside=True)
        return _outcome(judge, result, case)

    def agree(self, reference: Program, candidate: Program, case: Trial) -> bool:
        """Whether two programs give the same outputs on our own executor, with the same draws."""
        judge = Judge(self._side(reference), self._side(candidate)).held_to(self.policy)
        with judging():
            return judge.on_trial(case, False, is_aside=True).ok

    def milliseconds(self, case: Trial) -> tuple[float, float]:
        """The last artefact's latency, and the original's on our executor. May raise `Failure`."""
        side, device = self._whole, self.backend.device
        theirs = self.backend.milliseconds(feed_for(side, case.calls[0]))
        once = partial(run, side.program, case.calls[0], device=device)
        with judging():
            return theirs, median_milliseconds(once, device)

    def expected(self, program: Program, case: Trial) -> Ending:
        """How the program ends on our own executor."""
        with judging():
            return self._side(program).player(()).play(case.calls[0])

    def can_run(self, program: Program, case: Trial) -> bool:
        try:
            self.expected(program, case)
        except Error:
            return False
        return True

    def _side(self, program: Program) -> ProgramSide:
        return ProgramSide(program, self.backend.device)

    def _cast(self, trial: Trial) -> Trial:
        """As a case for the search, with its inputs in the program's own dtypes."""
        own = case_of(self._whole.program, self._whole.leaves(trial.calls[0]), trial.label)
        return structs.replace(own, calls=[*own.calls, *trial.calls[1:]])


def case_of(program: Program, leaves: list[object], label: str = "") -> Trial:
    return Trial(label=label, kind="made up", calls=[call_of(program, leaves)], leaves=leaves)


def _outcome(judge: Judge, result: Comparison, case: Trial) -> Outcome | None:
    if result.ok or not result.comparable:
        return None
    if isinstance(judge.refusal, Failure):
        return Outcome.of(judge.refusal, case)
    if judge.refusal:  # Our own error, about how the back end is used.
        raise judge.refusal
    wrong = {
        row.address.removeprefix("output:"): f"it {row.problem}" if row.problem else describe(row)
        for row in result.rows
        if row.kind == "output" and not row.ok
    }
    lines = [f"the output {name!r} is wrong: {how}" for name, how in wrong.items()]
    if any(own.value is not None for own in result.discrepancies):
        lines.insert(0, reasons(result).rstrip("."))
    detail = "\n".join(lines)
    return Outcome(kind=WRONG, stage="run", reason=lines[0], detail=detail, case=case, wrong=wrong)


def draws(program: Program, step: Step) -> bool:
    """Whether the step draws random numbers, or is a branch or loop in which one does."""
    inner = (own for body in step.bodies for own in body.steps)
    kernel = kernels(program).get(step.node.target)
    return draws_numbers(step.node, kernel) or any(draws(program, own) for own in inner)


def is_uninitialised(step: Step) -> bool:
    return "empty" in step.node.op


def incomparable_outputs(program: Program) -> list[str]:
    """The outputs whose values are random, or were never set."""
    flow, random = program.flow, random_sources(program)
    names = []
    for name, operand in program.user_outputs.items():
        if isinstance(operand, Ref):
            value = flow.root.names[operand.name]
            maker = flow.values[value].step
            is_unset = maker and is_uninitialised(maker) and not memory_of(program).writers(value)
            if value in random or is_unset:
                names.append(name)
    return names


# Delivered files generate together, and the archive's programs read the text that they wrote.

_GENERATED_LENGTH = 24


def generation_verdict(
    programs: Mapping[str, Program], backend: Backend, path: Path, criteria: Criteria
) -> Comparison | None:
    """None unless the first program is a decoder whose cache is among its inputs."""
    main, encoder = next(iter(programs.values())), programs.get(ENCODER)
    reference = ProgramSide(main, backend.device)
    judge = Judge(reference, CompiledSide(reference, backend), criteria)
    model = judge.language_model
    if model is None or not model.has_cache or reference.is_stateful:
        return None
    source = model.context
    if encoder:
        samples = example_inputs(encoder)
        source = dict(zip(encoder.user_inputs, samples, strict=True))
    opening = model.opening(torch.Generator().manual_seed(0))
    reading = TextToRead(source=source, ids=model.ids, tokens=opening, length=_GENERATED_LENGTH)
    with judging():
        try:
            text, scores = backend.written(path, reading)
        except Error as error:
            reason = error.reason if isinstance(error, Failure) else error.message
            try:
                scores_along(programs, reading, backend.device)
            except Error:
                return None  # The archive doesn't generate either.
            return failed(Comparison(ok=False), Discrepancy(kind="refused", detail=reason))
        reading = structs.replace(reading, tokens=text, length=len(text))
        _, expected = scores_along(programs, reading, backend.device)
        trial = text_trial(judge, model, text)
        judge.language_model = _Read(model, {reference: expected, judge.candidate: scores})
        return judge.on_trial(trial, False, is_aside=True)


class _Read(LanguageModel):
    """A language model whose sides have read the text already."""

    def __init__(self, model: LanguageModel, scores: Mapping[Side, torch.Tensor]) -> None:
        vars(self).update(vars(model))
        self._scores = scores

    def reading(self, side: Side, text: Sequence[int], *, is_lossy: bool) -> Ending:
        return Ending({self.scores: self._scores[side]})
