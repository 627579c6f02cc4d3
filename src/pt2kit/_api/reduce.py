"""pt2kit.reduce and pt2kit.reproduce"""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pt2kit._api.load import load
from pt2kit._api.program_set import Loadables, programs_in, taker
from pt2kit._api.save import save
from pt2kit._archive.atomic import refuse_overwriting, replacing
from pt2kit._archive.source import Loadable
from pt2kit._errors import InputError
from pt2kit._ir.graph.nodes import SourceLine, source_line
from pt2kit._ir.program import Program
from pt2kit._judge import reduce as debug
from pt2kit._judge.backend_faults.bug_report import (
    BugReport,
    Failing,
    NothingToReduce,
    checked_script,
    reduce_on_backend,
)
from pt2kit._judge.backend_faults.trial import BackendQuestion, Trials
from pt2kit._judge.backends.backend import DEFAULT_TIMEOUT, Backend, BackendLike
from pt2kit._judge.policy import Criteria
from pt2kit._judge.reduce import CommandTest
from pt2kit._notices import Progress, progress_to
from pt2kit._report.results.edits import Reduction, RemainingNode
from pt2kit._runtime.containers import SAMPLES, Inputs, call_of
from pt2kit._runtime.inputs import flat_inputs, sample_inputs
from pt2kit._runtime.metrics import as_numbers
from pt2kit._runtime.seeded_inputs import seeded_inputs
from pt2kit._runtime.tensors import choose_device

PathLike = str | os.PathLike[str]


