"""Compares the gradients at the calls whose activations were paired."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import structs

from pt2kit._errors import InputError
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.protocol import judging
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Diagnosis, Discrepancy, Row
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.metrics import Tolerance, measure
from pt2kit._torch.settings import seed_generators


def with_gradients(
    result: Comparison, judge: Judge, call: Inputs, grad_of: Callable[[Any], Any]
) -> Comparison:
    """The result with a row for each gradient, last module first, and their verdict."""
    if result.failed_on or not result.rows:
        return result
    with judging():
        rows = _rows(result, judge.match(call), call, grad_of, judge.policy(call).for_gradients)
    if not rows:
        raise InputError("there is no gradient to compare", "Save the capture with --grad too.")
    result = structs.replace(result, rows=(*result.rows, *rows))
    position = next((index for index, row in enumerate(rows) if not row.ok), None)
    if position is None or not result.ok:
        return result
    # The gradient at a module's output is made by the backward pass of the one that runs next.
    culprit, wrong = rows[max(position - 1, 0)].address, rows[position]
    return structs.replace(
        failed(result, Discrepancy(kind="values", address=wrong.address)),
        culprit=culprit,
        culprits=(culprit,),
        diagnosis=Diagnosis(evidence="gradient", errors=wrong, other=wrong.address),
    )


def _rows(
    result: Comparison,
    match: Match,
    call: Inputs,
    grad_of: Callable[[Any], Any],
    tolerance: Tolerance,
) -> list[Row]:
    pairs = match.pairing.results
    forward = [
        row for row in result.rows if not row.step and pairs.get(row.candidate) == row.address
    ]
    if not forward:
        return []
    seed_generators(0)
    theirs = match.reference.gradients(call, [row.address for row in forward], grad_of)
    seed_generators(0)
    own = match.candidate.gradients(call, [row.candidate for row in forward], grad_of)
    rows = []
    for row in reversed(forward):
        a, b = theirs.get(row.address), own.get(row.candidate)
        if row.address not in theirs or row.candidate not in own or (a is None and b is None):
            continue
        a = torch.zeros_like(b) if a is None else a  # type: ignore[arg-type]
        b = torch.zeros_like(a) if b is None else b
        errors = structs.asdict(measure(a, b, tolerance))
        rows.append(structs.replace(row, **errors, kind="gradient", own=None))
    return rows
