"""Tools for plain `torch.fx` graphs."""

from pt2kit._bridge.fx_shapes import propagate_shapes

__all__ = ["propagate_shapes"]
