"""Names the guilty modules and the line, once the judge has given its verdict on two programs."""

from collections.abc import Callable, Mapping, Sequence

import torch
from msgspec import structs

from pt2kit._errors import Error, InputError
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import source_line
from pt2kit._judge.culprits.blame import Blame, Match, culprits
from pt2kit._judge.culprits.lone_fault import lone_own_error
from pt2kit._judge.judge import Judge
from pt2kit._judge.lockstep import Key
from pt2kit._judge.measurements import Measurements
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Side, judging
from pt2kit._judge.trial_inputs import Trial
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Diagnosis, Discrepancy, Errors, Row
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.metrics import Sums, Tolerance, measure
from pt2kit._torch.modes import seed_generators


def located(judge: Judge, result: Comparison) -> Comparison:
    """The result with each module's own error, if it fails or its layers are to be ranked.

    The candidate runs again, and goes on with the reference's tensor after every pair. What error
    is left is each module's own. Two programs that differ in one place only need no such run.
    """
    trial = judge.suspect
    is_ranked = result.is_lossy and result.samples is None
    if trial is None or judge.refusal or not result.comparable or (result.ok and not is_ranked):
        return result
    trial = structs.replace(trial, text=())
    with judging():
        tally = judge.tally
        if trial.kind not in ("given", "samples"):
            inside = judge.on_trial(trial, True)
            tally = judge.tally
            result = _with_modules(result, inside) if trial.kind == "made up" else result
        assert tally is not None
        return _searched(judge, judge.match(trial.calls[0]), trial, tally, result)


def _with_modules(result: Comparison, inside: Comparison) -> Comparison:
    modules = tuple(row for row in inside.rows if row.kind == "activation")
    return structs.replace(result, rows=(*modules, *result.rows))


def _searched(
    judge: Judge, match: Match, trial: Trial, tally: Measurements, result: Comparison
) -> Comparison:
    whole, tolerance, candidate = tally.found, tally.tolerance, judge.candidate
    if not candidate.can_run:  # Its file may not have the order of execution.
        order = {address: position for position, address in enumerate(match.sites)}
        keys = sorted(whole, key=lambda key: order.get(key.point.address, len(order)))
        whole = {key: whole[key] for key in keys}
        rows = sorted(result.rows, key=lambda row: order.get(row.address, len(order)))
        result = structs.replace(result, rows=tuple(rows))
    own = None
    if candidate.can_be_corrected and match.pairing.results:
        by_shape = any(sums.problem for key, sums in whole.items() if key.kind == "output")
        own = lone_own_error(match, whole)
        own = own or match.own_errors(trial.calls, tolerance, by_shape=by_shape)
        random = judge.drawers(own, tally)
        own = {key: sums for key, sums in own.items() if key not in random}
    blames = match.blames(whole if own is None else own, tolerance)
    if own is not None:
        result = structs.replace(result, rows=_with_own_errors(result.rows, blames, own, tally))
    if result.is_lossy:
        ranked = (blame.address for blame in sorted(blames, key=lambda blame: blame.errors.sqnr))
        result = structs.replace(result, ranking=tuple(dict.fromkeys(ranked)))
    if result.ok:
        return result

    guilty = culprits(blames)
    if own is None:  # Uncorrected, every later error may be inherited.
        guilty = guilty[:1]
    if guilty:
        can_place = match.pairing.results or candidate.can_be_corrected
        source = guilty_line(match, guilty[0], trial.calls[0], tolerance) if can_place else ""
        return _blaming(structs.replace(result, source=source), match, guilty)
    if not result.discrepancies:  # No module is to blame, and no result shows it: it is rounding.
        return structs.replace(result, ok=True, step=None)
    largest = min(blames, key=lambda blame: blame.errors.sqnr, default=None)
    diagnosis = Diagnosis(evidence="accumulation", other=largest.address if largest else "")
    return structs.replace(result, diagnosis=diagnosis)


def _with_own_errors(
    rows: Sequence[Row], blames: Sequence[Blame], own: Mapping[Key, Sums], tally: Measurements
) -> tuple[Row, ...]:
    """A row's own error is that of its very tensor."""
    errors: dict[tuple[int, str], Errors] = {
        (key.step, str(key.address)): sums.errors(tally.tolerance) for key, sums in own.items()
    }
    # A fault in a parent's own code may show only at a child's input.
    inside: dict[tuple[int, str], Blame] = {}
    for blame in sorted(blames, key=lambda blame: (blame.errors.ok, blame.errors.sqnr)):
        inside.setdefault((blame.key.step, blame.address), blame)
    found = []
    for row in rows:
        row = structs.replace(row, own=errors.get((row.step, row.address)))
        worst = inside.get((row.step, row.address))
        if worst and str(worst.key.address) != row.address:
            row = structs.replace(row, inside=worst.errors, inside_at=str(worst.key.address))
        found.append(row)
    return tuple(found)


