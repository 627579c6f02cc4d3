"""Judges a compiler against the program itself, and finds the module that it gets wrong."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from pt2kit._bridge.to_exported import to_exported
from pt2kit._compare import verdict
from pt2kit._compare.judge import Judge, judging
from pt2kit._compare.sides.compiled import CompiledSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments
from pt2kit._compare.sides.saved import SavedSide
from pt2kit._edit.expose import expose_targets
from pt2kit._edit.extract import Part, cut, extract_call
from pt2kit._edit.shipping import with_plain_outputs
from pt2kit._errors import Error, InputError, RunError, first_line
from pt2kit._ir.calls import Call
from pt2kit._ir.program import Program
from pt2kit._ir.selection import runs_once, select
from pt2kit._ir.source import source_line
from pt2kit._observe.metrics import Tolerance
from pt2kit._observe.part_inputs import with_samples
from pt2kit._results.comparison import Comparison
from pt2kit._torch.generators import seeded_generators
from pt2kit._torch.inductor import compile_ahead

Backend = Callable[[Any], Callable[..., Any]]
_SAMPLES: Arguments = (None, None)


def named_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    if backend != "aoti":
        raise InputError(f"there is no back end {backend!r}", "Give 'aoti', or script.py:func.")

    def aoti(exported: Any) -> Callable[..., Any]:
        with tempfile.TemporaryDirectory() as folder:
            return compile_ahead(exported, str(Path(folder, "compiled.pt2")))

    return aoti


def compiled_side(side: ProgramSide, backend: Backend) -> CompiledSide:
    """What the back end makes of the program. Its failures, now or in a run, are RunErrors."""

    def guarded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            raise RunError(
                f"the back end failed with {type(error).__name__}: {first_line(error)}",
                "`pt2 reduce --backend` shrinks the program to the nodes that cause this.",
            ) from error

    program = with_plain_outputs(side.program)
    with seeded_generators(0):
        function = guarded(
            backend, to_exported(program, device=side.options.device, trust=side.trust)
        )
    return CompiledSide(side, lambda *args, **kwargs: guarded(function, *args, **kwargs))


class BackendJudge(Judge):
    """A compiled program shows only its outputs, so its parts are compiled to find the culprit."""

    def __init__(
        self, side: ProgramSide, backend: Backend, tolerance: Tolerance, *, searches: bool = True
    ) -> None:
        super().__init__(side, compiled_side(side, backend), tolerance, outputs_only=True)
        self._side = side
        self._backend = backend
        self._searches = searches

    def compare(
        self, calls: Sequence[Arguments], grad_of: Callable[[Any], Any] | None = None
    ) -> Comparison:
        whole = super().compare(calls)
        # No layer is to blame for an output that is missing, or for one too many.
        is_numeric = any(not row.ok and not row.problem.startswith("is ") for row in whole.rows)
        if not (is_numeric and self._searches):
            return whole
        try:
            inner = self._exposed(calls[0])
        except _Ignored:
            reason = "the back end doesn't follow the program that it is given"
            return self._unlocated(whole, f"{reason}, so pt2kit can't say where")
        rows = (
            (*(row for row in inner.rows if row.kind == "activation"), *whole.rows)
            if inner
            else whole.rows
        )
        whole = structs.replace(whole, rows=rows)
        found = self._deepest_failing(calls[0], inner.culprit if inner else None)
        if found is None:
            return structs.replace(
                whole, verdict=f"{whole.verdict} No module goes wrong when compiled alone."
            )
        culprit, alone = found
        own = next(row for row in alone.rows if not row.ok)
        source = self._guilty_line(culprit, calls[0])
        what = f"it {own.problem}" if own.problem else verdict.describe(own)
        text = f"{culprit.address!r} ({culprit.short_class}) goes wrong also when compiled alone"
        return structs.replace(
            whole,
            culprit=culprit.address,
            culprits=(culprit.address,),
            verdict=f"{text}: {what}{verdict.at(source)}.",
            source=source,
            rows=tuple(
                structs.replace(row, own=own) if row.address == culprit.address else row
                for row in rows
            ),
        )

    def _unlocated(self, whole: Comparison, reason: str) -> Comparison:
        first = next(row for row in whole.rows if not row.ok)
        what = f"it {first.problem}" if first.problem else verdict.describe(first)
        text = f"The outputs differ, but {reason}. The first is {first.address!r}: {what}."
        return structs.replace(whole, culprit=None, culprits=(), source="", verdict=text)

    def _exposed(self, call: Arguments) -> Comparison | None:
        """Every module's result as the back end computes it, if it takes such a program.

        That program has more outputs, which also shows whether the back end reads it at all.
        """
        program = self._side.program
        targets = [target for target in select(program, "**") if runs_once(program, target)]
        if not targets:
            return None
        try:
            compiled = compiled_side(self._like(expose_targets(program, targets)), self._backend)
            with judging():
                plain = self.candidate.player(()).play(call, _unvisited).outputs
                leaves = list(compiled.play(call, _unvisited).outputs.values())
        except Error:
            return None
        if len(leaves) <= len(plain):
            raise _Ignored
        tensors = dict(zip((t.address for t in targets), leaves[-len(targets) :], strict=False))
        return Judge(self._side, SavedSide(tensors), self.tolerance).compare([call])

    def _deepest_failing(
        self, call: Arguments, suspect: str | None
    ) -> tuple[Call, Comparison] | None:
        """Exposing a tensor can undo a fusion, so only a block that fails alone is believed."""
        calls = self._side.program.calls
        lineage = next((c.lineage()[:-1] for c in calls.all if c.address == suspect), [])
        found = next(self._failing(call, lineage), None)
        if found and found[0] is lineage[0]:
            return found
        children = (found[0] if found else calls.root).children
        while deeper := next(self._failing(call, children), None):
            found, children = deeper, deeper[0].children
        return found

    def _failing(self, call: Arguments, blocks: list[Call]) -> Iterator[tuple[Call, Comparison]]:
        program = self._side.program
        for block in blocks:
            if result := self._alone(partial(extract_call, program, block), call):
                yield block, result

    def _alone(self, make_part: Callable[[], Part], call: Arguments) -> Comparison | None:
        """The comparison of a part on the tensors that really reach it, if that fails."""
        try:
            part = self._like(with_samples(self._side.program, make_part(), *call))
            result = BackendJudge(part, self._backend, self.tolerance, searches=False).compare(
                [_SAMPLES]
            )
        except Error:
            return None  # It can't stand alone, or the back end can't take it alone.
        is_wrong = any(not row.ok and not row.problem.startswith("is ") for row in result.rows)
        return result if is_wrong else None

    def _guilty_line(self, culprit: Call, call: Arguments) -> str:
        """The line of the first of the call's own nodes that fails alone. A fusion has none."""
        program = self._side.program
        steps = [step for step in culprit.steps if program.calls.owners[step.index] is culprit]
        lines = {step.index: str(line) for step in steps if (line := source_line(step.node))}
        if not culprit.children and len(set(lines.values())) == 1:
            return next(iter(lines.values()))
        for step in steps:
            results = list(filter(program.flow.is_tensor, step.defines))
            if results and self._alone(partial(cut, program, {step.index}, (), results), call):
                return lines.get(step.index, "")
        return ""

    def _like(self, program: Program) -> ProgramSide:
        return ProgramSide(program, self._side.options.device, self._side.trust)


class _Ignored(Exception):
    """The back end gave the same outputs for a program that has more."""


def _unvisited(_: object, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return tensors
