"""Tools for plain `torch.fx` graphs."""

from pt2kit._runtime.bridge.fx_graphs import (
    match_input_names,
    propagate_shapes,
    rename_node,
    retrace,
)

__all__ = ["match_input_names", "propagate_shapes", "rename_node", "retrace"]
