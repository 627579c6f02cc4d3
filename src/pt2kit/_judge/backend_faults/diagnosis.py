"""Why an artefact failed the judge: for its inputs' sizes or layout, its state, or some nodes."""

from collections.abc import Callable
from contextlib import suppress

import torch
from msgspec import Struct, structs

from pt2kit._errors import InputError, RunError, listing
from pt2kit._ir.graph.nodes import SourceLine
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._judge import verdict
from pt2kit._judge.backend_faults import findings
from pt2kit._judge.backend_faults.search import BackendFault, Search, heeds_its_program
from pt2kit._judge.backend_faults.subgraphs import Cutter
from pt2kit._judge.backend_faults.trial import (
    Checked,
    Outcome,
    Trials,
    case_of,
    incomparable_outputs,
)
from pt2kit._judge.backends.backend import OutOfTime
from pt2kit._judge.backends.size_limits import size_limits
from pt2kit._judge.input_space import size_names
from pt2kit._judge.sides.compiled import state_writers
from pt2kit._judge.trial_inputs import Trial
from pt2kit._report.results.comparison import Comparison, Diagnosis
from pt2kit._report.results.lowering import BackendFinding
from pt2kit._runtime.inputs import restrided
from pt2kit._runtime.tensors import spec_of

_MOST_NAMED = 5


class Diagnosed(Struct, kw_only=True):
    """`faults` lie in nodes, and the `findings` in none. `cases` are the inputs that show them."""

    cases: list[Trial]
    faults: list[BackendFault] = []
    findings: list[BackendFinding] = []
    notes: list[str] = []


def diagnosed(trials: Trials, program: Program, checked: Checked) -> Diagnosed:
    """All that can be found in the search's time. A failure always gives a finding or a fault."""
    found, whole = Diagnosed(cases=list(checked.cases)), checked.outcome
    if whole is None and not (trials.question.skips_random and incomparable_outputs(program)):
        return found
    name, why = trials.backend.name, findings.OUT_OF_TIME
    with trials.searching(), suppress(OutOfTime):
        if whole and whole.case:
            whole = _after_inputs(trials, program, whole, whole.case, found)
            if whole is None:
                return found
        if whole and not heeds_its_program(trials, whole):
            why = findings.PROGRAM_IGNORED
        else:
            search = Search(trials, Cutter(program, found.cases))
            found.faults = search.run(whole)
            found.notes = _notes(search, program, trials.question.search_time)
            why = why if search.is_cut_short else findings.NO_PART_FAILS
    if whole and not found.faults:
        found.findings.append(findings.unplaced_finding(name, whole, checked.given, why))
    return found


def _after_inputs(
    trials: Trials, program: Program, whole: Outcome, case: Trial, found: Diagnosed
) -> Outcome | None:
    """Adds a finding if the inputs or the state are at fault. Gives what is left for the nodes."""
    name = trials.backend.name
    if len(case.calls) > 1 and (writers := state_writers(program)):
        found.findings.append(findings.state_finding(program, writers, name, whole))
        return None
    if exceeded := _exceeded(trials, program, case):
        found.findings.append(findings.bound_finding(name, whole, exceeded))
        return None
    for other in _other_layouts(program, case):
        there = trials.run(program, other)
        if there is None or there.kind != whole.kind:
            found.findings.append(findings.layout_finding(program, name, whole, case, other))
            found.cases = [other]
            return there
    return whole


def _exceeded(trials: Trials, program: Program, case: Trial) -> list[str]:
    sizes, names = (
        Constraints.of(program).check(list(map(spec_of, case.leaves))),
        size_names(program),
    )
    return [
        f"{names[symbol]} is {sizes[symbol]}, and its limit is {limit}"
        for symbol, limit in size_limits(program, trials.backend.built_in).items()
        if sizes.get(symbol, limit) > limit
    ]


