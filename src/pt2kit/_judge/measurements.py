"""Adds up what trials show: each pair's errors, and each output's quality on its real rows."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import torch
from msgspec import Struct, structs

from pt2kit._data.objective import paddings
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._judge.language_models import LanguageModel
from pt2kit._judge.lockstep import Key, output_key
from pt2kit._judge.outputs import OutputPair, is_comparable, pair_outputs
from pt2kit._judge.policy import Policy
from pt2kit._judge.quality import (
    IGNORED_LABEL,
    OutputSums,
    class_axis,
    cosine_total,
    kinds_of,
    score_sums,
)
from pt2kit._judge.sides.protocol import Ending, Point
from pt2kit._judge.trial_inputs import Trial
from pt2kit._report.results.comparison import SampleError
from pt2kit._runtime.axes.tracking import output_axes
from pt2kit._runtime.masks import MASK, masks_among
from pt2kit._runtime.metrics import Sums, Tolerance, summed
from pt2kit._torch.modes import is_plain_values

_WORST_KEPT = 5
_WITH_SCORES = ("tokens", "classes", "matrix")  # in the order in which one is picked to report
_WITH_VECTORS = ("embedding", "matrix")


class Yardsticks(Struct, frozen=True, kw_only=True):
    """What measuring needs from the judge. Of the outputs in `shape_only`, no value counts."""

    program: Program | None
    language_model: LanguageModel | None
    tolerance: Tolerance
    policy_of: Callable[[OutputPair], Policy]
    shape_only: Collection[str] = ()


class _Part(Struct, frozen=True, kw_only=True):
    """An output, or one sample's share of it. `real` is False at padding, and can be broadcast."""

    pair: OutputPair
    real: torch.Tensor | None = None
    labels: torch.Tensor | None = None
    ids: torch.Tensor | None = None


