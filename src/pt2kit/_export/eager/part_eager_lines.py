"""Which lines of the model's own code a run executed. It is slow, so only suspects get it."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from types import FrameType
from typing import Any

from msgspec import Struct

from pt2kit._runtime.bridge import frames as places
from pt2kit._runtime.bridge.frames import CallId
from pt2kit._runtime.bridge.frames import Place
from pt2kit._export.eager.walker import SeenCall
from pt2kit._export.eager.walker import Walker

Note = Callable[[FrameType, Any], Any]


class Moment(Struct):
    """Just after the line at `place`: which line comes `next`, and what was noted."""

    place: Place
    next: tuple[str, int] | None
    note: Any


class LineLog:
    """Give `attach` a walker. `note(frame, returned)` is called after every line."""

    def __init__(self, wanted: Collection[CallId] | None = None, note: Note | None = None) -> None:
        self.moments: dict[CallId, list[Moment]] = defaultdict(list)
        self.in_order: list[Moment] = []
        self._wanted, self._note = wanted, note

    def attach(self, walker: Walker) -> None:
        self.walker = walker
        walker.around_call = self._during

    def changes(self) -> list[Moment]:
        """The moments whose note differs from the one before."""
        pairs = zip(self.in_order, self.in_order[1:], strict=False)
        return [after for before, after in pairs if before.note != after.note]

    @contextmanager
    def _during(self, call: SeenCall) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._enter if self._wanted is None or call.id in self._wanted else None)
        try:
            yield
        finally:
            sys.settrace(before)

    def _enter(self, frame: FrameType, *_: Any) -> Any:
        """A trace function: in the model's own frames, log a moment as each line finishes."""
        walker = self.walker
        call = walker.stack[-1]
        if walker.in_operator or not places.is_own(frame, call.module):
            return None
        last = frame.f_lineno

        def follow(frame: FrameType, event: str, returned: Any) -> Any:
            nonlocal last
            if event in ("line", "return"):
                place = walker.here(
                    chain([(frame, last)], places.outward(frame.f_back, call.frame))
                )
                with walker.aside():
                    note = self._note(frame, returned) if self._note else None
                last = frame.f_lineno
                after = (frame.f_code.co_filename, last) if event == "line" else None
                self.moments[call.id].append(Moment(place, after, note))
                self.in_order.append(self.moments[call.id][-1])
            return follow

        return follow


def parting(one: LineLog, other: LineLog, call: CallId) -> Place | None:
    """The line after which two runs of a call first went different ways, or noted other things."""
    for a, b in zip(one.moments[call], other.moments[call], strict=False):
        if a.place != b.place:  # One of them entered a function that the other didn't.
            return None
        if (a.next, a.note) != (b.next, b.note):
            return a.place
    return None


def parting_step(one: SeenCall, other: SeenCall | None, *, by_data: bool = False) -> Place | None:
    """The first operator or child call that only one of two runs of a call made.

    With `by_data`, also the first operator that was given other Python values.
    """
    if other is None:
        return None
    for key, step in one.steps.items():
        if key not in other.steps or (by_data and step.given != other.steps[key].given):
            return step.place
    extra = [step.place for key, step in other.steps.items() if key not in one.steps]
    if extra:
        return extra[0]
    ours, theirs = ([(c.id[0], c.site.line) for c in call.children] for call in (one, other))
    return one.place if ours != theirs else None