def _other_layouts(program: Program, case: Trial) -> list[Trial]:
    """The same values as they lay in memory at export, and contiguous, where those differ."""
    found = []
    if (as_exported := restrided(program, case.leaves)) is not None:
        found.append(case_of(program, as_exported, f"{case.label}, laid out as at export"))
    tensors = [leaf for leaf in as_exported or case.leaves if isinstance(leaf, torch.Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors if tensor.layout is torch.strided):
        leaves = [v.contiguous() if isinstance(v, torch.Tensor) else v for v in case.leaves]
        found.append(case_of(program, leaves, f"{case.label}, made contiguous"))
    return found


def _notes(search: Search, program: Program, seconds: float) -> list[str]:
    notes = []
    if random := incomparable_outputs(program):
        notes.append(f"The output {listing(random)} is random, so only its shape was compared.")
    if random and search.has_passed_rest:
        notes.append("Converted again without its random nodes, the program was compared too.")
    if search.is_cut_short:
        suspects = listing(dict.fromkeys(step.node.target for step in search.unconfirmed))
        notes.append(
            f"The search stopped after {seconds:g} s, so more may be hidden. Suspected by then: "
            f"{suspects}. --search-time gives it longer."
        )
    elif search.faults and not search.has_passed_rest:
        notes.append("The other nodes weren't shown to pass together, so more may be hidden.")
    if search.untried:
        operators = dict.fromkeys(step.node.target for step in search.untried)
        notes.append(
            f"{len(search.untried)} node(s) take their sizes from a faulty one, and can be "
            f"tried only once that is gone: {listing(operators)}."
        )
    return notes


def backend_comparison(
    trials: Trials,
    program: Program,
    *,
    searches: bool,
    on_verdict: Callable[[Comparison], None],
) -> Comparison:
    """`lower`'s verdict and search, as `compare` gives them. With no artefact, it raises."""
    checked = trials.check(program)
    result, whole = checked.result, checked.outcome
    if whole and whole.case is None:
        raise _refusal(trials, program, checked, whole)
    on_verdict(result)
    if whole is None or not searches or any(d.kind == "mismatch" for d in result.discrepancies):
        return result
    found = diagnosed(trials, program, checked)
    if not found.faults:
        return verdict.unlocated(result, found.findings[0].message)
    placed = [
        findings.finding_of(program, group, trials.backend.name, checked.given)
        for group in findings.grouped(found.faults)
    ]
    first = placed[0]
    culprits = [place or finding.nodes[0] for finding in placed for place in finding.places]
    classes = {call.address: call.short_class for call in program.calls.all}
    return structs.replace(
        result,
        culprit=culprits[0],
        culprits=tuple(dict.fromkeys(culprits)),
        source=str(SourceLine(first.file, first.line, first.code)) if first.file else "",
        diagnosis=Diagnosis(
            evidence="compiled alone",
            class_name=classes.get(culprits[0], ""),
            detail=f"{first.operator}: {first.message}",
        ),
    )


def _refusal(trials: Trials, program: Program, checked: Checked, whole: Outcome) -> RunError:
    """The back end's own reason, with the operators and modules that cause it."""
    faults = []
    with trials.searching(), suppress(OutOfTime):
        try:
            if heeds_its_program(trials, whole):
                search = Search(trials, Cutter(program, [checked.given]))
                faults = search.failures(whole)
        except InputError:
            if trials.backend.is_named:  # The caller gets a RunError from a function of their own.
                raise
    places = []
    for group in findings.grouped(faults)[:_MOST_NAMED]:
        found = findings.finding_of(program, group, trials.backend.name, checked.given)
        module = repr(found.module) if found.module else "the model itself"
        line = f" ({found.file}:{found.line})" if found.file else ""
        places.append(f"{found.operator} in {module}{line}")
    where = f" It can't take {', '.join(places)}." if places else ""
    return RunError(
        f"the back end failed with {whole.reason.rstrip('.')}.{where}",
        "`pt2 lower` lists every such operator, and "
        f"`{findings.reduce_command(program, trials.backend.name)}` writes a bug report.",
    )
