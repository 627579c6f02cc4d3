"""What `pt2 export` and `pt2kit.export` share: a model's report, and then its program."""

from msgspec import structs

from pt2kit._runtime.bridge.module_records import recorded_program
from pt2kit._export.check.check import examine
from pt2kit._export.check.stages import Progress
from pt2kit._export.check.reload import needed_imports
from pt2kit._judge.policy import Criteria
from pt2kit._runtime.bridge.frames import Place
from pt2kit._edit.portability import with_plain_outputs
from pt2kit._errors import InputError
from pt2kit._data.model_factory import ModelAndInputs
from pt2kit._ir.program import Program
from pt2kit._export.repair.repair import repaired
from pt2kit._report.results.check import EXACT
from pt2kit._report.results.check import CheckReport


def export_report(
    origin: Place,
    given: ModelAndInputs,
    *,
    criteria: Criteria,
    fix: bool | str = False,
    plain_outputs: bool = False,
    strict: bool = False,
    decompose: bool = False,
    progress: Progress | None = None,
) -> CheckReport:
    """Check the model while recording its calls, and with `fix` repair what that finds."""
    if fix not in (True, False, EXACT):
        raise InputError(f"fix can't be {fix!r}", "Give True, False or 'exact'.")
    if fix and (strict or decompose):
        raise InputError(
            "a repair can't be combined with --strict or --decompose",
            "Repair first. `pt2kit.decompose` then lowers the program.",
        )
    report, evidence = examine(
        origin,
        given.model,
        given.args,
        given.kwargs,
        dynamic_shapes=given.dynamic_shapes,
        more_inputs=given.more_inputs,
        strict=strict,
        decompose=decompose,
        progress=progress,
        criteria=criteria,
        records_calls=True,
    )
    if fix:
        report = repaired(report, evidence, exact_only=fix == EXACT, progress=progress)
    imports = needed_imports(report.exported, plain_outputs=plain_outputs)
    return structs.replace(report, imports=imports)


def program_of(report: CheckReport, *, plain_outputs: bool) -> Program:
    program = recorded_program(report.exported)
    return with_plain_outputs(program) if plain_outputs else program
