"""pt2kit.expose"""

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._edit import expose as exposing
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors


@typed_by_source
def expose(
    program: Loadables, select: Selectors, *, skip: Selectors = (), name: str | None = None
) -> OneOrMore:
    """Make inner tensors outputs, so that any runtime gives the values that `capture` does.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        select: The selectors of the tensors.
        skip: The selectors of what to leave out.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`, which returns `(original_output, {address: tensor})`. Several programs
        come as a dict, in which those that have none of the tensors are unchanged.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: A tensor lies inside a branch or loop, or the graph is a joint one.

    Example:
        output, tensors = pt2kit.run(pt2kit.expose("model.pt2", "layers.*"))
    """
    programs = ProgramSet(program, name)
    picks, skips = programs.selectors(select), programs.selectors(skip)

    def exposed(own: Program) -> Program:
        if any(picks.values()) and not picks[own.name]:
            return own
        return exposing.expose(own, picks[own.name], skip=skips[own.name])

    return programs.edited(exposed)
