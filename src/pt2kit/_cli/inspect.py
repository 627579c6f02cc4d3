"""pt2 inspect"""

import atexit
import gc
from typing import Any

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show
from pt2kit._ir.allocation import paused_collection


@options.verb("inspect")
@click.argument("file", type=options.PATH)
@options.selecting(None)
@click.option(
    "--depth", type=click.IntRange(0), metavar="N", help="Open the module tree this deep."
)
@click.option("--ops", is_flag=True, help="Count the operators.")
@click.option("--weights", is_flag=True, help="List the weights, and what shares storage.")
@click.option("--graph", is_flag=True, help="Print the selection as code, with source lines.")
@options.dims
@options.program_option
@options.ignored_import
def command(file: str, program: str | None, as_json: bool, **choices: Any) -> None:
    """Show a program's inputs, outputs, modules and cost.

    In the module tree, 'layer.0-11 x12' stands for twelve alike, with the figures of one, and '+'
    marks a module with more inside.
    """
    atexit.register(gc.freeze)  # Collecting, now and at exit, would take a tenth of the time.
    with paused_collection():
        from pt2kit._api.inspect import inspect

        show(inspect(file, name=program, **choices), as_json)
