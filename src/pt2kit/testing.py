"""Assertions for a model's own test suite."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

__all__ = ["assert_exportable"]


def assert_exportable(
    model: "torch.nn.Module",
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    **options: Any,
) -> "torch.export.ExportedProgram":
    """Fail with the whole report unless `pt2kit.check` finds nothing.

    Args:
        model: As for `pt2kit.check`.
        args: As for `pt2kit.check`.
        kwargs: As for `pt2kit.check`.
        options: The other keywords of `pt2kit.check`.

    Returns:
        The `ExportedProgram`.

    Raises:
        AssertionError: The check found something.

    Example:
        pt2kit.testing.assert_exportable(torch.nn.Linear(4, 2).eval(), (torch.zeros(3, 4),))
    """
    __tracebackhide__ = True  # For pytest.
    from pt2kit._api.export import check

    report = check(model, args, kwargs, **options)
    if report.interrupted:
        raise KeyboardInterrupt
    if not report.ok:
        raise AssertionError(f"the model doesn't export cleanly\n{report!r}")
    exported: torch.export.ExportedProgram = report.exported
    return exported
