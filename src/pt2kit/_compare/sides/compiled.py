"""A callable that stands for a program, and shows only its outputs: what a back end makes."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from pt2kit._compare.outputs import named_leaves
from pt2kit._compare.sides.program import ProgramSide
from pt2kit._compare.sides.protocol import Arguments, Ending, Player, Side, Visit
from pt2kit._runtime.containers import unflatten


class CompiledSide(Side, Player):
    """`function` takes the inputs as `like` does. It gets copies, on that program's device."""

    def __init__(self, like: ProgramSide, function: Callable[..., Any]) -> None:
        self._like = like
        self._function = function
        self.is_random = like.is_random
        self.is_quantized = like.is_quantized

    def player(self, addresses: Collection[str]) -> Player:
        return self

    def play(self, call: Arguments, visit: Visit) -> Ending:
        device = self._like.options.device
        leaves = (
            leaf.to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in self._like.leaves(call)
        )
        args, kwargs = unflatten(self._like.program.in_tree, leaves)
        return Ending(named_leaves(self._function(*args, **kwargs)))
