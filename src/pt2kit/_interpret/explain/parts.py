"""An input cut into parts that can be removed: tokens, windows of an image, or features."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pt2kit._interpret.explain.prediction import DataInput, Prediction, Variant, outcomes
from pt2kit._report.results.explanation import Removal

Window = tuple[Any, ...]  # an index into a batch
_WINDOWS_A_SIDE = 7
_MOST_FEATURE_WINDOWS = 64
_REMOVED_SHARE = 0.1
_RANDOM_CHOICES = 4


def _slices(size: int, most: int) -> list[slice]:
    step = math.ceil(size / most)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def windows_of(prediction: Prediction, source: DataInput) -> list[Window]:
    """In order, less the tokens that are padding in every row."""
    shape = prediction.leaves[source.place].shape
    if source.kind == "tokens":
        places = prediction.real_tokens(source).any(0).nonzero()[:, 0].tolist()
        return [(..., slice(place, place + 1)) for place in places]
    if source.kind == "image":
        sides = (_slices(size, _WINDOWS_A_SIDE) for size in shape[-2:])
        return [(..., rows, columns) for rows, columns in itertools.product(*sides)]
    return [(..., own) for own in _slices(shape[-1], _MOST_FEATURE_WINDOWS)]


def window_name(window: Window) -> str:
    spans = [
        f"{own.start}..{own.stop - 1}" if own.stop - own.start > 1 else str(own.start)
        for own in window[1:]
    ]
    return f"rows {spans[0]}, columns {spans[1]}" if len(spans) == 2 else spans[0]


def drops(
    prediction: Prediction, source: DataInput, choices: Sequence[Sequence[Window]]
) -> Iterator[torch.Tensor]:
    """For each choice of windows, how far each row's score drops when they hold zeros."""

    def without(number: int) -> Variant:
        leaves = list(prediction.leaves)
        leaves[source.place] = leaves[source.place].detach().clone()
        for window in choices[number]:
            leaves[source.place][window] = 0
        return Variant(leaves, {})

    for outcome in outcomes(prediction, without, len(choices), gradients=False):
        yield prediction.of_targets(prediction.scores.float() - outcome.scores)


def occlusion(prediction: Prediction) -> dict[str, torch.Tensor]:
    """Each element has the drop that removing its window alone causes. A special token has 0."""
    attributions = {}
    for source in prediction.sources:
        windows = windows_of(prediction, source)
        values = attributions[source.name] = torch.zeros(prediction.leaves[source.place].shape)
        for window, drop in zip(
            windows, drops(prediction, source, [[w] for w in windows]), strict=True
        ):
            values[window] = drop.cpu().float().view(-1, *[1] * (values.dim() - 1))
        if source.kind == "tokens":
            values[prediction.is_special(source).cpu()] = 0
    return attributions


def removal(
    prediction: Prediction, source: DataInput, windows: Sequence[Window], weights: Sequence[float]
) -> Removal | None:
    """Whether the parts that the map ranks highest matter more than any others.

    Special tokens stay, since removing one lowers any score. A lone part has no rival.
    """
    places = list(range(len(windows)))
    if source.kind == "tokens":
        is_special = prediction.is_special(source)[0]
        places = [place for place in places if not is_special[windows[place]]]
    if len(places) < 2:
        return None
    count = math.ceil(len(places) * _REMOVED_SHARE)
    generator = torch.Generator().manual_seed(0)
    orders = [sorted(places, key=lambda place: -weights[place])]
    for _ in range(_RANDOM_CHOICES):
        orders.append([places[n] for n in torch.randperm(len(places), generator=generator)])
    choices = [[windows[place] for place in order[:count]] for order in orders]
    top, *others = (float(drop[0]) for drop in drops(prediction, source, choices))
    random = sum(others) / len(others)
    passed = top > max(random, 0) and any(weights)
    return Removal(count=count, top=top, random=random, among=len(places), passed=passed)
