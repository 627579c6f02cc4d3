"""A check, then the repair of what it found, and a report of both."""

import linecache

import torch
from msgspec import structs

from pt2kit._data.user_code import ModelAndInputs
from pt2kit._edit.portability import with_plain_outputs
from pt2kit._errors import InputError
from pt2kit._export.check.advice import Fault, known_fix
from pt2kit._export.check.case import Case, Evidence, decoded
from pt2kit._export.check.check import examine, findings_of
from pt2kit._export.check.reload import needed_imports
from pt2kit._export.eager.process_state import quiet
from pt2kit._export.repair import source
from pt2kit._export.repair.plain_containers import plain
from pt2kit._export.repair.search import FixSearch, JudgedAttempt
from pt2kit._ir.program import Program
from pt2kit._judge.policy import Criteria
from pt2kit._notices import advance
from pt2kit._report.results.check import EXACT, EXPORTS, GUARDED, NEVER_CALLED, CheckReport, Fix
from pt2kit._runtime.bridge.frames import Place
from pt2kit._runtime.bridge.module_records import recorded_program
from pt2kit._torch.containers import flatten, unflatten
from pt2kit._torch.subgraphs import has_loop

# Only the model's author knows what these should be.
_INTENT = ("train-mode", "baked-in-value")
_NO_GRAD = "The program has a loop, and was verified under torch.no_grad(). Run it that way."
_ALWAYS_FIXED = (
    *("input-type", "output-type", "unsaveable-type", "own-type", "enum-key"),
    *("example-size", "shared-input", "module-name", "idle-block", "wrapped-forward"),
    "input-mutation",
)


def repaired(report: CheckReport, evidence: Evidence, *, exact_only: bool) -> CheckReport:
    """The report of a check, once all that can be fixed is. If that fails, its findings stay."""
    case = evidence.case
    if report.ok or report.interrupted or case is None:
        return report
    if all(finding.kind in _INTENT for finding in report.findings):
        return report

    def on_export(detail: str) -> None:
        advance(3, 4, f"repairing: {detail}")

    with quiet():
        try:
            outcome = FixSearch(case, evidence.faults, on_export).best()
        except KeyboardInterrupt:
            return structs.replace(report, interrupted=True)
        finally:
            case.subject.close()
    verdict = outcome.verdict
    fixes = _fixes(outcome, evidence.faults, case.subject.origin)
    guarded = [fix for fix in fixes if fix.sort == GUARDED]
    if verdict.problem:
        note = f"The fixes were dropped, since with them {verdict.problem.rstrip('.')}."
        return structs.replace(report, notes=(*report.notes, note, *_progress(report, fixes)))
    if exact_only and guarded:
        conditions = "; ".join(fix.condition for fix in guarded)
        note = f"There is no exact program. A guarded one would hold only if {conditions}."
        return structs.replace(report, notes=(*report.notes, note))
    if flaw := _why_useless(outcome, case):
        note = f"The only program that was found is of no use, since it {flaw}."
        if guarded:
            note += f" It holds only if {'; '.join(fix.condition for fix in guarded)}."
        notes = (*report.notes, note, *_progress(report, fixes))
        return structs.replace(report, notes=notes)
    # A line has one finding, so a fault that is left may have been behind one that is now fixed.
    left = [fault for fault in evidence.faults if _is_left(fault, outcome)]
    findings = findings_of(structs.replace(evidence, faults=left))
    return structs.replace(
        report,
        ok=not findings,
        findings=findings,
        modules=report.modules if findings else _all_exporting(report.modules),
        fixes=fixes,
        patch=source.patch(outcome.attempt.plan.rewrites),
        verified=tuple(verdict.verified),
        notes=(
            *(f"The program refuses to run {when}." for when in verdict.refused),
            *verdict.notes,
            *_new_call(case),
            *([_NO_GRAD] if has_loop(outcome.attempt.exported) else ()),
        ),
        exported=outcome.attempt.exported,
    )


def _why_useless(outcome: JudgedAttempt, case: Case) -> str:
    """The end of a sentence, or '' if the program is worth saving."""
    program, leaves = decoded(outcome.attempt.exported), case.eager.inputs.leaves()
    inputs = flatten(plain((case.eager.inputs.args, case.eager.inputs.kwargs)))[0]
    shapes = {id(leaf): own.spec.shape for leaf, own in zip(inputs, program.inputs, strict=True)}
    for size in case.sizes:
        for axis in size.axes if size.mode != "AUTO" and size.others() else ():
            shape = shapes.get(id(leaves[axis.leaf]))
            if shape and isinstance(shape[axis.axis], int):
                return f"fixes the size {size.name}, which was declared dynamic"
    verdict = outcome.verdict
    refused = [when for when in verdict.tried if when in verdict.refused]
    if 2 * len(refused) > len(verdict.tried):
        return f"refuses {len(refused)} of {len(verdict.tried)} trials: {'; '.join(refused)}"
    return ""


