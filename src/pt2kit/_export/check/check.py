"""Every reason why a model won't export, or exports wrongly, in one run."""

import ast
import linecache
import os
import sys
from collections.abc import Iterable

import torch

from pt2kit._archive.source import is_utf8
from pt2kit._data.user_code import ModelAndInputs
from pt2kit._errors import Error, InputError
from pt2kit._export.check.advice import Fault, describe, known_fix
from pt2kit._export.check.case import Case, Evidence
from pt2kit._export.check.reload import needed_imports
from pt2kit._export.check.sizes import resolved
from pt2kit._export.check.stages import Stages
from pt2kit._export.check.subject import Example, Subject
from pt2kit._export.eager.process_state import quiet, young_garbage_only
from pt2kit._export.eager.walker import SeenCall
from pt2kit._judge.policy import Criteria
from pt2kit._report.results import check as results
from pt2kit._report.results.check import CheckReport, Finding
from pt2kit._runtime.bridge.frames import Place, address, is_installed, is_plumbing, parsed
from pt2kit._runtime.containers import Inputs, given_call


def examine(
    origin: Place,
    given: ModelAndInputs,
    criteria: Criteria,
    *,
    strict: bool = False,
    decompose: bool = False,
    records_calls: bool = False,
) -> tuple[CheckReport, Evidence]:
    """`check`, and its evidence. `origin` is blamed for a fault in none of the model's lines."""
    model, more_inputs = given.model, given.more_inputs
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"check takes an nn.Module, not a {type(model).__name__}",
            "Wrap a function in a module. For an exported program, see pt2kit.compare.",
        )
    example = Example(*given_call(Inputs(given.args, given.kwargs)))
    if isinstance(more_inputs, torch.Tensor):
        raise InputError("more_inputs must be a list of args tuples", "Write more_inputs=[(x,)].")
    more = [
        Example(*given_call(Inputs(each, given.kwargs)), f"on more_inputs[{i}]")
        for i, each in enumerate(more_inputs or ())
    ]
    shapes, interrupted = resolved(model, example, given.dynamic_shapes, more), False
    evidence = Evidence()
    with quiet(), young_garbage_only():
        subject = Subject(model, origin, records_calls=records_calls)
        try:
            evidence.faults += [Fault("lazy", origin.at((path, 0))) for path in _lazy(model)]
            if isinstance(model, torch.jit.ScriptModule):
                evidence.faults.append(Fault("scripted", origin))
            if not evidence.faults:
                stages = Stages(subject, evidence, criteria)
                stages.run(example, shapes, more, strict=strict, decompose=decompose)
        except KeyboardInterrupt:
            interrupted = True
        except Exception as error:
            # A faulty model can break a later stage in any way, and what was found still holds.
            if isinstance(error, Error) or not evidence.faults:
                raise
            evidence.notes.append(f"The check stopped early, on {describe(error)}")
        finally:
            subject.close()
    findings = findings_of(evidence)
    if evidence.exported is None:
        _refuse_odd_paths(findings)
    report = CheckReport(
        ok=not findings and not interrupted,
        findings=findings,
        modules=_verdicts(model, evidence, interrupted),
        types={path: type(m).__name__ for path, m in model.named_modules(remove_duplicate=False)},
        verified=tuple(evidence.verified),
        notes=tuple(evidence.notes),
        interrupted=interrupted,
        exported=evidence.exported,
        imports=needed_imports(evidence.exported, plain_outputs=False),
    )
    return report, evidence


def _refuse_odd_paths(findings: Iterable[Finding]) -> None:
    """Torch fails on every line of such a file, which is no fault of the model's."""
    for finding in findings:
        if not is_utf8(finding.file):
            raise InputError(
                f"torch can't trace the code in {finding.file!r}, since that path isn't UTF-8",
                "Rename the file, or its folder.",
            )


def _lazy(model: torch.nn.Module) -> list[str]:
    weights = (*model.named_parameters(), *model.named_buffers())
    return [name.rpartition(".")[0] for name, w in weights if torch.nn.parameter.is_lazy(w)]


