"""The private tables of nn.Module, and what its layers leave to their operators."""

from typing import Any

import torch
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


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def tensors_of(module: nn.Module, is_parameter: bool) -> dict[str, Any]:
    """The live table, which takes any name, and which `.to()` and `functional_call` update."""
    return module._parameters if is_parameter else module._buffers


def keep_out_of_state_dict(module: nn.Module, name: str) -> None:
    module._non_persistent_buffers_set.add(name)


def has_only_pre_hooks(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def plain_upkeep() -> dict[str, object]:
    """How nn.Module itself is copied, moved and loaded. Some layers add steps of their own."""
    names = ("__setattr__", "__getstate__", "__setstate__", "_apply", "_load_from_state_dict")
    return {name: getattr(nn.Module, name) for name in names}


def schema_defaults(target: str) -> dict[str, object]:
    """The default arguments of an ATen operator, with lists as tuples. A file leaves them out."""
    namespace, _, rest = target.partition(".")
    name, _, overload = rest.partition(".")
    if namespace != "aten":
        return {}
    try:
        schema = torch._C._get_schema(f"aten::{name}", "" if overload == "default" else overload)
    except (RuntimeError, TypeError):
        return {}
    defaults = {arg.name: arg.default_value for arg in schema.arguments if arg.has_default_value()}
    return {key: tuple(v) if isinstance(v, list) else v for key, v in defaults.items()}
