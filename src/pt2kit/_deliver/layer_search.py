"""Finds a small set of layers to leave in float, so that the judge passes an edit."""

import math
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from pt2kit._deliver.acceptance import Acceptance, Gate, GateResult, first_samples
from pt2kit._ir.program import Program
from pt2kit._judge.culprits.sensitivity import sensitivities
from pt2kit._judge.trial_inputs import Trial
from pt2kit._notices import advance

_RANKING_SAMPLES = 8
_SEARCH_SAMPLES = 64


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


class LayerSearch:
    """`build` makes the edit with some of the `layers`, given by address, left in float.

    An edit that leaves all of the `weighty` layers as they were is none, so one is never kept.
    """

    def __init__(
        self,
        acceptance: Acceptance,
        build: Callable[[Collection[str]], Program],
        layers: Collection[str],
        weighty: Collection[str],
    ) -> None:
        self._acceptance = acceptance
        self._build = build
        self._layers = layers
        self._weighty = weighty
        self._tries = 0

    def choice(self, plain: Program, before: GateResult) -> Choice:
        """The search runs on a few of the fitting samples, and then at any gate that fails it.

        So the held-out samples choose no layer, and have a say in how many only if they fall short.
        """
        if before.verdict.ok:
            return Choice(program=plain, outcome=before, before=before)
        acceptance, outcome, count = self._acceptance, before, 0
        rows = first_samples(acceptance.fitting, _SEARCH_SAMPLES)
        is_on_data = before.gate.batches is not None and not before.verdict.failed_on
        gate = Gate(batches=rows, makes_up=False) if is_on_data else before.gate
        trials = first_samples(rows, _RANKING_SAMPLES) if is_on_data else [before.suspect]
        ranked = self._ranked(plain, trials)
        while count < len(ranked):
            count = self._fewest(ranked, gate, count + 1)
            program = self._build(ranked[:count])
            outcome = acceptance.outcome(program)
            if outcome.verdict.ok:
                layers = ranked[:count]
                return Choice(program=program, outcome=outcome, before=before, layers=layers)
            gate = outcome.gate
        return Choice(program=plain, outcome=before, before=before, best=outcome)

    def _ranked(self, edited: Program, trials: Sequence[Trial]) -> list[str]:
        """The most harmful first. Those whose harm can't be measured alone come last."""
        effects = sensitivities(
            self._acceptance.judge(edited),
            [trial.calls[0] for trial in trials],
            self._layers,
        )
        ranked = list(dict.fromkeys([*(effect.address for effect in effects), *self._layers]))
        least_harmful = [layer for layer in ranked if layer in self._weighty][-1:]
        return [layer for layer in ranked if layer not in least_harmful]

    def _fewest(self, ranked: Sequence[str], gate: Gate, least: int) -> int:
        """How many of the first layers it takes: found by doubling, and then by halving."""

        def passes(count: int) -> bool:
            self._tries += 1
            expected = max(self._tries, 2 * math.ceil(math.log2(len(ranked) + 1)))
            advance(self._tries, expected, f"trying {count} in float")
            program = self._build(ranked[:count])
            return self._acceptance.at(gate, program).verdict.ok

        low, high = least - 1, least
        while high < len(ranked) and not passes(high):
            low, high = high, min(2 * high, len(ranked))
        while high - low > 1:
            middle = (low + high) // 2
            if passes(middle):
                high = middle
            else:
                low = middle
        return high
