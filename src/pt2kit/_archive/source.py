"""What can stand for a program, and a file's bytes: mapped read-only, and checked for changes."""

import gc
import mmap
import os
import stat
import sys
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, ForwardRef, TypeAlias, TypeGuard, Union

from pt2kit._errors import ArchiveError, InputError
from pt2kit._ir.program import Program, forget_derived

Readable: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO
_TAIL_BYTES = 4096
_MAPPED: "weakref.WeakSet[Source]" = weakref.WeakSet()


if TYPE_CHECKING:
    from torch import device as Device
    from torch.export import ExportedProgram
else:
    Device = ForwardRef("device", module="torch")
    ExportedProgram = ForwardRef("ExportedProgram", module="torch.export")

# Python 3.10 has no `|` for a forward reference.
Loadable: TypeAlias = Union[Program, ExportedProgram, Readable]  # noqa: UP007
DeviceLike: TypeAlias = Union[str, Device, None]  # noqa: UP007


def is_exported(source: object) -> TypeGuard[ExportedProgram]:
    module = sys.modules.get("torch.export")
    return module is not None and isinstance(source, module.ExportedProgram)


class Source:
    """A whole file as one storage."""

    def __init__(self, source: Readable) -> None:
        self.path = ""
        self._descriptor: int | None = None
        if isinstance(source, str | os.PathLike):
            self.path = os.fsdecode(source)
            self._data = self._open(self.path)
        else:
            self._data = memoryview(_read(source))
        self.nbytes = self._data.nbytes
        self._tail = self._read_tail()

    @property
    def label(self) -> str:
        return repr(self.path) if self.path else "the data"

    def view(self) -> memoryview:
        self.check()
        return self._data

    def check(self) -> None:
        """Raise if the file was overwritten in place. Replacing it by a rename does no harm."""
        if self._descriptor is None:
            return
        # The tail holds a zip's checksums, and shows a rewrite within one tick of the clock.
        if _stamp(self._descriptor) != self._stamp or self._read_tail() != self._tail:
            raise ArchiveError(
                f"{self.label} was overwritten after it was loaded, so its contents have changed",
                "Load it again. To replace a file that is in use, write a new one and rename it.",
            )

    def maps(self, file: os.stat_result) -> bool:
        return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), file)

    def detach(self) -> None:
        """Copy the bytes into memory. The map goes with the last view that was taken of it."""
        self._data = memoryview(bytes(self.view()))
        self._descriptor = None
        self._close()

    def _read_tail(self) -> bytes:
        return bytes(self._data[-_TAIL_BYTES:])  # Memoryviews are compared a byte at a time.

    def _open(self, path: str) -> memoryview:
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
                    return memoryview(b"" if stat.S_ISCHR(status.st_mode) else file.read())
                self._descriptor = os.dup(file.fileno())
                self._close = weakref.finalize(self, os.close, self._descriptor)
                _MAPPED.add(self)
                self._stamp = _stamp(self._descriptor)
                return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            raise ArchiveError(f"the file {path!r} doesn't exist", "Check the path.") from None
        except (OSError, ValueError) as error:
            reason = "it is a folder" if Path(path).is_dir() else getattr(error, "strerror", error)
            raise ArchiveError(f"can't read {path!r}: {reason}") from None


def is_utf8(path: str) -> bool:
    """Python holds any other byte of a name as a lone surrogate, which native code may refuse."""
    return not any("\ud800" <= character <= "\udfff" for character in path)


def release(path: Path) -> None:
    """Let go of the file, so that any system can replace it. What it gave still works."""
    file = path.stat()
    for source in [source for source in _MAPPED if source.maps(file)]:
        source.detach()
        forget_derived(source.check)
    gc.collect()


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _read(source: object) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not hasattr(source, "read"):
        raise InputError(
            f"can't load a {type(source).__name__}",
            "Give a path, bytes, a binary file or an ExportedProgram.",
        )
    try:
        # A buffer that was just saved to stands at its end, and stock load accepts that.
        if getattr(source, "seekable", bool)():
            source.seek(0)  # type: ignore[attr-defined]
        data = source.read()
    except (OSError, ValueError) as error:
        raise ArchiveError(f"can't read the file object: {error}", "Open it with 'rb'.") from None
    if not isinstance(data, bytes):
        raise InputError("the file object gives text, not bytes", "Open it with 'rb'.")
    return data
