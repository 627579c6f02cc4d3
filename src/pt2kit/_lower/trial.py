"""One program on one back end: convert it, run it, and have the judge measure its outputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._backends.adapters import Feed, Leftovers
from pt2kit._backends.backend import Backend
from pt2kit._backends.failure import Failure
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.verdict import describe
from pt2kit._errors import Error
from pt2kit._ir.graph import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.weights import MUTATION_ROLES
from pt2kit._lower.cases import Case
from pt2kit._lower.randomness import is_uninitialised, random_values
from pt2kit._observe.metrics import Tolerance, measure
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.plan import memory_of
from pt2kit._runtime.run import run
from pt2kit._runtime.runner import named_outputs
from pt2kit._torch.generators import seeded_generators
from pt2kit._torch.pytree import tree_leaves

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
    case: Case | None = None
    wrong: dict[str, str] = {}

    @staticmethod
    def of(failure: Failure, case: Case | None = None) -> "Outcome":
        return Outcome(
            kind=failure.kind,
            stage=failure.stage,
            reason=failure.reason,
            detail=failure.detail,
            case=case,
        )


class Trials:
    """Each method gives None where all is well. A program that we can't run ourselves raises."""

    def __init__(self, backend: Backend, tolerance: Tolerance, trust: bool) -> None:
        self.backend = backend
        self.leftovers: Leftovers | None = None
        self.trust = trust
        self._tolerance = tolerance
        self._needs_loading = False

    def attempt(self, program: Program, cases: Iterable[Case]) -> Outcome | None:
        """Convert the program, and run it on each case until one fails."""
        if outcome := self.convert(program):
            return outcome
        return next(filter(None, (self.run(program, case) for case in cases)), None)

    def convert(self, program: Program, path: Path | None = None) -> Outcome | None:
        self._needs_loading = False
        try:
            self.leftovers = self.backend.convert(program, path)
        except Failure as failure:
            return Outcome.of(failure)
        return None

    def run(self, program: Program, case: Case) -> Outcome | None:
        """Run the last artefact, from its first state, beside `program`."""
        expected = self.expected(program, case)
        try:
            if self._needs_loading:
                self.backend.load()
            self._needs_loading = has_state(program)
            result = self.backend.run(feed_of(program, case))
        except Failure as failure:
            self._needs_loading = True
            return Outcome.of(failure, case)
        return self.judged(program, expected, result, case)

    def expected(self, program: Program, case: Case) -> dict[str, Any]:
        """The program's outputs on our own executor, by name."""
        args, kwargs = unflatten(program.in_tree, iter(case.leaves))
        with torch.no_grad(), seeded_generators(0):
            result = run(program, args, kwargs, device=self.backend.device, trust=self.trust)
        return named_outputs(program, result)

    def can_run(self, program: Program, case: Case) -> bool:
        try:
            self.expected(program, case)
        except Error:
            return False
        return True

    def agree(self, reference: Program, candidate: Program, case: Case) -> bool:
        """Whether two programs give the same outputs on our own executor."""
        expected, got = (self.expected(program, case) for program in (reference, candidate))
        return self.judged(reference, expected, list(got.values()), case) is None

    def judged(
        self, program: Program, expected: dict[str, Any], result: Any, case: Case
    ) -> Outcome | None:
        tolerance = structs.replace(
            self._tolerance, coarsest=ProgramSide(program, None, self.trust).dtype
        )
        got = [v for v in tree_leaves(result) if v is not None]
        names = [n for n, v in expected.items() if v is not None]
        if len(got) < len(names):
            names = [n for n, v in program.user_outputs.items() if isinstance(v, Ref)]
        got = got[max(0, len(got) - len(names)) :]
        wrong = {}
        skipped = incomparable_outputs(program)
        for name, value in zip(names, got, strict=True):
            a, b = torch.as_tensor(expected[name]), torch.as_tensor(value)
            if a.shape != b.shape:
                wrong[name] = "its shape differs"
            elif name not in skipped and not (errors := measure(a, b, tolerance)).ok:
                wrong[name] = describe(errors)
        if not wrong:
            return None
        name, how = next(iter(wrong.items()))
        reason = f"the output {name!r} is wrong: {how}"
        return Outcome(
            kind=WRONG, stage="run", reason=reason, detail=reason, case=case, wrong=wrong
        )


def feed_of(program: Program, case: Case) -> Feed:
    return dict(zip(program.user_inputs, case.leaves, strict=True))


def has_state(program: Program) -> bool:
    """Whether a run writes to a weight that the next run would read."""
    memory = memory_of(program)
    returned = {b.target for b in program.output_bindings if b.role in MUTATION_ROLES}
    weights = program.weight_inputs.items()
    return any(memory.writers(value) or name in returned for value, name in weights)


def incomparable_outputs(program: Program) -> list[str]:
    """The outputs whose values are random, or were never set."""
    flow, random = program.flow, random_values(program)
    names = []
    for name, operand in program.user_outputs.items():
        if isinstance(operand, Ref):
            value = flow.root.names[operand.name]
            maker = flow.values[value].step
            is_unset = maker and is_uninitialised(maker) and not memory_of(program).writers(value)
            if value in random or is_unset:
                names.append(name)
    return names
