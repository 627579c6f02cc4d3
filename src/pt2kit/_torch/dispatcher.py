"""Registered operators, found by their whole name and never by walking attributes."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

_C: Any = torch._C
# Tracing emits these, though only TorchScript registers them.
_SCRIPT_ONLY = ("aten::sym_size", "aten::sym_stride", "aten::is_non_overlapping_and_dense")
_IN_NN = ("linear", "gelu", "silu", "silu_")
_METHODS = ("view", "add_", "sub_", "mul_", "div_", "pow_", "contiguous", "expand")
_BOUND = frozenset(
    """linear gelu silu view add_.Tensor mul_.Tensor contiguous expand add.Tensor sub.Tensor
    mul.Tensor div.Tensor neg relu relu_ tanh sigmoid exp sin cos rsqrt pow.Tensor_Scalar mm bmm
    addmm matmul layer_norm batch_norm softmax.int dropout reshape transpose.int permute unsqueeze
    select.int sub_.Tensor div_.Tensor pow_.Scalar neg_ tanh_ sigmoid_ exp_ rsqrt_ silu_""".split()
)


class Kernel(Struct, frozen=True):
    """An operator's callable, with the facts of its schema that running needs."""

    call: Callable[..., Any]
    parameters: tuple[str, ...] = ()  # those that may be passed by position
    written: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()  # the written parameters that are lists
    is_random: bool = False
    binding: Callable[..., Any] | None = None  # a faster way in, for positional arguments
    name: str = ""
    is_pointwise: bool = False


_FOUND: dict[tuple[str, str, str], Kernel] = {}


def find_kernel(namespace: str, name: str, overload: str) -> Kernel | None:
    key = (namespace, name, overload)
    if namespace == "aten" and key in _FOUND:  # Other namespaces can be defined anew.
        return _FOUND[key]
    if namespace == "quantized_decomposed":
        _register_quantized_decomposed()
    qualified, overload = f"{namespace}::{name}", "" if overload == "default" else overload
    try:
        if qualified not in _SCRIPT_ONLY:
            _C._dispatch_find_schema_or_throw(qualified, overload)
        call, _, tags = _C._get_operation_overload(qualified, overload)
        arguments = _C._get_schema(qualified, overload).arguments
    except (RuntimeError, TypeError):
        return None
    written = [arg for arg in arguments if arg.alias_info and arg.alias_info.is_write]
    _FOUND[key] = Kernel(
        call=call,
        parameters=tuple(arg.name for arg in arguments if not arg.kwarg_only),
        written=tuple(arg.name for arg in written),
        lists=tuple(arg.name for arg in written if "List" in str(arg.type)),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        binding=_binding(name, overload) if namespace == "aten" else None,
        name=f"{qualified}.{overload}" if overload else qualified,
        is_pointwise=torch.Tag.pointwise in tags,
    )
    return _FOUND[key]


def _binding(name: str, overload: str) -> Callable[..., object] | None:
    """Torch's own Python function, where it takes the operator's arguments and calls just that."""
    if (name, overload) == ("sym_size", "int"):
        return torch.Tensor.size  # vmap has no rule for the operator.
    if (f"{name}.{overload}" if overload else name) not in _BOUND:
        return None
    home: object = torch
    if name in _IN_NN:
        home = _C._nn
    elif name in _METHODS:
        home = _C.TensorBase
    found: Callable[..., Any] = getattr(home, name)
    return found


def _register_quantized_decomposed() -> None:
    """These are torch's own, but it defines them only when this module is imported."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401


def transform_function(name: str) -> Callable[..., object] | None:
    """A function that `vmap` or `jvp` leaves in a graph, if this torch has it."""
    from torch._functorch import predispatch

    function: Callable[..., Any] | None = vars(predispatch).get(name)
    return function


def call_with_out_dtype(kernel: Kernel, dtype: torch.dtype, *args: object) -> object:
    """Call a kernel that accumulates in `dtype`, as the `out_dtype` operator does."""
    from torch._higher_order_ops.out_dtype import out_dtype_dense

    # A GPU has a kernel for integer products that torch uses only if it recognises the operator.
    operator: Any = torch.ops.aten.mm.default if kernel.name == "aten::mm" else kernel.call
    return out_dtype_dense(operator, dtype, *args)


def call_method(
    script_object: torch.ScriptObject, method: str, *args: object, **kwargs: object
) -> object:
    """Call a method that a TorchBind class declares."""
    return script_object._get_method(method)(*args, **kwargs)


def load_script_object(data: bytes) -> object:
    return _C._pickle_load_obj(data)


def save_script_object(value: object) -> bytes:
    return bytes(_C._pickle_save(value))
