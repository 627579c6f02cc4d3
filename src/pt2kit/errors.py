"""Every error that pt2kit raises on purpose. All derive from `Error`."""

from pt2kit._errors import (
    ArchiveError,
    DamageError,
    Error,
    ExportError,
    InputError,
    NotFoundError,
    RunError,
    UnsafeError,
    UnsupportedError,
)

__all__ = [
    "ArchiveError",
    "DamageError",
    "Error",
    "ExportError",
    "InputError",
    "NotFoundError",
    "RunError",
    "UnsafeError",
    "UnsupportedError",
]
