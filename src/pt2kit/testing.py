"""Assertions for a model's own test suite."""

from collections.abc import Mapping
from typing import Any

import pt2kit

__all__ = ["assert_exportable"]


def assert_exportable(
    model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Any:
    """Fail with the whole report unless `pt2kit.check` finds nothing. It takes the same options.

    Returns the `ExportedProgram`.
    """
    __tracebackhide__ = True  # For pytest.
    report = pt2kit.check(model, args, kwargs, **options)
    if report.interrupted:
        raise KeyboardInterrupt
    if not report.ok:
        raise AssertionError(f"the model doesn't export cleanly\n{report!r}")
    return report.exported
