"""Writes a file so that a crash, a signal or a full disk leaves the old one whole."""

import os
import platform
import re
import signal
import stat
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pt2kit._archive.source import release
from pt2kit._errors import Error, InputError

_PARTIAL = re.compile(r"\..+\.(?:([0-9a-f]{8})-(\d{1,9})-)?[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_SECONDS = 24 * 60 * 60
_ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_UNCHANGED = "Nothing that was there has changed."


@contextmanager
def replacing(path: str | os.PathLike[str], *, sweep: bool = True) -> Iterator[Path]:
    """A temporary path beside the target, which is renamed over it if the block succeeds.

    The temporary file is named after its writer. So if that is killed outright, the next write to
    the folder can tell, and with `sweep` removes it.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    writer = f"{_host()}-{os.getpid()}-{os.urandom(4).hex()}"
    partial = target.with_name(f".{target.name[:48]}.{writer}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError(0, "it is a folder" if target.is_dir() else "it is not a regular file")
        if sweep:
            _sweep(target.parent)
        with unwinding_on_signals():
            try:
                partial.touch(exist_ok=False)
                mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
                yield partial
                if target.exists():
                    with partial.open("r+b") as file:
                        os.fsync(file.fileno())
                partial.chmod(mode)
                _rename_over(partial, target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        missing = not os.path.isdir(target.parent)
        raise Error(
            f"can't write {os.fspath(path)!r}: {error.strerror or error}",
            "Create its folder first." if missing else _UNCHANGED,
        ) from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a read-only file. A rename would replace it regardless, and so would root."""
    if os.path.isfile(path) and not (
        os.stat(path).st_mode & _ANY_WRITE and os.access(path, os.W_OK)
    ):
        raise InputError(
            f"can't write {os.fspath(path)!r}: it is read-only",
            "Choose another path, or make the file writable.",
        )


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Whether both paths lead to one file that exists, through any links."""
    try:
        return os.path.samefile(first, second)
    except (OSError, ValueError):
        return False


def refuse_overwriting(output: str | os.PathLike[str], source: str | os.PathLike[str]) -> None:
    if is_same_file(output, source):
        raise InputError(
            f"the output {os.fspath(output)!r} is also the input", "Choose another path."
        )


def _rename_over(partial: Path, target: Path) -> None:
    try:
        partial.replace(target)
    except PermissionError:  # Windows won't replace a file that is open or mapped.
        release(target)
        try:
            partial.replace(target)
        except PermissionError as error:
            raise PermissionError(
                error.errno,
                f"{error.strerror or error}. If another process has it open, or a tensor or "
                "module still uses its weights, close that or save to another path",
            ) from error


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _sweep(folder: Path) -> None:
    """Remove the temporary files whose writer has died, or that none has touched for a day."""
    with suppress(OSError):
        for match in filter(None, map(_PARTIAL.fullmatch, os.listdir(folder))):
            partial, (host, process) = folder / match[0], match.groups()
            with suppress(OSError):
                is_old = time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS
                if is_old or (host == _host() and _has_ended(int(process))):
                    partial.unlink()


def _has_ended(process: int) -> bool:
    if os.name != "posix":  # Elsewhere, any signal would end it.
        return False
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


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
