"""The process around a model: its settings, random state, clock and noise."""

import gc
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from pt2kit._notices import quiet_logs
from pt2kit._torch.modes import SWITCHES, GeneratorStates

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")


class ProcessState:
    """Torch's settings and every global random state, as they are now."""

    def __init__(self) -> None:
        self._switches = [read() for read, _ in SWITCHES]
        self._python: Any = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = GeneratorStates()

    def restore(self) -> None:
        for (read, write), value in zip(SWITCHES, self._switches, strict=True):
            if read() != value:
                write(value)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._torch.restore()

    def drew_in_python(self) -> bool:
        now: Any = np.random.get_state()
        is_same = now[2] == self._numpy[2] and np.array_equal(now[1], self._numpy[1])
        return random.getstate() != self._python or not is_same


def load_dice(luck: int) -> None:
    """Set Python's and NumPy's generators: luck 0 draws near 0, 1 near 1, and others anything.

    A branch taken once in a hundred calls then shows in two runs.
    """
    random.seed(luck)
    np.random.seed(luck)
    if luck < 2:
        words = _words()[luck]
        random.setstate((3, (*words.tolist(), 0), None))
        np.random.set_state(("MT19937", words, 0, 0, 0.0))


@cache
def _words() -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Mersenne Twister states whose next 624 outputs are the lowest, or the highest, of many."""
    words = np.random.default_rng(0).integers(0, 2**32, 1 << 20, dtype=np.uint32)
    output = words ^ (words >> 11)
    output ^= (output << 7) & np.uint32(0x9D2C5680)
    output ^= (output << 15) & np.uint32(0xEFC60000)
    order = np.argpartition(output, (624, len(words) - 624))
    return words[order[:624]], words[order[-624:]]


@contextmanager
def shifted_clock(seconds: float) -> Iterator[list[str]]:
    """Moves this thread's clocks ahead, and lists those that are read."""
    thread, read = threading.get_ident(), list[str]()

    def shifted(name: str, clock: Callable[[], float]) -> Callable[[], object]:
        def now() -> object:
            if threading.get_ident() != thread or not is_running:
                return clock()
            read.append(name)
            return clock() + (int(seconds * 1e9) if name.endswith("_ns") else seconds)

        return now

    clocks = {name: getattr(time, name) for base in _CLOCKS for name in (base, f"{base}_ns")}
    is_running = True  # A module that is imported meanwhile may keep the shifted function.
    vars(time).update({name: shifted(name, clock) for name, clock in clocks.items()})
    try:
        yield read
    finally:
        is_running = False
        vars(time).update(clocks)


@contextmanager
def young_garbage_only() -> Iterator[None]:
    """Exporting makes so many objects that Python would rescan the whole heap again and again."""
    is_ours = gc.get_freeze_count() == 0
    if is_ours:
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


class _Muted:
    """A stream that drops this thread's writes. A progress bar draws from another."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextmanager
def quiet() -> Iterator[None]:
    """Keeps out torch's logs, warnings and graph dumps, and the model's repeated prints."""
    streams: list[Any] = [_Muted(sys.stdout), _Muted(sys.stderr)]
    try:
        with (
            quiet_logs(100),
            warnings.catch_warnings(),
            redirect_stdout(streams[0]),
            redirect_stderr(streams[1]),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        for stream in streams:  # A log handler that was made meanwhile holds on to it.
            stream._thread = None
