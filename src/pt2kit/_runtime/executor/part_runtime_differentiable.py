"""Stand-ins for operators that autograd can't go through. They give the same values."""

from collections.abc import Callable
from typing import Any

import torch

from pt2kit._ir.graph.aliasing import SPLITS
from pt2kit._ir.graph.nodes import Node
from pt2kit._runtime.tensors import copy_with_strides


def differentiable(node: Node, call: Callable[..., Any], is_written: bool) -> Callable[..., Any]:
    if node.target == "aten.copy.default":
        return _copy
    if node.op in SPLITS and is_written:
        return lambda base, *args, **kwargs: _separate_views(base, call(base, *args, **kwargs))
    return call


def _copy(self: torch.Tensor, src: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return copy_with_strides(self.detach()).copy_(src)


def _separate_views(base: torch.Tensor, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """Autograd forbids writing to one of several views that were made together."""
    return [base.as_strided(p.shape, p.stride(), p.storage_offset()) for p in pieces]
