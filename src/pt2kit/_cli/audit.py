"""pt2 audit"""

import sys

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show


@options.verb("audit")
@click.argument("file", type=options.PATH)
def command(file: str, as_json: bool) -> None:
    """Say what a file would execute, leaks and needs.

    Nothing in the file is run. Exits 1 if stock torch would run code from it, or if it is damaged.
    """
    from pt2kit._report.analysis.audit import audit

    report = audit(file)
    show(report, as_json)
    sys.exit(0 if report.ok else 1)
