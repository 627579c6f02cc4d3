"""The whole job: convert, check, find what fails, fix it if asked to, and write the files."""

import dataclasses
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct, structs

from pt2kit._archive.atomic import replacing
from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._data.decoder import cache_inputs
from pt2kit._deliver.fixes import Fixer, has_form
from pt2kit._edit.rounding_nodes import OUTLIER_COLUMNS
from pt2kit._ir.graph.layers import Layer, layer_name, layers_of
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults import findings
from pt2kit._judge.backend_faults.diagnosis import Diagnosed, diagnosed
from pt2kit._judge.backend_faults.search import MOST_TOGETHER, BackendFault
from pt2kit._judge.backend_faults.trial import (
    BackendQuestion,
    Checked,
    Outcome,
    Trials,
    generation_verdict,
    incomparable_outputs,
)
from pt2kit._judge.backends.adapters import Leftovers
from pt2kit._judge.backends.backend import Backend
from pt2kit._judge.backends.catalog import companion_path, is_delivered
from pt2kit._judge.backends.failure import Failure
from pt2kit._judge.backends.size_limits import size_limits, within_limits
from pt2kit._judge.input_space import size_names
from pt2kit._judge.sides.compiled import state_writers
from pt2kit._notices import advance
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.lowering import BackendFinding, LowerReport, Rewrite, Undelegated
from pt2kit._runtime.artefact import metadata_of
from pt2kit._runtime.masks import padding_masks

_FIXING_ROUNDS = 3


class Request(Struct, frozen=True, kw_only=True):
    """`on_verdict` hears of each artefact of a whole program, before any search."""

    out: Path | None = None
    fix: bool = False
    force: bool = False
    on_verdict: Callable[[Comparison], None] = lambda _: None


def lowered(
    backend: Backend, programs: Mapping[str, tuple[Program, BackendQuestion]], request: Request
) -> LowerReport:
    """The first program's report, with those of the others in it. All are written, or none."""
    suffix = backend.built_in.suffix if backend.built_in else ""
    out = request.out or Path(DEFAULT_NAME + suffix)
    reports, files = [], []
    with tempfile.TemporaryDirectory(prefix="pt2-") as scratch:
        for number, (name, (program, question)) in enumerate(programs.items()):
            path = Path(scratch, str(number), (companion_path(out, name) if number else out).name)
            others = [] if number else list(programs)[1:]
            metadata = _metadata(backend, name, program, others) if is_delivered(out) else {}
            trials = Trials(backend, program, question)
            lowering = _Lowering(trials, program, request, path, metadata)
            reports.append(lowering.report())
            files.append(lowering.files)
        files = [[file.replace(Path(scratch, file.name)) for file in own] for own in files]
        if all(reports) and is_delivered(out):
            reports[0] = _after_generating(reports[0], backend, programs, Path(scratch, out.name))
        is_ok = all(reports)
        first = structs.replace(reports[0], ok=is_ok, others=tuple(reports[1:]))
        if request.out is None:
            return first
        if not all(files):
            return _noted(first, f"{out} wasn't written, since the back end made no file.")
        if not is_ok and not request.force:
            return _noted(
                first, f"{out} wasn't written, since it didn't pass. --force writes it anyway."
            )
        written = _copied([file for own in files for file in own], out.parent)
    first = structs.replace(first, files=written)
    return first if is_ok else _noted(first, f"{out} was written by force, and has not passed.")


def _metadata(backend: Backend, name: str, program: Program, others: list[str]) -> dict[str, str]:
    """What `run` needs of the program once there is only the file."""
    masks = list(padding_masks(program).values())
    limited = within_limits(program, size_limits(program, backend.built_in))
    return metadata_of(dataclasses.replace(limited, name=name), masks, others)


def _after_generating(
    report: LowerReport,
    backend: Backend,
    programs: Mapping[str, tuple[Program, BackendQuestion]],
    path: Path,
) -> LowerReport:
    """Each file has passed alone. A decoder must also work with its encoder, on its own cache."""
    advance(backend.conversions, None, "generating with the delivered files")
    originals = {name: program for name, (program, _) in programs.items()}
    _, question = next(iter(programs.values()))
    result = generation_verdict(originals, backend, path, question.criteria)
    if result is None:
        return report
    if result.ok:
        return structs.replace(report, verified=(*report.verified, "when it generates a text"))
    return structs.replace(
        report, ok=False, findings=(findings.generation_finding(backend.name, result),)
    )


def _noted(report: LowerReport, note: str) -> LowerReport:
    return structs.replace(report, notes=(*report.notes, note))


def _copied(files: list[Path], folder: Path) -> tuple[str, ...]:
    """Copy the files that were checked. None replaces an old one until all are whole."""
    targets = [folder / file.name for file in files]
    with ExitStack() as stack:
        for file, target in zip(files, targets, strict=True):
            shutil.copyfile(file, stack.enter_context(replacing(target)))
    return tuple(map(os.fspath, targets))


