"""pt2 edit"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from pt2kit._cli.shared import options, user_code
from pt2kit._cli.shared.console import progress, show
from pt2kit._cli.shared.feeding import Feeding, feeding
from pt2kit._cli.shared.reading import Reading, reading
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._results.written import EditCheck, Edited

_file = click.argument("file", type=options.PATH)
_output = options.output("The archive to write.", required=True)


@click.group("edit")
def command() -> None:
    """Rename, cut, rewrite, resize, cast or quantise."""


def _finish(
    program: Program,
    file: str,
    out: str,
    as_json: bool,
    moved: Mapping[str, str] | None = None,
    check: EditCheck | None = None,
) -> None:
    from pt2kit._api.load import load_all
    from pt2kit._api.save import save

    # Editing one program of several in place must not lose the others.
    everything = load_all(file) if Path(out).exists() and Path(out).samefile(file) else {}
    save(everything | {program.name: program} if everything else program, out)
    show(
        Edited(
            out, len(program.flow.steps), program.inputs, program.outputs, dict(moved or {}), check
        ),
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
_accuracy = options.together(
    click.option(
        "--keep", multiple=True, metavar="SELECTOR", help="Leave it in float32. Repeatable."
    ),
    click.option(
        "--min-sqnr",
        type=float,
        metavar="DB",
        help="Leave layers in float32 until every output has this signal-to-noise ratio.",
    ),
    click.option(
        "--min-agreement",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="The same, for the share of rows with the original's top class.",
    ),
)


@options.verb("rewrite", group=command)
@_file
@click.argument("replacements", nargs=-1, required=True, metavar="SELECTOR=FUNC...")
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
    **choices: Any,
) -> None:
    """Replace operators or module calls with what a function or a module computes.

    \b
    Example:
      pt2 edit rewrite model.pt2 op:gelu=fast.py:gelu -o fast.pt2
    """
    from pt2kit._api.reshape import rewrite_each

    pairs = [text.rpartition("=")[::2] for text in replacements]
    if not all(selector for selector, _ in pairs):
        raise InputError("give each as SELECTOR=FUNC", "For example, op:gelu=script.py:func.")
    program, checks = opening.load(file), list[EditCheck]()
    functions = [(selector, user_code.named(reference)) for selector, reference in pairs]
    with user_code.running("the replacement"):
        edited = rewrite_each(program, functions, reading.opened(), report=checks.append, **choices)
    _finish(edited, file, out, as_json, check=checks[0])


def _ranges(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, Any]:
    sizes: dict[str, Any] = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]+)(\.\.([0-9]*))?", text)
        if match is None:
            raise click.BadParameter(
                "write INPUT:AXIS=SIZE or INPUT:AXIS=LOW..HIGH, as in x:0=1..64"
            )
        low, high = int(match[2]), int(match[4]) if match[4] else None
        sizes[match[1]] = (low, high) if match[3] else low
    return sizes


@options.verb("resize", group=command)
@_file
@click.option(
    "--dim",
    "dims",
    multiple=True,
    required=True,
    metavar="INPUT:AXIS=SIZE",
    callback=_ranges,
    help="A size, or a range such as 1..64 or 1... Repeatable.",
)
@_output
@options.opening
def resize(
    file: str, dims: dict[str, Any], out: str, opening: options.Opening, as_json: bool
) -> None:
    """Pin a dynamic size, narrow its range, or make a fixed batch or length dynamic."""
    from pt2kit._api.reshape import resize

    checks: list[EditCheck] = []
    edited = resize(opening.load(file), dims, report=checks.append)
    _finish(edited, file, out, as_json, check=checks[0])


@options.verb("cast", group=command)
@_file
@click.option(
    "--dtype", type=click.Choice(["float16", "bfloat16"]), required=True, help="The new dtype."
)
@_accuracy
@_data
@_output
@options.opening
def cast(
    file: str,
    reading: Reading,
    out: str,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Convert to half precision, less what the model upcasts or would overflow."""
    from pt2kit._api.reshape import cast

    program, checks = opening.load(file), list[EditCheck]()
    with progress("Casting") as update:
        edited = cast(
            program,
            dataset=reading.opened(),
            progress=update,
            report=checks.append,
            **choices,
        )
    _finish(edited, file, out, as_json, check=checks[0])


@options.verb("quantize", group=command)
@_file
@click.option("--dynamic", is_flag=True, help="Scale activations in each run. It needs no dataset.")
@_accuracy
@_data
@_output
@options.opening
def quantize(
    file: str,
    reading: Reading,
    out: str,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Put linear layers and convolutions in int8, in the form that XNNPACK takes."""
    from pt2kit._api.reshape import quantize

    program, checks = opening.load(file), list[EditCheck]()
    with progress("Quantising") as update:
        edited = quantize(
            program, reading.opened(), progress=update, report=checks.append, **choices
        )
    _finish(edited, file, out, as_json, check=checks[0])
