"""pt2kit.diff"""

from typing import Any

from pt2kit._analysis.diff import diff_programs
from pt2kit._api.load import load
from pt2kit._results.difference import Difference


def diff(old: Any, new: Any) -> Difference:
    """What changed between two programs, or anything that `load` takes, without torch.

    Renumbered nodes and moved source lines are not changes. The result is true if there are any.
    """
    return diff_programs(load(old), load(new))
