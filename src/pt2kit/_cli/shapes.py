"""pt2 shapes"""

import click

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show
from pt2kit._cli.shared.feeding import Feeding, feeding


@options.verb("shapes")
@click.argument("file", type=options.PATH)
@options.selecting("%*")
@click.option("--run", "real", is_flag=True, help="Run the program. --input implies this.")
@click.option("--fake", is_flag=True, help="Run it without arithmetic and without its weights.")
@feeding
@options.device
@options.opening
def command(
    file: str,
    select: tuple[str, ...],
    skip: tuple[str, ...],
    real: bool,
    fake: bool,
    feeding: Feeding,
    device: str | None,
    opening: options.Opening,
    as_json: bool,
) -> None:
    """Give every value's shape, dtype, stride and quantisation.

    By default they come from the file's own formulas, at the sizes that --dim gives.
    """
    from pt2kit._api.shapes import shapes
    from pt2kit._results.shapes import ShapesReport

    program = opening.load(file)
    if feeding.is_given or (real and not fake):
        fed = feeding.feed(program)
        specs = shapes(
            program, fed.args, fed.kwargs, select=select, skip=skip, fake=fake, device=device
        )
        source = f"a {'fake' if fake else 'real'} run on {fed.source}"
    else:
        specs = shapes(
            program, select=select, skip=skip, fake=fake, dims=feeding.dims, device=device
        )
        source = "a fake run" if fake else "the file's own sizes"
    show(ShapesReport(source, dict(specs)), as_json)
