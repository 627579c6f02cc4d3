"""Shrinks a tensor before it is written. Tensors here have their batch first."""

import re
from collections.abc import Mapping

import torch
from msgspec import Struct

from pt2kit._data.datasets.rows import SettingError
from pt2kit._errors import Error, InputError
from pt2kit._ir.spec import shape_text
from pt2kit._runtime.masks import Mask
from pt2kit._runtime.tensors import short_name

_POOL = re.compile(r"(mean|max|first|last)(?::(-?\d{1,3}(?:,-?\d{1,3})*))?")
DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_MARKS = {
    "keeps": "1 for a token and 0 for padding",
    "pads": "0 for a token and 1 for padding",
    "additive": "0 for a token and a very negative number for padding",
}


class Pool(Struct, frozen=True):
    """With no `axes`, it pools over the tokens."""

    how: str
    axes: tuple[int, ...]


def parse_pool(text: object) -> Pool:
    match = _POOL.fullmatch(text.replace(" ", "")) if isinstance(text, str) else None
    if match is None:
        raise SettingError(
            f"can't read the pooling {text!r}",
            "Give mean, max, first or last for the tokens, axes as in 'mean:2,3', or a function.",
        )
    return Pool(match[1], tuple(map(int, match[2].split(","))) if match[2] else ())


def checked_axes(axes: tuple[int, ...], address: str, tensor: torch.Tensor, batch: int) -> set[int]:
    rank = tensor.dim()
    for axis in axes:
        if not -rank <= axis < rank or axis % rank == batch:
            fault = "is its batch axis" if -rank <= axis < rank else "doesn't exist"
            raise SettingError(
                f"axis {axis} of {address!r}, {shape_text(tensor.shape)}, {fault}",
                "Axes count as `pt2 capture` shows them. Give others, or skip this address.",
            )
    return {axis % rank for axis in axes}


def real_tokens(mask: Mask, values: object) -> torch.Tensor:
    """`[batch, tokens]`, False at padding."""
    if not isinstance(values, torch.Tensor) or values.dim() < 2 or not mask.fits(values):
        marks = _MARKS[mask.polarity]
        raise InputError(
            f"the mask {mask.name!r} must be [batch, tokens], with {marks}",
            "Name another with --mask (mask= in Python), or '' for none.",
        )
    real: torch.Tensor = mask.tokens(values)
    if not real.any(1).all():
        raise InputError(f"the mask {mask.name!r} marks every token as padding")
    return real


def spread(masks: Mapping[int, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """True where no axis is at padding, in a shape that broadcasts. `masks` go by their axis."""
    real = torch.ones([1] * tensor.dim(), dtype=torch.bool, device=tensor.device)
    for axis, mask in masks.items():
        if tensor.shape[axis] != mask.shape[1]:
            raise InputError(f"the mask has {mask.shape[1]} tokens, not {tensor.shape[axis]}")
        shape = [size if a in (0, axis) else 1 for a, size in enumerate(tensor.shape)]
        real = real & mask.to(tensor.device).reshape(shape)
    return real


def pooled(
    tensor: torch.Tensor, how: str, axes: tuple[int, ...], masks: Mapping[int, torch.Tensor]
) -> torch.Tensor:
    """`masks` has the real tokens of each axis that may have padding."""
    masks = {axis: mask for axis, mask in masks.items() if axis in axes}
    real = spread(masks, tensor) if masks else None
    if not all(tensor.shape[axis] for axis in axes):
        raise InputError(f"there is nothing to pool in {shape_text(tensor.shape)}")
    if how == "mean":
        tensor = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()
        if real is None:
            return tensor.mean(axes)
        if axes == (1,) and tensor.dtype == torch.float32 and tensor.is_cpu:
            # One pass and no copy. But 0 * NaN is NaN, and then padding must be cut out instead.
            weights = real.flatten(1).float()
            sums = torch.einsum("bt,bt...->b...", weights, tensor)
            if sums.isfinite().all():
                return sums / real.sum(1)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        counts = real.expand([n if a in axes else -1 for a, n in enumerate(tensor.shape)]).sum(axes)
        return (tensor.where(real, 0).sum(axes, dtype=wide) / counts).to(tensor.dtype)
    if how == "max":
        if real is not None:
            tensor = tensor.where(real, -torch.inf if tensor.is_floating_point() else tensor.min())
        return tensor.amax(axes)
    for axis in sorted(axes, reverse=True):
        if axis not in masks:
            tensor = tensor.select(axis, 0 if how == "first" else -1)
        else:
            flags = masks[axis].to(tensor.device).int()
            place = flags.argmax(1) if how == "first" else flags.cumsum(1).argmax(1)
            tensor = tensor.movedim(axis, 1)[torch.arange(len(place), device=place.device), place]
    return tensor


def narrowed(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Floats in the store's dtype, which must hold their range."""
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    top = float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0
    if top > torch.finfo(dtype).max:
        # Not the sample's fault: skipping such samples would bias the store.
        raise Error(
            f"{name!r} reaches {top:.4g}, which {short_name(dtype)} can't hold",
            "Record to a new folder with bfloat16, which has float32's range.",
        )
    return tensor.to(dtype)