def _blaming(result: Comparison, match: Match, guilty: Sequence[Blame]) -> Comparison:
    first = guilty[0]
    site, partner = match.sites.get(first.address), match.partners.get(first.address, first.address)
    diagnosis = Diagnosis(
        evidence="own error",
        class_name=site.class_name if site else "",
        partner="" if partner == first.address else partner,
        errors=None if first.problem else first.errors,
        detail=first.problem,
    )
    culprits = tuple(blame.address for blame in guilty)
    return structs.replace(result, culprit=first.address, culprits=culprits, diagnosis=diagnosis)


def guilty_line(match: Match, blame: Blame, call: Inputs, tolerance: Tolerance) -> str:
    """The candidate's line if its file has one, or else the reference's. Empty if none is sure."""
    key, partner = blame.key, match.partners.get(blame.owner, blame.owner)
    views = (
        (match.candidate, match.partner(key.point), match.reference, blame.owner),
        (match.reference, key.point, match.candidate, partner),
    )
    for side, point, other, others_owner in views:
        if not isinstance(side, ProgramSide):
            continue
        if key.kind == "activation":
            last = side.makers(point)
        else:
            last = list(filter(None, [side.last_writer(key.address)]))
        steps = _behind(side, last, set())
        if isinstance(other, ProgramSide) and _code(steps) == _code(
            [s for s in other.program.flow.steps if other.owner(s) == others_owner]
        ):
            # The same code on the same inputs can differ only by its weights, so no run is needed.
            weights = side.program.weight_inputs
            steps = [step for step in steps if not weights.keys().isdisjoint(step.reads)] or steps
        lines = {str(line) for step in steps if (line := source_line(step.node))}
        if len(lines) == 1:
            return lines.pop()
        if lines and key.step == 0:  # A later step would need the state that the earlier ones left.
            steps = _wrong_steps(side, last, other, others_owner, call, tolerance)
            return next((str(line) for step in steps if (line := source_line(step.node))), "")
    return ""


def _code(steps: list[Step]) -> list[object]:
    return [(step.name, step.node.target, step.node.operands) for step in steps]


def _behind(side: ProgramSide, last: list[Step], right: set[str]) -> list[Step]:
    """The same call's steps that lead to the `last` ones, other than through a `right` value."""
    flow, memory = side.program.flow, side.program.calls.memory
    found: dict[int, Step] = {}
    pending = [step for step in last if not step.defines or not right.issuperset(step.defines)]
    while pending:
        step = pending.pop()
        if step.index in found:
            continue
        found[step.index] = step
        for name in set(step.reads) - right:
            writers = (flow.steps[index] for index in memory.writers(name) if index < step.index)
            for source in (flow.values[name].step, *writers):
                is_own = source is not None and side.owner(source) == side.owner(step)
                if source and is_own and not right.issuperset(source.defines):
                    pending.append(source)
    return [found[index] for index in sorted(found)]


def _wrong_steps(
    side: ProgramSide,
    last: list[Step],
    other: Side,
    others_owner: str,
    call: Inputs,
    tolerance: Tolerance,
) -> list[Step]:
    """The steps behind the `last` ones, back to the values that the other side computes too.

    The two may use different operators, so a value is right if any of the other's is like it.
    """
    try:
        theirs = other.made_by(others_owner, call)
        own = side.values_made(_behind(side, last, set()), call) if theirs is not None else {}
    except Error:
        return []
    if theirs is None:
        return []
    flow = side.program.flow
    right = {name for name in flow.values if not flow.is_tensor(name)}
    for name, tensor in own.items():
        if any(
            measure(like, tensor, tolerance).ok for like in theirs if like.shape == tensor.shape
        ):
            right.add(name)
    return _behind(side, last, right)


def with_gradients(
    result: Comparison, judge: Judge, call: Inputs, grad_of: Callable[[object], torch.Tensor]
) -> Comparison:
    """The result with a row for each gradient, last module first, and their verdict."""
    if result.failed_on or not result.rows:
        return result
    with judging():
        rows = _gradient_rows(
            result, judge.match(call), call, grad_of, judge.policy(call).for_gradients
        )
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


def _gradient_rows(
    result: Comparison,
    match: Match,
    call: Inputs,
    grad_of: Callable[[object], torch.Tensor],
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
