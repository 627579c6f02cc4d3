"""pt2kit.inspect"""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from pt2kit._analysis.summary import summarize_program
from pt2kit._api.load import is_exported, load
from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors
from pt2kit._results.summary import Summary


def inspect(
    source: Any,
    *,
    name: str | None = None,
    select: Selectors = (),
    skip: Selectors = (),
    depth: int | None = None,
    dims: Mapping[Any, int] | None = None,
    ops: bool = False,
    weights: bool = False,
    graph: bool = False,
) -> Summary:
    """Describe a program, or anything that `load` takes, without torch and without its weights.

    Costs are for the sizes seen at export, unless `dims` gives others. `depth`, `ops`, `weights`
    and `graph` choose what the result prints, and `graph` also fills in its `code`.
    """
    sections = tuple(s for s, on in (("ops", ops), ("weights", weights), ("graph", graph)) if on)
    if isinstance(source, Program) or is_exported(source):
        return summarize_program(load(source), select, skip, depth, dims, sections)
    archive = Archive(source)
    compiled = archive.compiled_metadata()
    if compiled and not archive.names:
        return Summary(archive.source.path, next(iter(compiled)), compiled=compiled)
    if name is None and archive.names and DEFAULT_NAME not in archive.names:
        name = archive.names[0]
    summary = summarize_program(archive.program(name), select, skip, depth, dims, sections)
    return structs.replace(summary, programs=tuple(archive.names), compiled=compiled)
