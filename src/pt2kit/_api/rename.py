"""pt2kit.rename"""

from collections.abc import Mapping

from pt2kit._api.load import load
from pt2kit._bridge.sources import Loadable
from pt2kit._edit import rename as edit
from pt2kit._ir.program import Program


def rename(program: Loadable, names: Mapping[str, str]) -> Program:
    """Rename inputs, outputs or values.

    Whatever held a new name moves to the next free numbered one, and each such move is logged as
    a warning.

    Args:
        program: A `Program`, or anything that `load` takes.
        names: The new name for each old one. `input:`, `output:` or `%` before an old name says
            which is meant.

    Returns:
        A new `Program`.

    Raises:
        NotFoundError: Nothing has an old name.
        InputError: A new name isn't valid.

    Example:
        renamed = pt2kit.rename("model.pt2", {"input_ids": "tokens"})
    """
    return edit.rename(load(program), names)
