"""Ranks layers by what their own error does to the outputs, with one backward pass for all.

A layer's own error says little about that: one that feeds a norm may matter less than an accurate
one that feeds the residual stream. To first order, an error e in a layer's result moves the outputs
by J e, where J is their Jacobian there. Send a random vector v back from the outputs, and the
gradient at the layer is g = J'v. Rounding errors are all but independent, so the sum of (e * g)^2
estimates the squared size of J e, in whatever measure v's covariance stands for.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from msgspec import structs

from pt2kit._errors import InputError, RunError
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.judge import Judge
from pt2kit._judge.lockstep import Key, Lockstep, Pairing
from pt2kit._judge.outputs import named_leaves
from pt2kit._judge.sides.protocol import judging
from pt2kit._notices import advance
from pt2kit._report.results.comparison import Comparison, Sensitivity
from pt2kit._runtime.containers import Inputs
from pt2kit._torch.modes import seed_generators


def with_sensitivity(result: Comparison, judge: Judge, call: Inputs) -> Comparison:
    if not (judge.reference.can_be_corrected and judge.candidate.can_be_corrected):
        raise InputError("sensitivity needs a program or a model on both sides")
    found = harms(judge, [call])
    if not found and any(row.kind == "output" and row.max_abs for row in result.rows):
        raise InputError("sensitivity needs gradients, and none flows from the outputs to an error")
    with judging():
        classes = {site.address: site.class_name for site in judge.candidate.sites(call)}
    effects = (
        Sensitivity(layer, classes.get(layer, ""), -10 * math.log10(found[layer]))
        for layer in sorted(found, key=lambda layer: -found[layer])
    )
    return structs.replace(result, sensitivity=tuple(effects))


def harms(
    judge: Judge, calls: Sequence[Inputs], among: Collection[str] | None = None
) -> dict[str, float]:
    """For each layer that does any: the outputs' noise, as a share of their signal.

    For a language model, it is twice the KL divergence of a token.
    """
    totals: dict[str, float] = defaultdict(float)
    with judging():
        layers = _layers(judge.match(calls[0]), among)
        for number, call in enumerate(calls):
            advance(number, len(calls), "ranking the layers")
            by_partner = _harms_on(judge, layers, call, torch.Generator().manual_seed(number))
            for layer, partner in layers.items():
                totals[layer] += by_partner.get(partner, 0.0) / len(calls)
    return {layer: harm for layer, harm in totals.items() if harm}


def _layers(match: Match, among: Collection[str] | None) -> dict[str, str]:
    """The reference's partner of each of the candidate's calls that is wanted or has no child."""
    sites, paired = match.candidate_sites, match.pairing.results
    if among is None:  # Sites come in the order in which they return, so children come just before.
        depths = [0, *(site.depth for site in sites)]
        among = {s.address for s, before in zip(sites, depths, strict=False) if before <= s.depth}
    return {address: partner for address, partner in paired.items() if address in among}


def _harms_on(
    judge: Judge, layers: dict[str, str], call: Inputs, generator: torch.Generator
) -> dict[str, float]:
    """The candidate goes on with the reference's tensor after each layer, so no error is passed."""
    model, found = judge.language_model, {}

    def objective(result: object) -> torch.Tensor:
        outputs = [own for own in named_leaves(result).values() if isinstance(own, torch.Tensor)]
        for output in outputs:
            if model and output.dim() == 3 and output.shape[2] == model.vocabulary:
                return _surprise(output, generator)
        floats = (output for output in outputs if output.is_floating_point())
        return sum((_projection(output, generator) for output in floats), torch.zeros(()))

    seed_generators(0)
    try:
        wanted = sorted(set(layers.values()))
        gradients = judge.reference.gradients(call, wanted, objective, through_no_grad=True)
    except RunError:  # An operator has no derivative.
        return {}

    def add(key: Key, right: torch.Tensor, own: torch.Tensor) -> None:
        gradient = gradients.get(key.point.address)
        if key.position == 0 and gradient is not None and gradient.shape == own.shape:
            error = (own.to(right.device).float() - right.float()).where(right.isfinite(), 0)
            harm = float((error * gradient.nan_to_num(0.0)).square().sum())
            found[key.point.address] = math.inf if math.isnan(harm) else harm

    tolerance = judge.policy(call).tolerance
    Lockstep(*judge.sides, Pairing(layers), tolerance, corrected=True, on_error=add).run(call)
    return found


def _surprise(scores: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Of tokens that the scores draw. Its gradient's covariance is the curvature of the KL."""
    rows = scores.flatten(0, 1).float().log_softmax(1)
    chances = rows.detach().exp().cpu().nan_to_num(1.0)
    tokens = torch.multinomial(chances, 1, generator=generator).to(rows.device)
    return rows.gather(1, tokens).sum() / math.sqrt(len(rows))


def _projection(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """On random signs, in units of the output's own length."""
    values = output.float().where(output.isfinite(), 0)
    signs = torch.randint(2, output.shape, generator=generator).to(output.device) * 2 - 1
    return (values * signs).sum() / (float(values.detach().norm()) or 1.0)
