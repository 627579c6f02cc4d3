"""pt2kit.rename"""

from collections.abc import Callable, Mapping

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._edit import rename as renaming
from pt2kit._edit.part_edit_naming import report_moves
from pt2kit._errors import InputError
from pt2kit._ir.program import Program


@typed_by_source
def rename(program: Loadables, names: Mapping[str, str], *, name: str | None = None) -> OneOrMore:
    """Rename inputs, outputs or values.

    Whatever held a new name moves to the next free numbered one, and each such move is logged as
    a warning.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        names: The new name for each old one. `input:`, `output:` or `%` before an old name says
            which is meant.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`. Several come as a dict, and each has taken the names that are its own.

    Raises:
        NotFoundError: Nothing has an old name.
        InputError: A new name isn't valid.

    Example:
        renamed = pt2kit.rename("model.pt2", {"input_ids": "tokens"})
    """
    return rename_all(ProgramSet(program, name), names, lambda _, moves: report_moves(moves))


def rename_all(
    programs: ProgramSet,
    names: Mapping[str, str],
    on_moves: Callable[[str, dict[str, str]], object],
    like: ProgramSet | None = None,
) -> OneOrMore:
    """Each program also takes the input names of its namesake in `like`, or of the only one."""
    if not isinstance(names, Mapping):
        raise InputError("names must be a dict of old names to new ones")
    shares = programs.shares(names, lambda own, old: renaming.meaning_of(own, str(old)))

    def renamed(own: Program) -> Program:
        wanted = {old: names[old] for old in shares[own.name]}
        if like is not None:
            pattern = like.all.get(own.name) or next(iter(like.all.values()))
            wanted = renaming.names_like(own, pattern) | wanted
        if not wanted:
            return own
        result, moves = renaming.rename_with_moves(own, wanted)
        on_moves(own.name, moves)
        return result

    return programs.edited(renamed)
