"""Runs two sides on trial inputs, and gives the verdict. Every verb that checks asks this.

    judge = Judge(ProgramSide(original), ProgramSide(edited), criteria)
    result = judge.verdict(trial_set(judge))

The verdict needs no search. `search.located` then names the culprits.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial

import torch
from msgspec import Struct, structs

from pt2kit._errors import Error, InputError, UnsafeError, listing
from pt2kit._ir.program import Program
from pt2kit._judge import verdict
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.language_models import LanguageModel
from pt2kit._judge.lockstep import Key, Lockstep
from pt2kit._judge.measurements import LabelError, Measurements, Yardsticks
from pt2kit._judge.outputs import OutputPair
from pt2kit._judge.policy import CHAOTIC_SHARE, Criteria, Policy, policy_for
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Side, judging
from pt2kit._judge.trial_inputs import Trial, TrialMaker, nudged
from pt2kit._notices import notify
from pt2kit._report.analysis.precision import Precision, joined, precision_of
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.containers import Inputs, call_of
from pt2kit._runtime.metrics import Sums
from pt2kit._torch import containers
from pt2kit._torch.modes import seed_generators

_MOST_REMEMBERED = 512 * 2**20  # bytes of the reference's outputs


class TrialSet(Struct, frozen=True, kw_only=True):
    """All that two sides are tried on, in this order.

    The figures of quality rest on `data`, a dataset's batches or texts, or else on `given`.
    `maker` makes up more, and `uncovered` has what is known to be left out.
    """

    given: Trial | None = None
    data: Iterable[Trial] | None = None
    maker: TrialMaker | None = None
    uncovered: tuple[str, ...] = ()

    @property
    def first(self) -> Trial:
        """One real call: the given one, or else the first of the data."""
        if self.given is not None:
            return self.given
        assert self.maker is not None
        return self.maker.given


class Refusal(Exception):
    """A side that didn't run. If the reference didn't, `is_alone` says that the candidate did."""

    def __init__(self, error: Error, *, by_reference: bool, is_alone: bool = True) -> None:
        super().__init__(error.message)
        self.error = error
        self.by_reference = by_reference
        self.is_alone = is_alone


class Judge:
    """With `looks_inside`, modules are compared too, on the given inputs or the dataset.

    After a verdict, `suspect` is the trial to search on, `tally` what was measured, and `refusal`
    the candidate's error if it had one. Of the outputs in `shape_only`, no value is compared.
    """

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        criteria: Criteria | None = None,
        *,
        looks_inside: bool = False,
        shape_only: Collection[str] = (),
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self.criteria = criteria or Criteria()
        self.looks_inside = looks_inside
        self.sides = sides = (reference, candidate)
        self.program_side = next((side for side in sides if isinstance(side, ProgramSide)), None)
        self.signatures = [side.signature for side in sides if side.signature]
        self.program: Program | None = next(iter(self.signatures), None)
        if self.program_side:
            self.program = self.program_side.program
        self.suspect: Trial | None = None
        self.tally: Measurements | None = None
        self.refusal: Error | None = None
        self._shape_only = shape_only
        self._precisions: list[Mapping[str, Precision]] = []
        self._fixed_policy: Policy | None = None
        self._remembered: dict[Trial, Ending] | None = None
        self._remembered_bytes = [0]
        self._has_told_casts = False

    def against(self, candidate: Side) -> "Judge":
        """The same question of another candidate. Such judges run the reference once a trial."""
        other = Judge(self.reference, candidate, self.criteria, shape_only=self._shape_only)
        self._remembered = {} if self._remembered is None else self._remembered
        other._remembered, other._remembered_bytes = self._remembered, self._remembered_bytes
        other._has_told_casts = True
        return other

    def held_to(self, policy: Policy) -> "Judge":
        """For a part of a program, which is held to the standard of the whole."""
        self._fixed_policy = policy
        return self

    @property
    def by_position(self) -> bool:
        """Whether calls must name no argument, since the sides' names differ."""
        return len({tuple(sorted(map(str, own.arguments))) for own in self.signatures}) > 1

    def as_call(self, leaves: list[object]) -> Inputs:
        """The flat inputs of `program` as the arguments of both sides."""
        assert self.program is not None
        return call_of(self.program, leaves, by_position=self.by_position)

    @cached_property
    def language_model(self) -> LanguageModel | None:
        if self.program is None or not (self.reference.can_run and self.candidate.can_run):
            return None
        return LanguageModel.of(self.program, self.reference, self.as_call)

    def policy(self, call: Inputs) -> Policy:
        """The standard for the modules, which is that of the coarsest output."""
        if not self._precisions:
            with judging():
                self._precisions = [self.reference.precisions(call)]
                try:
                    self._precisions.append(self.candidate.precisions(call))
                except Error:  # It refuses the inputs, which the trial will show.
                    self._precisions.append(self._precisions[0])
        return self._policy(*(joined(own.values()) for own in self._precisions))

    def _policy(self, reference: Precision, candidate: Precision) -> Policy:
        engines = self.reference.engine, self.candidate.engine
        return self._fixed_policy or policy_for(
            reference, candidate, self.criteria, engines=engines
        )

    def _policy_of(self, pair: OutputPair) -> Policy:
        """The standard for one output, by the values that flow into it on each side."""
        names, tensors = (pair.origin or pair.name, pair.partner), (pair.reference, pair.candidate)
        found = []
        for precisions, name, tensor in zip(self._precisions, names, tensors, strict=True):
            own = precisions[name] if name in precisions else joined(precisions.values())
            dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
            found.append(own | precision_of(dtype, is_computed=False))
        return self._policy(*found)

    def match(self, call: Inputs) -> Match:
        return Match(*self.sides, self.reference.sites(call), self.candidate.sites(call))

    def verdict(self, trials: TrialSet, *, stops_early: bool = False) -> Comparison:
        """With `stops_early`, a dataset is left at the first batch that settles a failure."""
        self.suspect = self.refusal = None
        with judging():
            result = self._on_real_inputs(trials, stops_early)
            if result.ok and trials.maker:
                result = self._on_made_up_inputs(trials.maker, result)
        return structs.replace(
            result, uncovered=tuple(dict.fromkeys((*result.uncovered, *trials.uncovered)))
        )

    def _on_real_inputs(self, trials: TrialSet, stops_early: bool) -> Comparison:
        """Beside data, the given inputs are one more trial, and add nothing to the figures."""
        if trials.given is None:
            return self._on_data(trials.data or (), stops_early, self.looks_inside)
        first = self.on_trial(trials.given, self.looks_inside, is_aside=trials.data is not None)
        if trials.data is None or not first.ok:
            return first
        tally = self.tally
        result = self._on_data(trials.data, stops_early, False)
        if result.ok or self.suspect is None:
            self.suspect, self.tally = trials.given, tally
        return verdict.after(first, result)

    def on_trial(self, trial: Trial, looks_inside: bool, *, is_aside: bool = False) -> Comparison:
        """The verdict on one trial. Raises if the reference doesn't take it."""
        tally, match = self._started(trial, looks_inside)
        self.suspect = trial
        try:
            self._measure(trial, tally, match)
        except Refusal as refusal:
            if refusal.by_reference:
                raise refusal.error from refusal.error.__cause__
            return self._refused(trial, refusal)
        result = self._judged(tally, match, is_made_up=is_aside or trial.kind == "made up")
        if result.ok:
            return verdict.with_trial(result, trial.label, [trial.sizes])
        return structs.replace(result, failed_on=trial.label if trial.kind == "made up" else "")

    def _on_data(self, data: Iterable[Trial], stops_early: bool, looks_inside: bool) -> Comparison:
        tally = match = first = inner_failure = None
        sizes: list[Mapping[str, int]] = []
        for trial in data:
            if tally is None:
                (tally, match), first = self._started(trial, looks_inside), trial
            try:
                self._measure(trial, tally, match)
            except Refusal as refusal:
                if refusal.by_reference and not refusal.is_alone:
                    error = refusal.error
                    raise type(error)(f"{trial.label}: {error.message}", error.hint) from error
                self.suspect = trial
                return self._refused(trial, refusal)
            sizes += [] if trial.sizes in sizes else [trial.sizes]
            if match and inner_failure is None and self._has_wrong_module(tally):
                inner_failure = trial
            if stops_early and verdict.is_settled(tally):
                break
        if tally is None or first is None:
            raise InputError("the dataset is empty")
        result = self._judged(
            tally, match, is_made_up=False, minds_modules=self.criteria.is_default
        )
        if first.labels is not None and result.ok and result.agreement is None:
            raise InputError(*verdict.NO_SCORES)
        self.suspect = tally.worst_trial or first
        if not result.discrepancies:
            self.suspect = inner_failure or first
        label = verdict.data_label(tally, first)
        return verdict.with_trial(result, label, sizes) if result.ok else result

    def _on_made_up_inputs(self, maker: TrialMaker, result: Comparison) -> Comparison:
        kept = self.suspect, self.tally
        gaps: list[str] = []
        for first_choice in maker.trials():
            trial, own = self.first_that_runs(first_choice)
            if own is None:
                gaps += [] if trial.changes_sizes else [f"{trial.label}, where the reference fails"]
            elif own.ok:
                result = verdict.with_trial(result, trial.label, [trial.sizes])
            elif doubt := self.doubt(trial, own):
                gaps.append(f"{trial.label}, where {doubt}")
            else:
                return verdict.failing_after(result, own)
        self.suspect, self.tally = kept
        gaps = [f"a run {gap}" for gap in gaps] + maker.gaps(result.sizes)
        return structs.replace(result, uncovered=(*result.uncovered, *gaps))

    def first_that_runs(self, trial: Trial) -> tuple[Trial, Comparison | None]:
        """The trial or a fallback of it, and the verdict. None if the reference takes none."""
        while True:
            try:
                return trial, self.on_trial(trial, False)
            except Error:
                if trial.fallback is None:
                    return trial, None
                trial = trial.fallback

    def doubt(self, trial: Trial, failure: Comparison) -> str:
        """Why made-up inputs may be no fair test: no two kernels agree where a model is chaotic."""
        if any(own.kind in ("refused", "mismatch") for own in failure.discrepancies):
            return ""
        tally, expected = self.tally, list(self._endings(self.reference, trial))
        assert tally is not None
        keys = [key for key in tally.outputs if verdict.discrepancies(tally, key, True)]
        wrong = {key.address.name for key in keys}
        values = [value for name, value in expected[-1].outputs.items() if name in wrong]
        if any(torch.is_tensor(value) and value.isnan().any() for value in values):
            return "the reference gives NaN"
        are_floats = all(torch.is_tensor(value) and value.is_floating_point() for value in values)
        is_slight = all(tally.policies[key].may_be_rounding(tally.found[key]) for key in keys)
        if values and are_floats and is_slight:
            return "the two differ so little that rounding may be the cause"
        leaves, structure = containers.flatten(trial.calls[0])
        for seed in range(2 if len(trial.calls) == 1 else 0):
            call = containers.unflatten(nudged(leaves, seed), structure)
            own = self._new_tally(call)
            try:
                own.add_endings(trial, 0, expected[0], self.reference.player(()).play(call))
            except Error:
                return ""
            moved = (
                own.found[key].noise / max(tally.found[key].noise, 1e-300) for key in own.outputs
            )
            fails_itself = any(verdict.discrepancies(own, key, True) for key in own.outputs)
            if fails_itself and max(moved) > CHAOTIC_SHARE:
                return "the last bit of an input changes the reference as much"
        return ""

    def _started(self, trial: Trial, looks_inside: bool) -> tuple[Measurements, Match | None]:
        call, match = trial.calls[0], None
        self.tally = self._new_tally(call)
        if looks_inside:
            self.reference.sites(call)
            try:
                match = self.match(call)
            except Error:
                match = None  # The candidate refuses the inputs, which the trial will show.
        return self.tally, match

    def _new_tally(self, call: Inputs) -> Measurements:
        yardsticks = Yardsticks(
            program=self.program,
            language_model=self.language_model,
            tolerance=self.policy(call).tolerance,
            policy_of=self._policy_of,
            shape_only=self._shape_only,
        )
        return Measurements(yardsticks)

    def _measure(self, trial: Trial, tally: Measurements, match: Match | None) -> None:
        """Raises `Refusal` if a side doesn't run."""
        try:
            if match and not trial.text:
                self._measure_in_step(trial, tally, match)
            else:
                endings = zip(*(self._endings(side, trial) for side in self.sides), strict=True)
                for step, (theirs, own) in enumerate(endings):
                    tally.add_endings(trial, step, theirs, own)
        except (LabelError, UnsafeError):
            raise
        except Error as error:
            # The two ran by turns, so only a run alone shows whose error it is.
            if (own_error := self._error_of(self.reference, trial)) is None:
                raise Refusal(error, by_reference=False) from error
            is_alone = trial.kind == "dataset" and self._error_of(self.candidate, trial) is None
            raise Refusal(own_error, by_reference=True, is_alone=is_alone) from error
        if trial.kind in ("given", "dataset") and not self._has_told_casts:
            self._tell_casts(trial.calls[0])

    def _measure_in_step(self, trial: Trial, tally: Measurements, match: Match) -> None:
        tolerance = self.policy(trial.calls[0]).tolerance
        lockstep = Lockstep(*self.sides, match.pairing, tolerance, merges=bool(trial.samples))
        for step, call in enumerate(trial.calls):
            theirs, own = lockstep.run(call, step)
            tally.add_pairs(lockstep.found)
            lockstep.found.clear()
            tally.add_endings(trial, step, theirs, own)

    def _endings(self, side: Side, trial: Trial) -> Iterator[Ending]:
        """How each call ends. It is made only when asked for, since the next may change state."""
        memory = self._remembered if side is self.reference and len(trial.calls) == 1 else None
        if memory is not None and trial in memory:
            yield memory[trial]
            return
        model = self.language_model
        if trial.text and model:
            play = partial(model.reading, side, is_lossy=self.policy(trial.calls[0]).is_lossy)
        else:
            play = side.player(()).play  # type: ignore[assignment]
        for step, call in enumerate(trial.calls):
            seed_generators(step)
            ending = play(trial.text or call)
            if memory is not None and self._remembered_bytes[0] < _MOST_REMEMBERED:
                tensors = filter(torch.is_tensor, ending.outputs.values())
                self._remembered_bytes[0] += sum(t.numel() * t.element_size() for t in tensors)
                memory[trial] = ending
            yield ending

    def _error_of(self, side: Side, trial: Trial) -> Error | None:
        try:
            for _ in self._endings(side, trial):
                pass
        except Error as error:
            return error
        return None

    def _refused(self, trial: Trial, refusal: Refusal) -> Comparison:
        message = refusal.error.message
        if refusal.by_reference:
            reason = f"the reference fails {trial.label}, where the candidate runs: {message}."
            return verdict.not_comparable(Comparison(ok=False), reason)
        self.refusal = refusal.error
        return Comparison(
            ok=False,
            discrepancies=(Discrepancy(kind="refused", detail=message),),
            failed_on="" if trial.kind in ("given", "samples") else trial.label,
            step=0,
        )

    def _has_wrong_module(self, tally: Measurements) -> bool:
        modules = (sums for key, sums in tally.found.items() if key.kind == "activation")
        return any(not sums.errors(tally.tolerance) for sums in modules)

    def _judged(
        self,
        tally: Measurements,
        match: Match | None,
        *,
        is_made_up: bool,
        minds_modules: bool = True,
    ) -> Comparison:
        drawers = self._drop_random(tally)
        if not tally.found and not drawers:
            raise InputError("the two sides have no tensor in common", "Are they the same model?")
        policy = self._policy(*(joined(own.values()) for own in self._precisions))
        both_run = self.reference.can_run and self.candidate.can_run
        result = verdict.comparison(
            tally,
            match or Match(*self.sides, [], [], pairs_values=False),
            policy,
            is_made_up=is_made_up,
            minds_modules=(minds_modules and policy.expects_equality) or not tally.outputs,
            trusts_values=not both_run,
        )
        if self.criteria.needs_scores and result.ok and result.agreement is None and not is_made_up:
            raise InputError(*verdict.NO_SCORES)
        if not drawers:
            return result
        gap = f"what depends on the random numbers of {listing(drawers, 3)}"
        result = structs.replace(result, uncovered=(*result.uncovered, gap))
        reason = (
            f"{listing(drawers, 3)} draws random numbers, and each side draws its own. The "
            f"{len(result.rows)} tensors that don't depend on them agree."
        )
        return verdict.not_comparable(result, reason) if result.ok else result

    def _drop_random(self, tally: Measurements) -> list[str]:
        """Another runtime or device draws other numbers, so what depends on them may differ.

        Takes those pairs out of the tally, and gives the calls that draw.
        """
        drawers = self.drawers(tally.found, tally)
        for key in drawers:
            del tally.found[key]
            tally.outputs.pop(key, None)
        return list(dict.fromkeys(drawers.values()))

    def drawers(self, found: Mapping[Key, Sums], tally: Measurements) -> dict[Key, str]:
        """For each pair that differs and depends on draws that the sides don't share, the call."""
        side = self.program_side
        shares_generator = self.reference.device_type == self.candidate.device_type
        if side is None or not side.is_random or shares_generator:
            return {}
        differing = (k for k, s in found.items() if not (s.problem or s.errors(tally.tolerance)))
        return {key: call for key in differing if (call := side.drawn_in(key.address))}

    def _tell_casts(self, call: Inputs) -> None:
        self._has_told_casts = True
        for role, side in zip(("reference", "candidate"), self.sides, strict=True):
            for name, value, dtype in side.input_dtypes(call):
                if value.dtype != dtype:
                    names = (str(own).removeprefix("torch.") for own in (value.dtype, dtype))
                    notify(f"cast the input {name!r} from {' to '.join(names)} for the {role}")