class _Lowering:
    """One program, whose artefact is made at `path`. `files` are then that and those beside it."""

    def __init__(
        self,
        trials: Trials,
        program: Program,
        request: Request,
        path: Path,
        metadata: dict[str, str],
    ) -> None:
        self._metadata = metadata
        self.files: list[Path] = []
        self._trials = trials
        self._backend = trials.backend
        self._original = program
        self._request = request
        self._path = path
        self._milliseconds: tuple[float | None, float | None] = (None, None)

    def report(self) -> LowerReport:
        """Every artefact is judged against the original, whatever has been fixed in between."""
        request, program, before = self._request, self._original, self._backend.conversions
        fixes: list[Rewrite] = []
        for rounds_left in reversed(range(_FIXING_ROUNDS + 1)):
            checked = self._check(program)
            found = diagnosed(self._trials, program, checked)
            if not (request.fix and rounds_left):
                break
            program, new_fixes = self._fix(program, found, checked)
            if not new_fixes:
                break
            fixes += new_fixes
        groups = findings.grouped(found.faults)
        placed = [self._finding(program, group, checked, request.fix) for group in groups]
        is_all_random = incomparable_outputs(program) == list(program.user_outputs)
        integer_layers, float_layers = _layers_by_kernel(program, checked.leftovers)
        return LowerReport(
            ok=not placed and not found.findings and checked.result.ok,
            backend=self._backend.name,
            findings=(*placed, *found.findings),
            program=program,
            comparison=checked.result,
            fixes=tuple(fixes),
            verified=() if is_all_random else tuple(filter(None, checked.result.tried)),
            notes=(*found.notes, *self._notes(checked.result)),
            size=sum(file.stat().st_size for file in self.files) if self.files else None,
            milliseconds=self._milliseconds[0],
            reference_milliseconds=self._milliseconds[1],
            partitions=checked.leftovers.partitions if checked.leftovers else None,
            integer_layers=integer_layers,
            float_layers=float_layers,
            undelegated=_undelegated(checked.leftovers),
            conversions=self._backend.conversions - before,
        )

    def _check(self, program: Program) -> Checked:
        """Convert the whole program into an empty folder, and run that very file on everything."""
        path = self._path
        advance(self._backend.conversions, None, "converting the whole program")
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir()
        checked = self._trials.check(program, path, self._metadata)
        self._request.on_verdict(checked.result)
        self.files = []
        if checked.outcome is None or checked.outcome.stage != "convert":
            self.files = sorted(path.parent.iterdir(), key=lambda file: file != path)
        if checked.result.ok:
            try:
                self._milliseconds = self._trials.milliseconds(checked.given)
            except Failure as failure:
                if not state_writers(program):  # A cache may simply be full.
                    return structs.replace(checked, outcome=Outcome.of(failure, checked.given))
        return checked

    def _fix(
        self, program: Program, found: Diagnosed, checked: Checked
    ) -> tuple[Program, list[Rewrite]]:
        fixer = Fixer(self._trials, self._original, found.cases)
        guilty = {fault.steps[-1].name for fault in found.faults}
        searched, rewrites = program, []
        for group in findings.grouped(found.faults):
            if fixed := fixer.fixed(program, group, guilty):
                program = fixed.program
                finding = self._finding(searched, group, checked, False)
                rewrites.append(Rewrite(finding=finding, operator=fixed.operator, form=fixed.form))
        return program, rewrites

    def _finding(
        self, program: Program, faults: list[BackendFault], checked: Checked, was_fixing: bool
    ) -> BackendFinding:
        name = self._backend.name
        is_fixable = not was_fixing and has_form(program, faults[0].steps[:MOST_TOGETHER])
        return findings.finding_of(
            program, faults, name, checked.given, was_fixing=was_fixing, has_form=is_fixable
        )

    def _notes(self, result: Comparison) -> list[str]:
        notes, names = [], size_names(self._original)
        if limits := size_limits(self._original, self._backend.built_in):
            sizes = ", ".join(f"{names[symbol]} up to {n}" for symbol, n in limits.items())
            notes.append(
                f"The artefact takes only {sizes}: {self._backend.name} plans its memory ahead, "
                "and these sizes have no upper bound. Export with Dim(..., max=...) to set one."
            )
        if self._path.suffix == ".xml":
            notes.append(
                "Compile it with INFERENCE_PRECISION_HINT set to f32, as `pt2 run` does, or many "
                "processors compute in 16 bits. OpenVINO's format can't hold that setting."
            )
        has_images = any(len(port.spec.shape) == 4 for port in self._original.inputs)
        if has_images and self._path.suffix == ".pte" and not cache_inputs(self._original):
            notes.append(
                "Give the artefact contiguous tensors, as `pt2 run` does. ExecuTorch takes a "
                "channels-last layout too, but misreads it."
            )
        if not result.comparable:
            notes.append(result.verdict)
        if result.ok and result.uncovered:
            notes.append(f"Not covered: {'; '.join(result.uncovered)}.")
        return notes


def _layers_by_kernel(
    program: Program, leftovers: Leftovers | None
) -> tuple[int | None, tuple[str, ...]]:
    """How many of a quantised program's layers run in integers, and the names of the others."""
    layers = layers_of(program)
    if leftovers is None or all(layer.weight in program.weight_inputs for layer in layers):
        return None, ()
    layers = [layer for layer in layers if layer.kind != "embedding"]
    others = [layer for layer in layers if layer.step.name not in leftovers.integer_layers]
    names = tuple(layer_name(program, layer) for layer in others if not _is_share(program, layer))
    return len(layers) - len(others), names


def _is_share(program: Program, layer: Layer) -> bool:
    """Whether it only adds the outliers' share to a quantised layer."""
    return OUTLIER_COLUMNS in program.weight_inputs.get(layer.weight, "")


def _undelegated(leftovers: Leftovers | None) -> tuple[Undelegated, ...]:
    operators: dict[str, dict[str, None]] = defaultdict(dict)
    for module, operator in leftovers.nodes if leftovers else ():
        operators[module][operator] = None
    return tuple(Undelegated(module=m, operators=tuple(own)) for m, own in operators.items())
