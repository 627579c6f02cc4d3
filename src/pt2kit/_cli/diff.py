"""pt2 diff"""

import sys

import click

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show


@options.verb("diff")
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@view.html
@options.program_option
@options.ignored_import
def command(old: str, new: str, html: str | None, program: str | None, as_json: bool) -> None:
    """Show what changed between two files, without running them.

    Exits 1 if they differ in anything but numbering and source lines.
    """
    from pt2kit._api.diff import diff
    from pt2kit._api.program_set import ProgramSet

    after = ProgramSet(new, program).picked
    difference = diff(ProgramSet(old, program).picked, after)
    changed = [change.program for change in difference.changes if change.program in after]
    shown = after[changed[0]] if changed else next(iter(after.values()))
    view.save_page(html, shown, difference, facts={"old file": old})
    show(difference, as_json)
    sys.exit(0 if difference.ok else 1)
