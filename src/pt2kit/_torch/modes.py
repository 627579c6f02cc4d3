"""The modes that a thread can be in, which change what an operator does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeGuard

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C


def is_plain_values(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a dense tensor on any real device, whose bytes are its values."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    if value.layout is not torch.strided or value.is_meta:
        return False
    return not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """The same, in the CPU's memory."""
    return is_plain_values(value) and value.is_cpu


class Watching(TorchDispatchMode):
    """Shows `watch` each operator that runs, by name, with its arguments and its result."""

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[str, object, object], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        self._watch(str(func), (args, kwargs), result)
        return result


@contextmanager
def full_float32() -> Iterator[None]:
    """On a GPU, convolutions round float32 to 10 bits by default, and products may be told to."""
    backends: Any = torch.backends
    owners = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [owner.fp32_precision for owner in owners]
    # Torch has two sets of switches. The older set both, and can't be read if the two disagree.
    products, convolutions = "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    _C._set_cudnn_allow_tf32(False)  # The public switch refuses once torch's test tools are loaded.
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        _C._set_cudnn_allow_tf32(convolutions)
        for owner, setting in zip(owners, before, strict=True):
            owner.fp32_precision = setting


def below_autograd() -> AbstractContextManager[object]:
    """Skips autograd's kernels, for a run in which they would record nothing."""
    guard: AbstractContextManager[Any] = _C._AutoDispatchBelowAutograd()
    return guard


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Otherwise vmap warns at each call of an operator that it has to loop over."""
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)
