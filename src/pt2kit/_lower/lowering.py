"""The whole job: convert, check, find what fails, fix it if asked to, and write the file."""

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from pt2kit._archive.atomic import replacing
from pt2kit._backends.adapters import Leftovers
from pt2kit._backends.failure import Failure
from pt2kit._compare.sides.compiled import state_writers
from pt2kit._errors import InputError, listing
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import Constraints
from pt2kit._lower import findings
from pt2kit._lower.canary import heeds_its_program
from pt2kit._lower.cases import TrialInputs, other_layouts, other_sizes, size_limits, size_names
from pt2kit._lower.chance import incomparable_outputs
from pt2kit._lower.fixing import Fixer
from pt2kit._lower.pieces import Cutter
from pt2kit._lower.search import BackendFault, Progress, Search
from pt2kit._lower.trial import Outcome, Trials
from pt2kit._render.terminal import plural
from pt2kit._results.lowering import BackendFinding, LowerReport, Rewrite, Undelegated
from pt2kit._runtime.tensors import spec_of

_FIXING_ROUNDS = 3


class Request(Struct, frozen=True, kw_only=True):
    """`samples` gives a dataset's batches, afresh on each call."""

    given: TrialInputs
    samples: Callable[[], Iterable[TrialInputs]] | None = None
    out: Path | None = None
    fix: bool = False
    force: bool = False
    progress: Progress = lambda *_: None


class _Checked(Struct, kw_only=True):
    """What is known of one artefact of the whole program.

    `outcome` is its first failure that a node may be guilty of, and `findings` are the others.
    `cases` are the inputs to search with.
    """

    cases: list[TrialInputs]
    outcome: Outcome | None = None
    findings: list[BackendFinding] = []
    verified: list[str] = []
    files: list[Path] = []
    leftovers: Leftovers | None = None
    milliseconds: float | None = None
    own_milliseconds: float | None = None


