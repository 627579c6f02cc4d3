"""Finds a small set of layers to leave in float, so that an edit meets a stated accuracy."""

import math
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct, structs

from pt2kit._compare import verdict
from pt2kit._compare.judge import Judge
from pt2kit._compare.sensitivity import sensitivities
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._reshape.accuracy import Accuracy, Data, Yardstick, first_samples
from pt2kit._runtime.containers import unflatten

Progress = Callable[[int, int | None, str], None]
_RANKING_SAMPLES = 8
_SEARCH_SAMPLES = 64
_MOST_ROUNDS = 4


class Goal(Struct, frozen=True):
    min_sqnr: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise InputError(f"min_agreement is a share from 0 to 1, not {self.min_agreement!r}")

    def is_met_by(self, accuracy: Accuracy) -> bool:
        if self.min_agreement is not None:
            if accuracy.agreement is None:
                raise InputError(*verdict.NO_SCORES)
            if accuracy.agreement < self.min_agreement:
                return False
        return self.min_sqnr is None or accuracy.sqnr >= self.min_sqnr


class Choice(Struct):
    """`before` is the accuracy with none of the `layers` left in float."""

    program: Program
    layers: list[str]
    accuracy: Accuracy
    before: Accuracy


class LayerSearch:
    """`build` makes the edit with some of the `layers`, given by address, left in float."""

    def __init__(
        self,
        original: Program,
        build: Callable[[Collection[str]], Program],
        layers: Collection[str],
        data: Data,
        progress: Progress,
    ) -> None:
        self._original = original
        self._build = build
        self._layers = layers
        self._data = data
        self._progress = progress
        self._on_search_rows = Yardstick(original, first_samples(data.fitting, _SEARCH_SAMPLES))
        self._on_held_out = Yardstick(original, data.checking)
        self._tried: dict[int, Accuracy] = {}

    def to(self, target: Goal) -> Choice:
        """The held-out rows choose no layer. If they fall short, the search aims higher."""
        program = self._build(())
        accuracy = before = self._on_held_out(program)
        if target.is_met_by(accuracy):
            return Choice(program, [], accuracy, before)
        if not self._data.held_out:
            notify("with no dataset, the result is checked on the very inputs that it was fit to")
        ranked, aim, count = self._ranked(program), target, 0
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            least = count + 1 if rounds_left else len(ranked)
            count = self._fewest(ranked, aim, min(least, len(ranked)))
            program = self._build(ranked[:count])
            accuracy = self._on_held_out(program)
            if target.is_met_by(accuracy):
                return Choice(program, ranked[:count], accuracy, before)
            if count == len(ranked):
                break
            reached = self._trial(ranked, count).sqnr
            shortfall = target.min_sqnr - accuracy.sqnr if target.min_sqnr is not None else 0
            aim = structs.replace(aim, min_sqnr=reached + (shortfall if shortfall > 0 else 3.0))
        raise InputError(
            f"the target can't be met: with {count} of {len(self._layers)} layers in float, "
            f"{accuracy.output!r} has {accuracy} on {self._data.source}",
            f"With none it has {before}. Lower the target.",
        )

    def _ranked(self, edited: Program) -> list[str]:
        """All but the least harmful, since an edit that leaves every layer as it was is none."""
        original = self._original
        sides = (ProgramSide(program, None, trust=False) for program in (original, edited))
        batches = first_samples(self._data.fitting, _RANKING_SAMPLES)
        effects = sensitivities(
            Judge(next(sides), next(sides)),
            [unflatten(original.in_tree, iter(batch.leaves)) for batch in batches],
            self._layers,
            lambda done, total: self._progress(done, total, "ranking the layers"),
        )
        return [effect.address for effect in effects][: len(self._layers) - 1]

    def _fewest(self, ranked: Sequence[str], aim: Goal, least: int) -> int:
        """How many of the first layers it takes: found by doubling, and then by halving."""
        low, high = least - 1, least
        while high < len(ranked) and not aim.is_met_by(self._trial(ranked, high)):
            low, high = high, min(2 * high, len(ranked))
        while high - low > 1:
            middle = (low + high) // 2
            if aim.is_met_by(self._trial(ranked, middle)):
                high = middle
            else:
                low = middle
        return high

    def _trial(self, ranked: Sequence[str], count: int) -> Accuracy:
        if count not in self._tried:
            self._tried[count] = accuracy = self._on_search_rows(self._build(ranked[:count]))
            expected = 2 * math.ceil(math.log2(len(ranked) + 1))
            done = len(self._tried)
            self._progress(done, max(done, expected), f"{count} in float: {accuracy}")
        return self._tried[count]
