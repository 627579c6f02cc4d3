"""pt2 check"""

import sys
from typing import Any

import click

import pt2kit
from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.checking import checking
from pt2kit._cli.shared.console import INTERRUPTED, progress, show
from pt2kit._data.user_code import import_all


@options.verb("check")
@click.argument("source")
@checking
@view.html
def command(
    source: str, imports: tuple[str, ...], html: str | None, as_json: bool, **choices: Any
) -> None:
    """Find every reason why a model won't export, or exports wrongly.

    SOURCE is script.py:func, hf:ID or a model's folder. The function returns (model, args), and
    then, if needed, kwargs, dynamic_shapes and more_inputs. Exits 1 if anything is found.
    """
    import_all(imports)
    with progress("Checking") as update:
        report = pt2kit.check(source, progress=update, **choices)
    view.save_page(html, None, report)
    show(report, as_json)
    if report.interrupted:
        sys.exit(INTERRUPTED)
    sys.exit(0 if report.ok else 1)
