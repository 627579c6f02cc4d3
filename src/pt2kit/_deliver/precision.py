"""Casting from start to end: propose, search, judge and report."""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence

import torch

from pt2kit._deliver import overflow
from pt2kit._deliver.acceptance import Acceptance
from pt2kit._deliver.cast import WIDE, Casting
from pt2kit._deliver.layer_search import Choice, LayerSearch
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import parse_selector
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.weights import Role
from pt2kit._judge.trial_inputs import Trial
from pt2kit._runtime.spec_inference import with_inferred_specs
from pt2kit._runtime.tensors import torch_constant

_FIRST_ROUNDS = 2  # in which only the start of each overflow is kept


def cast(
    acceptance: Acceptance,
    dtype: str,
    keep: Selectors,
    shared: Collection[Hashable],
) -> Choice:
    """`shared` has the storages, inputs and outputs that tie it to other programs."""
    limits = torch.finfo(torch_constant(dtype))
    program = overflow.with_masks_fitted(acceptance.original, limits.max)
    casting, kept = Casting(program, dtype, shared), picked_steps(program, keep)
    trials = acceptance.every_trial(casting.program(casting.dtypes(kept)))
    ranges = overflow.ranges_of(program, trials)
    unfit, wide_steps = overflow.too_large_values(program, ranges, limits.max)
    kept |= wide_steps
    overflowed: dict[str, None] = {}
    handed_on = [
        operand
        for name, operand in program.user_outputs.items()
        if name in shared and program.graph.spec_of(operand).dtype == WIDE
    ]

    def build(layers: Collection[str]) -> Program:
        steps = kept | _own_steps(program, layers)
        for number in itertools.count():
            dtypes = casting.dtypes(steps)
            found = overflow.overflowing(program, dtypes, unfit, only_first=number < _FIRST_ROUNDS)
            found = found or overflow.overflowing(program, dtypes, unfit, only_first=False)
            if not (found := [step for step in found if step.index not in steps]):
                break
            for step in found:
                owner = program.calls.owners[step.index].address
                overflowed[owner or f"%{step.name}"] = None
                more = _own_steps(program, [owner]) if owner else {step.index}
                kept.update(more)
                steps |= more
        for place, operand in enumerate(program.graph.outputs):
            if operand in handed_on or unfit.intersection(program.flow.root.resolve([operand])):
                dtypes.outputs[place] = WIDE
        return casting.program(dtypes)

    plain = build(())
    outcome = acceptance.outcome(plain)
    # Most values that underflow do no harm, and nor do most masks, so these come second.
    suspects = {name for name, size in ranges.largest.items() if 0 < size < limits.smallest_normal}
    if not all(row.elements == 0 or math.isfinite(row.max_abs) for row in outcome.verdict.rows):
        suspects |= ranges.masked  # Two masks' fills may have added up to minus infinity.
    if not outcome.verdict.ok and suspects - program.weight_inputs.keys():
        unfit |= suspects - program.weight_inputs.keys()
        plain = build(())
        outcome = acceptance.outcome(plain)

    owners = program.calls.owners
    free = [step for step in program.flow.steps if step.index not in kept and step.defines]
    layers = {
        owners[s.index].address: None for s in free if program.flow.spec(s.name).dtype == WIDE
    }
    weighty = {owners[step.index].address for step in free if _reads_weight(program, step)}

    def rank(trials: Sequence[Trial]) -> list[str]:
        """An edit that left every weight as it was would be none, so one layer is never kept."""
        ranked = acceptance.ranked(plain, list(layers), trials)
        least_harmful = [layer for layer in ranked if layer in weighty][-1:]
        return [layer for layer in ranked if layer not in least_harmful]

    found, found_layers = LayerSearch(acceptance, build, rank).choice(plain, outcome)
    found.program, found.layers = with_inferred_specs(found.program), found_layers
    found.overflowed = list(overflowed)
    return found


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


def _own_steps(program: Program, addresses: Collection[str]) -> set[int]:
    """The steps that these calls' own code makes, and not that of the modules inside them."""
    owners = program.calls.owners
    return {index for index, call in enumerate(owners) if call.address in addresses}


def _reads_weight(program: Program, step: Step) -> bool:
    weights = (program.weights.get(program.weight_inputs.get(name, "")) for name in step.reads)
    return any(weight and weight.role is Role.PARAMETER for weight in weights)
