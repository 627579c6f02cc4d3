"""Tools for plain `torch.fx` graphs."""

from pt2kit._bridge.fx_edits import match_input_names, rename_node, retrace
from pt2kit._bridge.fx_shapes import propagate_shapes

__all__ = ["match_input_names", "propagate_shapes", "rename_node", "retrace"]
