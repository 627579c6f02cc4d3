"""Compares two sides over a dataset, in constant memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._compare import verdict
from pt2kit._compare.culprits import Match
from pt2kit._compare.judge import Judge, judging
from pt2kit._compare.lockstep import Key, Lockstep
from pt2kit._compare.other_sizes import sizes_of
from pt2kit._compare.outputs import OutputPair
from pt2kit._compare.sides.protocol import Arguments, Point
from pt2kit._compare.top_class import TopClasses, scores_among, top_classes
from pt2kit._dataset.rows import Batching, Rows
from pt2kit._errors import Error, InputError
from pt2kit._ir.addresses import Address
from pt2kit._observe.metrics import Sums, summed
from pt2kit._observe.padding import output_axes
from pt2kit._results.comparison import Comparison, SampleError

_WORST_KEPT = 5
_MOST_SIZES = 8


class Gate(Struct, frozen=True):
    """What a dataset must meet. A limit that the user set replaces the default tolerance."""

    min_agreement: float | None = None
    has_tolerance: bool = False


class DatasetJudge:
    """Adds up the sums of every batch, and keeps the rows of the worst sample to look into.

    `as_call` turns flat inputs of `batching`'s program into the arguments of both sides.
    """

    def __init__(
        self, judge: Judge, batching: Batching, as_call: Callable[[list[Any]], Arguments]
    ) -> None:
        self._judge = judge
        self._batching = batching
        self._as_call = as_call
        self._match: Match | None = None
        self._lockstep: Lockstep | None = None
        self._sums: dict[Key, Sums] = {}
        self._classes: TopClasses | None = None
        self._count = 0
        self._worst: list[SampleError] = []
        self._worst_rows: Rows | None = None
        self._inner_failure: Rows | None = None  # the first batch with a module out of tolerance
        self._sizes: list[dict[str, int]] = []
        self._gaps: list[str] = []
        self.first_call: Arguments = ((), {})

    def compare(self, batches: Iterable[Rows], gate: Gate, *, searches: bool) -> Comparison:
        """With `searches`, a failure is followed by the culprit search on the worst sample."""
        with judging():
            for rows in batches:
                try:
                    self._add(rows)
                except Error as error:
                    first, last = rows.samples[0], rows.samples[-1]
                    place = f"sample {first}" if first == last else f"samples {first} to {last}"
                    raise type(error)(f"on {place}: {error.message}", error.hint) from error
                is_measured = not any(sums.problem for sums in self._sums.values())
                if gate.min_agreement is not None and self._classes is None and is_measured:
                    raise InputError(*verdict.NO_SCORES)
        if self._match is None:
            raise InputError("the dataset is empty")
        return self._result(self._match, gate, searches)

    def _add(self, rows: Rows) -> None:
        judge, filled = self._judge, self._batching.filled(rows)
        call = self._as_call(filled.inputs)
        if self._match is None:
            self._match, self.first_call = judge.match(call), call
        if self._lockstep is None or judge.reference.is_stateful or judge.candidate.is_stateful:
            self._lockstep = Lockstep(
                judge.reference, judge.candidate, self._match.pairing, judge.tolerance, merges=True
            )
        lockstep = self._lockstep
        lockstep.found.clear()
        lockstep.run(call)
        self._gaps = judge.uncovered(lockstep)
        found = lockstep.found | self._add_samples(rows, lockstep, judge.mask_in(call))
        for key, sums in found.items():
            self._sums[key] = self._sums.get(key, Sums()) + sums
            is_inner = key.kind == "activation" and key.address.kind == "module"
            if is_inner and self._inner_failure is None and not sums.errors(judge.tolerance).ok:
                self._inner_failure = rows
        sizes = sizes_of(self._batching.program, filled.inputs)
        if sizes not in self._sizes and len(self._sizes) < _MOST_SIZES:
            self._sizes.append(sizes)
        self._count += len(rows.samples)

    def _add_samples(self, rows: Rows, lockstep: Lockstep, mask: Any) -> dict[Key, Sums]:
        """Judge each sample's outputs alone. Gives their sums, less the rows that fill a batch."""
        tolerance, scores = self._judge.tolerance, scores_among(lockstep.outputs)
        by_sample = [Sums()] * len(rows.samples)
        are_ok, same_class = [True] * len(rows.samples), {}
        outputs: dict[Key, Sums] = {}
        for pair in lockstep.outputs:
            key, axis = Key(0, "output", Point(str(Address("output", pair.name)))), self._axis(pair)
            if lockstep.found[key].problem or axis is None:
                parts = [lockstep.found[key]] * len(rows.samples)
                if pair is scores:
                    self._count_classes(top_classes(pair, mask))
            else:
                parts = []
                for row in range(len(rows.samples)):
                    a, b = (side.narrow(axis, row, 1) for side in (pair.reference, pair.candidate))
                    parts.append(summed(a, b, tolerance, merges=True))
                    if pair is scores:
                        own_mask = mask[row : row + 1] if isinstance(mask, torch.Tensor) else None
                        classes = top_classes(
                            structs.replace(pair, reference=a, candidate=b), own_mask
                        )
                        same_class[row] = classes.same == classes.rows
                        self._count_classes(classes)
                outputs[key] = sum(parts, Sums())
            for row, part in enumerate(parts):
                are_ok[row] = are_ok[row] and part.errors(tolerance).ok
                if part.sqnr <= by_sample[row].sqnr:
                    by_sample[row] = part
        for row, (index, sums) in enumerate(zip(rows.samples, by_sample, strict=True)):
            errors = sums.errors(tolerance)
            sample = SampleError(
                index, are_ok[row], errors.max_abs, errors.sqnr, same_class.get(row)
            )
            self._worst = sorted([*self._worst, sample], key=_badness)[:_WORST_KEPT]
            if self._worst[0] is sample:
                self._worst_rows = self._batching.take(rows, [row])
        return outputs

    def _count_classes(self, classes: TopClasses) -> None:
        self._classes = classes if self._classes is None else self._classes + classes

    def _axis(self, pair: OutputPair) -> int | None:
        """The axis of an output that has the batch, if it has one."""
        batching, program = self._batching, self._batching.program
        name = next((n for n in (pair.name, pair.partner) if n in program.user_outputs), None)
        if name is None or not isinstance(pair.reference, torch.Tensor):
            return None
        inputs = {
            n: 0
            for n, is_batched in zip(batching.names, batching.batched, strict=True)
            if is_batched
        }
        axes = output_axes(program, name, inputs)
        return axes[0] if len(axes) == 1 else None

    def _result(self, match: Match, gate: Gate, searches: bool) -> Comparison:
        judge, classes = self._judge, self._classes
        sums, by_chance = judge.without_chance(self._sums)
        merged = verdict.comparison(verdict.Measurements(match, judge.tolerance, sums))
        failures = verdict.problems(merged.rows)
        wrong = next(
            (r for r in merged.rows if r.kind != "activation" and not r.ok and not r.problem), None
        )
        if wrong and (gate.has_tolerance or gate.min_agreement is None):
            failures.append(f"{wrong.address!r} is out of tolerance: {verdict.describe(wrong)}.")
        if classes and gate.min_agreement is not None and classes.agreement < gate.min_agreement:
            failures.append(verdict.below(classes.agreement, gate.min_agreement))

        is_gated = gate.has_tolerance or gate.min_agreement is not None
        suspect = self._worst_rows if failures else None
        if not failures and not is_gated:
            suspect = self._inner_failure
        located = None
        if suspect and searches:
            located = judge.compare([self._as_call(self._batching.filled(suspect).inputs)])
        is_ok = not failures and (located is None or located.ok)

        count = f"{self._count:,} sample" + ("" if self._count == 1 else "s")
        sentences = [f"The two agree, over {count}." if is_ok else f"The two differ, over {count}."]
        sentences += failures
        if suspect and located and located.culprit:
            sentences.append(f"On sample {suspect.samples[0]}: {located.verdict}")
        elif failures:
            sentences.append(f"The worst sample is {self._worst[0].index}.")
        result = structs.replace(
            _with_own_errors(merged, located) if located else merged,
            ok=is_ok,
            verdict=" ".join(sentences),
            step=None if is_ok else 0,
            samples=self._count,
            worst_sample=self._worst[0].index,
            worst_samples=tuple(self._worst),
        )
        result = verdict.with_uncovered(verdict.with_top_classes(result, classes), self._gaps)
        if is_ok and self._sizes[0] and len(self._sizes) < _MOST_SIZES:
            result = verdict.with_sizes(result, self._sizes)
        return verdict.with_chance(result, by_chance)


def _badness(sample: SampleError) -> tuple[bool, float]:
    return sample.ok, sample.sqnr


def _with_own_errors(merged: Comparison, located: Comparison) -> Comparison:
    """The merged rows, with what the culprit search found on one sample."""
    own = {row.address: row.own for row in located.rows}
    return structs.replace(
        merged,
        culprit=located.culprit,
        culprits=located.culprits,
        source=located.source,
        ranking=located.ranking,
        rows=tuple(structs.replace(row, own=own.get(row.address)) for row in merged.rows),
    )
