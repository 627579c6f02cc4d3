"""Every reason why a model won't export, or exports wrongly, in one run."""

import ast
import linecache
import os
import sys
from collections.abc import Iterable
from functools import cache

import torch

from pt2kit._archive.source import is_utf8
from pt2kit._data.user_code import ModelAndInputs
from pt2kit._errors import Error, InputError
from pt2kit._export.check.advice import Fault, describe, known_fix, shortened
from pt2kit._export.check.against_model import Verifier, narrowing_faults
from pt2kit._export.check.case import Case, Evidence
from pt2kit._export.check.reload import needed_imports, reload_faults, round_trip
from pt2kit._export.check.sizes import declared, resized, resolved
from pt2kit._export.check.subject import EagerRun, Example, Subject
from pt2kit._export.check.tracer import Tracer
from pt2kit._export.diagnose.container_types import opaque_types, unsaveable_faults
from pt2kit._export.diagnose.eager_faults import (
    baked_faults,
    state_faults,
    training_faults,
    unmoved_numbers,
)
from pt2kit._export.diagnose.export_errors import (
    scripting_line,
    strict_faults,
    unplaced,
    wrapping_line,
)
from pt2kit._export.diagnose.hidden_code import hidden_faults
from pt2kit._export.eager.process_state import quiet, young_garbage_only
from pt2kit._export.eager.walker import SeenCall
from pt2kit._judge.policy import Criteria
from pt2kit._notices import advance
from pt2kit._report.results import check as results
from pt2kit._report.results.check import CheckReport, Finding
from pt2kit._runtime.bridge.frames import ROOT, Place, address, is_installed, is_plumbing, parsed
from pt2kit._runtime.containers import Inputs, given_call
from pt2kit._torch import tracing

_STAGES = ("running the model", "exporting", "saving and loading", "comparing with the model")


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
                evidence.faults.append(Fault("scripted", scripting_line(model) or origin))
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
    """One finding for each cause and line, in the order of execution."""
    order = {call: index for index, call in enumerate(evidence.order)}
    firsts: dict[Place, Fault] = {}
    for fault in evidence.faults:
        firsts.setdefault(fault.place, fault)
    groups: dict[tuple[str, str, int], list[Fault]] = {}
    faults = sorted(firsts.values(), key=lambda f: (order.get(f.place.call, 0), f.place.line))
    for fault in faults:
        cause = _first_cause(fault, faults)
        group = groups.setdefault((fault.kind, cause.place.file, cause.place.line), [cause])
        if fault is not group[0]:
            group.append(fault)
    return tuple(_finding(group, evidence.case) for group in groups.values())


def _first_cause(fault: Fault, faults: list[Fault]) -> Fault:
    """Many lines may narrow a size for one reason, and the first to do so stands for all.

    They do if they put the same condition on it. So does an operator that loses only what a test
    of the model's own has lost already, as each reshape does after `if length % 4`.
    """
    if fault.cause != "narrowed":
        return fault
    own = fault.details
    narrowing = [f for f in faults if f.cause == "narrowed" and f.details["size"] == own["size"]]
    for other in narrowing if own["name"] else ():
        if not other.details["name"] and own["witness"] in other.details["witnesses"]:
            return _first_cause(other, faults)
    return next(other for other in narrowing if other.details["condition"] == own["condition"])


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


