"""How far an edited program's outputs are from the original's."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._compare.outputs import OutputPair, is_comparable
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import judging
from pt2kit._compare.top_class import TopClasses, scores_among, top_classes
from pt2kit._dataset.batches import batches_of, open_feed
from pt2kit._dataset.preparing import Preparation
from pt2kit._dataset.rows import Batching
from pt2kit._errors import InputError
from pt2kit._inputs.seeded import seeded_inputs
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._observe.metrics import Sums, Tolerance, summed
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._torch.generators import seed_generators

_MOST_REMEMBERED = 512 * 2**20  # bytes of the original's outputs
_BATCH_SIZE = 8


class Samples(Struct):
    """The flat inputs of one run, and how many samples they hold."""

    leaves: list[Any]
    count: int = 1


class Data(Struct):
    """Samples to fit an edit to, and others that only check it."""

    fitting: list[Samples]
    held_out: list[Samples]
    source: str

    @property
    def checking(self) -> list[Samples]:
        return self.held_out or self.fitting

    def as_one(self) -> "Data":
        """For an edit that is fit to nothing."""
        batches = [*self.fitting, *self.held_out]
        count = sum(batch.count for batch in batches)
        return Data(batches, [], f"{count:,} samples" if self.held_out else self.source)


def own_data(program: Program) -> Data:
    if (samples := sample_inputs(program)) is not None:
        return Data([Samples(samples)], [], "the archive's sample inputs")
    return Data([Samples(seeded_inputs(program))], [], "seeded random inputs")


def read_data(program: Program, dataset: Any, processor: str | None, most: int) -> Data:
    """Up to `most` samples. Every second is held out, since a dataset is often sorted."""
    if dataset is None:
        if processor is not None:
            raise InputError("a processor needs a dataset")
        return own_data(program)
    if type(most) is not int or most < 1:
        raise InputError(f"max_samples must be a whole number from 1, not {most!r}")
    batching = Batching(program)
    feed = open_feed(batching, dataset, notify, Preparation(program, processor))
    singles = (
        batching.take(rows, [row])
        for rows in batches_of(feed, batching)
        for row in range(len(rows.samples))
    )
    samples = list(itertools.islice(singles, most))
    if not samples:
        raise InputError("the dataset is empty")
    if next(singles, None) is not None:
        notify(f"only the dataset's first {most:,} samples are used; max_samples sets that")

    def batches(half: Sequence[Any]) -> list[Samples]:
        alike: dict[object, list[Any]] = {}
        for rows in half:
            alike.setdefault(batching.kind(rows), []).append(rows)
        return [
            Samples(batching.filled(rows).inputs, len(rows.samples))
            for group in alike.values()
            for rows in batching.split(batching.join(group), max(_BATCH_SIZE, batching.least))
        ]

    held = len(samples) // 2
    source = f"{held:,} held out of {len(samples):,} samples" if held else "the one sample"
    return Data(batches(samples[::2]), batches(samples[1::2]), source)


def first_samples(batches: Iterable[Samples], count: int) -> list[Samples]:
    taken: list[Samples] = []
    for batch in batches:
        if sum(own.count for own in taken) >= count:
            break
        taken.append(batch)
    return taken


def outputs_on(program: Program, leaves: list[Any]) -> dict[str, Any]:
    """By name, from fresh state and a fixed seed. Float inputs are cast to the program's dtypes."""
    side = ProgramSide(program, None, trust=False)
    with judging():
        seed_generators(0)
        call = unflatten(program.in_tree, iter(leaves))
        return side.player(()).play(call, lambda _, tensors: tensors).outputs


class Accuracy(Struct, frozen=True):
    """`sqnr` is that of the worst `output`. One with another shape is `reshaped`, not measured."""

    sqnr: float
    max_abs: float
    output: str
    agreement: float | None = None
    reshaped: tuple[str, ...] = ()

    @staticmethod
    def of(totals: Mapping[str, Sums], classes: TopClasses | None = None) -> "Accuracy":
        measured = {name: sums for name, sums in totals.items() if not sums.problem}
        worst = min(measured, key=lambda name: measured[name].sqnr, default="")
        return Accuracy(
            sqnr=measured[worst].sqnr if measured else math.nan,
            max_abs=max((s.errors(Tolerance()).max_abs for s in measured.values()), default=0.0),
            output=worst,
            agreement=classes.agreement if classes else None,
            reshaped=tuple(name for name in totals if name not in measured),
        )

    def __str__(self) -> str:
        text = "no error" if self.sqnr == math.inf else f"{self.sqnr:.1f} dB"
        return text if self.agreement is None else f"{text} and {self.agreement:.1%} agreement"


class Yardstick:
    """Measures programs against the original, whose outputs are kept while they are small."""

    def __init__(self, original: Program, batches: Sequence[Samples]) -> None:
        self._original = original
        self._batches = batches
        self._remembered: list[dict[str, Any]] = []
        self._bytes = 0

    def __call__(self, candidate: Program) -> Accuracy:
        totals: dict[str, Sums] = {}
        classes: TopClasses | None = None
        measure = functools.partial(summed, tolerance=Tolerance(), merges=True)
        for batch, expected in zip(self._batches, self._expected(), strict=True):
            pairs = [
                OutputPair(name, name, expected[name], value)
                for name, value in outputs_on(candidate, batch.leaves).items()
                if value is not None and is_comparable(value)
            ]
            for pair in pairs:
                totals[pair.name] = totals.get(pair.name, Sums()) + pair.sums(measure)
            if scores := scores_among(pairs):
                named = dict(zip(candidate.user_inputs, batch.leaves, strict=True))
                own = top_classes(scores, named.get("attention_mask"))
                classes = own if classes is None else classes + own
        return Accuracy.of(totals, classes)

    def _expected(self) -> Iterator[dict[str, Any]]:
        yield from self._remembered[:]
        for batch in self._batches[len(self._remembered) :]:
            outputs = outputs_on(self._original, batch.leaves)
            self._bytes += sum(v.nbytes for v in outputs.values() if isinstance(v, torch.Tensor))
            if self._bytes <= _MOST_REMEMBERED:
                self._remembered.append(outputs)
            yield outputs