class Lowering:
    def __init__(self, trials: Trials, program: Program, request: Request) -> None:
        self._trials = trials
        self._backend = trials.backend
        self._original = program
        self._request = request
        self._notes: dict[str, None] = {}
        self._limits = size_limits(program, self._backend.built_in)

    def report(self) -> LowerReport:
        """Every artefact is judged against the original, whatever has been fixed in between."""
        request, program = self._request, self._original
        self._trials.expected(program, request.given)  # Bad inputs are no fault of the back end.
        cases = [request.given, *self._runnable_sizes()]
        fixes: list[Rewrite] = []
        with tempfile.TemporaryDirectory(prefix="pt2-") as scratch:
            for round_number in range(_FIXING_ROUNDS + 1):
                checked = self._check(program, cases, Path(scratch, str(round_number)))
                faults, unplaced = self._locate(program, checked)
                if not request.fix or round_number == _FIXING_ROUNDS:
                    break
                program, new_fixes = self._fix(program, faults, checked.cases)
                if not new_fixes:
                    break
                fixes += new_fixes
            groups = findings.grouped(faults)
            found = [self._finding(program, group, was_fixing=request.fix) for group in groups]
            found += [*unplaced, *checked.findings]
            size = sum(file.stat().st_size for file in checked.files) if checked.files else None
            written = self._write(checked.files, is_ok=not found)
        self._note_limits(cases)
        return LowerReport(
            ok=not found,
            backend=self._backend.name,
            findings=tuple(found),
            program=program,
            fixes=tuple(fixes),
            verified=tuple(checked.verified),
            notes=tuple(self._notes),
            files=written,
            size=size,
            milliseconds=checked.milliseconds,
            reference_milliseconds=checked.own_milliseconds,
            partitions=checked.leftovers.partitions if checked.leftovers else None,
            undelegated=_undelegated(checked.leftovers),
            conversions=self._backend.conversions,
        )

    def _runnable_sizes(self) -> list[TrialInputs]:
        cases = []
        for case in other_sizes(self._original, self._request.given, self._limits):
            if self._trials.can_run(self._original, case):
                cases.append(case)
            else:
                self._note(f"The program itself can't run {case.label}, so that wasn't tried.")
        return cases

    def _check(self, program: Program, cases: list[TrialInputs], folder: Path) -> _Checked:
        """Convert the whole program into the folder, and run that very file on everything."""
        request, built_in = self._request, self._backend.built_in
        request.progress(self._backend.conversions, "the whole program")
        folder.mkdir()
        name = request.out.name if request.out else f"model{built_in.suffix if built_in else ''}"
        checked = _Checked(cases=[])
        checked.outcome = self._trials.convert(program, folder / name)
        if checked.outcome is None or checked.outcome.stage == "load":
            checked.files = sorted(folder.iterdir(), key=lambda file: file.name != name)
        if checked.outcome is not None:
            checked.cases = cases
            return checked
        checked.leftovers = self._trials.leftovers
        for case in cases:
            if self._passes(checked, case, is_kept=True):
                checked.verified.append(case.label)
        if checked.outcome is None and request.samples is not None:
            self._check_dataset(checked, request.samples())
        if checked.outcome is None and not checked.findings:
            self._check_state(checked)
        if checked.outcome is None and not checked.findings:
            self._time(checked)
        if incomparable_outputs(self._original) == list(self._original.user_outputs):
            checked.verified = []
        return checked

    def _check_dataset(self, checked: _Checked, batches: Iterable[TrialInputs]) -> None:
        """Stops at the first batch that fails, which is then the one to search with."""
        count = 0
        for case in batches:
            self._request.progress(self._backend.conversions, f"the dataset, {case.label}")
            if not self._passes(checked, case, is_kept=False):
                return
            count += case.samples
        if not count:
            raise InputError("the dataset is empty")
        checked.verified.append(f"on the dataset's {plural(count, 'sample')}")

    def _check_state(self, checked: _Checked) -> None:
        """A converter may drop the writes to buffers, which only a second call shows."""
        program, given = self._original, self._request.given
        writers = state_writers(program)
        if not writers:
            return
        if not self._trials.can_run(program, given, calls=2):
            self._note("The program can't take these inputs twice, so its state wasn't checked.")
        elif outcome := self._trials.run(program, given, calls=2):
            name = self._backend.name
            checked.findings.append(findings.state_finding(program, writers, name, outcome))
        else:
            checked.verified.append("on a second call, with the state that the first left")

    def _passes(self, checked: _Checked, case: TrialInputs, *, is_kept: bool) -> bool:
        """Run one case, and record a failure. If the inputs are at fault, no node is suspected."""
        outcome = self._trials.run(self._original, case)
        if outcome is None:
            checked.cases += [case] if is_kept else []
            return True
        name = self._backend.name
        if exceeded := self._exceeded(case):
            checked.findings.append(findings.bound_finding(name, outcome, exceeded))
            return False
        for other in other_layouts(self._original, case):
            there = self._trials.run(self._original, other)
            if there is None or there.kind != outcome.kind:
                finding = findings.layout_finding(self._original, name, outcome, case, other)
                checked.findings = checked.findings or [finding]
                checked.outcome = checked.outcome or there
                checked.cases.append(other)
                return False
        checked.outcome = checked.outcome or outcome
        checked.cases.append(case)
        return False

    def _exceeded(self, case: TrialInputs) -> list[str]:
        sizes = Constraints.of(self._original).check(list(map(spec_of, case.leaves)))
        names = size_names(self._original)
        return [
            f"{names[symbol]} is {sizes[symbol]}, and was {limit}"
            for symbol, limit in self._limits.items()
            if sizes.get(symbol, limit) > limit
        ]

    def _time(self, checked: _Checked) -> None:
        program, given = self._original, self._request.given
        try:
            checked.milliseconds = self._trials.milliseconds(program, given)
            checked.own_milliseconds = self._trials.own_milliseconds(program, given)
        except Failure as failure:
            if not state_writers(program):  # A cache may simply be full.
                checked.outcome = Outcome.of(failure, given)

    def _locate(
        self, program: Program, checked: _Checked
    ) -> tuple[list[BackendFault], list[BackendFinding]]:
        """The faults in nodes, and a finding if the whole fails but they don't explain it."""
        whole, given = checked.outcome, self._request.given
        random = incomparable_outputs(program)
        if whole is None and not random:
            return [], []
        name = self._backend.name
        if whole is not None and not heeds_its_program(self._trials, whole):
            why = "this back end ignores the program that it is given"
            return [], [findings.unplaced_finding(name, whole, given, why)]
        search = Search(self._trials, Cutter(program, checked.cases), self._request.progress)
        faults = search.run(whole)
        if random:
            self._note(f"The output {listing(random)} is random, so only its shape was compared.")
        if random and search.has_passed_rest:
            self._note("Converted again without its random nodes, the program was compared too.")
        if faults and not search.has_passed_rest:
            self._note("The other nodes weren't shown to pass together, so more may be hidden.")
        if search.untried:
            operators = dict.fromkeys(step.node.target for step in search.untried)
            self._note(
                f"{len(search.untried)} node(s) take their sizes from a faulty one, and can be "
                f"tried only once that is gone: {listing(operators)}."
            )
        if whole is None or faults:
            return faults, []
        return [], [findings.unplaced_finding(name, whole, given, "no part of it fails alone")]

    def _fix(
        self, program: Program, faults: list[BackendFault], cases: list[TrialInputs]
    ) -> tuple[Program, list[Rewrite]]:
        fixer = Fixer(self._trials, self._original, cases)
        guilty = {fault.steps[-1].name for fault in faults}
        searched, rewrites = program, []
        for group in findings.grouped(faults):
            if fixed := fixer.fixed(program, group, guilty):
                program = fixed.program
                finding = self._finding(searched, group, was_fixing=False)
                rewrites.append(Rewrite(finding=finding, operator=fixed.operator, form=fixed.form))
        return program, rewrites

    def _finding(
        self, program: Program, faults: list[BackendFault], *, was_fixing: bool
    ) -> BackendFinding:
        name, given = self._backend.name, self._request.given
        return findings.finding_of(program, faults, name, given, was_fixing=was_fixing)

    def _write(self, files: list[Path], *, is_ok: bool) -> tuple[str, ...]:
        """Copy the files that were checked. None replaces an old one until all are whole."""
        out = self._request.out
        if out is None:
            return ()
        if not files:
            self._note(f"{out} wasn't written, since the back end made no file.")
            return ()
        if not is_ok and not self._request.force:
            self._note(f"{out} wasn't written, since it didn't pass. --force writes it anyway.")
            return ()
        if not is_ok:
            self._note(f"{out} was written by force, and has not passed.")
        targets = [out.with_name(file.name) for file in files]
        with ExitStack() as stack:
            for file, target in zip(files, targets, strict=True):
                shutil.copyfile(file, stack.enter_context(replacing(target)))
        return tuple(map(os.fspath, targets))

    def _note_limits(self, cases: list[TrialInputs]) -> None:
        program = self._original
        names = size_names(program)
        if self._limits:
            limits = ", ".join(f"{names[symbol]} up to {n}" for symbol, n in self._limits.items())
            self._note(
                f"The artefact takes only {limits}: {self._backend.name} plans its memory ahead, "
                "and these sizes have no upper bound. Export with Dim(..., max=...) to set one."
            )
        tried = [Constraints.of(program).check(list(map(spec_of, c.leaves))) for c in cases]
        if single := [n for s, n in names.items() if len({sizes.get(s) for sizes in tried}) == 1]:
            self._note(f"The dynamic size {listing(single)} could be tried at one value only.")
        if self._trials.is_lenient:
            self._note(
                f"The program is quantised, so it was judged by a signal-to-noise ratio of "
                f"{self._trials.tolerance.min_sqnr:g} dB. --min-sqnr sets another."
            )

    def _note(self, text: str) -> None:
        self._notes[text] = None


def _undelegated(leftovers: Leftovers | None) -> tuple[Undelegated, ...]:
    operators: dict[str, dict[str, None]] = defaultdict(dict)
    for module, operator in leftovers.nodes if leftovers else ():
        operators[module][operator] = None
    return tuple(Undelegated(module=m, operators=tuple(own)) for m, own in operators.items())
