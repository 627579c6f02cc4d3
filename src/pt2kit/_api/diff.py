"""pt2kit.diff"""

from pt2kit._analysis.diff import diff_programs
from pt2kit._api.load import load
from pt2kit._bridge.sources import Loadable
from pt2kit._results.difference import Difference


def diff(old: Loadable, new: Loadable) -> Difference:
    """Say what changed between two programs, without torch.

    Renumbered nodes and moved source lines are not changes.

    Args:
        old: A `Program`, or anything that `load` takes.
        new: The same.

    Returns:
        A `Difference`, which is true if there are any changes.

    Raises:
        ArchiveError: A file can't be read.

    Example:
        for change in pt2kit.diff("model.pt2", pt2kit.decompose("model.pt2")).changes:
            print(change.kind, change.name)
    """
    return diff_programs(load(old), load(new))
