"""pt2kit.decompose"""

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._deliver import decompose as decomposing


@typed_by_source
def decompose(program: Loadables, *, name: str | None = None, trust: bool = False) -> OneOrMore:
    """Lower the program to Core ATen operators, and make it functional.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        name: Which of several programs to edit. By default, all.
        trust: As for `run`.

    Returns:
        A new `Program`. Each node has the module and source line of the one that it came from.
        Several programs come as a dict, which `save` takes.

    Raises:
        RunError: Torch can't decompose it.

    Example:
        pt2kit.save(pt2kit.decompose("model.pt2"), "core.pt2")
    """
    return ProgramSet(program, name).edited(lambda own: bridge.decompose(own, trust=trust))
