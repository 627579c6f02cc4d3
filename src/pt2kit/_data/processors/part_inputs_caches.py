"""The cache with which a language model starts a text."""

import torch

from pt2kit._errors import InputError
from pt2kit._ir.program import Port
from pt2kit._runtime.tensors import torch_constant

CACHE_RANK = 4  # batch, heads, tokens, width


def empty_cache(port: Port) -> torch.Tensor:
    rows, heads, length, width = port.spec.shape
    if isinstance(length, int) or not isinstance(heads, int) or not isinstance(width, int):
        raise InputError(
            f"can't start {port.name!r} as an empty cache",
            "Export it with a dynamic length on axis 2, or use `pt2 export --cache`.",
        )
    shape = (rows if isinstance(rows, int) else 1, heads, 0, width)
    return torch.zeros(shape, dtype=torch_constant(str(port.spec.dtype)))
