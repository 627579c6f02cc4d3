"""Running statistics that merge, so that shards can be counted apart and in any place."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsFloat, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
# A bin is the top 14 bits of a float32: 32 bins for each power of two. No range need be known.
_SHIFT = 18
_BINS = 1 << (32 - _SHIFT)
_NEGATIVE = _BINS // 2
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, slots=True)
class Statistics:
    """Of the finite elements. `counts[i]` of them lie between `edges[i]` and `edges[i + 1]`."""

    count: int
    non_finite: int
    min: float
    max: float
    mean: float
    std: float
    edges: Array
    counts: Array

    def quantile(self, fraction: float) -> float:
        """The value below which this fraction of the elements lies, to within its bin."""
        if not self.count:
            return math.nan
        below = np.concatenate([[0], self.counts.cumsum()])
        return float(np.interp(fraction * self.count, below, self.edges))

    def __repr__(self) -> str:
        names = ("min", "max", "mean", "std")
        figures = ", ".join(f"{name}={getattr(self, name):.4g}" for name in names)
        return f"Statistics(count={self.count}, {figures})"


class Tally:
    def __init__(self) -> None:
        self._moments = [0.0, 0.0, math.inf, -math.inf, 0.0, 0.0]
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array) -> None:
        """Count a flat array of floats."""
        is_finite = np.isfinite(values)
        finite = values if is_finite.all() else values[is_finite]
        self._moments[1] += values.size - finite.size
        if finite.size:
            mean = finite.mean(dtype=np.float64)
            squares = np.square(np.subtract(finite, mean, dtype=np.float64)).sum()
            self._merge([finite.size, 0, finite.min(), finite.max(), mean, squares])
            single = finite.clip(-_LARGEST, _LARGEST).astype(np.float32, copy=False)
            self._counts += np.bincount(single.view(np.uint32) >> _SHIFT, minlength=_BINS)

    def saved(self) -> tuple[Array, Array]:
        """The six moments, and (bin, count) for each bin in use."""
        bins = self._counts.nonzero()[0]
        return np.array(self._moments), np.stack([bins, self._counts[bins]], 1)

    def add_saved(self, moments: Array, bins: Array) -> None:
        self._merge(moments)
        self._counts[bins[:, 0]] += bins[:, 1]

    def _merge(self, moments: Iterable[SupportsFloat]) -> None:
        count, non_finite, low, high, mean, squares = self._moments
        more, more_non_finite, other_low, other_high, other_mean, others = map(float, moments)
        share, gap = more / max(count + more, 1), other_mean - mean
        self._moments = [
            count + more,
            non_finite + more_non_finite,
            min(low, other_low),
            max(high, other_high),
            mean + gap * share,
            squares + others + gap * gap * count * share,
        ]

    def statistics(self) -> Statistics:
        count, non_finite, low, high, mean, squares = self._moments
        if not count:
            nan = math.nan
            return Statistics(
                count=0,
                non_finite=int(non_finite),
                min=nan,
                max=nan,
                mean=nan,
                std=nan,
                edges=np.zeros(1),
                counts=np.zeros(0, int),
            )
        finite = 255 << (23 - _SHIFT)
        steps = (np.arange(finite + 1, dtype=np.uint32) << _SHIFT).view(np.float32).astype(float)
        edges = np.concatenate([-steps[:0:-1], steps])
        counts = np.concatenate([self._counts[_NEGATIVE:][:finite][::-1], self._counts[:finite]])
        first, last = counts.nonzero()[0][[0, -1]]
        edges, counts = edges[first : last + 2], counts[first : last + 1]
        edges[[0, -1]] = low, high
        std = math.sqrt(squares / count)
        return Statistics(
            count=int(count),
            non_finite=int(non_finite),
            min=low,
            max=high,
            mean=mean,
            std=std,
            edges=edges,
            counts=counts,
        )
