"""pt2 reduce"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._cli.shared.inputs import Fed, Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._judge.backends.backend import DEFAULT_TIMEOUT, start_early
from pt2kit._judge.command_test import CommandTest

if TYPE_CHECKING:
    from pt2kit._ir.program import Program


@options.verb("reduce")
@click.argument("file", type=options.PATH)
@click.option(
    "--test",
    metavar="'COMMAND {}'",
    help="Fails, by exit status or crash, on the file {}. No shell is used.",
)
@click.option("--backend", metavar="NAME|FUNC", help="Fail where `pt2 lower --backend` does.")
@click.option(
    "--fail-regex",
    metavar="REGEX",
    help="Count a failure if its whole message matches. By default it must be the same failure.",
)
@click.option("--any-failure", is_flag=True, help="Count a failure that isn't the first one too.")
@click.option(
    "--script",
    type=options.PATH,
    help="Also write the result as a script that needs only torch and the back end.",
)
@options.criteria
@options.timeout(
    DEFAULT_TIMEOUT,
    "For one test. A --test that takes longer doesn't fail, and a back end has crashed.",
)
@feeding
@options.output("Where the smallest failing program so far is kept. Optional with --script.")
@options.opening
def command(
    file: str,
    test: str | None,
    backend: str | None,
    fail_regex: str | None,
    any_failure: bool,
    script: str | None,
    timeout: float,
    feeding: Feeding,
    out: str | None,
    opening: options.Opening,
    as_json: bool,
    **criteria: float | None,
) -> None:
    """Shrink a failing program to a few nodes that still fail."""
    if (test is None) == (backend is None):
        raise InputError("give either --test or --backend")
    if out is None and script is None:
        raise InputError("there is nowhere to write the result", "Add -o FILE or --script FILE.")
    if test is not None and any(limit is not None for limit in criteria.values()):
        raise InputError("a tolerance can't go with --test, whose command decides what fails")
    if backend is not None:
        start_early(backend, opening.imports)

    from pt2kit._api import reduce as api
    from pt2kit._archive.atomic import unwinding_on_signals

    programs = opening.load_all(file) if backend else {"": opening.load(file)}
    program, fed = next(iter(programs.values())), feeding.for_judging(programs)
    tests = 0
    with unwinding_on_signals(), progress("Reducing") as update:

        def advance(best: Program, count: int) -> None:
            nonlocal tests
            tests = count
            update(count, detail=f"tests; {len(best.flow.steps)} nodes still fail")

        if backend is not None:
            result = api.reproduce(
                programs,
                backend,
                fed.args if fed else None,
                fed.kwargs if fed else None,
                out=out,
                script=script,
                fail_regex=fail_regex,
                any_failure=any_failure,
                timeout=timeout,
                imports=opening.imports,
                trust=opening.trust,
                progress=advance,
                **criteria,
            )
        else:
            pattern = None if fail_regex is None else api.compiled_pattern(fail_regex)
            tester = CommandTest(test or "", pattern, timeout, any_failure)
            best = _reduced_by(tester, program, fed or feeding.feed(program), out, advance)
            if script is not None:
                api.write_saving_script(best, script, opening.imports)
            result = api.reduction_of(best, out, script)
    note(f"reduced {len(program.flow.steps)} nodes to {result.nodes} in {tests} tests")
    show(result, as_json)


def _reduced_by(
    tester: CommandTest,
    program: Program,
    fed: Fed,
    out: str | None,
    advance: Callable[[Program, int], None],
) -> Program:
    from pt2kit._api.save import save
    from pt2kit._judge.reduce import reduce

    saved = None

    def keep(best: Program, tests: int) -> None:
        nonlocal saved
        if out is not None and best is not saved:
            save(saved := best, out)
        advance(best, tests)

    with tempfile.TemporaryDirectory() as folder:

        def fails(part: Program) -> bool:
            save(part, path := Path(folder, "part.pt2"))
            return tester.fails(str(path))

        return reduce(program, fails, fed.args, fed.kwargs, on_progress=keep)
