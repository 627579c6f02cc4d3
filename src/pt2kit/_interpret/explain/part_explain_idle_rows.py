"""Linear layers whose backward pass skips the tokens that have no gradient.

One token's score has none at padding, and none at the other tokens once the last attention is
behind. In a language model that is nearly all of the head's rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LINEAR, _ADDMM = torch.ops.aten.linear.default, torch.ops.aten.addmm.default
_MOST_BUSY_SHARE = 0.75  # Above this, gathering the rows costs more than it saves.


class SkippingIdleRows(TorchFunctionMode):
    """It applies to layers whose weight and bias are leaves, and gives those no gradient."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def call() -> Any:
            return func(*args, **(kwargs or {}))

        if func is _LINEAR and not kwargs and _suits(*args):
            return _Product.apply(args[0], args[1].detach(), call)  # type: ignore[no-untyped-call]
        if func is _ADDMM and not kwargs and _suits(args[1], args[2], args[0]):
            return _Product.apply(args[1], args[2].detach().t(), call)  # type: ignore[no-untyped-call]
        return call()


def _suits(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    is_plain = type(weight) is torch.Tensor and weight.layout == torch.strided and weight.dim() == 2
    is_constant = weight.is_leaf and (bias is None or bias.is_leaf)
    is_cast = torch.is_autocast_enabled(rows.device.type)
    return is_plain and is_constant and not is_cast and rows.grad_fn is not None


class _Product(torch.autograd.Function):
    """What `call` gives, which is `rows @ weight.T` and a constant."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, call: Callable[[], torch.Tensor]
    ) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return call().detach()  # A view that is made here couldn't be written to.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient,), (weight,) = gradients, ctx.saved_tensors
        flat = gradient.reshape(-1, gradient.shape[-1])
        busy = ((flat.amax(1) != 0) | (flat.amin(1) != 0)).nonzero()[:, 0]
        if len(busy) > _MOST_BUSY_SHARE * len(flat):
            result = flat @ weight
        else:
            result = flat.new_zeros(len(flat), weight.shape[1])
            result[busy] = flat[busy] @ weight
        return result.view(*gradient.shape[:-1], -1), None, None
