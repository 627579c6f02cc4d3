"""Casting and quantising from start to end: propose, search, judge and report."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator

import torch
from msgspec import structs

from pt2kit._errors import InputError, RunError
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors
from pt2kit._reshape.accuracy import Data, Samples, Yardstick
from pt2kit._reshape.casting import WIDE, Casting
from pt2kit._reshape.folding import with_batch_norms_folded, with_weight_norms_folded
from pt2kit._reshape.overflow import (
    carriers_of,
    overflowing,
    oversized_literals,
    ranges_of,
    with_masks_fitted,
)
from pt2kit._reshape.picking import own_steps, picked_steps
from pt2kit._reshape.quantizing import Quantizing
from pt2kit._reshape.search import Choice, Goal, LayerSearch, Progress
from pt2kit._reshape.specs import with_inferred_specs
from pt2kit._runtime.axes.rules import bare_name
from pt2kit._runtime.tensors import torch_constant

_FIRST_ROUNDS = 2  # in which only the start of each overflow is kept


def cast(
    program: Program,
    dtype: str,
    keep: Selectors,
    shared: Collection[Hashable],
    data: Data,
    target: Goal,
    progress: Progress,
) -> tuple[Choice, list[str]]:
    """Also gives the calls, or the root's own nodes, that are kept since they would overflow."""
    original, most = program, torch.finfo(torch_constant(dtype)).max
    program = with_masks_fitted(program, most)
    casting, kept = Casting(program, dtype, shared), picked_steps(program, keep)
    batches = [*data.fitting, *data.held_out]

    def shown() -> Iterator[Samples]:
        for done, batch in enumerate(batches):
            progress(done, len(batches), "looking for overflows")
            yield batch

    ranges = ranges_of(program, shown())
    too_large = {name for name, largest in ranges.largest.items() if largest > most}
    for step in program.flow.steps:
        is_listed = step.node.op == "lift_fresh_copy" and step.reads[0] in too_large
        if is_listed or oversized_literals(step, most):
            kept.add(step.index)
            # A mask puts its number in no value until an input has padding.
            if not ranges.largest.get(step.name) or bare_name(step.node) not in ("mul", "div"):
                too_large |= carriers_of(program, step)
    overflowed: dict[str, None] = {}

    def build(layers: Collection[str]) -> Program:
        steps = kept | own_steps(program, layers)
        for number in itertools.count():
            dtypes = casting.dtypes(steps)
            found = overflowing(program, dtypes, too_large, only_first=number < _FIRST_ROUNDS)
            found = found or overflowing(program, dtypes, too_large, only_first=False)
            if not (found := [step for step in found if step.index not in steps]):
                break
            for step in found:
                owner = program.calls.owners[step.index].address
                overflowed[owner or f"%{step.name}"] = None
                more = own_steps(program, [owner]) if owner else {step.index}
                kept.update(more)
                steps |= more
        for place, operand in enumerate(program.graph.outputs):
            if too_large.intersection(program.flow.root.resolve([operand])):
                dtypes.outputs[place] = WIDE
        return casting.program(dtypes)

    layers = _layers(program, kept)
    found = LayerSearch(original, build, layers, data, progress).to(Goal())
    if found.accuracy.sqnr == -math.inf and ranges.masked:
        too_large |= ranges.masked  # Two masks' fills have added up to minus infinity.
    if found.accuracy.sqnr == -math.inf or not target.is_met_by(found.accuracy):
        floor = structs.replace(target, min_sqnr=0.0) if target.min_sqnr is None else target
        is_broken = found.accuracy.sqnr == -math.inf
        found = LayerSearch(original, build, layers, data, progress).to(
            floor if is_broken else target
        )
    found.program = with_inferred_specs(found.program)
    return found, list(overflowed)


def _layers(program: Program, kept: set[int]) -> set[str]:
    """The calls with no module inside them that read a weight."""
    return {
        call.address
        for call in program.calls.all
        if not call.children and kept.isdisjoint(step.index for step in call.steps)
        if any(name in program.weight_inputs for step in call.steps for name in step.reads)
    }


def quantize(
    program: Program,
    keep: Selectors,
    data: Data,
    target: Goal,
    progress: Progress,
    *,
    dynamic: bool,
) -> Choice:
    names = {program.flow.steps[index].name for index in picked_steps(program, keep)}

    def kept(current: Program) -> set[int]:
        return {step.index for step in current.flow.steps if step.name in names}

    folded = with_weight_norms_folded(program, kept(program))
    if not dynamic:
        folded = with_batch_norms_folded(folded, kept(folded))
    quantizing = Quantizing(folded, kept(folded), data.fitting, progress, dynamic=dynamic)
    unrounded = Yardstick(program, data.fitting[:1])(quantizing.unrounded())
    if unrounded.sqnr < 80:
        raise RunError(
            f"before any rounding, the prepared program gives another {unrounded.output!r}",
            "The original is unchanged. Keep the norms in float with keep='type:BatchNorm*'.",
        )
    layers = {folded.calls.owners[step.index].address for step in quantizing.layers}

    def build(in_float: Collection[str]) -> Program:
        return quantizing.program(own_steps(folded, in_float))

    found = LayerSearch(program, build, layers, data, progress).to(target)
    if found.accuracy.sqnr == -math.inf:
        raise InputError(
            f"in int8, the output {found.accuracy.output!r} is no longer finite",
            "Give a target, such as min_sqnr=20, so that the layers at fault are left in float.",
        )
    found.program = with_inferred_specs(found.program)
    return found
