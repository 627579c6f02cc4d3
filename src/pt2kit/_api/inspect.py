"""pt2kit.inspect"""

from typing import cast

from msgspec import structs

from pt2kit._api.load import load
from pt2kit._api.program_set import ProgramSet
from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._archive.source import Loadable, Readable, is_exported
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.sizes.constraints import DimKey, Dims
from pt2kit._report.analysis.summary import summarize_program
from pt2kit._report.results.summary import Summary


def inspect(
    source: Loadable,
    *,
    name: str | None = None,
    select: Selectors = (),
    skip: Selectors = (),
    depth: int | None = None,
    dims: Dims | None = None,
    ops: bool = False,
    weights: bool = False,
    graph: bool = False,
) -> Summary:
    """Describe a program, without torch and without reading its weights.

    Args:
        source: A `Program`, or anything that `load` takes.
        name: Which of several programs in the archive. By default, all.
        select: The selectors of the modules to describe. By default, all.
        skip: The selectors of what to leave out.
        depth: How many levels of modules the result prints.
        dims: The sizes to count costs for, such as `{"input_ids:0": 4}`. By default, those seen
            at export.
        ops: Print the table of operators.
        weights: Print the table of weights.
        graph: Print the graph as code, and fill in the result's `code`.

    Returns:
        A `Summary` of the first program, or of `model`. Its `others` has the rest.

    Raises:
        ArchiveError: The file can't be read.
        NotFoundError: A selector picks nothing.
        InputError: The program can't take those sizes.

    Example:
        print(pt2kit.inspect("model.pt2").flops)
    """
    sections = tuple(s for s, on in (("ops", ops), ("weights", weights), ("graph", graph)) if on)
    if isinstance(source, Program) or is_exported(source):
        return summarize_program(load(source), select, skip, depth, dims, sections)
    archive = Archive(cast(Readable, source))
    compiled = archive.compiled_metadata()
    if compiled and not archive.names:
        return Summary(archive.source.path, next(iter(compiled)), compiled=compiled)
    names = sorted(archive.names, key=lambda own: own != DEFAULT_NAME)
    if name is not None or len(names) < 2:
        names = [archive.pick(name)]
    programs = ProgramSet({own: archive.program(own) for own in names})
    picks, skips = programs.selectors(select), programs.selectors(skip)
    sizes = programs.sizes(dict[DimKey, int]((dims or {}).items()))
    first, *others = (
        structs.replace(
            summarize_program(program, picks[own], skips[own], depth, sizes[own], sections),
            programs=tuple(archive.names),
        )
        for own, program in programs.all.items()
        if picks[own] or not any(picks.values())
    )
    return structs.replace(first, compiled=compiled, others=tuple(others))
