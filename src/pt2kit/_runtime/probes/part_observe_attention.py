"""The probabilities inside a fused attention operator."""

import math
from typing import Any

import torch

ARGUMENTS = ("query", "key", "value", "attn_mask", "attn_bias", "is_causal", "scale")


def probabilities(
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool | None,
    scale: float | None,
) -> torch.Tensor:
    """The softmax of the masked scores, which a fused attention kernel never hands out."""
    precise = torch.promote_types(query.dtype, torch.float32)
    keys = for_each_head(key, query).to(precise).transpose(-2, -1)
    scores = query.to(precise) @ keys
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores.masked_fill_(future, -math.inf)
    if mask is not None:
        is_flags = mask.dtype is torch.bool
        scores = scores.masked_fill(~mask, -math.inf) if is_flags else scores + mask
    # The fused kernels give zeros, and not NaN, for a row that is masked whole.
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(blind, 0).to(query.dtype)


def for_each_head(shared: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Grouped-query attention shares each key and value among several heads."""
    if query.dim() < 3 or shared.dim() < 3 or not 1 < shared.shape[-3] < query.shape[-3]:
        return shared
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], dim=-3)


class Weighted(torch.autograd.Function):
    """The fused result as it is, with the gradient that it implies for the probabilities."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, probs: torch.Tensor, value: torch.Tensor) -> Any:
        ctx.save_for_backward(value)
        ctx.dtype = probs.dtype
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,), (value,) = gradients, ctx.saved_tensors
        values = for_each_head(value, gradient).to(gradient.dtype).transpose(-2, -1)
        return gradient, (gradient @ values).to(ctx.dtype), None
