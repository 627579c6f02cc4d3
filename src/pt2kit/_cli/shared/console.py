"""What the commands print: reports on standard output, and all else on standard error."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from pt2kit._errors import Error
from pt2kit._notices import Progress
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.report import Report
from pt2kit._report.text.terminal import safe, style

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


# The statuses that a shell gives for SIGINT and SIGPIPE.
INTERRUPTED = 130
CLOSED_PIPE = 141


def _echo(text: str, *, err: bool = False) -> None:
    click.echo(text, err=err, color=False if os.environ.get("NO_COLOR") else None)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        from pt2kit._report.text.render import to_json

        click.echo(to_json(report))
    else:
        from pt2kit._report.text.render import coloured_text

        _echo(coloured_text(report))


def note(message: str) -> None:
    _echo(f"{style('note:', 'dim')} {safe(message)}", err=True)


def announce(result: Comparison) -> None:
    """A failure is said at once, since the search for its cause can take minutes."""
    from pt2kit._report.text.comparison import reasons

    if not result.ok and result.comparable:
        where = f" {result.failed_on}" if result.failed_on else ""
        note(f"it fails{where}. {reasons(result)} Looking for the cause.")


def complain(error: Error) -> None:
    hint = "".join(f"\n  {safe(line.strip())}" for line in error.hint.split("\n") if line)
    _echo(f"{style('error:', 'red')} {safe(error.message)}{hint}", err=True)


@contextmanager
def progress(title: str) -> Iterator[Progress]:
    """Gives a function for `progress=`, which draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)

        def update(done: int, total: int | None, stage: str) -> None:
            bar.update(task, completed=done, total=total, description=safe(stage))

        yield update


class Stream(io.FileIO):
    """After its first `failure` it drops what it is given."""

    failure: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return memoryview(data).nbytes


def protect(name: str) -> Stream | None:
    """Put a `Stream` under `sys.stdout` or `sys.stderr`, unless that is a terminal or no file."""
    old = getattr(sys, name)
    if not isinstance(old, io.TextIOWrapper):
        return None
    old.reconfigure(errors="backslashreplace")
    try:
        if old.isatty():
            return None
        stream = Stream(old.fileno(), "w", closefd=False)
    except (OSError, ValueError):
        return None
    text = io.TextIOWrapper(
        io.BufferedWriter(stream), old.encoding, old.errors, line_buffering=True
    )
    setattr(sys, name, text)
    return stream
