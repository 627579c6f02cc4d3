"""Lets `finally` blocks run before a signal ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once first unwinds the block, and then ends it.

    A signal that the application handles or ignores is left to it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    known = (getattr(signal, name) for name in _ENDING if hasattr(signal, name))
    taken = [number for number in known if signal.getsignal(number) is signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not cut the cleaning short.
            raise SystemExit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
