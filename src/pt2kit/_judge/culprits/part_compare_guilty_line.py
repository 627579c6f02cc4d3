"""The line at which a culprit's own code first goes wrong."""

from pt2kit._judge.culprits.blame import Blame
from pt2kit._judge.culprits.blame import Match
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Arguments
from pt2kit._judge.sides.protocol import Side
from pt2kit._errors import Error
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.source import source_line
from pt2kit._runtime.metrics import Tolerance
from pt2kit._runtime.metrics import measure


def guilty_line(match: Match, blame: Blame, call: Arguments, tolerance: Tolerance) -> str:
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
    call: Arguments,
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
