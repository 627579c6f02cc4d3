"""Finds a small set of layers to give more precision, so that the judge passes an edit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from pt2kit._deliver.acceptance import Acceptance, Gate, GateResult, first_samples
from pt2kit._ir.program import Program
from pt2kit._ir.weights import bytes_in_use
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance

T = TypeVar("T")
_RANKING_SAMPLES = 8
_SEARCH_SAMPLES = 64
_BYTES_A_STEP = 300 << 20


class Choice(Struct, kw_only=True):
    """`before` is the outcome with none of the `layers` left in float.

    If no choice passes, the program is that plain edit, and `best` is the last try's outcome.
    """

    program: Program
    outcome: GateResult
    before: GateResult
    layers: Sequence[str] = ()
    best: GateResult | None = None
    overflowed: Sequence[str] = ()
    bits: Mapping[str, int] = {}
    float_activations: Sequence[str] = ()


class LayerSearch(Generic[T]):
    """`build` makes the edit with some upgrades, such as layers that are left in float.

    `rank` gives all that there are, the most useful first, as some trials show it.
    """

    def __init__(
        self,
        acceptance: Acceptance,
        build: Callable[[Sequence[T]], Program],
        rank: Callable[[Sequence[Trial]], Sequence[T]],
    ) -> None:
        self._acceptance = acceptance
        self._build = build
        self._rank = rank
        self._tries = 0

    def choice(self, plain: Program, before: GateResult) -> tuple[Choice, Sequence[T]]:
        """The search runs on a few of the fitting samples, and then at any gate that fails it.

        So the held-out samples choose no layer, and have a say in how many only if they fall short.
        """
        if before.verdict.ok:
            return Choice(program=plain, outcome=before, before=before), ()
        acceptance, outcome, count = self._acceptance, before, 0
        rows = first_samples(acceptance.fitting, _SEARCH_SAMPLES)
        is_on_data = before.gate.batches is not None and not before.verdict.failed_on
        gate = Gate(batches=rows, makes_up=False) if is_on_data else before.gate
        trials = first_samples(rows, _RANKING_SAMPLES) if is_on_data else [before.suspect]
        ranked = self._rank(trials)
        while count < len(ranked):
            count = self._fewest(ranked, gate, count + 1)
            program = self._build(ranked[:count])
            outcome = acceptance.outcome(program)
            if outcome.verdict.ok:
                return Choice(program=program, outcome=outcome, before=before), ranked[:count]
            gate = outcome.gate
        return Choice(program=plain, outcome=before, before=before, best=outcome), ()

    def _fewest(self, ranked: Sequence[T], gate: Gate, least: int) -> int:
        """How many of the first upgrades it takes: found by going up fourfold, then by halving."""

        def passes(count: int) -> bool:
            self._tries += 1
            expected = max(self._tries, 2 * math.ceil(math.log2(len(ranked) + 1)))
            advance(self._tries, expected, f"trying more precision in {count} places")
            program = self._build(ranked[:count])
            return self._acceptance.at(gate, program).verdict.ok

        # A try of a large model takes minutes, so there the count is found only roughly.
        step = 1 + bytes_in_use(self._acceptance.original.weights.values()) // _BYTES_A_STEP
        low, high = least - 1, min(least - 1 + step, len(ranked))
        while high < len(ranked) and not passes(high):
            low, high = high, min(4 * high, len(ranked))
        while high - low > step:
            middle = (low + high) // 2
            if passes(middle):
                high = middle
            else:
                low = middle
        return high
