"""pt2kit.nodes"""

from pt2kit._report.analysis.nodes import selected_nodes
from pt2kit._api.load import load
from pt2kit._runtime.bridge.sources import Loadable
from pt2kit._ir.select.selection import Selectors
from pt2kit._report.results.part_results_nodes import NodeInfo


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