class Measurements:
    """`found` has every pair's sums in order of execution, and `outputs` more on each output."""

    def __init__(self, yardsticks: Yardsticks) -> None:
        self.found: dict[Key, Sums] = {}
        self.outputs: dict[Key, OutputSums] = {}
        self.policies: dict[Key, Policy] = {}
        self.opaque: list[str] = []  # the outputs that are objects we can't see into
        self.tolerance = yardsticks.tolerance
        self.samples = 0
        self.rows = 0  # of the first output
        self.worst: list[SampleError] = []
        self.worst_trial: Trial | None = None
        self._by = yardsticks

    def add_pairs(self, found: Mapping[Key, Sums]) -> None:
        for key, sums in found.items():
            self.found[key] = self.found[key] + sums if key in self.found else sums

    def add_endings(self, trial: Trial, step: int, theirs: Ending, own: Ending) -> None:
        measure = partial(summed, tolerance=self._by.tolerance)
        pairs = pair_outputs(theirs, own, measure)
        named = (*theirs.outputs.items(), *own.outputs.items())
        self.opaque = list(dict.fromkeys(name for name, v in named if not is_comparable(v)))
        self.rows += sum(math.prod(getattr(pair.reference, "shape", ())[:1]) for pair in pairs[:1])
        model = self._by.language_model
        vocabulary = model.vocabulary if model else None
        by_sample: list[list[tuple[OutputSums, Policy]]] = [[] for _ in trial.samples]
        for pair, kind in zip(pairs, kinds_of(pairs, vocabulary), strict=True):
            key, policy = output_key(pair.name, step), self._by.policy_of(pair)
            if trial.kind == "made up" and policy.expects_equality:  # No figure rests on it.
                parts = [self._sums(_Part(pair=pair), "values", policy, trial)]
            else:
                parts = [self._sums(p, kind, policy, trial) for p in self._parts(pair, kind, trial)]
            total = sum(parts[1:], parts[0])
            self.add_pairs({key: total.errors})
            self.outputs[key] = self.outputs[key] + total if key in self.outputs else total
            self.policies[key] = policy
            for row, shares in enumerate(by_sample):
                shares.append((parts[row if len(parts) > 1 else 0], policy))
        for address in filter(own.state.__contains__, theirs.state):
            sums = measure(theirs.state[address], own.state[address])
            self.add_pairs({Key(step, "state", Point(address)): sums})
        if trial.kind == "dataset":
            self._rank_samples(trial, by_sample)

    def headline(self) -> tuple[str, OutputSums] | None:
        """The output whose figures stand for the model: its scores, or else its embedding."""
        for kind in (*_WITH_SCORES, "embedding"):
            keys = [key for key, sums in self.outputs.items() if sums.kind == kind]
            if keys and not self.outputs[keys[0]].errors.problem:
                steps = [self.outputs[key] for key in keys if key.point == keys[0].point]
                return keys[0].address.name, sum(steps[1:], steps[0])
        return None

    def _rank_samples(self, trial: Trial, by_sample: list[list[tuple[OutputSums, Policy]]]) -> None:
        self.samples += len(trial.samples)
        for index, shares in zip(trial.samples, by_sample, strict=True):
            errors = [sums.errors.errors(policy.tolerance) for sums, policy in shares]
            scores = next((sums.scores for sums, _ in shares if sums.scores), None)
            if not errors:
                continue
            worst = min(errors, key=lambda own: own.sqnr)
            is_same = scores.same == scores.rows if scores else None
            sample = SampleError(index, all(errors), worst.max_abs, worst.sqnr, is_same)
            self.worst = sorted([*self.worst, sample], key=lambda s: (s.ok, s.sqnr))[:_WORST_KEPT]
            if self.worst[0] is sample:
                self.worst_trial = trial

    def _parts(self, pair: OutputPair, kind: str, trial: Trial) -> Iterator[_Part]:
        """The output whole, or else each sample's slice, which leaves out the rows that fill."""
        a, b = pair.reference, pair.candidate
        if not (torch.is_tensor(a) and torch.is_tensor(b)) or a.is_nested or a.shape != b.shape:
            yield _Part(pair=pair)
            return
        whole = _Part(
            pair=pair,
            real=self._real(pair, trial),
            labels=trial.labels if kind in _WITH_SCORES else None,
            ids=self._ids(trial, a) if kind == "tokens" else None,
        )
        axis = self._batch_axis(pair, trial) if trial.samples else None
        if axis is None:
            yield whole
            return
        for row in range(len(trial.samples)):
            own = {"reference": a.narrow(axis, row, 1), "candidate": b.narrow(axis, row, 1)}
            yield _Part(
                pair=structs.replace(pair, **own),
                real=None if whole.real is None else whole.real.narrow(axis, row, 1),
                labels=None if whole.labels is None else whole.labels[row : row + 1],
                ids=None if whole.ids is None else whole.ids[row : row + 1],
            )

    def _name_in_graph(self, pair: OutputPair) -> str | None:
        program = self._by.program
        names = program.user_outputs if program and program.flow.steps else {}
        return next((name for name in (pair.name, pair.partner) if name in names), None)

    def _batch_axis(self, pair: OutputPair, trial: Trial) -> int | None:
        program, name = self._by.program, self._name_in_graph(pair)
        if not trial.batched:  # One text, which may be repeated to fill a batch.
            return 0 if pair.reference.dim() else None
        if program is None or name is None:  # With no graph to follow, only the size can tell.
            rows = len(trial.columns[trial.batched[0]])
            return 0 if pair.reference.shape[:1] == (rows,) else None
        axes = output_axes(program, name, dict.fromkeys(trial.batched, 0))
        return axes[0] if len(axes) == 1 else None

    def _real(self, pair: OutputPair, trial: Trial) -> torch.Tensor | None:
        """False at the output's padding, with an axis of size 1 where that makes no difference."""
        program, name, shape = self._by.program, self._name_in_graph(pair), pair.reference.shape
        if program is None or name is None or trial.kind == "text":
            mask = trial.columns.get(f"decoder_{MASK}", trial.columns.get(MASK))
            if not (torch.is_tensor(mask) and len(shape) == 3 and mask.shape == shape[:2]):
                return None
            return (mask != 0).cpu()[:, :, None]
        if not any(map(_may_hide_some, trial.columns.values())):
            return None
        masks = masks_among(program, trial.columns).values()
        if all(mask.real(trial.columns[mask.name]).all() for mask in masks):
            return None
        real = None
        for padding in paddings(program, name, trial.columns):
            if padding.real.shape == (shape[padding.batch], shape[padding.tokens]):
                own = padding.real.cpu().view(*padding.real.shape, *[1] * (len(shape) - 2))
                own = own.movedim((0, 1), (padding.batch, padding.tokens))
                real = own if real is None else real & own
        return real

    def _ids(self, trial: Trial, scores: torch.Tensor) -> torch.Tensor | None:
        """The text that the scores are for, if its perplexity means something."""
        model = self._by.language_model
        if model is None or trial.kind in ("samples", "made up"):
            return None
        ids = trial.columns.get(model.ids)
        if torch.is_tensor(ids) and ids.shape == scores.shape[:2] and model.is_causal:
            return ids.cpu().long()
        return None

    def _sums(self, part: _Part, kind: str, policy: Policy, trial: Trial) -> OutputSums:
        pair, real = part.pair, part.real
        tolerance = Tolerance() if kind == "integers" and policy.is_lossy else policy.tolerance
        if real is not None and not policy.expects_equality:
            is_real = real.expand(pair.reference.shape)
            own = {"reference": pair.reference.cpu(), "candidate": pair.candidate.cpu()}
            pair = structs.replace(pair, **{side: own[side][is_real] for side in own})
        errors = pair.sums(partial(summed, tolerance=tolerance, merges=bool(trial.samples)))
        if pair.name in self._by.shape_only:
            return OutputSums(kind="values", errors=Sums(problem=errors.problem))
        sums = OutputSums(kind=kind, errors=errors)
        if kind in (*_WITH_SCORES, *_WITH_VECTORS) and not errors.problem:
            return _with_quality(sums, part)
        return sums


