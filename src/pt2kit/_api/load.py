"""pt2kit.load and pt2kit.load_all"""

import dataclasses
from typing import cast

from msgspec import structs

from pt2kit._archive.reader import DEFAULT_NAME, Archive
from pt2kit._archive.source import Loadable, Readable, is_exported
from pt2kit._ir.program import Program


def load(source: Loadable, *, name: str | None = None, trust: bool = False) -> Program:
    """Read a program. Weights are mapped or shared, not copied, and nothing in the file is run.

    Args:
        source: A path, bytes, a binary file or an `ExportedProgram`. A `Program` is returned as
            it is, unless `trust` is new to it.
        name: Which of several programs in the archive.
        trust: Lets later runs unpickle the weights that need it, which runs code from the file.

    Returns:
        A `Program`.

    Raises:
        ArchiveError: The file is missing, damaged or unsafe, or uses something unsupported.
        InputError: `source` is none of the above.

    Example:
        program = pt2kit.load("model.pt2")
    """
    if isinstance(source, Program):
        return _trusted(source) if trust else source
    if is_exported(source):
        from pt2kit._runtime.bridge.from_exported import from_exported

        return from_exported(source, name or DEFAULT_NAME)
    return Archive(cast(Readable, source)).program(name, trust=trust)


def _trusted(program: Program) -> Program:
    """A trusting copy. It is kept, so that its plans and weights serve the next call too."""
    if program.origin.trusted:
        return program
    origin = structs.replace(program.origin, trusted=True)
    return program.memo("trusted", lambda: dataclasses.replace(program, origin=origin))


def load_all(source: Loadable, *, trust: bool = False) -> dict[str, Program]:
    """Read every program in an archive.

    Args:
        source: Anything that `load` takes.
        trust: As for `load`.

    Returns:
        The programs by name.

    Raises:
        ArchiveError: As for `load`.

    Example:
        names = list(pt2kit.load_all("model.pt2"))
    """
    if isinstance(source, Program) or is_exported(source):
        program = load(source, trust=trust)
        return {program.name: program}
    archive = Archive(cast(Readable, source))
    names = archive.names or [archive.pick(None)]
    return {name: archive.program(name, trust=trust) for name in names}
