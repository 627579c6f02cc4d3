"""The memory behind tensors."""

import ctypes
import warnings
from functools import cache
from typing import Any

import torch

_C: Any = torch._C
_ALIGNMENT = 64


def in_vmap() -> bool:
    return _C._functorch.maybe_current_level() is not None


def storage_id(value: object) -> int:
    """Equal for tensors that share a storage. Zero for anything that has none."""
    try:
        return _C._storage_id(value) if isinstance(value, torch.Tensor) else 0
    except (RuntimeError, NotImplementedError):  # Sparse tensors and functorch's wrappers.
        return 0


def version(tensor: torch.Tensor) -> int:
    """How many times the tensor has been written to."""
    return tensor._version


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def unbatched(value: object) -> Any:
    """A value from inside vmap or jvp as an ordinary tensor, with any mapped axis first."""
    while isinstance(value, torch.Tensor) and _C._functorch.is_functorch_wrapped_tensor(value):
        axis = _C._functorch.maybe_get_bdim(value)
        value = _C._functorch.get_unwrapped(value)
        value = value.movedim(axis, 0) if axis > 0 else value
    return value


def with_sign_bits(tensor: torch.Tensor, conjugate: bool, negative: bool) -> torch.Tensor:
    if conjugate:
        _C._set_conj(tensor, True)
    if negative:
        _C._set_neg(tensor, True)
    return tensor


def wrap_bytes(data: memoryview) -> torch.UntypedStorage:
    """A storage over the bytes, which must not be written to. Misaligned ones are copied."""
    if not data:
        return torch.UntypedStorage()
    if torch.is_warn_always_enabled():
        tensor = _quietly_from_buffer(data)
    else:
        _spend_warning()
        tensor = torch.frombuffer(data, dtype=torch.uint8)
    # Kernels sum in another order at another alignment, which would change the last bits.
    return (tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor).untyped_storage()


def _quietly_from_buffer(data: memoryview) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that the buffer is read-only.
        return torch.frombuffer(data, dtype=torch.uint8)


@cache
def _spend_warning() -> None:
    """Torch warns only once, and silencing it for each weight costs more than mapping one."""
    _quietly_from_buffer(memoryview(b"\0"))


class LiveStorage:
    """A live tensor's storage, as the IR sees one."""

    __slots__ = ("nbytes", "untyped")

    def __init__(self, untyped: torch.UntypedStorage) -> None:
        self.untyped = untyped
        self.nbytes = untyped.nbytes()

    def view(self) -> memoryview:
        if not self.nbytes:
            return memoryview(b"")
        host = self.untyped.cpu()
        array: Any = (ctypes.c_ubyte * self.nbytes).from_address(host.data_ptr())
        array.owner = host
        return memoryview(array).cast("B").toreadonly()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiveStorage) and other.untyped._cdata == self.untyped._cdata

    def __hash__(self) -> int:
        return hash(self.untyped._cdata)
