"""The private tables of nn.Module."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _registry


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    return any(getattr(_registry, f"_global_{name}") for name in names)


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def tensors_of(module: nn.Module, is_parameter: bool) -> dict[str, Any]:
    """The live table, which takes any name, and which `.to()` and `functional_call` update."""
    return module._parameters if is_parameter else module._buffers


def keep_out_of_state_dict(module: nn.Module, name: str) -> None:
    module._non_persistent_buffers_set.add(name)
