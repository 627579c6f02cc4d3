"""The modes that a thread can be in, which change what an operator does."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

import torch
from torch.autograd import forward_ad

from pt2kit._torch.memory import in_vmap

_C: Any = torch._C


def plain_settings() -> Hashable | None:
    """The settings that results depend on, or None if something intercepts or recasts operators."""
    is_intercepted = (
        _C._len_torch_dispatch_stack()
        or _C._len_torch_function_stack()
        or _C._is_tracing()
        or in_vmap()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )
    if is_intercepted:
        return None
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        _C._get_mkldnn_enabled(),
    )


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a dense tensor in the CPU's memory, whose bytes are its values."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    if value.layout is not torch.strided or not value.is_cpu:
        return False
    return not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())


def below_autograd() -> AbstractContextManager[Any]:
    """Skips autograd's kernels, for a run in which they would record nothing."""
    guard: AbstractContextManager[Any] = _C._AutoDispatchBelowAutograd()
    return guard
