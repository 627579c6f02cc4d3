"""pt2 export"""

import sys
from pathlib import Path

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.checking import Checking, checking
from pt2kit._cli.shared.console import INTERRUPTED, note, show
from pt2kit._render.terminal import size


@options.verb("export")
@click.argument("source")
@options.output("The archive to write.", required=True)
@click.option("--force", is_flag=True, help="Save even a program that has silent faults.")
@checking
def command(source: str, out: str, force: bool, checking: Checking, as_json: bool) -> None:
    """Check a model, and save its program if it passed.

    SOURCE is as for `pt2 check`. Exits 1 if nothing was saved.

    \b
    Example:
      pt2 export hf:microsoft/resnet-50 -o resnet.pt2
    """
    report = checking.check(source)
    show(report, as_json)
    if report.interrupted:
        sys.exit(INTERRUPTED)
    if report.exported is None or not (report.ok or force):
        remedy = "torch can't export it" if report.exported is None else "--force saves it as it is"
        note(f"nothing was saved: {remedy}")
        sys.exit(1)

    import pt2kit
    from pt2kit._inputs.hub.processors import is_pretrained

    pt2kit.save(report.exported, out, plain_outputs=is_pretrained(source))
    note(f"saved {out} ({size(Path(out).stat().st_size)})")
