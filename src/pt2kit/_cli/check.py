"""pt2 check"""

import sys

import click

from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.checking import Checking, checking
from pt2kit._cli.shared.console import INTERRUPTED, show


@options.verb("check")
@click.argument("source")
@checking
@view.html
def command(source: str, checking: Checking, html: str | None, as_json: bool) -> None:
    """Find every reason why a model won't export, or exports wrongly.

    SOURCE is script.py:func, hf:ID or a model's folder. The function returns (model, args), and
    then, if needed, kwargs, dynamic_shapes and more_inputs. Exits 1 if anything is found.
    """
    report = checking.check(source)
    view.save_page(html, None, report)
    show(report, as_json)
    if report.interrupted:
        sys.exit(INTERRUPTED)
    sys.exit(0 if report.ok else 1)
