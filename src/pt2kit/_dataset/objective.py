"""An objective such as `logits[:, 281]`, as one loss for each row."""

from collections.abc import Callable
from typing import Any

import torch

from pt2kit._dataset.rows import Batching
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._runtime.objective import parse_objective
from pt2kit._torch.pytree import tree_leaves


def row_objective(program: Program, text: str) -> Callable[[Any, Any], torch.Tensor]:
    """The objective is applied to each row, as to a batch of one."""
    objective, batching = parse_objective(program, text), Batching(program)
    shapes = [port.spec.shape for port in program.outputs]
    has_rows = [bool(shape) and str(shape[0]) in batching.terms for shape in shapes]

    def losses(output: Any, _: Any) -> torch.Tensor:
        if batching.fixed == 1:
            return objective(output)
        pairs = zip(tree_leaves(output), has_rows, strict=False)
        split = [leaf.split(1) if own else () for leaf, own in pairs]
        if not any(split):
            raise InputError(
                f"{text!r} needs an output whose first axis is the batch",
                "Give --grad script.py:func, which returns one loss for each row.",
            )
        rows = range(max(map(len, split)))
        return torch.stack([objective([s[row] if s else None for s in split]) for row in rows])

    return losses
