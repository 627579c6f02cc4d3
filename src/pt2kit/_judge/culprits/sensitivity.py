"""Ranks layers by what their own error does to the outputs.

A layer's own error says little about that: one that feeds a norm may matter less than an accurate
one that feeds the residual stream. So each layer's result, as the candidate computes it from the
reference's inputs, is put alone into a run of the reference.
"""

from collections.abc import Collection, Iterator, Sequence

import torch
from msgspec import structs

from pt2kit._errors import InputError
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.judge import Judge
from pt2kit._judge.lockstep import Key, Lockstep, Pairing
from pt2kit._judge.outputs import pair_outputs
from pt2kit._judge.sides.protocol import Ending, Point, judging
from pt2kit._notices import advance
from pt2kit._report.results.comparison import Comparison, Sensitivity
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.metrics import Sums, Tolerance, summed
from pt2kit._torch.settings import seed_generators


def with_sensitivity(result: Comparison, judge: Judge, call: Inputs) -> Comparison:
    return structs.replace(result, sensitivity=tuple(sensitivities(judge, [call])))


def sensitivities(
    judge: Judge,
    calls: Sequence[Inputs],
    among: Collection[str] | None = None,
) -> list[Sensitivity]:
    """The layers that have an error, the most harmful first. It costs a run for each."""
    if not (judge.reference.can_be_corrected and judge.candidate.can_be_corrected):
        raise InputError("sensitivity needs a program or a model on both sides")
    totals: dict[str, dict[str, Sums]] = {}
    with judging():
        match = judge.match(calls[0])
        layers = _layers(match, among)
        for number, call in enumerate(calls):
            for done, (layer, outputs) in enumerate(_effects(judge, layers, call)):
                own = totals.setdefault(layer, {})
                own |= {name: own.get(name, Sums()) + sums for name, sums in outputs.items()}
                total = len(calls) * len(layers)
                advance(number * len(layers) + done + 1, total, "ranking the layers")
    classes = {site.address: site.class_name for site in match.candidate_sites}
    found = [
        Sensitivity(layer, classes.get(layer, ""), min(sums.sqnr for sums in outputs.values()))
        for layer, outputs in totals.items()
        if not all(sums.is_exact for sums in outputs.values())
    ]
    return sorted(found, key=lambda effect: effect.sqnr)


def _layers(match: Match, among: Collection[str] | None) -> dict[str, str]:
    """The reference's partner of each of the candidate's calls that is wanted or has no child."""
    sites, paired = match.candidate_sites, match.pairing.results
    if among is None:  # Sites come in the order in which they return, so children come just before.
        depths = [0, *(site.depth for site in sites)]
        among = {s.address for s, before in zip(sites, depths, strict=False) if before <= s.depth}
    return {address: partner for address, partner in paired.items() if address in among}


def _effects(
    judge: Judge, layers: dict[str, str], call: Inputs
) -> Iterator[tuple[str, dict[str, Sums]]]:
    results: dict[Point, dict[int, torch.Tensor]] = {}

    def keep(key: Key, tensor: torch.Tensor) -> None:
        results.setdefault(key.point, {})[key.position] = tensor.clone()

    tolerance = judge.policy(call).tolerance
    Lockstep(*judge.sides, Pairing(layers), tolerance, corrected=True, on_error=keep).run(call)

    def run(point: Point | None) -> Ending:
        def visit(seen: Point, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            given = results[seen] if seen == point else {}
            return [
                torch.empty_like(tensor).copy_(given[place]) if place in given else tensor
                for place, tensor in enumerate(tensors)
            ]

        seed_generators(0)
        return judge.reference.player(sorted(layers.values())).play(call, visit)

    def measure(a: torch.Tensor, b: torch.Tensor) -> Sums:
        return summed(a, b, Tolerance(), merges=True)

    expected = run(None)
    for layer, partner in layers.items():
        ending = run(Point(partner)) if Point(partner) in results else expected
        yield layer, {p.name: p.sums(measure) for p in pair_outputs(expected, ending, measure)}
