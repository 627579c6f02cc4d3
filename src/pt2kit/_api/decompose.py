"""pt2kit.decompose"""

from pt2kit._api.load import load
from pt2kit._bridge import decompose as bridge
from pt2kit._bridge.sources import Loadable
from pt2kit._ir.program import Program


def decompose(program: Loadable, *, trust: bool = False) -> Program:
    """Lower the program to Core ATen operators, and make it functional.

    Args:
        program: A `Program`, or anything that `load` takes.
        trust: As for `run`.

    Returns:
        A new `Program`. Each node has the module and source line of the one that it came from.

    Raises:
        RunError: Torch can't decompose it.

    Example:
        pt2kit.save(pt2kit.decompose("model.pt2"), "core.pt2")
    """
    return bridge.decompose(load(program), trust=trust)
