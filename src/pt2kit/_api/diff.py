"""pt2kit.diff"""

from pt2kit._report.analysis.diff import diff_archives
from pt2kit._api.program_set import Loadables, ProgramSet
from pt2kit._report.results.part_results_difference import Difference


def diff(old: Loadables, new: Loadables, *, name: str | None = None) -> Difference:
    """Say what changed between two programs or archives, without torch.

    Renumbered nodes and moved source lines are not changes.

    Args:
        old: Anything that `load` takes, or `{name: program}`.
        new: The same.
        name: Which of several programs to look at. By default, all, paired by name.

    Returns:
        A `Difference`, with the `changes`. It is `ok`, and true, if there are none.

    Raises:
        ArchiveError: A file can't be read.

    Example:
        for change in pt2kit.diff("model.pt2", pt2kit.decompose("model.pt2")).changes:
            print(change.kind, change.name)
    """
    return diff_archives(ProgramSet(old, name).picked, ProgramSet(new, name).picked)
