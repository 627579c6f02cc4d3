"""Whether two sides would give the same answer: the top class of a classifier's output."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._compare.outputs import OutputPair

_SCORES = re.compile(r"logit|prob|score|class|pred")
_UNNAMED = re.compile(r"output|0|output_?0|out")


class TopClasses(Struct, frozen=True):
    """Of the `rows` of one output, how many have the `same` top class on both sides."""

    output: str
    rows: int
    same: int

    def __add__(self, other: "TopClasses") -> "TopClasses":
        return TopClasses(self.output, self.rows + other.rows, self.same + other.same)

    @property
    def agreement(self) -> float:
        return self.same / self.rows if self.rows else 1.0

    def __str__(self) -> str:
        changed = self.rows - self.same
        return f"the top class of {self.output!r} changes in {changed:,} of {self.rows:,} rows"


def scores_among(pairs: Sequence[OutputPair]) -> OutputPair | None:
    """The output that holds class scores: one that is named so, or else a nameless first matrix."""
    for position, pair in enumerate(pairs):
        a, b = pair.reference, pair.candidate
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)) or a.shape != b.shape:
            continue
        is_named = bool(_SCORES.search(pair.name.lower())) and 2 <= a.dim() <= 4
        is_nameless = not position and bool(_UNNAMED.fullmatch(pair.name)) and a.dim() in (2, 3)
        if (is_named or is_nameless) and a.is_floating_point() and a.shape[_axis(a)] > 1:
            return pair
    return None


def _axis(scores: torch.Tensor) -> int:
    """An image's classes are its channels."""
    return 1 if scores.dim() == 4 else -1


def top_classes(pair: OutputPair, mask: Any = None) -> TopClasses:
    """A `mask` that fits the rows leaves out their padding."""
    a, b = (t.detach().cpu() for t in (pair.reference, pair.candidate))
    axis = _axis(a)
    best, other = a.max(axis), b.max(axis)  # A NaN counts as the largest.
    is_same = (best.indices == other.indices) & (best.values.isnan() == other.values.isnan())
    if isinstance(mask, torch.Tensor) and mask.shape == is_same.shape:
        is_same = is_same[mask.cpu() != 0]
    return TopClasses(pair.name, rows=is_same.numel(), same=int(is_same.sum()))