def _progress(report: CheckReport, fixes: tuple[Fix, ...]) -> list[str]:
    """When no program is kept: which of the findings the user needn't work on."""
    lines = {(fix.file, fix.line) for fix in fixes if fix.sort == EXACT}
    lines -= {(fix.file, fix.line) for fix in fixes if fix.sort == GUARDED}
    solved, left = list[str](), list[str]()
    for number, finding in enumerate(report.findings, 1):
        (solved if (finding.file, finding.line) in lines else left).append(str(number))
    if not solved or not left:
        return []
    return [f"Findings with an automatic fix: {', '.join(solved)}. Left to you: {', '.join(left)}."]


def _new_call(case: Case) -> list[str]:
    """The form of the inputs, if it isn't the model's."""
    given = case.eager.inputs.args, case.eager.inputs.kwargs
    leaves, structure = flatten(plain(given))
    if structure == flatten(given)[1]:
        return []
    marks = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    args, kwargs = unflatten(marks, structure)
    parts = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return [f"Call it as program({', '.join(parts).replace('Ellipsis', 'tensor')})."]


def _is_left(fault: Fault, outcome: JudgedAttempt) -> bool:
    """Whether nothing was done about a fault that a few runs need not show."""
    if fault.cause == "state":
        return not any(kept.change.name == fault.details["name"] for kept in outcome.attempt.kept)
    if fault.cause == "hidden-code":
        sites = (rewrite.site for rewrite in outcome.attempt.plan.rewrites)
        return (fault.place.file, fault.place.line) not in {(own.file, own.line) for own in sites}
    return fault.kind in _INTENT or fault.cause == "wrong-fake"


def _all_exporting(modules: dict[str, str]) -> dict[str, str]:
    return {path: v if v == NEVER_CALLED else EXPORTS for path, v in modules.items()}


def _fixes(outcome: JudgedAttempt, faults: list[Fault], origin: Place) -> tuple[Fix, ...]:
    """Each change once, however many calls it was made in."""
    made = outcome.attempt
    fixes: list[Fix] = []

    def add(file: str, line: int, description: str, condition: str = "", new: str = "") -> None:
        fixes.append(
            Fix(
                sort=GUARDED if condition else EXACT,
                description=description,
                file=file,
                line=line,
                code=linecache.getline(file, line).strip(),
                condition=condition,
                replacement=new,
            )
        )

    for fault in faults:
        is_kept = any(kept.change.name == fault.details.get("name") for kept in made.kept)
        if (fault.cause in _ALWAYS_FIXED or is_kept) and (fix := known_fix(fault)):
            add(fault.place.file, fault.place.line, fix.description)
    for place, sentence in made.swaps:
        add(place.file, place.line, sentence)
    for rewrite in made.plan.rewrites:
        if rewrite.is_outlined:
            sentence = "The program makes this choice, or counts these steps, when it runs."
            add(rewrite.site.file, rewrite.site.line, sentence)
            continue
        new = source.replacement(rewrite)
        sentence = f"It became `{new}`."
        if rewrite.is_branch:
            sentence = "The program has both arms of the branch, and both were verified."
        add(rewrite.site.file, rewrite.site.line, sentence, new=new)
    conditions: dict[tuple[str, int], dict[str, None]] = {}
    for each in made.assumptions:
        if each in outcome.guards:
            conditions.setdefault((each.site.file, each.site.line), {})[each.condition] = None
        elif each.is_free:
            sentence = "The program tests this at run time. No input that the model takes fails."
            add(each.place.file, each.place.line, sentence)
    follows = "The program follows the example's path, and refuses an input that would leave it."
    for (file, line), own in conditions.items():
        add(file, line, follows, ", then ".join(own))
    for size in made.plan.at_least_two:
        add(origin.file, origin.line, "The range of a size was narrowed.", f"{size.name} >= 2")
    # Each refusal must have a guard in the report that explains it.
    is_narrowed = made.plan.at_least_two or any(each.cut for each in outcome.guards)
    refusals = [
        (when, error)
        for when, error in outcome.verdict.refused.items()
        if not any(each.condition in error for each in outcome.guards)
    ]
    for when, error in refusals[: 0 if is_narrowed else 1]:
        add(origin.file, origin.line, follows, f"torch's own test passes, unlike {when} ({error})")
    return tuple(dict.fromkeys(fixes))


def export_report(
    origin: Place,
    given: ModelAndInputs,
    *,
    criteria: Criteria,
    fix: bool | str = False,
    plain_outputs: bool = False,
    strict: bool = False,
    decompose: bool = False,
) -> CheckReport:
    """Check the model while recording its calls, and with `fix` repair what that finds."""
    if fix not in (True, False, EXACT):
        raise InputError(f"fix can't be {fix!r}", "Give True, False or 'exact'.")
    if fix and (strict or decompose):
        raise InputError(
            "a repair can't be combined with --strict or --decompose (strict=, decompose=)",
            "Repair first. `pt2kit.decompose` then lowers the program.",
        )
    report, evidence = examine(
        origin, given, criteria, strict=strict, decompose=decompose, records_calls=True
    )
    if fix:
        report = repaired(report, evidence, exact_only=fix == EXACT)
    imports = needed_imports(report.exported, plain_outputs=plain_outputs)
    return structs.replace(report, imports=imports)


def program_of(report: CheckReport, *, plain_outputs: bool) -> Program:
    program = recorded_program(report.exported)
    return with_plain_outputs(program) if plain_outputs else program
