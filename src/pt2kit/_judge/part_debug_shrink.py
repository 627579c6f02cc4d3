"""The fewest items of a sequence for which a test still fails."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def shrink(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """`fails(items)` is taken to be true. No one item can be dropped from the result.

    Most failures need a few neighbours, so halving from each end finds them in few tests. What
    is left between the two ends is then dropped in ever shorter runs, as in delta debugging.
    """
    kept = list(items)
    kept = kept[: _fewest(len(kept), lambda count: fails(kept[:count]))]
    kept = kept[len(kept) - _fewest(len(kept), lambda count: fails(kept[-count:])) :]
    length = max(1, len(kept) // 2)
    while len(kept) > 1:
        count_before = len(kept)
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + length :]
            if rest and fails(rest):
                kept = rest
            else:
                start += length
        if length == 1 and len(kept) == count_before:
            break
        length = max(1, length // 2)
    return kept


def _fewest(most: int, fails: Callable[[int], bool]) -> int:
    low, high = 1, most
    while low < high:
        middle = (low + high) // 2
        if fails(middle):
            high = middle
        else:
            low = middle + 1
    return high
