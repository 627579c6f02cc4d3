"""Tensors to and from the IR's specs and weights, and the device that they go to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError, RunError, first_line
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Quantization, Spec
from pt2kit._ir.weights import BytesStorage, Role, Storage, Weight
from pt2kit._torch.memory import LiveStorage, is_fake, with_sign_bits, wrap_bytes


def torch_constant(name: str) -> Any:
    """A dtype, layout or memory format. The name is always from one of our own tables."""
    if not hasattr(torch, name):
        raise RunError(f"this torch ({torch.__version__}) has no {name}", "Upgrade torch.")
    return getattr(torch, name)


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def choose_device(program: Program, device: DeviceLike) -> torch.device:
    """The requested device. By default the program's own, or the CPU if that is absent."""
    name = program.home_device if device is None else device
    if name == "cpu":
        return torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        if device is None:
            return torch.device("cpu")
        raise InputError(
            f"can't use the device {str(device)!r}: {first_line(error)}",
            "Use 'cpu' on this machine.",
        ) from None


def retarget(recorded: str, home: str, target: torch.device) -> torch.device:
    """What a GPU program keeps on the CPU on purpose (sequence lengths, say) stays there."""
    return torch.device("cpu") if recorded == "cpu" and home != "cpu" else target


def spec_of(value: object) -> Spec:
    if not isinstance(value, torch.Tensor):
        return Spec.of_literal(value) if is_literal(value) else Spec(kind="object")
    strided = value.layout is torch.strided
    return Spec(
        shape=tuple(value.shape),
        dtype=short_name(value.dtype),
        stride=value.stride() if strided else (),
        storage_offset=value.storage_offset() if strided else 0,  # type: ignore[arg-type]
        device=str(value.device),
        requires_grad=value.requires_grad,
        layout=short_name(value.layout),
        quantization=_quantization(value) if value.is_quantized else None,
    )


def is_literal(value: object) -> bool:
    return value is None or isinstance(value, int | float | str)


def _quantization(tensor: torch.Tensor) -> Quantization:
    scheme = short_name(tensor.qscheme())
    if "per_tensor" in scheme:
        return Quantization(scheme, tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    axis = tensor.q_per_channel_axis()
    return Quantization(scheme, tuple(scales.tolist()), tuple(zero_points.tolist()), axis)


def weight_of(value: object, role: Role = Role.USER_INPUT, persistent: bool = True) -> Weight:
    """A live tensor or object as a weight, without a copy."""
    spec = spec_of(value)
    if not isinstance(value, torch.Tensor):
        return Weight(spec, BytesStorage(), role, persistent, live=value)
    if value.is_meta or is_fake(value):
        return Weight(spec, BytesStorage(), role, persistent)
    plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if not plain or spec.layout != "strided" or spec.quantization:
        return Weight(spec, BytesStorage(), role, persistent, live=value)
    storage = LiveStorage(value.untyped_storage())
    return Weight(
        spec=spec,
        storage=storage,
        role=role,
        persistent=persistent,
        pickled=None,
        parts={},
        conjugate=value.is_conj(),
        negative=value.is_neg(),
    )


def sample_of(value: object) -> object:
    """A live input as the IR holds a sample input."""
    return value if is_literal(value) else weight_of(value)


def untyped_storage(storage: Storage, device: torch.device) -> torch.UntypedStorage:
    """The storage on the device. It isn't a copy unless it has to be, so don't write to it."""
    untyped = storage.untyped if isinstance(storage, LiveStorage) else wrap_bytes(storage.view())
    if untyped.device == device:
        return untyped
    as_bytes = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return as_bytes.to(device).untyped_storage()


def tensor_on(untyped: torch.UntypedStorage, weight: Weight) -> torch.Tensor:
    spec = weight.spec
    tensor = torch.empty(0, dtype=torch_constant(spec.dtype), device=untyped.device)
    tensor.set_(untyped, 0 if 0 in spec.shape else spec.offset, spec.sizes, spec.strides)
    with_sign_bits(tensor, weight.conjugate, weight.negative)
    return tensor.requires_grad_() if spec.requires_grad and is_inexact(tensor) else tensor


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def overlaps(tensor: torch.Tensor) -> bool:
    """Whether it is broadcast, so that one write would hit several elements."""
    if tensor.layout is not torch.strided:
        return False
    return any(
        step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that later views can treat as they would the original. Gradients pass through it."""
    if tensor.layout is not torch.strided or tensor.is_contiguous() or overlaps(tensor):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def in_order_of(strides: Sequence[int], tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its axes in the memory order that these strides have. It may be itself."""
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    if tensor.permute(order).is_contiguous():
        return tensor
    back = [order.index(axis) for axis in range(tensor.dim())]
    return tensor.permute(order).contiguous().permute(back)


def copy_of(weight: Weight) -> Any:
    """A tensor that the caller owns, on the CPU."""
    if weight.live is not None:
        return weight.live
    untyped = untyped_storage(weight.storage, torch.device("cpu"))
    return tensor_on(untyped.clone(), weight).detach()


def from_numpy(array: np.ndarray | np.generic) -> torch.Tensor:
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise InputError(f"a NumPy array of {array.dtype} can't be a tensor", "Give numbers.")
    # Torch takes neither another byte order nor negative strides, and may write to its input.
    own = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(own.view(np.int16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(own)
    except TypeError:
        raise InputError(
            f"torch has no dtype for NumPy's {array.dtype}", "Cast the array."
        ) from None


# Weights go to and from the tensors that the user holds as copies, so programs never change.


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
