"""The methods that use the gradient at the input. Ids have theirs at their embedding."""

import numpy as np
import torch

from pt2kit._errors import InputError
from pt2kit._explain.prediction import DataInput, Prediction
from pt2kit._runtime.trace import Trace

Attributions = dict[str, torch.Tensor]


def _addresses(prediction: Prediction) -> list[str]:
    return [source.address for source in prediction.sources]


def _gradient(trace: Trace, source: DataInput) -> torch.Tensor:
    gradient = trace.gradients[source.address]
    return torch.zeros_like(trace.activations[source.address]) if gradient is None else gradient


def _by_token(prediction: Prediction, source: DataInput, values: torch.Tensor) -> torch.Tensor:
    if source.kind != "tokens":
        return values
    return values.sum(-1).view(prediction.leaves[source.place].shape)


def _traced(prediction: Prediction) -> Trace:
    trace = prediction.run(prediction.leaves, _addresses(prediction), gradients=True)
    if all(gradient is None for gradient in trace.gradients.values()):
        raise InputError(
            f"no gradient of {prediction.output!r} reaches the inputs", "Try occlusion."
        )
    return trace


def gradient(prediction: Prediction) -> Attributions:
    """Signed. A token has the length of its embedding's gradient."""
    trace = _traced(prediction)
    return {
        source.name: _by_token(prediction, source, _gradient(trace, source).square()).sqrt()
        if source.kind == "tokens"
        else _gradient(trace, source)
        for source in prediction.sources
    }


def gradient_x_input(prediction: Prediction) -> Attributions:
    trace = _traced(prediction)
    return {
        source.name: _by_token(
            prediction, source, _gradient(trace, source) * trace.activations[source.address]
        )
        for source in prediction.sources
    }


def integrated_gradients(prediction: Prediction, steps: int) -> tuple[Attributions, torch.Tensor]:
    """Also gives each row's convergence error.

    As in Captum, the baseline is all zeros, which for ids means id 0, and the straight path from it
    is integrated by Gauss-Legendre quadrature.
    """
    if type(steps) is not int or steps < 1:
        raise InputError(f"n_steps must be a whole number from 1, not {steps!r}")
    addresses, blank = _addresses(prediction), list(prediction.leaves)
    for source in prediction.sources:
        blank[source.place] = torch.zeros_like(blank[source.place])
    starts, ends = (
        prediction.run(leaves, addresses).activations for leaves in (blank, prediction.leaves)
    )
    spans = {address: ends[address] - starts[address] for address in addresses}
    points, weights = np.polynomial.legendre.leggauss(steps)
    most = prediction.most_copies(sum(span.numel() for span in spans.values()))
    totals = {address: torch.zeros_like(span) for address, span in spans.items()}
    for first in range(0, steps, most):
        shares = (points[first : first + most] + 1) / 2
        along = {
            a: torch.cat([starts[a] + share * spans[a] for share in shares]) for a in addresses
        }
        trace = prediction.run(prediction.copies(len(shares)), addresses, along, gradients=True)
        for source in prediction.sources:
            gradients = _gradient(trace, source).chunk(len(shares))
            for weight, own in zip(weights[first : first + most], gradients, strict=True):
                totals[source.address].add_(own, alpha=weight / 2)
    attributions = {
        source.name: _by_token(prediction, source, totals[source.address] * spans[source.address])
        for source in prediction.sources
    }
    # Only the embedding goes back to the baseline, so a mask that is made from the ids stays.
    at_start = prediction.target_scores(prediction.run(prediction.leaves, replace=starts).output)
    change = prediction.scores.gather(1, prediction.targets[:, None])[:, 0] - at_start
    total = sum(own.reshape(len(change), -1).sum(1) for own in attributions.values())
    return attributions, total - change
