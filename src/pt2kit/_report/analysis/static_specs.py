"""Specs from the file alone, completed with what its own tables leave out."""

import struct
from typing import Any

from msgspec import structs

from pt2kit._ir.graph import control
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS, is_in_place
from pt2kit._ir.graph.attention import head_count
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Target
from pt2kit._ir.sizes.constraints import Sizes
from pt2kit._ir.spec import ITEM_SIZES, Quantization, Spec, contiguous_strides, is_inexact

_FORMATS = {
    "float32": "f",
    "float64": "d",
    "float16": "e",
    "int64": "q",
    "int32": "i",
    "int8": "b",
    "uint8": "B",
}
_SCHEMES = {
    "per_tensor": "per_tensor_affine",
    "per_channel": "per_channel_affine",
    "per_token": "per_token_affine",
    "per_channel_group": "per_block_affine",
    "affine": "per_block_affine",
}
_MOST_PARAMETERS = 1 << 20


def static_spec(program: Program, target: Target, sizes: Sizes) -> Spec:
    flow = program.flow
    spec = flow.spec(target.value).at(sizes)
    if spec.kind != "tensor":
        return spec
    if target.kind == "fused":
        query, key = (flow.spec(name).at(sizes) for name in flow.steps[target.time].reads[:2])
        return _reshaped(query, (*query.shape[:-1], *key.shape[-2:-1]))
    if target.kind == "softmax" and (heads := head_count(flow, target.value)) and spec.numel:
        spec = _reshaped(spec, (spec.sizes[0] // heads, heads, *spec.shape[1:]))
    return structs.replace(spec, requires_grad=target.value in _requiring_grad(program))


def _reshaped(spec: Spec, shape: tuple[Any, ...]) -> Spec:
    known = all(type(size) is int for size in shape)
    stride = contiguous_strides(shape) if known else ()
    return structs.replace(spec, shape=shape, stride=stride, storage_offset=0, requires_grad=False)


def _requiring_grad(program: Program) -> set[str]:
    """Export traces without autograd, so a file has the flag only on its inputs and weights."""

    def find() -> set[str]:
        flow = program.flow
        found = {n for n, v in flow.values.items() if v.step is None and flow.spec(n).requires_grad}
        for step in flow.steps:
            if not found.isdisjoint(_differentiable_reads(step)):
                found.update(name for name in step.defines if is_inexact(flow.spec(name).dtype))
        return found

    return program.memo("requiring grad", find)


def _differentiable_reads(step: Step) -> tuple[str, ...]:
    op = step.node.op
    if op.startswith(("new_", "detach")) or op.endswith("_like"):
        return ()
    blocks = (scope.node for scope in step.scope.lineage() if scope.node)
    enabled = next((n.operands[0] for n in blocks if n.target == control.GRAD_BLOCK), True)
    if op in VIEWS or op in PASS_THROUGH or (is_in_place(step.node) and not enabled):
        return step.reads[:1] if enabled or op not in ("to", "type_as") else ()
    return step.reads if enabled else ()


def quantizations(program: Program) -> dict[str, Quantization]:
    """The parameters of the values on the integer side, and the result, of (de)quantise nodes."""

    def find() -> dict[str, Quantization]:
        found: dict[str, Quantization] = {}
        for step in program.flow.steps:
            direction, _, kind = step.node.op.partition("quantize_")
            if kind in _SCHEMES and direction in ("", "de") and step.reads:
                scale, zero_point = (
                    _numbers(
                        program, step, step.node.argument(name, step.node.argument(name + "s"))
                    )
                    for name in ("scale", "zero_point")
                )
                parameters = Quantization(
                    _SCHEMES[kind], scale, zero_point, step.node.argument("axis")
                )
                values = (*step.defines, *step.reads[: direction == "de"])
                found |= dict.fromkeys(values, parameters)
        return found

    return program.memo("quantizations", find)


def _numbers(program: Program, step: Step, operand: Operand) -> float | tuple[float, ...] | None:
    """A literal, or the values of a weight. None for what is computed at run time."""
    if isinstance(operand, int | float):
        return operand
    weight = program.weights.get(program.weight_inputs.get(step.value(operand) or "", ""))
    if weight is None or not weight.is_plain or not weight.has_data:
        return None
    spec = weight.spec
    count = spec.numel or 0
    if (
        spec.dtype not in _FORMATS
        or spec.memory_format != "contiguous"
        or not 0 < count <= _MOST_PARAMETERS
    ):
        return None
    offset = spec.offset * ITEM_SIZES[spec.dtype]
    values = struct.unpack_from(f"<{count}{_FORMATS[spec.dtype]}", weight.storage.view(), offset)
    return values if spec.shape else values[0]
