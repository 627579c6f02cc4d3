"""Lets one module call see other inputs than the rest of the graph does."""

from collections.abc import Iterable

from pt2kit._ir.calls.boundary import outputs_of
from pt2kit._ir.calls.call_tree import Call
from pt2kit._runtime.executor.plan import Builder


def shadow(builder: Builder, value: str) -> tuple[int, int]:
    """Give a value a new slot from here on. Returns the old slot and the new."""
    old = builder.slot(value)
    builder.value_slots[value] = builder.new_slot()
    return old, builder.value_slots[value]


def hand_back(builder: Builder, names: Iterable[str], slot: int) -> None:
    """From here on, these values are the tensor that the caller kept in the slot."""
    builder.value_slots.update(dict.fromkeys(names, slot))


def passes_through(builder: Builder, call: Call, value: str) -> bool:
    """Whether the input is also the call's result, so that its new slot outlives the call."""
    always_runs = all(scope.kind in ("root", "block") for scope in call.entry.scope.lineage())
    return always_runs and value in outputs_of(builder.program, call).values
