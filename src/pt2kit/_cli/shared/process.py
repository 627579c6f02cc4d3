"""Standard streams whose failure, such as a closed pipe or a full disk, interrupts no work."""

import io
import sys
from typing import Any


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