class Stages:
    def __init__(self, subject: Subject, evidence: Evidence, criteria: Criteria) -> None:
        self._criteria = criteria
        self._subject, self._evidence = subject, evidence

    def run(
        self,
        example: Example,
        shapes: object,
        more: list[Example],
        *,
        strict: bool,
        decompose: bool,
    ) -> None:
        """Add to the evidence, stage by stage.

        0. Run the model eagerly, for the faults that show without a trace.
        1. Export it, going on past each fault. If stock torch makes no program, stop here.
        2. Save the program and load it again.
        3. Compare it with the model, and with `decompose` again after lowering.
        """
        subject, evidence = self._subject, self._evidence
        self._stage(0)
        case = evidence.case = self._case(example, shapes, more)
        evidence.faults += training_faults(subject, case.eager)
        baked = cache(lambda: baked_faults(subject, case.eager))
        if case.eager.used_chance or case.eager.changes:
            evidence.faults += baked()

        self._stage(1)
        tracer, program = self._export(case, strict=strict)
        if changes := state_faults(case, tracing.written_buffers(program), baked):
            others = [
                f for f in evidence.faults if not tracing.is_about_new_attributes(f.exception)
            ]
            evidence.faults = [*others, *changes]
        if evidence.exported is None:
            accepted = [guard for guard in tracer.guards if not guard.cut.stops_export]
            evidence.faults += [*baked(), *narrowing_faults(case, accepted, None)]
        if program is None:
            evidence.faults += hidden_faults(case, ())
            evidence.faults += unsaveable_faults(subject, case.eager, None)
            evidence.notes.append("There was no program to compare, so more faults may follow.")
            return

        self._stage(2)
        subject.reset()
        reloaded = round_trip(program, [cell.tensor for cell in case.eager.written])
        if isinstance(reloaded, Exception):
            faults = reload_faults(case, program, reloaded)
            # A stand-in may be what can't be saved.
            evidence.faults += [f for f in faults if evidence.exported or f.cause != "reload"]
        else:
            evidence.faults += unsaveable_faults(subject, case.eager, None)

        comparison = Verifier(tracer, evidence, program, baked)
        loaded = None if isinstance(reloaded, Exception) else reloaded
        comparison.with_model(loaded, lambda when: self._stage(3, when))
        evidence.faults += hidden_faults(case, evidence.passed)
        if decompose:
            self._stage(3, "after lowering")
            comparison.after_lowering()

    def _stage(self, index: int, detail: str = "") -> None:
        advance(index, len(_STAGES), f"{_STAGES[index]} {detail}".strip())

    def _case(self, example: Example, shapes: object, more: list[Example]) -> Case:
        subject, evidence = self._subject, self._evidence
        eager = self._eager(example)
        evidence.called, evidence.order = set(eager.reached), list(eager.calls)
        case = Case(subject, eager, shapes, declared(subject, example, shapes), self._criteria)
        case.more = [self._eager(inputs) for inputs in more]
        opaque = opaque_types(subject, eager)
        case.opaque = set(opaque)
        evidence.faults += opaque.values()
        evidence.faults += _widen(case)
        case.unmoved = unmoved_numbers(subject, case.eager)
        case.eager.changes += case.unmoved.values()
        return case

    def _eager(self, inputs: Example) -> EagerRun:
        run = self._subject.run(inputs)
        if run.error is None and ROOT in run.calls:
            return run
        if run.error is None:
            raise InputError(
                f"{type(self._subject.model).__name__} replaces __call__ and skips nn.Module's",
                "Put the computation in forward.",
            )
        place = run.failure or self._subject.origin
        inside = f" in {address(place.call)}" if place.call != ROOT else ""
        raise InputError(
            f"the model fails in eager mode {inputs.when}{inside}: {describe(run.error)}",
            f"At {place.file}:{place.line}. Fix the model or its inputs; export wasn't tried.",
        ) from run.error

    def _export(
        self, case: Case, *, strict: bool
    ) -> tuple[Tracer, torch.export.ExportedProgram | None]:
        """Stock export has the last word on whether what the tracer repaired were faults."""
        evidence, tracer = self._evidence, Tracer(case)
        case.on_call = lambda call: self._stage(1, address(call))
        try:
            stock = repaired = tracer.export()
            if strict or not tracer.is_faithful:
                stock = case.subject.export(case.eager.inputs, case.shapes, strict=strict)
        except KeyboardInterrupt:
            evidence.faults += [] if strict else tracer.faults
            raise
        case.on_call, evidence.traced = lambda _: None, tracer.reached
        if isinstance(stock, Exception):
            evidence.faults += _export_faults(tracer, stock, repaired, strict=strict)
            return tracer, None if isinstance(repaired, Exception) else repaired
        # The model caught the error itself, and its fallback may be just as good.
        for fault in tracer.faults:
            is_certain = fault.cause == "wrong-fake" or (fault.cause == "branch" and not strict)
            if is_certain or not strict or fault.kind == "untraced-op":
                (evidence.faults if is_certain else evidence.suspects).append(fault)
        evidence.exported = stock
        return tracer, stock


def _widen(case: Case) -> list[Fault]:
    """Goes on with a larger example, if a dynamic size is 0 or 1 and export objects to it."""
    declared = (size for size in case.sizes if size.mode != "AUTO")
    small = [size for size in declared if size.axes[0].length(size.example) < 2]
    example = case.eager.inputs
    error = case.subject.export(case.visible(example), case.shapes) if small else None
    if not isinstance(error, Exception):
        return []
    details = {"size": " and ".join(size.name for size in small), "value": small[0].example}
    wider = resized(example, dict.fromkeys(small, 2))
    run = case.subject.run(Example(wider.args, wider.kwargs))
    if run.error or any(size.high < 2 for size in small):
        case.shapes, case.sizes = None, []
    else:
        case.eager = run
        for size in small:
            size.example = 2
    return [Fault("example-size", case.subject.origin, error, details)]


def _export_faults(
    tracer: Tracer, error: Exception, repaired: object, *, strict: bool
) -> list[Fault]:
    """Why stock export raised `error`, and what it would have raised next."""
    case = tracer.case
    about_sizes = tracing.is_about_sizes(error)
    forward = case.subject.model.forward
    if not hasattr(forward, "__code__") and not tracer.reached:
        details = {"type": type(forward).__name__}
        place = wrapping_line(forward) or case.subject.origin
        return [Fault("wrapped-forward", place, error, details)]
    if strict and not about_sizes:
        return strict_faults(case, error, tracer.faults)
    guards = [guard for guard in tracer.guards if guard.cut.stops_export]
    faults = [*(() if strict else tracer.faults)]
    faults += [guard.fault(None, error if about_sizes else None) for guard in guards]
    if about_sizes and not guards:
        others = tracer.questions.other_guards if tracer.questions else []
        named = [place for text, place in others if tracing.names_guard(error, text)]
        place = next(iter(named or [place for _, place in others]), case.subject.origin)
        reasons = [text.strip() for text in str(error).splitlines() if text.strip()[:2] == "- "]
        details = {"error": shortened(reasons[0][2:]) if reasons else describe(error)}
        faults.append(Fault("unproven" if named else "sizes", place, error, details))
    elif not faults and (isinstance(repaired, Exception) or not case.opaque):
        cause = repaired if isinstance(repaired, Exception) else error
        faults = unplaced(case, "error", cause, lambda exported: exported)
    if len(faults) == 1 and not case.opaque:
        faults[0].exception = faults[0].exception or error
    return faults
