"""Tools for plain `torch.fx` graphs."""

from pt2kit._runtime.bridge.fx_graphs import match_input_names
from pt2kit._runtime.bridge.fx_graphs import rename_node
from pt2kit._runtime.bridge.fx_graphs import retrace
from pt2kit._runtime.bridge.part_bridge_fx_shapes import propagate_shapes

__all__ = ["match_input_names", "propagate_shapes", "rename_node", "retrace"]
