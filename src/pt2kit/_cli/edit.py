"""pt2 edit"""

from collections.abc import Mapping
from pathlib import Path

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show
from pt2kit._cli.shared.feeding import Feeding, feeding
from pt2kit._errors import InputError
from pt2kit._ir.program import Program

_file = click.argument("file", type=options.PATH)
_output = options.output("The archive to write.", required=True)


@click.group("edit")
def command() -> None:
    """Rename, extract, expose or decompose."""


def _finish(
    program: Program, file: str, out: str, as_json: bool, moved: Mapping[str, str] | None = None
) -> None:
    from pt2kit._api.load import load_all
    from pt2kit._api.save import save
    from pt2kit._results.written import Edited

    # Editing one program of several in place must not lose the others.
    everything = load_all(file) if Path(out).exists() and Path(out).samefile(file) else {}
    save(everything | {program.name: program} if everything else program, out)
    show(
        Edited(out, len(program.flow.steps), program.inputs, program.outputs, dict(moved or {})),
        as_json,
    )


@options.verb("rename", group=command)
@_file
@click.argument("names", nargs=-1, metavar="[OLD=NEW]...")
@click.option("--like", type=options.PATH, help="Take the input names of this program.")
@_output
@options.opening
def rename(
    file: str,
    names: tuple[str, ...],
    like: str | None,
    out: str,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Rename inputs, outputs and values.

    'input:', 'output:' or '%' before an old name says which is meant.
    """
    from pt2kit._api.load import load
    from pt2kit._edit.rename import names_like, rename_with_moves

    if not (names or like) or not all("=" in text for text in names):
        raise InputError("give the names as OLD=NEW, or use --like", "For example, x=image.")
    program = opening.load(file)
    wanted = names_like(program, load(like)) if like else {}
    renamed, moved = rename_with_moves(program, wanted | dict(text.split("=", 1) for text in names))
    _finish(renamed, file, out, as_json, moved)


@options.verb("extract", group=command)
@_file
@click.argument("module", required=False)
@click.option("--select", metavar="MODULE", help="The same as the argument MODULE.")
@click.option(
    "--from", "start", multiple=True, metavar="ADDRESS", help="An input of the part. Repeatable."
)
@click.option(
    "--to", "end", multiple=True, metavar="ADDRESS", help="An output of the part. Repeatable."
)
@feeding
@_output
@options.opening
def extract(
    file: str,
    module: str | None,
    select: str | None,
    start: tuple[str, ...],
    end: tuple[str, ...],
    feeding: Feeding,
    out: str,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Cut out one module call, or all between two addresses."""
    from pt2kit._api.extract import extract

    program = opening.load(file)
    fed = feeding.feed(program) if feeding.is_given or feeding.dims else None
    part = extract(
        program, module or select, *((fed.args, fed.kwargs) if fed else ()), start=start, end=end
    )
    _finish(part, file, out, as_json)


@options.verb("expose", group=command)
@_file
@click.argument("selectors", nargs=-1, metavar="[SELECTOR]...")
@options.selecting(None)
@_output
@options.opening
def expose(
    file: str,
    selectors: tuple[str, ...],
    select: tuple[str, ...],
    skip: tuple[str, ...],
    out: str,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Make inner tensors outputs: the result is (output, {address: tensor})."""
    from pt2kit._api.expose import expose

    _finish(expose(opening.load(file), (*selectors, *select), skip=skip), file, out, as_json)


@options.verb("decompose", group=command)
@_file
@_output
@options.opening
def decompose(file: str, out: str, opening: options.Opening, as_json: bool) -> None:
    """Lower to Core ATen, keeping each node's module and source line."""
    from pt2kit._api.decompose import decompose

    _finish(decompose(opening.load(file)), file, out, as_json)
