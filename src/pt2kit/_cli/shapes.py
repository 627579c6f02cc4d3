"""pt2 shapes"""

from functools import partial

import click
from msgspec import structs

from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import show
from pt2kit._cli.shared.inputs import Feeding, feeding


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
    from pt2kit._api.program_set import ProgramSet
    from pt2kit._api.shapes import shapes
    from pt2kit._report.results.runs import ShapesReport

    # Inputs suit one program only.
    given = {"model": opening.load(file)} if feeding.is_given else opening.load_all(file)
    programs = ProgramSet(given)
    picks, skips = programs.selectors(select), programs.selectors(skip)
    sizes = programs.sizes(feeding.dims)
    reports: dict[str, ShapesReport] = {}
    for name in sorted(filter(picks.get, given), key=lambda own: own != "model"):
        program = programs.all[name]
        find = partial(
            shapes, program, select=picks[name], skip=skips[name], fake=fake, device=device
        )
        if feeding.is_given or (real and not fake):
            fed = structs.replace(feeding, dims=sizes[name]).feed(program)
            specs = find(fed.args, fed.kwargs)
            source = f"a {'fake' if fake else 'real'} run on {fed.source}"
        else:
            specs = find(dims=sizes[name])
            source = "a fake run" if fake else "the file's own sizes"
        if len(given) > 1 and not reports:
            source += f", for the program {name!r}"
        reports[name] = ShapesReport(source, dict(specs))
    first = reports.pop(next(iter(reports)))
    show(structs.replace(first, others=reports), as_json)
