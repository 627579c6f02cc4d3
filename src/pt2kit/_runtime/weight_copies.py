"""Weights to and from tensors that the user holds. Each way is a copy, so programs never change."""

import numpy as np
import torch

from pt2kit._errors import InputError
from pt2kit._ir.weights import Weight
from pt2kit._runtime.inputs import from_numpy
from pt2kit._runtime.tensors import tensor_on, untyped_storage, weight_of


def copied_tensor(weight: Weight) -> torch.Tensor:
    """The values of a plain or live weight, on the CPU."""
    if isinstance(weight.live, torch.Tensor):
        return weight.live.detach().cpu().clone()
    shared = tensor_on(untyped_storage(weight.storage, torch.device("cpu")), weight)
    return shared.detach().clone(memory_format=torch.contiguous_format)


def copied_weight(name: str, value: object) -> Weight:
    """A tensor or array as a contiguous weight on the CPU."""
    if isinstance(value, np.ndarray):
        value = from_numpy(value)
    if not isinstance(value, torch.Tensor):
        raise InputError(f"the weight {name!r} must be a tensor, not a {type(value).__name__}")
    given = weight_of(value)
    if not given.is_plain or not given.has_data:
        raise InputError(
            f"the weight {name!r} must be a plain tensor that has values",
            "It can't be sparse, quantised, of a subclass, or on the meta device.",
        )
    with torch.inference_mode(False):
        return weight_of(value.detach().cpu().clone(memory_format=torch.contiguous_format))
