"""The inputs that an edit is fit to, and the questions that the judge is asked about it."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from msgspec import Struct, structs

from pt2kit._data.datasets.batches import batches_of, open_feed
from pt2kit._data.datasets.raw_columns import Preparation
from pt2kit._data.datasets.rows import Batching, Rows
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._judge.culprits.sensitivity import harms
from pt2kit._judge.judge import Judge, TrialSet
from pt2kit._judge.language_models import LanguageModel, with_every_position
from pt2kit._judge.policy import Criteria
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.trial_inputs import Trial
from pt2kit._judge.trial_sets import Data, batch_trial, dataset_trials, fitting_texts, trial_set
from pt2kit._notices import notify
from pt2kit._report.results.comparison import Comparison

T = TypeVar("T")
_BATCH_SIZE = 8


class Gate(Struct, frozen=True, kw_only=True):
    """Inputs that an edit must pass on: some batches, or else those that `compare` would take."""

    source: str = ""
    batches: Sequence[Trial] | None = None
    makes_up: bool = True


class GateResult(Struct, frozen=True, kw_only=True):
    """The verdict at one gate. `source` names its inputs, and `suspect` is the worst of them."""

    gate: Gate
    verdict: Comparison
    source: str
    suspect: Trial


class Acceptance:
    """Judges edits of one program. Of a dataset, every second sample is held out from fitting."""

    def __init__(
        self, original: Program, criteria: Criteria, data: Data | None = None, most: int = 1
    ) -> None:
        self.original = original
        self.criteria = criteria
        side = ProgramSide(original)
        self._judge = Judge(side, side, criteria)
        self.fitting: list[Trial] = []
        self.held_out: list[Trial] = []
        if data is not None:
            self.fitting, self.held_out = _halves(self._judge, data, most)

    @property
    def language_model(self) -> LanguageModel | None:
        return self._judge.language_model

    def stand_ins(self, *, many: bool) -> list[Trial]:
        """What to fit to without a dataset: a language model's own texts, or else the samples."""
        texts = fitting_texts(self._judge, many=many)
        return texts or [trial_set(self._judge, makes_up=False).first]

    def harms(
        self, edited: Program, addresses: Collection[str], trials: Sequence[Trial]
    ) -> dict[str, float]:
        """What the own error of each of these modules does to the outputs."""
        programs = [self.original, edited]
        calls = [trial.calls[0] for trial in trials]
        if model := self.language_model:  # Each token then counts, and not just the last.
            programs = [with_every_position(program, model.scores) for program in programs]
        reference, candidate = map(ProgramSide, programs)
        return harms(Judge(reference, candidate), calls, addresses)

    def ranked(
        self, edited: Program, addresses: Sequence[str], trials: Sequence[Trial]
    ) -> list[str]:
        """The most harmful first. Those whose harm can't be measured come last."""
        found = self.harms(edited, addresses, trials)
        return sorted(dict.fromkeys(addresses), key=lambda address: -found.get(address, 0.0))

    @property
    def gates(self) -> list[Gate]:
        """The first is the one to report. Under the default criteria, `compare`'s own is one."""
        if not self.fitting:
            return [Gate()]
        fitted, held = _count(self.fitting), _count(self.held_out)
        gates = [Gate(source=f"the {fitted:,} samples that it was fit to", batches=self.fitting)]
        if self.held_out:
            source = f"{held:,} held out of {fitted + held:,} samples"
            gates = [
                Gate(source=source, batches=self.held_out),
                structs.replace(gates[0], makes_up=False),
            ]
        return [*gates, Gate()] if self.criteria.is_default else gates

    def judge(self, edited: Program) -> Judge:
        return self._judge.against(ProgramSide(edited))

    def trials(self, judge: Judge, gate: Gate) -> TrialSet:
        return trial_set(judge, data=gate.batches, makes_up=gate.makes_up)

    def at(self, gate: Gate, edited: Program) -> GateResult:
        judge = self.judge(edited)
        trials = self.trials(judge, gate)
        verdict = judge.verdict(trials)
        # With no dataset, a language model is judged on its own text, and any other on its samples.
        first = next(iter(trials.data or ()), trials.first)
        source = gate.source or first.label.removeprefix("on ")
        return GateResult(gate=gate, verdict=verdict, source=source, suspect=judge.suspect or first)

    def outcome(self, edited: Program) -> GateResult:
        """At the first gate that it fails, or else at the first."""
        passed = []
        for gate in self.gates:
            outcome = self.at(gate, edited)
            if not outcome.verdict.ok:
                return outcome
            passed.append(outcome)
        return passed[0]

    def measured(self, edited: Program) -> GateResult:
        """On all the real inputs, for an edit that is fit to nothing."""
        batches = [*self.fitting, *self.held_out]
        if not batches:
            return self.at(Gate(makes_up=False), edited)
        source = f"{_count(batches):,} samples"
        return self.at(Gate(source=source, batches=batches, makes_up=False), edited)

    def every_trial(self, edited: Program) -> Iterator[Trial]:
        """All that an edit like this one will be tried on, real and made up."""
        for gate in self.gates:
            trials = self.trials(self.judge(edited), gate)
            yield from filter(None, [trials.given])
            yield from trials.data or ()
            yield from trials.maker.trials() if trials.maker else ()


def first_samples(batches: Sequence[Trial], count: int) -> list[Trial]:
    taken: list[Trial] = []
    for batch in batches:
        if _count(taken) < count:
            taken.append(batch)
    return taken


def _count(batches: Sequence[Trial]) -> int:
    return sum(len(batch.samples) for batch in batches)


def _halves(judge: Judge, data: Data, most: int) -> tuple[list[Trial], list[Trial]]:
    """Samples are dealt in turn, since a dataset is often sorted."""
    if type(most) is not int or most < 1:
        raise InputError(f"max_samples must be a whole number from 1, not {most!r}")
    model = judge.language_model
    if model and model.has_cache:  # Each trial is one text.
        texts = _at_most(dataset_trials(judge, data), most)
        return texts[::2], texts[1::2]
    assert judge.program is not None
    batching = Batching(judge.program)
    feed = open_feed(batching, data.source, notify, Preparation(judge.program, data.processor))
    singles = (
        batching.take(rows, [row])
        for rows in batches_of(feed, batching)
        for row in range(len(rows.samples))
    )
    samples = _at_most(singles, most)

    def batches(half: Sequence[Rows]) -> list[Trial]:
        alike: dict[object, list[Rows]] = {}
        for rows in half:
            alike.setdefault(batching.kind(rows), []).append(rows)
        return [
            batch_trial(judge, batching, rows, data.labels)
            for group in alike.values()
            for rows in batching.split(batching.join(group), max(_BATCH_SIZE, batching.least))
        ]

    return batches(samples[::2]), batches(samples[1::2])


def _at_most(samples: Iterator[T], most: int) -> list[T]:
    taken = list(itertools.islice(samples, most))
    if not taken:
        raise InputError("the dataset is empty")
    if next(samples, None) is not None:
        notify(f"only the dataset's first {most:,} samples are used; max_samples sets that")
    return taken
