"""Where a followed axis lies in one tensor."""

import math
from collections.abc import Sequence

from msgspec import Struct

Shape = tuple[int, ...]


class Position(Struct, frozen=True):
    """The tensor's `axis` is `outer * followed * inner`, merged in that order.

    The batch of a `[batch * heads, tokens]` tensor is `Position(0, inner=heads)`.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_whole(self) -> bool:
        return self.outer == self.inner == 1

    def on(self, axis: int) -> "Position":
        return Position(axis, self.outer, self.inner)

    def span(self, shape: Sequence[int]) -> int:
        """The followed axis's own size."""
        return shape[self.axis] // (self.outer * self.inner)


def after_reshape(position: Position, old: Shape, new: Shape, free: int | None) -> list[Position]:
    """Where the axis can lie after a reshape. `free` is the new axis that was given as -1.

    A reshape keeps the order of the elements, so the axis goes where as many lie before it as did.
    That is one place, or none if the axis was split. Only an axis of size 1 can have several.
    """
    span = position.span(old)
    before = math.prod(old[: position.axis]) * position.outer
    if not before or not span or 0 in new:
        return []
    found = []
    for axis, size in enumerate(new):
        outer, remainder = divmod(before, math.prod(new[:axis]))
        if outer and not remainder and size % (outer * span) == 0:
            found.append(Position(axis, outer, size // (outer * span)))
    whole = [place for place in found if place.is_whole]
    if len(whole) > 1:
        twins = [a for a, size in enumerate(old) if size == 1 and math.prod(old[:a]) == before]
        if len(twins) == len(whole) and position.axis in twins:
            return [whole[twins.index(position.axis)]]
    # A size of 1 just where the axis was is that axis, and not a new one beside a merger.
    found = whole or found
    return [place for place in found if place.axis == free] or found
