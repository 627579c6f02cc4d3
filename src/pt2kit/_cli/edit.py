"""pt2 edit"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import progress, show
from pt2kit._cli.shared.inputs import Feeding, Reading, feeding, reading
from pt2kit._data import user_code
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._report.results.edits import EditCheck, Edited, EditedArchive

if TYPE_CHECKING:
    from pt2kit._api.program_set import OneOrMore, ProgramSet


_file = click.argument("file", type=options.PATH)
_output = options.output("The archive to write.", required=True)


@click.group("edit")
def command() -> None:
    """Rename, cut, rewrite, resize, cast or quantise."""


def _opened(file: str, opening: options.Opening) -> "ProgramSet":
    from pt2kit._api.load import load_all
    from pt2kit._api.program_set import ProgramSet

    programs = ProgramSet(load_all(file, trust=opening.trust), opening.program)
    opening.import_modules()
    return programs


def _finish(
    before: "ProgramSet",
    edited: "OneOrMore",
    out: str,
    as_json: bool,
    moved: Mapping[str, dict[str, str]] | None = None,
    checks: Sequence[EditCheck] = (),
    force: bool = False,
) -> None:
    """A missed target exits 1. Nothing is written then, unless that is forced."""
    from pt2kit._api.save import save

    after = edited if isinstance(edited, dict) else {edited.name: edited}
    is_lone, missed = len(after) == 1, [check.program for check in checks if not check.ok]
    changed = [name for name in after if after[name] is not before.all[name]] or [*before.picked]
    is_written = force or not missed
    if is_written:
        save(next(iter(after.values())) if is_lone else after, out)
    reports = {
        name: Edited(
            path=out if is_written else "",
            nodes=len(after[name].flow.steps),
            inputs=after[name].inputs,
            outputs=after[name].outputs,
            moved=(moved or {}).get(name, {}),
            check=next((check for check in checks if check.program == name), None),
        )
        for name in (changed if is_written else missed)
    }
    if is_lone:
        show(reports[changed[0]], as_json)
    else:
        first, *others = (
            EditedArchive(**structs.asdict(own), program=name) for name, own in reports.items()
        )
        unchanged = tuple(name for name in after if name not in changed)
        show(structs.replace(first, others=tuple(others), unchanged=unchanged), as_json)
    if missed:
        sys.exit(1)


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
    from pt2kit._api.edit import rename

    if not (names or like) or not all("=" in text for text in names):
        raise InputError("give the names as OLD=NEW, or use --like", "For example, x=image.")
    programs, moved = _opened(file, opening), dict[str, dict[str, str]]()
    wanted = dict(text.split("=", 1) for text in names)
    renamed = rename(
        programs.all, wanted, like=like or None, report=moved.__setitem__, name=opening.program
    )
    _finish(programs, renamed, out, as_json, moved)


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
    from pt2kit._api.edit import extract_all

    def inputs_for(program: Program) -> tuple[object, Mapping[str, object] | None]:
        if not (feeding.is_given or feeding.dims):
            return None, None
        fed = feeding.feed(program)
        return fed.args, fed.kwargs

    programs = _opened(file, opening)
    _finish(programs, extract_all(programs, module or select, start, end, inputs_for), out, as_json)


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
    from pt2kit._api.edit import expose

    programs = _opened(file, opening)
    exposed = expose(programs.all, (*selectors, *select), skip=skip, name=opening.program)
    _finish(programs, exposed, out, as_json)


@options.verb("decompose", group=command)
@_file
@_output
@options.opening
def decompose(file: str, out: str, opening: options.Opening, as_json: bool) -> None:
    """Lower to Core ATen, keeping each node's module and source line."""
    from pt2kit._api.convert import decompose

    programs = _opened(file, opening)
    _finish(programs, decompose(programs.all, name=opening.program), out, as_json)


_data = options.together(
    reading("Samples to measure on"),
    click.option("--processor", metavar="hf:ID", help="Reads the dataset's text and images."),
    click.option(
        "--max-samples",
        type=click.IntRange(1),
        default=512,
        show_default=True,
        metavar="N",
        help="The most samples to read.",
    ),
)
_target = options.together(
    options.labels,
    options.criteria,
    click.option("--force", is_flag=True, help="Write the file even if it misses the target."),
)
_keep = click.option(
    "--keep", multiple=True, metavar="SELECTOR", help="Leave it in float32. Repeatable."
)


