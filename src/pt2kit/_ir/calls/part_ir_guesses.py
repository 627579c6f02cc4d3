"""The notice that marks a guess, where a result has no field to do so."""

from collections.abc import Iterable

from pt2kit._errors import listing
from pt2kit._ir.calls.ambiguity import Doubt
from pt2kit._notices import notify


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


def notify_of_guesses(action: str, doubts: Iterable[tuple[str, Doubt | None]]) -> None:
    """Say which of the addresses are in doubt, if any is. `action` is such as "exposing"."""
    if message := describe_guesses(action, doubts):
        notify(message)
