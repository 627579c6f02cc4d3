"""pt2kit.diff and pt2kit.nodes"""

from pt2kit._api.load import load
from pt2kit._api.program_set import Loadables, ProgramSet
from pt2kit._archive.source import Loadable
from pt2kit._ir.select.selection import Selectors
from pt2kit._report.analysis.diff import diff_archives
from pt2kit._report.analysis.nodes import selected_nodes
from pt2kit._report.results.archives import Difference
from pt2kit._report.results.summary import NodeInfo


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


def nodes(
    program: Loadable, select: Selectors | None = None, *, skip: Selectors = ()
) -> tuple[NodeInfo, ...]:
    """List the program's operator calls, those in subgraphs too, without torch.

    Args:
        program: A `Program`, or anything that `load` takes.
        select: By default, every node. A module picks all the nodes inside it, an input or a
            weight those that read it, and any other selector those that make its values.
        skip: The selectors of the nodes to leave out.

    Returns:
        A `NodeInfo` for each, in order of execution. A node with subgraphs comes after theirs.

    Raises:
        NotFoundError: A selector picks nothing.

    Example:
        for node in pt2kit.nodes("model.pt2", "op:linear"):
            print(node.module, node.arguments["weight"].spec)
    """
    return selected_nodes(load(program), select, skip)
