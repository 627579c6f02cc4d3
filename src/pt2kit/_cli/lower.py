"""pt2 lower"""

import os
import sys
from typing import Any

import click
from msgspec import structs

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import announce, progress, show
from pt2kit._cli.shared.inputs import Feeding, Reading, feeding, reading
from pt2kit._errors import InputError
from pt2kit._judge.backends.backend import DEFAULT_SEARCH_TIME, DEFAULT_TIMEOUT, start_early
from pt2kit._judge.backends.catalog import BUILT_IN, built_in_or_none


@options.verb("lower")
@click.argument("file", type=options.PATH)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    required=True,
    metavar="NAME|FUNC",
    help=f"{', '.join(BUILT_IN)}, or script.py:func. Repeat it for a table of runtimes.",
)
@options.output("Write the artefact here if it passes. With several back ends, a folder.")
@click.option("--fix", is_flag=True, help="Replace each faulty node with an equivalent form.")
@click.option("--force", is_flag=True, help="Write the artefact even if it has findings.")
@reading("Also check these samples")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="For --dataset.")
@options.labels
@options.criteria
@options.timeout(
    DEFAULT_TIMEOUT, "For one conversion or run. One that takes longer counts as a crash."
)
@options.search_time(DEFAULT_SEARCH_TIME)
@feeding
@view.html
@options.device
@options.opening
def command(
    file: str,
    backends: tuple[str, ...],
    out: str | None,
    reading: Reading,
    feeding: Feeding,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Convert a program for a runtime, and check the result.

    Lists every operator that the back end refuses, crashes on or computes wrongly, and exits 1 if
    there is one.
    """
    outs = _outs(tuple(dict.fromkeys(backends)), out)
    start_early(backends[0], opening.imports)

    from pt2kit._api.lower import lower
    from pt2kit._archive.atomic import unwinding_on_signals
    from pt2kit._report.results.lowering import RuntimeTable

    programs = opening.load_all(file)
    if reading.dataset is not None:
        choices["processor"] = feeding.processor
        if not (feeding.texts or feeding.images or feeding.sounds):
            feeding = structs.replace(feeding, processor=None)
    fed = feeding.for_judging(programs)
    reports = []
    for backend, path in outs.items():
        with unwinding_on_signals(), progress(f"Lowering to {backend}") as update:
            report = lower(
                programs,
                backend,
                fed.args if fed else None,
                fed.kwargs if fed else None,
                out=path,
                dataset=reading.opened(),
                imports=opening.imports,
                progress=update,
                on_verdict=announce,
                **choices,
            )
        reports.append(structs.replace(report, inputs=fed.source if fed else ""))
    table = RuntimeTable(ok=all(report.ok for report in reports), reports=tuple(reports))
    result = table if len(reports) > 1 else reports[0]
    view.save_page(html, programs[reports[0].program.name], result)
    show(result, as_json)
    sys.exit(0 if result.ok else 1)


def _outs(backends: tuple[str, ...], out: str | None) -> dict[str, str | None]:
    """Each back end's file. A name that is unknown or not installed fails here, before any work."""
    known = {backend: built_in_or_none(backend) for backend in backends}
    if out is None or len(backends) == 1:
        return dict.fromkeys(backends, out)
    if not os.path.isdir(out):
        raise InputError(
            f"with several back ends, -o names a folder, and {out!r} isn't one", "Create it first."
        )
    return {
        name: os.path.join(out, name + built_in.suffix) if built_in else None
        for name, built_in in known.items()
    }
