"""The process-wide switches that running or exporting a model can leave changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import Distribution

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: object, name: str) -> Switch:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


SWITCHES: tuple[Switch, ...] = (
    _attribute(Distribution, "_validate_args"),
    _attribute(torch.backends.cudnn, "enabled"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
    _attribute(torch.backends.mkldnn, "enabled"),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
)


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor was written in place. Writes through `.data` aren't counted."""
    return 0 if tensor.is_inference() else tensor._version
