"""Faults as findings: one for each operator and source line, with its places and a hint."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from msgspec import structs

from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph import policy
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import SourceLine, source_line
from pt2kit._ir.program import Program
from pt2kit._judge.backend_faults.search import MOST_TOGETHER, BackendFault
from pt2kit._judge.backend_faults.trial import WRONG, Outcome
from pt2kit._judge.backends.failure import CRASH, REFUSED
from pt2kit._judge.trial_inputs import Trial
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.lowering import BackendFinding
from pt2kit._runtime.tensors import spec_of

_DOING = {"convert": "converts", "load": "loads", "run": "runs"}

# Why a failure has no place, and what to do then.
OUT_OF_TIME = "the search's time ran out"
PROGRAM_IGNORED = "this back end ignores the program that it is given"
NO_PART_FAILS = "no part of it fails alone"
_WAYS_ON = {
    OUT_OF_TIME: "Give the search longer, with --search-time.",
    PROGRAM_IGNORED: "Have it compile the program that it is given, so that parts can be tried.",
    NO_PART_FAILS: "Look at what the parts don't have: the structure of the inputs and outputs, "
    "written inputs and buffers, and runtime checks.",
}


def grouped(faults: Sequence[BackendFault]) -> list[list[BackendFault]]:
    """The faults that are one to the user: the same failure of the same operators and lines."""
    groups: dict[Hashable, list[BackendFault]] = defaultdict(list)
    for fault in faults:
        origins = tuple((step.node.target, source_line(step.node)) for step in fault.steps)
        groups[fault.outcome.kind, origins].append(fault)
    return list(groups.values())


def most_suspect_first(program: Program, steps: Sequence[Step]) -> list[Step]:
    """Of nodes that fail only together, one whose operator passes in many places is no news."""
    uses = Counter(step.node.target for step in program.flow.steps)
    return sorted(steps, key=lambda step: (uses[step.node.target], -step.index))


def finding_of(
    program: Program,
    faults: Sequence[BackendFault],
    backend: str,
    given: Trial,
    *,
    was_fixing: bool = False,
    has_form: bool = False,
) -> BackendFinding:
    """`has_form` says that pt2kit knows another way to write one of the nodes."""
    steps, outcome = faults[0].steps, faults[0].outcome
    calls = [_holder(program, fault.steps) for fault in faults]
    source = source_line(most_suspect_first(program, steps)[0].node) or SourceLine("", 0)
    targets = [step.node.target for step in steps]
    if len(steps) > MOST_TOGETHER:
        operator = f"{targets[0]} + {len(steps) - 2} more + {targets[-1]}"
    else:
        operator = " + ".join(targets)
    return BackendFinding(
        module=calls[0].path,
        kind=outcome.kind,
        file=source.file,
        line=source.line,
        code=source.code,
        message=_message(backend, len(steps), outcome, given),
        hint=_hint(program, backend, steps, outcome, was_fixing, has_form),
        places=tuple(dict.fromkeys(call.address for call in calls)),
        # A wrong result's detail speaks of the outputs of a piece that was cut out to be tried.
        error="" if outcome.kind == WRONG else outcome.detail,
        operator=operator,
        nodes=tuple(f"%{step.name}" for fault in faults for step in fault.steps),
    )


def unplaced_finding(backend: str, outcome: Outcome, given: Trial, why: str) -> BackendFinding:
    """For a failure of the whole program that no part of it has."""
    if outcome.kind == WRONG:
        what = f"The outputs differ on {backend}{_when(outcome, given)}: {outcome.reason}."
    else:
        what = _failure(backend, "the whole program", outcome, given)
    return _at_root(outcome, f"{what} pt2kit can't say where, since {why}.", _WAYS_ON[why])


def layout_finding(
    program: Program, backend: str, outcome: Outcome, given: Trial, working: Trial
) -> BackendFinding:
    """For inputs on which the artefact fails, though it is right on the same values."""
    changes = [
        f"{name!r} is {_layout(old)}, and must be {_layout(new)}"
        for name, old, new in zip(program.user_inputs, given.leaves, working.leaves, strict=True)
        if isinstance(old, torch.Tensor) and old.stride() != new.stride()
    ]
    verb = "misreads" if outcome.kind == WRONG else "can't take"
    message = (
        f"The fault is in the inputs' memory layout, not in a layer: {backend} {verb} them "
        f"({outcome.reason}). The input {'; '.join(changes)}."
    )
    hint = "Give the runtime its inputs in that layout, as with x.contiguous()."
    return _at_root(outcome, message, hint)


def state_finding(
    program: Program, writers: Sequence[Step], backend: str, outcome: Outcome
) -> BackendFinding:
    """For an artefact that is right on its first call, and wrong on the second."""
    faults = [BackendFault(steps=(step,), outcome=outcome) for step in writers]
    return structs.replace(
        finding_of(program, faults, backend, Trial(label="", calls=())),
        message=f"{backend} doesn't keep what the program writes to its buffers. On a second call, "
        f"{outcome.reason}.",
        hint="Pass the state as an input and return its new value, then export again.",
    )


def bound_finding(backend: str, outcome: Outcome, exceeded: list[str]) -> BackendFinding:
    message = (
        f"The inputs are too large for {backend}, which plans its memory ahead. A size with no "
        f"upper bound gets a default one: {', '.join(exceeded)}."
    )
    return _at_root(outcome, message, "Export with a bound, as in Dim('length', max=512).")


def generation_finding(backend: str, result: Comparison) -> BackendFinding:
    is_refused = any(own.kind == "refused" for own in result.discrepancies)
    outcome = Outcome(kind=REFUSED if is_refused else WRONG, stage="run", reason=result.verdict)
    message = f"Each call passes alone, but not when {backend} generates a text. {result.verdict}"
    return _at_root(outcome, message, "Try another back end, or export without --cache.")


def _at_root(outcome: Outcome, message: str, hint: str) -> BackendFinding:
    return BackendFinding(
        module="",
        kind=outcome.kind,
        file="",
        line=0,
        message=message,
        hint=hint,
        places=("",),
        error=outcome.detail,
    )


def _layout(tensor: torch.Tensor) -> str:
    return spec_of(tensor).memory_format or f"laid out with strides {tensor.stride()}"


def _holder(program: Program, steps: Sequence[Step]) -> Call:
    """The deepest call that has all the steps. If that is the model, the most suspect one's."""
    lineages = [program.calls.owners[step.index].lineage() for step in steps]
    shared = next(call for call in lineages[0] if all(call in lineage for lineage in lineages))
    if shared.path or len(steps) > MOST_TOGETHER:
        return shared
    return program.calls.owners[most_suspect_first(program, steps)[0].index]


