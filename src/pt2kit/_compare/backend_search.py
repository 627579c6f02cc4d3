"""Judges a compiler against the program itself, and finds the module that it gets wrong."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from msgspec import structs

from pt2kit._backends.backend import Backend
from pt2kit._compare import verdict
from pt2kit._compare.artefacts import unlocated
from pt2kit._compare.judge import Judge, judging
from pt2kit._compare.sides.compiled import CompiledSide
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments
from pt2kit._compare.sides.saved import SavedSide
from pt2kit._compare.verdict import has_wrong_values
from pt2kit._edit.expose import expose_targets
from pt2kit._edit.extract import Part, cut, extract_call
from pt2kit._errors import Error
from pt2kit._ir.calls import Call
from pt2kit._ir.program import Program
from pt2kit._ir.selection import runs_once, select
from pt2kit._ir.source import source_line
from pt2kit._observe.metrics import Tolerance
from pt2kit._observe.part_inputs import with_samples
from pt2kit._results.comparison import Comparison
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.inputs import restrided

_SAMPLES: Arguments = (None, None)


class BackendJudge(Judge):
    """A compiled program shows only its outputs, so its parts are compiled to find the culprit."""

    def __init__(
        self, side: ProgramSide, backend: Backend, tolerance: Tolerance, *, searches: bool = True
    ) -> None:
        super().__init__(side, CompiledSide(side, backend), tolerance, outputs_only=True)
        self._side = side
        self._backend = backend
        self._searches = searches

    def compare(
        self, calls: Sequence[Arguments], grad_of: Callable[[Any], Any] | None = None
    ) -> Comparison:
        whole = super().compare(calls)
        if not (self._searches and has_wrong_values(whole)):
            return whole
        if self._is_layout(calls[0]):
            reason = (
                "only as the back end misreads the inputs' memory layout, and no layer is wrong"
            )
            return unlocated(whole, reason)
        try:
            inner = self._exposed(calls[0])
        except _Ignored:
            reason = "the back end doesn't follow the program that it is given"
            return unlocated(whole, f"{reason}, so pt2kit can't say where")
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

    def _is_layout(self, call: Arguments) -> bool:
        """Whether all is well once the inputs lie in memory as they did at export."""
        program = self._side.program
        leaves = restrided(program, self._side.leaves(call))
        return leaves is not None and super().compare([unflatten(program.in_tree, iter(leaves))]).ok

    def _exposed(self, call: Arguments) -> Comparison | None:
        """Every module's result as the back end computes it, if it takes such a program.

        That program has more outputs, which also shows whether the back end reads it at all.
        """
        program = self._side.program
        targets = [target for target in select(program, "**") if runs_once(program, target)]
        if not targets:
            return None
        try:
            with judging():
                plain = self.candidate.player(()).play(call, _unvisited).outputs
                compiled = CompiledSide(self._like(expose_targets(program, targets)), self._backend)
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
