"""pt2kit.expose"""

from pt2kit._api.load import load
from pt2kit._bridge.sources import Loadable
from pt2kit._edit import expose as edit
from pt2kit._ir.program import Program
from pt2kit._ir.selection import Selectors


def expose(program: Loadable, select: Selectors, *, skip: Selectors = ()) -> Program:
    """Make inner tensors outputs, so that any runtime gives the values that `capture` does.

    Args:
        program: A `Program`, or anything that `load` takes.
        select: The selectors of the tensors.
        skip: The selectors of what to leave out.

    Returns:
        A new `Program`, which returns `(original_output, {address: tensor})`.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: A tensor lies inside a branch or loop, or the graph is a joint one.

    Example:
        output, tensors = pt2kit.run(pt2kit.expose("model.pt2", "layers.*"))
    """
    return edit.expose(load(program), select, skip=skip)
