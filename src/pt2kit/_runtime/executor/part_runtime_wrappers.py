"""Higher-order operators that wrap one operator: effects, functional mutation, `out_dtype`."""

from collections.abc import Callable
from typing import Any

import torch

from pt2kit._torch.dispatcher import Kernel, call_with_out_dtype


def with_effects(token: Any, kernel: Kernel, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    if kernel.written:
        raise ValueError("an operator with effects may not write to its arguments")
    result = kernel.call(*args, **kwargs)
    return (token, *result) if isinstance(result, tuple) else (token, result)


def out_dtype(kernel: Kernel, dtype: torch.dtype, /, *args: Any) -> tuple[Any, ...]:
    if kernel.written:
        raise ValueError("out_dtype takes no operator that writes to its arguments")
    return (call_with_out_dtype(kernel, dtype, *args),)


def auto_functionalized(kernel: Kernel, /, **kwargs: Any) -> tuple[Any, ...]:
    copies = {name: _copy(kwargs.get(name)) for name in kernel.written}
    return (*_as_tuple(kernel.call(**kwargs | copies)), *copies.values())


def auto_functionalized_v2(kernel: Kernel, /, **kwargs: Any) -> tuple[Any, ...]:
    """Each written argument is described as a view of one of `_all_bases`."""
    bases = _copy(kwargs.pop("_all_bases", []))

    def view(prefix: str) -> Any:
        index = kwargs.pop(f"{prefix}_base_index")
        if index is None:
            return None
        kwargs.pop(f"{prefix}_alias", None)
        if f"{prefix}_storage_offset" in kwargs:
            geometry = (
                kwargs.pop(f"{prefix}_{part}") for part in ("size", "stride", "storage_offset")
            )
            return bases[index].as_strided(*geometry)
        if f"{prefix}_slice_dim" in kwargs:
            bounds = (kwargs.pop(f"{prefix}_slice_{part}") for part in ("dim", "start", "end"))
            return torch.ops.aten.slice.Tensor(bases[index], *bounds)
        return bases[index]

    for name in kernel.written:
        if name not in kernel.lists:
            kwargs[name] = view(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is None:
            kwargs[name] = None
        else:
            kwargs[name] = [view(f"_{name}_{index}") for index in range(length)]
    return (*_as_tuple(kernel.call(**kwargs)), *bases)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _copy(value: Any) -> Any:
    """A copy at the same offset and strides, since views of it are given in those terms."""
    if not isinstance(value, torch.Tensor):
        return value and [_copy(item) for item in value]
    last = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    length = value.storage_offset() + last + 1 if value.numel() else 0
    flat = value.as_strided((length,), (1,), 0).clone()
    return flat.as_strided(value.shape, value.stride(), value.storage_offset() if length else 0)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "higher_order.with_effects": with_effects,
    "higher_order.out_dtype": out_dtype,
    "higher_order.auto_functionalized": auto_functionalized,
    "higher_order.auto_functionalized_v2": auto_functionalized_v2,
}
