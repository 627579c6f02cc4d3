"""The `pt2` command. Each verb is a module with a `command`, imported only when it is used."""

import importlib
import os
import sys

import click

from pt2kit import __version__
from pt2kit._cli.shared.console import CLOSED_PIPE, INTERRUPTED, complain, note, protect
from pt2kit._errors import Error, first_line
from pt2kit._notices import notices_to
from pt2kit._torch.provenance import our_imports

_JOBS = {
    "Make a file": ("check", "export"),
    "Look inside": ("inspect", "shapes", "view", "audit"),
    "Run and understand": ("run", "generate", "capture", "explain"),
    "Find what went wrong": ("compare", "diff", "reduce"),
    "Change and deliver": ("edit", "pack", "lower"),
}
VERBS = tuple(verb for verbs in _JOBS.values() for verb in verbs)


def _command(verb: str) -> click.Command:
    command: click.Command = importlib.import_module(f"{__name__}.{verb}").command
    return command


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _command(cmd_name) if cmd_name in VERBS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists the verbs by job, in columns that line up from one job to the next."""
        width = max(map(len, VERBS))
        for job, verbs in _JOBS.items():
            rows = [(verb.ljust(width), _command(verb).get_short_help_str(99)) for verb in verbs]
            with formatter.section(job):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> object:
        try:
            with notices_to(note):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            note("interrupted")
            ctx.exit(INTERRUPTED)
        except (Error, OSError, UnicodeError) as error:
            if ctx.params["debug"] or ctx.meta.get("debug"):
                import traceback

                traceback.print_exc()
            complain(_explained(error))
            ctx.exit(2)


def _explained(error: Exception) -> Error:
    """Any file operation can fail for a reason outside pt2kit, such as a full disk."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        place = f": {error.filename!r}" if error.filename else ""
        return Error(f"{error.strerror or first_line(error)}{place}", "--debug shows where.")
    return Error(
        f"a name or a text isn't valid UTF-8: {first_line(error)}",
        "If it is a file's name, rename the file. --debug shows where.",
    )


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
@click.version_option(__version__, prog_name="pt2")
def pt2(debug: bool) -> None:
    """Work with PyTorch exported programs (.pt2 files).

    Exit status: 0 if all is well, 1 if the verb found what it looks for, 2 for bad input.
    """


def main() -> None:
    report = protect("stdout")
    protect("stderr")
    # The user's own modules are found in the working folder, but can't shadow an installed one.
    sys.path.append(os.getcwd())
    try:
        with our_imports():
            pt2(prog_name="pt2")
    except SystemExit:
        if report is None:
            raise
        sys.stdout.flush()
        if report.failure is None:
            raise
        if isinstance(report.failure, BrokenPipeError):
            sys.exit(CLOSED_PIPE)
        complain(Error(f"can't write to standard output: {report.failure.strerror}"))
        sys.exit(2)
