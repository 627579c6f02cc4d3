"""pt2 explain"""

from typing import Any

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, show
from pt2kit._cli.shared.inputs import Feeding, feeding
from pt2kit._report.results.explanation import METHODS


@options.verb("explain")
@click.argument("file", type=options.PATH)
@click.option(
    "--method",
    type=click.Choice(METHODS),
    metavar="METHOD",
    help=f"One of {', '.join(METHODS)}. By default grad-cam for an image, and else "
    "integrated-gradients, or another if that fails the removal test.",
)
@click.option("--target", metavar="CLASS", help="An index or a label. By default, the top answer.")
@click.option(
    "--position",
    type=click.IntRange(0),
    metavar="N",
    help="The token whose scores are explained. By default a masked one, or else the last.",
)
@click.option("--layer", metavar="SELECTOR", help="Grad-CAM's layer, or the lens's blocks.")
@click.option(
    "--n-steps",
    type=click.IntRange(1),
    metavar="N",
    help="The points on the path of integrated gradients. By default, enough to converge.",
)
@click.option("--scores", "output", metavar="OUTPUT", help="The output that holds the scores.")
@feeding
@options.output("Save the attributions as .safetensors, or an image under its map as .png.")
@click.option("--html", type=options.PATH, help="Save a page. It holds the input.")
@options.device
@options.opening
def command(
    file: str,
    target: str | None,
    feeding: Feeding,
    out: str | None,
    html: str | None,
    opening: options.Opening,
    as_json: bool,
    **choices: Any,
) -> None:
    """Show which words or pixels made the model answer as it did.

    \b
    Example:
      pt2 explain sst2.pt2 --text "a lovely film"
    """
    from pt2kit._api.explain import explain, save_explanation, save_page
    from pt2kit._ir.allocation import keep_freed_memory

    program = opening.load(file)
    keep_freed_memory()
    fed = feeding.feed(program)
    result = explain(
        program,
        fed.args,
        fed.kwargs,
        target=int(target) if target and target.isdecimal() else target,
        processor=feeding.processor,
        **choices,
    )
    for path, save in ((out, save_explanation), (html, save_page)):
        if path:
            save(result, path)
            note(f"saved {path}")
    show(result, as_json)
