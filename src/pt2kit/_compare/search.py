"""Finds the first module whose own error is out of tolerance."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec import structs

from pt2kit._analysis.alignment import Site, is_quantized, pair_sites, pair_values
from pt2kit._compare.lockstep import run_in_step
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, SavedSide, Side, coarsest
from pt2kit._compare.verdict import Judge, describe
from pt2kit._errors import InputError
from pt2kit._observe.metrics import Tolerance, measure
from pt2kit._results.comparison import Comparison

QUANTIZED_SQNR = 20.0


def compare_sides(
    reference: Side,
    candidate: Side,
    calls: Sequence[Arguments],
    tolerance: Tolerance,
    grad_of: Callable[[Any], Any] | None = None,
) -> Comparison:
    sides = (reference, candidate)
    ranked = (
        len({isinstance(side, ProgramSide) and is_quantized(side.program) for side in sides}) > 1
    )
    if ranked and tolerance.is_default:
        tolerance = Tolerance(min_sqnr=QUANTIZED_SQNR)
    ranked = ranked or len({side.dtype for side in sides} - {None}) > 1
    tolerance = structs.replace(
        tolerance, coarsest=coarsest(side.dtype for side in sides if side.dtype)
    )
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        theirs, own = reference.places(calls[0]), candidate.places(calls[0])
        pairs = pair_sites(theirs, own)
        values = _value_pairs(reference, candidate, theirs, own, pairs)
        whole = run_in_step(reference, candidate, pairs | values, calls, tolerance)
        if isinstance(candidate, SavedSide):  # Its file may not have the order of execution.
            order = {place.address: position for position, place in enumerate(theirs)}
            whole = dict(
                sorted(whole.items(), key=lambda item: order.get(item[0].point.address, len(order)))
            )
        if not whole:
            raise InputError("the two sides have no tensor in common", "Are they the same model?")
        # Values that were paired by structure alone may be ill matched, so they raise no alarm.
        suspect = any(not e.ok for key, e in whole.items() if not key.point.address.startswith("%"))
        suspect = suspect or (
            any(isinstance(s, SavedSide) for s in sides) and not all(e.ok for e in whole.values())
        )
        corrected = None
        if not suspect:
            whole = {key: errors for key, errors in whole.items() if errors.ok}
        if (suspect or ranked) and not isinstance(candidate, SavedSide):
            entries = _entries(theirs, own, pairs)
            corrected = run_in_step(
                reference,
                candidate,
                pairs | values,
                calls,
                tolerance,
                corrected=True,
                entries=entries,
            )
        result = Judge(reference, candidate, theirs, pairs | values).comparison(
            whole, corrected, ranked
        )
        if grad_of is not None:
            result = _with_gradients(result, sides, pairs, calls[0], grad_of, tolerance)
    compared = {key.point.address for key in whole}
    return structs.replace(
        result,
        unpaired_reference=tuple(
            place.address for place in theirs if place.address not in compared
        ),
        unpaired_candidate=tuple(
            place.address for place in own if pairs.get(place.address) not in compared
        ),
    )


def _value_pairs(
    reference: Side,
    candidate: Side,
    theirs: list[Site],
    own: list[Site],
    pairs: Mapping[str, str],
) -> dict[str, str]:
    if isinstance(reference, ProgramSide) and isinstance(candidate, ProgramSide):
        return {} if pairs else pair_values(reference.program, candidate.program)
    program = next(
        (side.program for side in (reference, candidate) if isinstance(side, ProgramSide)), None
    )
    saved = (place.address for place in (*theirs, *own) if place.address.startswith("%"))
    return {
        address: address for address in saved if not program or address[1:] in program.flow.synonyms
    }


def _entries(theirs: list[Site], own: list[Site], pairs: Mapping[str, str]) -> dict[str, str]:
    """A call that absorbed a batch norm returns what that did, but takes what came before."""
    first_halves = {place.folds_into: place.address for place in theirs if place.folds_into}
    paired = set(pairs.values())
    return {
        a: first_halves[b] if first_halves.get(b, b) not in paired else b for a, b in pairs.items()
    }


def _with_gradients(
    result: Comparison,
    sides: tuple[Side, Side],
    pairs: Mapping[str, str],
    call: Arguments,
    grad_of: Callable[[Any], Any],
    tolerance: Tolerance,
) -> Comparison:
    forward = [
        row for row in result.rows if row.step == 0 and pairs.get(row.candidate) == row.address
    ]
    gradients = []
    for side, addresses in zip(
        sides, ([r.address for r in forward], [r.candidate for r in forward]), strict=True
    ):
        torch.manual_seed(0)
        gradients.append(side.gradients(call, addresses, grad_of) if forward else {})
    # A backward pass sums far more terms than a forward one, and cancels more of them.
    tolerance = (
        Tolerance(min_sqnr=40 if tolerance.coarsest in (None, torch.float32, torch.float64) else 10)
        if tolerance.is_default
        else tolerance
    )
    rows = []
    for row in reversed(forward):
        if row.address in gradients[0] and row.candidate in gradients[1]:
            a, b = gradients[0][row.address], gradients[1][row.candidate]
            if a is not None or b is not None:
                a, b = (torch.zeros_like(y) if x is None else x for x, y in ((a, b), (b, a)))
                errors = structs.asdict(measure(a, b, tolerance))
                rows.append(structs.replace(row, **errors, kind="gradient", own=None))
    if not rows:
        raise InputError("there is no gradient to compare", "Save the capture with --grad too.")
    result = structs.replace(result, rows=(*result.rows, *rows))
    position = next((index for index, row in enumerate(rows) if not row.ok), None)
    if position is None or not result.ok:
        return result
    # The gradient at a module's output is made by the backward pass of the one that runs next.
    culprit = rows[position - 1].address if position else rows[0].address
    verdict = (
        f"The forward passes agree, but the gradient goes wrong between {culprit!r} and "
        f"{rows[position].address!r}: {describe(rows[position])}."
    )
    return structs.replace(result, ok=False, culprit=culprit, verdict=verdict)
