"""NumPy arrays, which serve wherever an artefact runs without torch. This imports no torch."""

import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pt2kit._errors import InputError
from pt2kit._ir.spec import ITEM_SIZES

Array: TypeAlias = NDArray[Any]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    """Whether it is an array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """By its name in torch. NumPy itself would also take a description of a record."""
    if name not in ITEM_SIZES or name == "complex32":
        raise InputError(f"NumPy has no dtype {name[:40]!r}")
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes  # That takes as long as loading a small model does.

    kind: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(kind)


def to_array(value: Any) -> Array:
    """A tensor's values, which share its memory where they can."""
    if not is_tensor(value):
        return np.asarray(value)
    import torch

    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16")))
    return np.asarray(tensor.numpy())


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
