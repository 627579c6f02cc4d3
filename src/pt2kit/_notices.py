"""What pt2kit assumed or left out while it went on: a warning in Python, a note in a terminal."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

Listener = Callable[[str], None]
_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def notify(message: str) -> None:
    """Tell the listener, or else warn at the line of the user's that called pt2kit."""
    if listener := _LISTENER.get():
        listener(message)
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("pt2kit", "torch"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def notices_to(listener: Listener) -> Iterator[None]:
    """Within the block, each distinct notice goes to the listener once, and none is a warning."""
    told: set[str] = set()

    def tell_once(message: str) -> None:
        if message not in told:
            told.add(message)
            listener(message)

    token = _LISTENER.set(tell_once)
    try:
        yield
    finally:
        _LISTENER.reset(token)
