"""Lets one module call see other inputs than the rest of the graph does."""

from collections.abc import Mapping

from pt2kit._ir.boundary import outputs_of, renamed_inputs
from pt2kit._ir.calls import Call
from pt2kit._runtime.plan import Builder


def shadow(builder: Builder, value: str) -> tuple[int, int]:
    """Give a value a new slot from here on. Returns the old slot and the new."""
    old = builder.slot(value)
    builder.value_slots[value] = builder.new_slot()
    return old, builder.value_slots[value]


def unshadow(builder: Builder, call: Call, old_slots: Mapping[str, int]) -> None:
    """End the call. Export renames an input that a module casts, also for the code after it."""
    builder.value_slots.update(old_slots)
    returned = outputs_of(builder.program, call).values
    for name, original in renamed_inputs(builder.program, call).items():
        if original in old_slots and name not in returned:
            builder.value_slots[name] = old_slots[original]
