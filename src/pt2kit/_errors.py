"""Every error that pt2kit raises on purpose."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pt2kit._report.results.check import CheckReport


_DAMAGED = "the archive is damaged: "


class Error(Exception):
    """A problem with a file, an input or a request. `hint` says what to do about it."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n  {self.hint}" if self.hint else self.message


class ArchiveError(Error):
    """A file that is damaged, of the wrong sort, or changed since it was loaded."""


class UnsafeError(ArchiveError):
    """A file that asks for code to be run, or exceeds a limit."""


class DamageError(ArchiveError):
    """A file that no release of torch would have written."""

    @property
    def detail(self) -> str:
        return self.message.removeprefix(_DAMAGED)


class UnsupportedError(ArchiveError):
    """A file that may well be sound, but uses something that pt2kit doesn't support."""


class InputError(Error, ValueError):
    """Inputs or options that the program can't take."""


class NotFoundError(Error, KeyError):
    """A selector, address or name that picks nothing."""


class RunError(Error, RuntimeError):
    """A program that can't run here, or a node that failed."""


class ExportError(Error):
    """A model with a fault that wasn't repaired. `report` is the `CheckReport`."""

    def __init__(self, message: str, hint: str = "", report: "CheckReport | None" = None) -> None:
        super().__init__(message, hint)
        self.report = report


def damaged(detail: str) -> ArchiveError:
    return DamageError(_DAMAGED + detail, "Download or export it again.")


def unsupported(what: str, hint: str = "A newer pt2kit may.") -> ArchiveError:
    return UnsupportedError(f"pt2kit doesn't support {what}", hint)


def require_count(name: str, value: object) -> None:
    """For an option that is a whole number from 1, if it is given."""
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choices, ready to precede another, or ''."""
    import difflib

    near = difflib.get_close_matches(name, list(choices), n=3)
    return f"Did you mean {' or '.join(map(repr, near))}?  " if near else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest or "none"


def first_line(error: BaseException) -> str:
    """Someone else's exception, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
