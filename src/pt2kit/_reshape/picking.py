"""The steps that an edit's selectors pick."""

from collections.abc import Collection

from pt2kit._ir import selection
from pt2kit._ir.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors
from pt2kit._ir.selector import parse_selector


def picked_steps(program: Program, selectors: Selectors) -> set[int]:
    """Every step of the calls that are picked, and the steps that make the picked values."""
    steps: list[Step | None] = []
    for text in selection.as_tuple(selectors):
        selector = parse_selector(text)
        if selector.kind in selection.CALL_KINDS:
            calls = selection.select_calls(program, selector)
            steps += [step for call in calls for step in call.steps]
        else:
            steps += [program.flow.values[t.value].step for t in selection.select(program, text)]
    return {step.index for step in steps if step}


def own_steps(program: Program, addresses: Collection[str]) -> set[int]:
    """The steps that these calls' own code makes, and not that of the modules inside them."""
    owners = program.calls.owners
    return {index for index, call in enumerate(owners) if call.address in addresses}
