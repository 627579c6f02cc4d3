"""Tensors to and from the NumPy arrays that ONNX Runtime and OpenVINO work on."""

from typing import Any

import ml_dtypes
import numpy as np
import torch


def to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().resolve_conj().contiguous()
    if tensor.is_complex():  # Neither has complex numbers, and a last axis of two stands for them.
        tensor = torch.view_as_real(tensor)
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()
