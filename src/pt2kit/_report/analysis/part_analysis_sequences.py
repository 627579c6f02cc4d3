"""Pairs the items of two sequences, in time that is linear in their length."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher

_WINDOW = 48
Pair = tuple[int | None, int | None]


def paired(left: Sequence[Hashable], right: Sequence[Hashable]) -> Iterator[Pair]:
    """Each position of either side once, in order, with its counterpart's or with None.

    Counterparts are equal, or stand in each other's place. `SequenceMatcher` is quadratic or worse
    on sequences that repeat, as an unrolled loop does, so it only ever sees a window that starts
    at a difference. The window grows while it has no match, which costs little.
    """
    i = j = 0
    window = _WINDOW
    while i < len(left) or j < len(right):
        if i < len(left) and j < len(right) and left[i] == right[j]:
            yield i, j
            i, j = i + 1, j + 1
            continue
        ours, theirs = left[i : i + window], right[j : j + window]
        is_last = i + window >= len(left) and j + window >= len(right)
        if not is_last and set(ours).isdisjoint(theirs):
            window *= 2
            continue
        if window > _WINDOW and not set(ours).isdisjoint(theirs):
            spans = [_up_to_first_match(ours, theirs)]
        else:
            spans = _spans(ours, theirs, is_last)
        for own, other in spans:
            for offset in range(max(own, other)):
                yield i + offset if offset < own else None, j + offset if offset < other else None
            i, j = i + own, j + other
        window = _WINDOW


def _spans(
    ours: Sequence[Hashable], theirs: Sequence[Hashable], is_last: bool
) -> list[tuple[int, int]]:
    """The lengths on each side of the runs that are equal or differ."""
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    if not is_last and blocks[-1][0] != "equal":
        blocks.pop()  # Its match may lie beyond the window.
    return [(i_end - i, j_end - j) for _, i, i_end, j, j_end in blocks]


def _up_to_first_match(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> tuple[int, int]:
    first = {item: j for j, item in reversed(list(enumerate(theirs)))}
    return min(((i, first[item]) for i, item in enumerate(ours) if item in first), key=sum)
