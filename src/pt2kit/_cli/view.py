"""pt2 view, and the --html option of the verbs whose results it can show."""

import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note
from pt2kit._report.text.terminal import safe

if TYPE_CHECKING:
    from pt2kit._ir.program import Program
    from pt2kit._report.results.runs import Generation


html = click.option(
    "--html",
    type=options.PATH,
    help="Save a page that shows the result over the model.",
)


def save_page(path: str | None, program: Any, result: Any, **shown: Any) -> None:
    """Do what --html asks, if it was given."""
    if path is not None:
        from pt2kit._api.view import view

        view(program, result, **shown).save(path)
        note(f"saved the page to {path}")


def save_steps(
    path: str | None, program: "Program", generation: "Generation", processor: str | None
) -> None:
    """The same for a generation, whose tokens the processor names if there is one."""
    tokens = []
    if path is not None and processor:
        from pt2kit._interpret.answers import Words

        words = Words(program, processor)
        tokens = [words.token(number) for number in (*generation.prompt_ids, *generation.ids)]
    save_page(path, program, generation, tokens=tokens)


@options.verb("view")
@click.argument("file", type=options.PATH)
@options.output("Write the page here, and don't open it.")
@options.program_option
@options.ignored_import
def command(file: str, out: str | None, program: str | None, as_json: bool) -> None:
    """Draw a program as one HTML page, and open it in a browser.

    The page needs no network, and holds no weights. Without -o it goes in a temporary folder.
    Each further program of an archive gets a page beside it, such as 'page.encoder.html'.
    """
    import tempfile

    from pt2kit._api.program_set import ProgramSet
    from pt2kit._api.view import view

    first, *others = sorted(
        ProgramSet(file, program).picked.values(), key=lambda own: own.name != "model"
    )
    path = Path(tempfile.mkdtemp(prefix="pt2-"), f"{Path(file).stem}.html") if out is None else out
    view(first).save(path)
    for other in others:
        beside = Path(path).with_suffix("." + re.sub(r"\W", "_", other.name) + ".html")
        view(other).save(beside)
        note(f"saved the page of the program {other.name!r} to {beside}")
    opened = out is None and _open_in_browser(Path(path))
    if out is None and not opened:
        note("found no browser to open the page in")
    click.echo(
        json.dumps({"path": str(path), "opened": opened}, indent=2) if as_json else safe(path)
    )


def _open_in_browser(path: Path) -> bool:
    import webbrowser

    # With no display, Python would start a text browser, which can't run the page.
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    has_screen = sys.platform in ("darwin", "win32") or any(map(os.environ.get, signs))
    return has_screen and webbrowser.open(path.absolute().as_uri())
