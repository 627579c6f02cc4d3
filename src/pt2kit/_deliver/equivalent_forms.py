"""Other ways to write an operator: torch's decompositions, and then a few of our own.

A form need not hold for every argument, since the judge passes or drops each use of it.
"""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from pt2kit._ir.graph import policy
from pt2kit._torch.live_graph import decompositions_of

Pair = list[int]


class Form(Struct, frozen=True):
    """`function` takes the operator's arguments. `description` follows "is now"."""

    description: str
    function: Callable[..., Any]


def forms_of(target: str) -> list[Form]:
    """The forms to try for an operator, in order."""
    name = policy.split_operator(target)
    theirs = decompositions_of(*name) if name else []
    forms = [Form("torch's decomposition of it", function) for function in theirs]
    return forms + ([_OURS[target]] if target in _OURS else [])


def _pool_with_divisor(pool: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    def rescaled(
        x: Tensor,
        kernel_size: Pair,
        stride: Pair | None = None,
        padding: Pair | int = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if divisor_override is None:
            raise NotImplementedError  # This form only takes the override out.
        window = list(kernel_size) * (rank // len(kernel_size))
        mean = pool(x, kernel_size, stride or kernel_size, padding, ceil_mode, True)
        return mean * (torch.Size(window).numel() / divisor_override)

    return rescaled


def _count_below(
    edges: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,  # A count doesn't depend on the order.
) -> Tensor:
    edges = edges if edges.dim() == 1 else edges.unsqueeze(-2)
    values = values.unsqueeze(-1)
    # Written as "not above", a NaN comes after every edge, as it does in torch.
    above = edges > values if right or side == "right" else edges >= values
    count = torch.logical_not(above).to(torch.int64).sum(-1)
    return count.to(torch.int32) if out_int32 else count


def _bucket(values: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return _count_below(edges, values, **options)


def _round_scaled(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return torch.round(x * scale) / scale if decimals >= 0 else torch.round(x / scale) * scale


def _log_add_exp(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y) + torch.log(1 + torch.exp(-torch.abs(x - y)))


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    return torch.sqrt(x * x + y * y)


_RESCALED = "a plain average, rescaled"
_COUNTED = "a count of the edges below each value"
_OURS = {
    "aten.avg_pool2d.default": Form(_RESCALED, _pool_with_divisor(functional.avg_pool2d, 2)),
    "aten.avg_pool3d.default": Form(_RESCALED, _pool_with_divisor(functional.avg_pool3d, 3)),
    "aten.searchsorted.Tensor": Form(_COUNTED, _count_below),
    "aten.bucketize.Tensor": Form(_COUNTED, _bucket),
    "aten.round.decimals": Form("a rounding to whole numbers, rescaled", _round_scaled),
    "aten.logaddexp.default": Form("max(x, y) + log(1 + exp(-|x - y|))", _log_add_exp),
    "aten.hypot.default": Form("sqrt(x * x + y * y)", _hypot),
}
