"""The methods that use the gradient at the input. Ids have theirs at their embedding."""

from collections.abc import Mapping

import numpy as np
import torch
from msgspec import Struct

from pt2kit._errors import InputError, require_count
from pt2kit._interpret.explain.prediction import DataInput, Prediction, Variant, outcomes

Tensors = dict[str, torch.Tensor]
_FIRST_STEPS, _MOST_STEPS = 50, 800
_CONVERGED = 0.05  # of the attributions' sum


def gradient(prediction: Prediction) -> Tensors:
    """Signed. A token has the length of its embedding's gradient."""
    found = _gradients(prediction)
    squares = {address: own.square() for address, own in found.items()}
    return {
        source.name: _at_input(prediction, source, squares).sqrt()
        if source.kind == "tokens"
        else _at_input(prediction, source, found)
        for source in prediction.sources
    }


def gradient_x_input(prediction: Prediction) -> Tensors:
    products = {at: own * prediction.points[at] for at, own in _gradients(prediction).items()}
    return {source.name: _at_input(prediction, source, products) for source in prediction.sources}


class Integral(Struct):
    """For each row, `errors` says how far the attributions' sum is from the change in the score."""

    attributions: Tensors
    steps: int
    errors: torch.Tensor
    converged: torch.Tensor


def integrated_gradients(prediction: Prediction, steps: int | None) -> Integral:
    """With no `steps`, they are doubled until every row converges."""
    require_count("n_steps", steps)
    if steps is not None:
        return _integral(prediction, steps)
    integral = _integral(prediction, _FIRST_STEPS)
    while not integral.converged.all() and integral.steps < _MOST_STEPS:
        if not integral.errors.isfinite().all():
            break
        integral = _integral(prediction, 2 * integral.steps)
    return integral


def _integral(prediction: Prediction, steps: int) -> Integral:
    """As in Captum, the straight path from the baseline is integrated by Gauss-Legendre quadrature.

    Only the embedding follows that path, so a mask or positions that are made from the ids stay as
    they are.
    """
    ends = prediction.points
    starts = prediction.run(prediction.baseline_leaves(), list(ends), output=False).activations
    spans = {address: end - starts[address] for address, end in ends.items()}
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    shares = [0.0, *((nodes + 1) / 2).tolist()]  # The baseline comes first, for its score.

    def along(number: int) -> Variant:
        moved = {at: starts[at] + shares[number] * span for at, span in spans.items()}
        return Variant(prediction.leaves, moved)

    path = outcomes(prediction, along, len(shares), gradients=True)
    baseline = next(path)
    _require_any(prediction, baseline.gradients)
    totals = {address: torch.zeros_like(_widened(span)) for address, span in spans.items()}
    for weight, outcome in zip(weights, path, strict=True):
        for address, own in outcome.gradients.items():
            if own is not None:
                totals[address].add_(own, alpha=weight / 2)
    products = {address: total * spans[address] for address, total in totals.items()}
    found = {source.name: _at_input(prediction, source, products) for source in prediction.sources}
    change = prediction.of_targets(_widened(prediction.scores) - baseline.scores)
    sums = torch.stack([own.reshape(len(change), -1).sum(1) for own in found.values()]).sum(0)
    errors = sums - change
    converged = errors.abs() <= _CONVERGED * sums.abs()
    return Integral(attributions=found, steps=steps, errors=errors, converged=converged)


def _gradients(prediction: Prediction) -> Tensors:
    found = prediction.run(prediction.leaves, list(prediction.points), gradients=True).gradients
    _require_any(prediction, found)
    return {
        address: _widened(torch.zeros_like(prediction.points[address]) if own is None else own)
        for address, own in found.items()
    }


def _require_any(prediction: Prediction, gradients: Mapping[str, torch.Tensor | None]) -> None:
    if all(own is None for own in gradients.values()):
        raise InputError(
            f"no gradient of {prediction.output!r} reaches the inputs", "Try occlusion."
        )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Sums in half precision would lose most of their terms."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _at_input(prediction: Prediction, source: DataInput, values: Tensors) -> torch.Tensor:
    """The values at a source's addresses, in its own shape. A token has the sum over its embedding.

    The ids may be transposed or cut on their way there. So they are numbered, and the numbers that
    reach the embedding say which token each vector belongs to.
    """
    if source.kind != "tokens":
        return values[source.addresses[0]]
    ids, leaves = prediction.leaves[source.place], list(prediction.leaves)
    leaves[source.place] = torch.arange(ids.numel()).view(ids.shape).to(ids)
    origins = prediction.run(leaves, source.lookups, output=False).activations
    total = values[source.addresses[0]].new_zeros(ids.numel())
    for address, lookup in zip(source.addresses, source.lookups, strict=True):
        total.index_add_(0, origins[lookup].flatten(), values[address].sum(-1).flatten())
    return total.view(ids.shape)
