"""pt2 check"""

import sys
from typing import Any

import click

import pt2kit
from pt2kit._cli import view
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import INTERRUPTED, progress, show
from pt2kit._data.processors.tasks import AUTO_CLASSES, DTYPES
from pt2kit._data.user_code import import_all

checking = options.together(
    click.option("--strict", is_flag=True, help="Judge strict export, which uses dynamo."),
    click.option("--decompose", is_flag=True, help="Also judge lowering to core ATen."),
    options.tolerances,
    click.option("--text", multiple=True, help="Text for the example. Repeat it for a batch."),
    click.option("--image", multiple=True, metavar="FILE", help="Likewise, an image."),
    click.option(
        "--processor", metavar="hf:ID", help="The model whose processor reads --text and --image."
    ),
    click.option(
        "--task",
        type=click.Choice(list(AUTO_CLASSES)),
        metavar="TASK",
        help=f"Load hf:ID for this task: {', '.join(AUTO_CLASSES)}.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(DTYPES),
        default="float32",
        help="Load hf:ID in this dtype. auto is the checkpoint's own.",
    ),
    options.dim("The range of a size of hf:ID, such as input_ids:1=2..128.", ranges=True),
    options.import_option,
)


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
