"""The affine quantisation operators that torchao defines, so that its exports run without it."""

from typing import Any

import torch

from pt2kit._torch.dispatcher import Kernel


def _blocks(tensor: torch.Tensor, block_size: list[int]) -> tuple[torch.Tensor, list[int]]:
    """The tensor with each axis split into (block, place in block), and the parameters' shape."""
    counts = [size // block for size, block in zip(tensor.shape, block_size, strict=True)]
    split = [n for pair in zip(counts, block_size, strict=True) for n in pair]
    return tensor.reshape(split), [n for count in counts for n in (count, 1)]


def _limits(dtype: torch.dtype, low: object, high: object) -> tuple[Any, Any]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min if low is None else low, info.max if high is None else high


def _choose_parameters(
    input: torch.Tensor,
    mapping_type: str,
    block_size: list[int],
    target_dtype: torch.dtype,
    quant_min: object = None,
    quant_max: object = None,
    eps: float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_point_dtype: torch.dtype | None = None,
    keepdim: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale and zero point, which map its range (with zero in it) to the integers."""
    low, high = _limits(target_dtype, quant_min, quant_max)
    floor = torch.finfo(input.dtype).smallest_normal if eps is None else eps
    blocks, shape = _blocks(input.detach(), block_size)
    inside = list(range(1, blocks.dim(), 2))
    least, most = blocks.amin(inside).clamp(max=0), blocks.amax(inside).clamp(min=0)
    if mapping_type == "ASYMMETRIC":
        scale = ((most - least) / float(high - low)).clamp(min=floor)
        zero = (low - (least / scale).round()).clamp(low, high).to(zero_point_dtype or torch.int32)
    else:
        if mapping_type == "SYMMETRIC":
            scale = torch.maximum(-least, most) / ((high - low) / 2)
        else:
            scale = torch.maximum(least / float(low), most / float(high))
        scale = scale.clamp(min=floor)
        zero = torch.full_like(scale, int((high + low + 1) / 2), dtype=zero_point_dtype)
    if not keepdim:  # An axis that is one whole block goes.
        kept = [n for n, block in zip(shape[::2], block_size, strict=True) if n > 1 or block == 1]
        scale, zero = scale.reshape(kept), zero.reshape(kept)
    return scale.to(scale_dtype or input.dtype), zero


def _quantize(
    input: torch.Tensor,
    block_size: list[int],
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    output_dtype: torch.dtype,
    quant_min: object = None,
    quant_max: object = None,
) -> torch.Tensor:
    blocks, shape = _blocks(input, block_size)
    levels = (blocks * (1.0 / scale.reshape(shape))).round()
    if zero_point is not None:
        levels = levels + zero_point.reshape(shape)
    low, high = _limits(output_dtype, quant_min, quant_max)
    return levels.clamp(low, high).reshape(input.shape).to(output_dtype)


def _dequantize(
    input: torch.Tensor,
    block_size: list[int],
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    input_dtype: torch.dtype,
    quant_min: object = None,
    quant_max: object = None,
    output_dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    levels, shape = _blocks(input.to(output_dtype), block_size)
    if zero_point is not None:
        levels = levels - zero_point.reshape(shape).to(output_dtype)
    return (levels * scale.reshape(shape)).reshape(input.shape).to(output_dtype)


# Their parameters have the operators' names, so arguments bind to them alike.
KERNELS = {
    "torchao.choose_qparams_affine.default": Kernel(_choose_parameters),
    "torchao.quantize_affine.default": Kernel(_quantize),
    "torchao.dequantize_affine.default": Kernel(_dequantize),
}
