"""The command's own process: its standard streams, its allocator, and its import of torch."""

import atexit
import ctypes
import gc
import importlib
import io
import platform
import sys
from typing import Any

from pt2kit._ir.allocation import paused_collection


class Stream(io.FileIO):
    """After its first `failure` it drops what it is given."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


def protect(name: str) -> Stream | None:
    """Put a `Stream` under `sys.stdout` or `sys.stderr`, unless that is a terminal or no file."""
    old = getattr(sys, name)
    if not isinstance(old, io.TextIOWrapper):
        return None
    old.reconfigure(errors="backslashreplace")
    try:
        if old.isatty():
            return None
        stream = Stream(old.fileno(), "w", closefd=False)
    except (OSError, ValueError):
        return None
    text = io.TextIOWrapper(
        io.BufferedWriter(stream), old.encoding, old.errors, line_buffering=True
    )
    setattr(sys, name, text)
    return stream


_TRIM_THRESHOLD, _MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the system, to be faulted in again next run."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_MMAP_MAX, 0)


def import_torch() -> None:
    """Import it with the collector paused, and leave what it made out of every later collection.

    Searching those objects for cycles, on the way in and at exit, takes a third of a short run.
    """
    if "torch" not in sys.modules:
        with paused_collection():
            importlib.import_module("torch")
            gc.freeze()
        atexit.register(gc.freeze)
