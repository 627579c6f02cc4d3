"""What outlined code calls in the place of `if` and `for`: Python's own where the test or the count
is known, and else an operator of the graph that holds the model's code, traced as it stands.
"""

from pt2kit._export.repair.control_flow.blocks import UNSET, DynamicList
from pt2kit._export.repair.control_flow.conditions import (
    branch,
    choice,
    cond,
    flag,
    junction,
    negation,
    picked,
)
from pt2kit._export.repair.control_flow.loops import (
    as_list,
    collected,
    extreme,
    items,
    loop,
    while_loop,
)

__all__ = [
    "UNSET",
    "DynamicList",
    "as_list",
    "branch",
    "choice",
    "collected",
    "cond",
    "extreme",
    "flag",
    "items",
    "junction",
    "loop",
    "negation",
    "picked",
    "while_loop",
]