def _searched_edit(
    edit: Callable[..., "OneOrMore"],
    title: str,
    file: str,
    reading: Reading,
    out: str,
    opening: options.Opening,
    as_json: bool,
    force: bool,
    **choices: object,
) -> None:
    """Call an edit that gives layers more precision until it meets its target."""
    programs, checks = _opened(file, opening), list[EditCheck]()
    with progress(title) as update:
        edited = edit(
            programs.all,
            name=opening.program,
            dataset=reading.opened(),
            progress=update,
            report=checks.append,
            force=True,  # A miss is reported, and not raised.
            **choices,
        )
    _finish(programs, edited, out, as_json, checks=checks, force=force)


@options.verb("rewrite", group=command)
@_file
@click.argument("replacements", nargs=-1, required=True, metavar="SELECTOR=FUNC...")
@_target
@_data
@_output
@options.opening
def rewrite(
    file: str,
    replacements: tuple[str, ...],
    reading: Reading,
    out: str,
    opening: options.Opening,
    as_json: bool,
    force: bool,
    **choices: Any,
) -> None:
    """Replace operators or module calls with what a function or a module computes.

    \b
    Example:
      pt2 edit rewrite model.pt2 op:gelu=fast.py:gelu -o fast.pt2
    """
    from pt2kit._api.reshape import rewrite

    pairs = [text.rpartition("=")[::2] for text in replacements]
    if not all(selector for selector, _ in pairs):
        raise InputError("give each as SELECTOR=FUNC", "For example, op:gelu=script.py:func.")
    if len(dict(pairs)) < len(pairs):
        raise InputError("a selector is given twice", "Give each one function.")
    programs, checks = _opened(file, opening), list[EditCheck]()
    functions = {selector: user_code.named(reference) for selector, reference in pairs}
    with user_code.running("the replacement"):
        edited = rewrite(
            programs.all,
            functions,
            name=opening.program,
            dataset=reading.opened(),
            report=checks.append,
            force=True,  # A miss is reported, and not raised.
            **choices,
        )
    _finish(programs, edited, out, as_json, checks=checks, force=force)


@options.verb("resize", group=command)
@_file
@options.dim("A size, or a range such as 1..64 or 1...", ranges=True, required=True)
@options.tolerances
@options.min_sqnr
@_output
@options.opening
def resize(file: str, out: str, opening: options.Opening, as_json: bool, **choices: Any) -> None:
    """Pin a dynamic size, narrow its range, or make a fixed batch or length dynamic."""
    from pt2kit._api.reshape import resize

    programs, checks = _opened(file, opening), list[EditCheck]()
    edited = resize(programs.all, name=opening.program, report=checks.append, **choices)
    _finish(programs, edited, out, as_json, checks=checks)


@options.verb("cast", group=command)
@_file
@click.option(
    "--dtype", type=click.Choice(["float16", "bfloat16"]), required=True, help="The new dtype."
)
@_keep
@_target
@_data
@_output
@options.opening
def cast(**values: Any) -> None:
    """Convert to half precision.

    Layers that would overflow stay in float32, and so do as many more as the quality needs. Exits 1
    if the target can't be met. By default, that is to pass `pt2 compare`.
    """
    from pt2kit._api.reshape import cast

    _searched_edit(cast, "Casting", **values)


def _bytes(text: str) -> int:
    """Such as 105MB, 1.5 GiB or 4096."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmg])(i?))?b?", text.strip().lower())
    if match is None:
        raise click.BadParameter(f"{text!r} is no size. Write it like 105MB, 1.5GB or 800KiB.")
    number, prefix, is_binary = match.groups()
    unit = 1024 if is_binary else 1000
    return int(float(number) * unit ** ("kmg".index(prefix) + 1 if prefix else 0))


@options.verb("quantize", group=command)
@_file
@click.option(
    "--bits", type=click.Choice([8, 4]), default=8, help="The width that weights start from."
)
@click.option(
    "--max-size", type=_bytes, metavar="SIZE", help="The largest file to write, such as 105MB."
)
@click.option("--dynamic", is_flag=True, help="Scale activations in each run. It needs no dataset.")
@_keep
@_target
@_data
@_output
@options.opening
def quantize(**values: Any) -> None:
    """Put linear layers, convolutions and embeddings in 8 or 4 bits.

    As many layers get more precision as the quality needs. Exits 1 if the target can't be met. By
    default, that is to pass `pt2 compare`. With --max-size, it is the best that fits.
    """
    from pt2kit._api.reshape import quantize

    _searched_edit(quantize, "Quantising", **values)