def _may_hide_some(column: object) -> bool:
    """A mask with padding has a 0 and something else. This spares a look at the graph."""
    if not is_plain_values(column) or column.dim() < 2:
        return False
    return 0 < int(column.count_nonzero()) < column.numel()


def _with_quality(sums: OutputSums, part: _Part) -> OutputSums:
    """The output is laid out as one row for each class score or vector, less the padding."""
    axis = class_axis(part.pair.reference)
    a, b = (side.detach().movedim(axis, -1) for side in (part.pair.reference, part.pair.candidate))
    places = a.shape[:-1]
    real = torch.ones(places, dtype=torch.bool)
    if part.real is not None:
        real = part.real.movedim(axis, -1).any(-1).expand(places)
    a, b = (side.flatten(0, -2) if part.real is None else side.cpu()[real] for side in (a, b))
    if sums.kind in _WITH_VECTORS:
        sums = structs.replace(sums, cosines=cosine_total(a, b), vectors=len(a))
    if sums.kind not in _WITH_SCORES:
        return sums
    next_tokens = None
    if part.ids is not None:
        next_tokens = torch.full_like(part.ids, IGNORED_LABEL)
        next_tokens[:, :-1] = part.ids[:, 1:].where(real[:, 1:], IGNORED_LABEL)
        next_tokens = next_tokens[real]
    labels = None if part.labels is None else _fitted_labels(part.labels, places, a.shape[1])[real]
    return structs.replace(sums, scores=score_sums(a, b, labels=labels, next_tokens=next_tokens))


def _fitted_labels(labels: torch.Tensor, places: torch.Size, classes: int) -> torch.Tensor:
    if labels.numel() != places.numel():
        raise LabelError(
            f"there are {labels.numel():,} labels for {places.numel():,} rows of class scores",
            "Give one class for each sample, or one for each token.",
        )
    strays = labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= classes))]
    if len(strays):
        raise LabelError(
            f"the label {int(strays[0])} is no class of the model, which has 0 to {classes - 1}",
            f"Number the classes as the model does, and mark a row that has none {IGNORED_LABEL}.",
        )
    return labels.reshape(places)


class LabelError(InputError):
    """Labels that don't fit the scores, which is no fault of either side."""
