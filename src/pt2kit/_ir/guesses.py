"""The warning that marks a guess, where a result has no field to do so."""

import inspect
import warnings
from collections.abc import Iterable

from pt2kit._errors import listing
from pt2kit._ir.doubts import Doubt

_PACKAGES = ("pt2kit", "torch")


def describe_guesses(action: str, doubts: Iterable[tuple[str, Doubt | None]]) -> str:
    """A message for the addresses that are in doubt, or '' if none is."""
    by_reason: dict[str, list[str]] = {}
    for address, doubt in doubts:
        if doubt:
            by_reason.setdefault(doubt.reason, []).append(address)
    if not by_reason:
        return ""
    lines = [f"  {listing(addresses, 4)}: {reason}." for reason, addresses in by_reason.items()]
    way_out = (
        "  Exporting with preserve_module_call_signature settles what a call takes and returns."
    )
    return "\n".join([f"{action} an ambiguous address", *lines, way_out])


def warn_caller(message: str) -> None:
    """Warn, if there is a message, at the first line outside this package and torch."""
    if not message:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
