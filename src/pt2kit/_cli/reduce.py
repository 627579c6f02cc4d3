"""pt2 reduce"""

from typing import Any

import click

import pt2kit
from pt2kit._archive.atomic import unwinding_on_signals
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._cli.shared.inputs import Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._judge.backends.backend import DEFAULT_TIMEOUT, start_early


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
    backend: str | None,
    script: str | None,
    feeding: Feeding,
    out: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Shrink a failing program to a few nodes that still fail."""
    if out is None and script is None:
        raise InputError("there is nowhere to write the result", "Add -o FILE or --script FILE.")
    if backend is not None:
        start_early(backend, opening.imports)
    programs = opening.load_all(file)
    fed = feeding.for_judging(programs)
    with unwinding_on_signals(), progress("Reducing") as update:
        result = pt2kit.reproduce(
            programs,
            backend,
            fed.args if fed else None,
            fed.kwargs if fed else None,
            out=out,
            script=script,
            imports=opening.imports,
            progress=update,
            **choices,
        )
    note(f"reduced {len(programs[result.program.name].flow.steps)} nodes to {result.nodes}")
    show(result, as_json)
