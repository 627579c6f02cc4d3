"""One program on one back end: convert it, run it, and have the judge measure its outputs."""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from msgspec import Struct

from pt2kit._backends.adapters import Leftovers
from pt2kit._backends.backend import Backend
from pt2kit._backends.failure import Failure
from pt2kit._backends.host import median_milliseconds
from pt2kit._compare import verdict
from pt2kit._compare.judge import QUANTIZED_SQNR, Judge, judging
from pt2kit._compare.outputs import pair_outputs
from pt2kit._compare.sides.compiled import CompiledSide, feed_for
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Ending, Side
from pt2kit._errors import Error
from pt2kit._ir.program import Program
from pt2kit._lower.cases import TrialInputs
from pt2kit._lower.chance import incomparable_outputs
from pt2kit._observe.metrics import Tolerance, summed
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.run import run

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
    case: TrialInputs | None = None
    wrong: dict[str, str] = {}

    @staticmethod
    def of(failure: Failure, case: TrialInputs | None = None) -> "Outcome":
        return Outcome(
            kind=failure.kind,
            stage=failure.stage,
            reason=failure.reason,
            detail=failure.detail,
            case=case,
        )


class Trials:
    """Each method gives None where all is well. A program that we can't run ourselves raises.

    `whole` is the program that the user gave. Its parts are held to the same tolerance.
    """

    def __init__(self, backend: Backend, whole: Program, tolerance: Tolerance, trust: bool) -> None:
        self.backend = backend
        self.leftovers: Leftovers | None = None
        self._trust = trust
        self._artefact: CompiledSide | None = None
        side = self._side(whole)
        # The program simulates in floats what a runtime computes in integers.
        self.is_lenient = side.is_quantized and tolerance.is_default
        if self.is_lenient:
            tolerance = Tolerance(min_sqnr=QUANTIZED_SQNR)
        self.tolerance = Judge(side, side, tolerance).tolerance

    def attempt(self, program: Program, cases: Iterable[TrialInputs]) -> Outcome | None:
        """Convert the program, and run it on each case until one fails."""
        if outcome := self.convert(program):
            return outcome
        return next(filter(None, (self.run(program, case) for case in cases)), None)

    def convert(self, program: Program, path: Path | None = None) -> Outcome | None:
        try:
            self._artefact = CompiledSide(self._side(program), self.backend, path)
        except Failure as failure:
            return Outcome.of(failure)
        self.leftovers = self._artefact.leftovers
        return None

    def run(self, program: Program, case: TrialInputs, calls: int = 1) -> Outcome | None:
        """Run the last artefact beside `program`, from its first state, and judge the last call."""
        assert self._artefact is not None
        expected = self.expected(program, case, calls)
        try:
            got = _ending(self._artefact, _call(program, case), calls)
        except Failure as failure:
            return Outcome.of(failure, case)
        return self._judged(expected, got, case, incomparable_outputs(program))

    def milliseconds(self, program: Program, case: TrialInputs) -> float:
        """The last artefact's latency. Raises `Failure` if a run fails."""
        return self.backend.milliseconds(feed_for(self._side(program), _call(program, case)))

    def own_milliseconds(self, program: Program, case: TrialInputs) -> float:
        """The latency on our executor."""
        args, kwargs = _call(program, case)
        once = partial(run, program, args, kwargs, device=self.backend.device, trust=self._trust)
        with judging():
            return median_milliseconds(once)

    def expected(self, program: Program, case: TrialInputs, calls: int = 1) -> Ending:
        """How the program ends on our own executor."""
        return _ending(self._side(program), _call(program, case), calls)

    def can_run(self, program: Program, case: TrialInputs, calls: int = 1) -> bool:
        try:
            self.expected(program, case, calls)
        except Error:
            return False
        return True

    def agree(self, reference: Program, candidate: Program, case: TrialInputs) -> bool:
        """Whether two programs give the same outputs on our own executor, with the same draws."""
        expected, got = (self.expected(program, case) for program in (reference, candidate))
        return self._judged(expected, got, case, []) is None

    def _side(self, program: Program) -> ProgramSide:
        return ProgramSide(program, self.backend.device, self._trust)

    def _judged(
        self, expected: Ending, got: Ending, case: TrialInputs, shape_only: list[str]
    ) -> Outcome | None:
        measure = partial(summed, tolerance=self.tolerance)
        wrong = {}
        for pair in pair_outputs(expected, got, measure):
            sums = pair.sums(measure)
            if sums.problem:
                wrong[pair.name] = f"it {sums.problem}"
            elif pair.name not in shape_only and not (errors := sums.errors(self.tolerance)).ok:
                wrong[pair.name] = verdict.describe(errors)
        if not wrong:
            return None
        reasons = [f"the output {name!r} is wrong: {how}" for name, how in wrong.items()]
        detail = "\n".join(reasons)
        return Outcome(
            kind=WRONG, stage="run", reason=reasons[0], detail=detail, case=case, wrong=wrong
        )


def _call(program: Program, case: TrialInputs) -> Arguments:
    args, kwargs = unflatten(program.in_tree, iter(case.leaves))
    return args, kwargs


def _ending(side: Side, call: Arguments, calls: int) -> Ending:
    """The end of the last of some calls. Each gets its own copy of the inputs."""
    player = side.player(())
    with judging():
        endings = [
            player.play(call if n == 0 else copy.deepcopy(call), _unvisited) for n in range(calls)
        ]
    return endings[-1]


def _unvisited(_: object, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return tensors