def reduce(
    program: Loadable,
    fails: Callable[[Program], object],
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> Program:
    """Shrink a failing program to a few nodes that still fail.

    Args:
        program: A `Program`, or anything that `load` takes.
        fails: Says whether a part fails. Each part has as its sample inputs the real tensors that
            reached it.
        args: As for `run`.
        kwargs: As for `run`.
        out: Where to keep the smallest failing program so far.
        progress: As for `compare`.

    Returns:
        A part of the program, as small as can be found, for which `fails` is still true.

    Raises:
        InputError: The whole program doesn't fail.

    Example:
        def has_linear(part):
            return any("linear" in node.operator for node in pt2kit.nodes(part))

        small = pt2kit.reduce("model.pt2", has_linear)
    """
    whole = load(program)
    _refuse_the_input(whole, out)
    with progress_to(progress):
        return debug.reduce(whole, fails, Inputs(args, kwargs), on_smaller=_keeper(out))


def reproduce(
    program: Loadables,
    backend: BackendLike | None = None,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    test: str | None = None,
    out: PathLike | None = None,
    script: PathLike | None = None,
    fail_regex: str | None = None,
    any_failure: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    imports: Sequence[str] = (),
    trust: bool = False,
    progress: Progress | None = None,
) -> Reduction:
    """Reduce a program to a few nodes that still fail a back end or a command, for a report.

    Args:
        program: As for `lower`. Of several, the first that fails is reduced. A `test` gets
            the main one.
        backend: As for `lower`.
        args: The inputs, as for `run`. By default, the archive's samples.
        kwargs: The keyword inputs.
        test: In place of a back end: a command that fails, by its exit status, on the file `{}`.
            No shell is used.
        out: Where to keep the smallest failing program so far.
        script: Where to write the result as a script that needs only torch and the back end.
        fail_regex: Count a failure if this is found in its whole message. By default, one counts
            if it is the same as the whole program's.
        any_failure: Count every refusal, crash and wrong result.
        rtol: As for `compare`.
        atol: As for `compare`.
        min_sqnr: As for `compare`.
        min_agreement: As for `compare`.
        max_kl: As for `compare`.
        timeout: The seconds that one conversion or run may take before it counts as a crash. A
            `test` that takes longer doesn't fail.
        imports: Modules or scripts that the worker needs, such as those with custom operators.
        trust: Allow weights that need real unpickling.
        progress: As for `compare`.

    Returns:
        A `Reduction`, with the program and the module and line of each of its nodes.

    Raises:
        InputError: The whole program doesn't fail, or the back end can't be used.

    Example:
        def backend(exported):  # or a name, such as "onnxruntime"
            if "aten.linear" in str(exported.graph):
                raise NotImplementedError("no linear")
            return exported.module()

        (node,) = pt2kit.reproduce("model.pt2", backend).remaining
    """
    if (test is None) == (backend is None):
        raise InputError("give either --test or --backend (test=, backend=)")
    if script is not None and not isinstance(backend, str | None):
        raise InputError("a script can't call a Python object", "Name it as script.py:func.")
    criteria = Criteria(
        rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
    )
    pattern = None if fail_regex is None else _compiled(fail_regex)
    programs, inputs = programs_in(program, trust), Inputs(args, kwargs)
    main = next(iter(programs.values()))
    _refuse_the_input(main, out, script)
    if backend is None:
        if not criteria.is_default:
            raise InputError("a tolerance can't go with --test, whose command decides what fails")
        command = CommandTest(str(test), pattern, timeout, any_failure)
        with progress_to(progress):
            small = _reduced_by(command, main, inputs, out)
        if script is not None:  # It exports the program and saves it, for the command to run on.
            leaves = flat_inputs(small)
            saving = BugReport(
                program=small, example=leaves, failing=leaves, imports=tuple(imports)
            )
            _write_script(saving, script, DEFAULT_TIMEOUT)
        return _reduction(small, out, script)

    fed = taker(programs, inputs)
    opened = Backend(
        backend, imports=imports, timeout=timeout, device=str(choose_device(main, None))
    )
    with opened, progress_to(progress):
        for number, (name, whole) in enumerate(programs.items(), 1):
            question = BackendQuestion(
                call=inputs if name == fed else SAMPLES,
                criteria=criteria if whole is main else criteria.without_scores(),
            )
            trials = Trials(opened, whole, question)
            try:
                best = reduce_on_backend(trials, whole, pattern, any_failure, _keeper(out))
                break
            except NothingToReduce:
                if number == len(programs):
                    raise
    script_fails = None
    if script is not None:
        script_fails = _write_script(_bug_report(trials, best, tuple(imports)), script, timeout)
    return _reduction(best.program, out, script, best.outcome.reason, script_fails)


def _refuse_the_input(program: Program, *outputs: PathLike | None) -> None:
    for path in filter(None, outputs):
        refuse_overwriting(path, program.origin.path)


def _keeper(out: PathLike | None) -> Callable[[Program], None]:
    """Each smaller program is saved at once, so that an interrupted search still leaves one."""
    return lambda best: None if out is None else save(best, out)


def _compiled(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(f"--fail-regex is not a regular expression: {error}") from None


def _reduced_by(
    command: CommandTest, program: Program, inputs: Inputs, out: PathLike | None
) -> Program:
    if not inputs.is_given and sample_inputs(program) is None:
        inputs = call_of(program, seeded_inputs(program))
    with tempfile.TemporaryDirectory() as folder:

        def fails(part: Program) -> bool:
            save(part, path := Path(folder, "part.pt2"))
            return command.fails(str(path))

        return debug.reduce(program, fails, inputs, on_smaller=_keeper(out))


def _write_script(report: BugReport, path: PathLike, timeout: float) -> bool:
    """Write the bug report, and say whether a run of it failed as it should."""
    text, fails = checked_script(report, timeout)
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")
    return fails


def _reduction(
    program: Program,
    out: PathLike | None,
    script: PathLike | None,
    failure: str = "",
    script_fails: bool | None = None,
) -> Reduction:
    remaining = []
    for step in program.flow.steps:
        source = source_line(step.node) or SourceLine("", 0)
        remaining.append(
            RemainingNode(
                operator=step.node.target,
                module=program.calls.owners[step.index].path,
                file=source.file,
                line=source.line,
                code=source.code,
            )
        )
    return Reduction(
        path="" if out is None else os.fspath(out),
        nodes=len(remaining),
        inputs=program.inputs,
        outputs=program.outputs,
        moved={},
        program=program,
        remaining=tuple(remaining),
        failure=failure,
        script=None if script is None else os.fspath(script),
        script_fails=script_fails,
    )


def _bug_report(trials: Trials, best: Failing, imports: tuple[str, ...]) -> BugReport:
    """The script can't call the judge, so it gets the judge's tolerance as two numbers."""
    failing = best.outcome.case or best.cases[0]
    outputs = trials.expected(best.program, failing).outputs.values()
    rtol, atol = as_numbers(trials.policy.tolerance, outputs)
    return BugReport(
        program=best.program,
        example=best.cases[0].leaves,
        failing=failing.leaves,
        backend=trials.backend.name,
        outcome=best.outcome,
        imports=imports,
        rtol=rtol,
        atol=atol,
    )
