"""Writes a file so that a crash or a full disk leaves the old one whole."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pt2kit._errors import Error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path beside the target, which is renamed over it if the block succeeds."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError(0, "it is a folder" if target.is_dir() else "it is not a regular file")
        partial.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
        try:
            yield partial
            if target.exists():
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.chmod(mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        missing = not target.parent.is_dir()
        raise Error(
            f"can't write {os.fspath(path)!r}: {error.strerror or error}",
            "Create its folder first." if missing else "Nothing that was there has changed.",
        ) from error