def _message(backend: str, count: int, outcome: Outcome, given: Trial) -> str:
    subject = "it" if count == 1 else f"these {count} nodes together, though on none alone"
    if outcome.kind != WRONG:
        return _failure(backend, subject, outcome, given)
    how = next(iter(outcome.wrong.values()), outcome.reason)
    if count > MOST_TOGETHER:
        return (
            f"No node is wrong alone on {backend}, but the errors of {count} add up"
            f"{_when(outcome, given)}: {how}."
        )
    subject = "it" if count == 1 else f"these {count} nodes, which are each right alone,"
    return f"{backend} computes {subject} wrongly{_when(outcome, given)}: {how}."


def _failure(backend: str, subject: str, outcome: Outcome, given: Trial) -> str:
    verb = "crashes" if outcome.kind == CRASH else "fails"
    when = f"when it {_DOING[outcome.stage]} the program{_when(outcome, given)}"
    return f"{backend} {verb} on {subject} {when}: {outcome.reason.rstrip('.')}."


def _when(outcome: Outcome, given: Trial) -> str:
    is_other = outcome.case is not None and outcome.case.label != given.label
    return f" {outcome.case.label}" if outcome.case and is_other else ""


def _hint(
    program: Program,
    backend: str,
    steps: Sequence[Step],
    outcome: Outcome,
    was_fixing: bool,
    has_form: bool,
) -> str:
    if len(steps) > MOST_TOGETHER:
        return "If this error is acceptable, judge with --rtol, --atol or --min-sqnr."
    if outcome.kind == REFUSED and not all(
        policy.is_vouched_for(step.node.target) for step in steps
    ):
        return f"Give {backend} a kernel for this custom operator, or write it with torch's own."
    if has_form:
        advice = "--fix tries an equivalent form in its place."
    elif any(is_in_place(step.node) for step in steps):
        advice = "`pt2 edit decompose` gives the same program without writes in place."
    elif was_fixing:
        advice = "No equivalent form that pt2kit knows passes, so write it with other operators."
    else:
        advice = "Write it with other operators, and export again."
    return f"{advice} `{reduce_command(program, backend)}` writes a bug report."


def reduce_command(program: Program, backend: str) -> str:
    words = ["pt2", "reduce", program.origin.path or "FILE"]
    if program.name != DEFAULT_NAME:
        words += ["--program", program.name]
    return shlex.join([*words, "--backend", backend, "--script", "repro.py"])
