"""What pt2kit says while it works: notices and progress.

A notice is something that it assumed or left out: a warning in Python, a note in a terminal.
Progress goes to the function that the caller gave as `progress`, however deep the work is.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

Listener = Callable[[str], None]
Progress = Callable[[int, int | None, str], object]
_PROGRESS: ContextVar[Progress | None] = ContextVar("progress", default=None)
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


def advance(done: int, total: int | None, stage: str) -> None:
    """Say how far a stage has come. `total` is None where it isn't known."""
    if progress := _PROGRESS.get():
        # Whatever the function itself asks of pt2kit is no part of this work.
        with progress_to(None):
            progress(done, total, stage)


@contextmanager
def progress_to(progress: Progress | None) -> Iterator[None]:
    token = _PROGRESS.set(progress)
    try:
        yield
    finally:
        _PROGRESS.reset(token)


@contextmanager
def quiet_logs(level: int = logging.WARNING) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, level))
    try:
        yield
    finally:
        logging.disable(before)
