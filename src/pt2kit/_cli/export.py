"""pt2 export"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import click

import pt2kit
from pt2kit._cli.check import checking
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress, show
from pt2kit._data.user_code import import_all
from pt2kit._errors import ExportError
from pt2kit._ir.weights import bytes_in_use
from pt2kit._report.results.check import CheckReport
from pt2kit._report.results.edits import Packed
from pt2kit._report.text.terminal import size


@options.verb("export")
@click.argument("source")
@options.output("The archive to write.", required=True)
@click.option(
    "--fix",
    type=click.Choice(["guarded", "exact"]),
    is_flag=False,
    flag_value="guarded",
    help="Repair the faults, in memory. --fix=exact allows no fix that makes it refuse inputs.",
)
@click.option("--diff", is_flag=True, help="Repair, and print the fixes to your source as a patch.")
@click.option("--force", is_flag=True, help="Save even a program that has silent faults.")
@click.option("--cache", is_flag=True, help="Give a language model a cache, for `pt2 generate`.")
@checking
def command(
    source: str,
    out: str,
    fix: str | None,
    diff: bool,
    imports: tuple[str, ...],
    as_json: bool,
    **choices: Any,
) -> None:
    """Check a model, repair it if asked, and save it if it passed.

    SOURCE is as for `pt2 check`. Exits 1 if nothing was saved.

    \b
    Examples:
      pt2 export hf:microsoft/resnet-50 -o resnet.pt2
      pt2 export model.py:build --fix -o model.pt2
    """
    import_all(imports)
    reports: list[CheckReport] = []
    try:
        with progress("Exporting") as update:
            exported = pt2kit.export(
                source,
                fix="exact" if fix == "exact" else bool(fix or diff),
                on_report=reports.append,
                progress=update,
                **choices,
            )
    except ExportError:
        if not reports:
            raise
        _show(reports[0], diff, as_json)
        _give_up(reports[0], was_fixing=bool(fix or diff))
    except KeyboardInterrupt:
        for report in reports:
            _show(report, diff, as_json)
        raise
    for report in reports:
        _show(report, diff, as_json)
    pt2kit.save(exported, out)
    written = Path(out).stat().st_size
    if reports:
        note(f"saved {out} ({size(written)})")
    else:  # A cache is checked by generating, and a difference there is an error.
        programs = exported if isinstance(exported, dict) else {exported.name: exported}
        weights = bytes_in_use(w for own in programs.values() for w in own.weights.values())
        note("with its cache, it gives the model's own scores")
        show(Packed(out, tuple(programs), weights, written, {}), as_json)


def _show(report: CheckReport, diff: bool, as_json: bool) -> None:
    """A patch has standard output to itself, so that it can be piped."""
    if diff and not as_json:
        with redirect_stdout(sys.stderr):
            show(report, as_json)
        click.echo(report.patch, nl=False)
    else:
        show(report, as_json)


def _give_up(report: CheckReport, *, was_fixing: bool) -> NoReturn:
    remedy = "torch can't export it" if report.exported is None else "--force saves it as it is"
    note(f"nothing was saved: {remedy}")
    if not was_fixing and any(finding.fix for finding in report.findings):
        note("--fix may repair it")
    sys.exit(1)
