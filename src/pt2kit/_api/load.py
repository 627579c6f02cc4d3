"""Programs from files and from memory."""

import sys
from typing import Any

from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._ir.program import Program


def load(source: Any, *, name: str | None = None, trust: bool = False) -> Program:
    """Read a program from a path, bytes, a binary file or an `ExportedProgram`.

    Weights are mapped or shared, not copied, and nothing in the file is executed. `name` picks
    one of several programs. `trust` lets later runs unpickle the weights that need it.
    """
    if isinstance(source, Program):
        return source
    if is_exported(source):
        from pt2kit._bridge.from_exported import from_exported

        return from_exported(source, name or DEFAULT_NAME)
    return Archive(source).program(name, trust=trust)


def load_all(source: Any, *, trust: bool = False) -> dict[str, Program]:
    """Every program in an archive, by name."""
    if isinstance(source, Program) or is_exported(source):
        program = load(source)
        return {program.name: program}
    archive = Archive(source)
    return {
        name: archive.program(name, trust=trust) for name in archive.names or [archive.pick(None)]
    }


def is_exported(source: object) -> bool:
    module = sys.modules.get("torch.export")
    return module is not None and isinstance(source, module.ExportedProgram)
