"""pt2 export"""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.checking import Checking, checking
from pt2kit._cli.shared.console import INTERRUPTED, note, show
from pt2kit._errors import InputError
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
    force: bool,
    cache: bool,
    checking: Checking,
    as_json: bool,
) -> None:
    """Check a model, repair it if asked, and save it if it passed.

    SOURCE is as for `pt2 check`. Exits 1 if nothing was saved.

    \b
    Examples:
      pt2 export hf:microsoft/resnet-50 -o resnet.pt2
      pt2 export model.py:build --fix -o model.pt2
    """
    if cache:
        if fix or diff or force:
            raise click.UsageError("--cache can't go with --fix, --diff or --force.")
        export_with_cache(source, out, checking, as_json)
        return
    report = checking.export(source, fix=fix if fix == "exact" else bool(fix or diff))
    if diff and not as_json:
        with redirect_stdout(sys.stderr):
            show(report, as_json)
        click.echo(report.patch, nl=False)
    else:
        show(report, as_json)
    if report.interrupted:
        sys.exit(INTERRUPTED)
    if report.exported is None or not (report.ok or force):
        remedy = "torch can't export it" if report.exported is None else "--force saves it as it is"
        note(f"nothing was saved: {remedy}")
        if not (fix or diff) and any(finding.fix for finding in report.findings):
            note("--fix may repair it")
        sys.exit(1)

    import pt2kit
    from pt2kit._data.processors.describe import described
    from pt2kit._data.processors.hugging_face import is_pretrained
    from pt2kit._export.repair.repair import program_of

    program = program_of(report, plain_outputs=is_pretrained(source))
    pt2kit.save(described(program, source, checking.processor, checking.task), out)
    note(f"saved {out} ({size(Path(out).stat().st_size)})")


def export_with_cache(source: str, out: str, checking: Checking, as_json: bool) -> None:
    from pt2kit._api.save import save
    from pt2kit._data.processors.hugging_face import is_pretrained
    from pt2kit._export.caches import pretrained_with_cache
    from pt2kit._export.pretrained import pretrained_model

    if not is_pretrained(source):
        raise InputError("--cache needs a Hugging Face model", "Write hf:OWNER/NAME, or a folder.")
    usable = ("processor", "task", "dtype", "rtol", "atol")
    if checking != Checking(**{name: getattr(checking, name) for name in usable}):
        raise InputError(
            "--cache makes its own example",
            "It goes with --processor, --task, --dtype, --rtol and --atol.",
        )
    model = pretrained_model(source, checking.hub, note)
    programs = pretrained_with_cache(model, source, checking.hub, checking.criteria)
    note(f"{type(model).__name__}: with its cache, it gives the scores that it gives with none")
    save(programs, out)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    show(Packed(out, tuple(programs), weights, Path(out).stat().st_size, {}), as_json)