def findings_of(evidence: Evidence) -> tuple[Finding, ...]:
    """One finding for each cause and line, in the order of execution.

    Lines that put the same condition on a size have one cause, and the first stands for all.
    """
    order = {call: index for index, call in enumerate(evidence.order)}
    firsts: dict[Place, Fault] = {}
    for fault in evidence.faults:
        firsts.setdefault(fault.place, fault)
    groups: dict[tuple[str, str, int], list[Fault]] = {}
    by_condition: dict[str, Place] = {}
    for fault in sorted(firsts.values(), key=lambda f: (order.get(f.place.call, 0), f.place.line)):
        place = fault.place
        if fault.cause == "narrowed":
            place = by_condition.setdefault(fault.details["condition"], place)
        groups.setdefault((fault.kind, place.file, place.line), []).append(fault)
    return tuple(_finding(faults, evidence.case) for faults in groups.values())


def _finding(faults: list[Fault], case: Case | None) -> Finding:
    """The faults have one cause, and the first speaks for all."""
    first = faults[0]
    place = first.place
    message, hint = first.texts()
    library = module_of(place.file)
    return Finding(
        module=place.call[0],
        kind=first.kind,
        file=place.file,
        line=place.line,
        message=message,
        hint=hint,
        code=linecache.getline(place.file, place.line).strip(),
        places=tuple(dict.fromkeys(address(fault.place.call) for fault in faults)),
        error=describe(first.exception),
        exception=first.exception,
        fix=known_fix(first),
        library=library.partition(".")[0],
        reached_from=reached_from(place, case) if is_installed(place.file) else "",
        stub=stub(place) if library else "",
    )


def _verdicts(model: torch.nn.Module, evidence: Evidence, interrupted: bool) -> dict[str, str]:
    """Each module's verdict by path. One that has several paths gets its verdict under all."""
    named = dict(model.named_modules(remove_duplicate=False))

    def and_parents(paths: Iterable[str]) -> tuple[set[str], set[str]]:
        """The paths with their aliases, and the same with every module around them."""
        modules = {id(named[path]) for path in paths}
        own = {path for path, module in named.items() if id(module) in modules}
        parts = (path.split(".") for path in own)
        return own, own | {".".join(each[:n]) for each in parts for n in range(len(each))}

    guilty, around = and_parents(fault.place.call[0] for fault in evidence.faults)
    called, traced = and_parents(evidence.called or ())[1], and_parents(evidence.traced)[1]

    def verdict(path: str) -> str:
        if path in around:
            return results.FAILS if path in guilty else results.FAILS_THROUGH_CHILD
        if evidence.called is not None and path not in called and path not in traced:
            return results.NEVER_CALLED
        return results.EXPORTS if path in traced and not interrupted else results.NOT_JUDGED

    return {path: verdict(path) for path in named}


_STUB = """\
import {module} as library

original = library.{name}


def replacement(*args, **kwargs):
    # Compute the same here, without what line {line} of {file} does.
    return original(*args, **kwargs)


library.{name} = replacement
"""


def module_of(file: str) -> str:
    """The name of the installed module that was read from this file, or ''."""
    if not is_installed(file):
        return ""
    loaded = list(sys.modules.items())
    own = (n for n, m in loaded if getattr(m, "__dict__", {}).get("__file__") == file)
    return next(own, "")


def reached_from(place: Place, case: Case | None) -> str:
    """The innermost line of the user's own on the way to a place."""
    if case is None:
        return ""
    call: SeenCall | None = case.eager.calls.get(place.call)
    while call is not None:
        site = call.site
        if site.file and not is_installed(site.file) and not is_plumbing(site.file):
            return f"{site.file}:{site.line}"
        call = call.parent
    return ""


def stub(place: Place) -> str:
    """A script that puts a function of the user's in the place of the one that holds the line."""
    names: list[str] = []
    body = parsed(place.file).body
    while holder := next((node for node in body if _holds(node, place.line)), None):
        assert isinstance(holder, ast.ClassDef | ast.FunctionDef)
        names.append(holder.name)
        if isinstance(holder, ast.FunctionDef):
            module, file = module_of(place.file), os.path.basename(place.file)
            return _STUB.format(module=module, name=".".join(names), line=place.line, file=file)
        body = holder.body
    return ""


def _holds(node: ast.stmt, line: int) -> bool:
    is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef)
    return is_definition and node.lineno <= line <= (node.end_lineno or 0)
