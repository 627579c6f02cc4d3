"""Made-up inputs that are valid for the graph."""

from typing import Any

import torch

from pt2kit._errors import InputError
from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints, Dims, Sizes
from pt2kit._ir.spec import Spec, is_inexact
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._runtime.masks import padding_masks
from pt2kit._runtime.tensors import torch_constant

_KEEPS_VALUES = (
    PASS_THROUGH | VIEWS | {"clone", "_to_copy", "cat", "repeat", "stack", "flip", "roll"}
)
_MOST_ELEMENTS = 2**32


def seeded_inputs(program: Program, seed: int = 0, dims: Dims | None = None) -> list[Any]:
    """Flat inputs. Floats are normal, masks hide nothing, and integers stay within `_bounds`."""
    constraints = Constraints.of(program)
    sizes = constraints.solve(dims)
    generator = torch.Generator().manual_seed(seed)
    inputs = []
    for (name, value), spec in zip(
        program.user_inputs.items(), constraints.specs_at(sizes), strict=True
    ):
        if spec.kind == "object" or (spec.numel or 0) > _MOST_ELEMENTS:
            raise InputError(f"can't make up the input {name!r} ({spec})", "Give it with --input.")
        if spec.kind != "tensor" or not isinstance(value, Ref):
            inputs.append(spec.value)
            continue
        if mask := padding_masks(program).get(name):
            data = mask.values(torch.ones(spec.sizes, dtype=torch.bool), torch_constant(spec.dtype))
        elif is_inexact(spec.dtype):
            data = torch.randn(spec.sizes, generator=generator)
        elif spec.dtype == "bool":
            data = torch.randint(0, 2, spec.sizes, generator=generator)
        else:
            low, high = _bounds(program, value.name, sizes, spec)
            data = torch.randint(low, high + 1, spec.sizes, generator=generator)
        inputs.append(data.to(torch_constant(spec.dtype)))
    return inputs


def example_inputs(program: Program) -> list[Any]:
    """The archive's samples, or else seeded inputs."""
    return sample_inputs(program) or seeded_inputs(program)


def _bounds(program: Program, value: str, sizes: Sizes, spec: Spec) -> tuple[int, int]:
    """The range of values that an integer input may hold.

    It is followed through views and added constants to each place where it indexes an axis or is
    read as a number, and must suit them all. With no such place it is 1, which suits a length
    and a count alike.
    """
    flow = program.flow
    lows, highs = [], []
    pending, seen = [(value, 0)], {value}
    while pending:
        name, shift = pending.pop()
        for step in flow.users[name]:
            op, other = step.node.op, step.node.argument("other")
            if (limit := _index_limit(step, name, sizes)) is not None:
                lows.append(max(0, -shift))
                highs.append(limit - 1 - shift)
            elif op in ("item", "_local_scalar_dense") and step.defines:
                low, high = _scalar_range(program, step.defines[0])
                lows.append(low - shift)
                highs.append(high - shift)
            elif op in _KEEPS_VALUES or (op in ("add", "sub") and type(other) is int):
                offset = 0
                if op not in _KEEPS_VALUES:
                    offset = other if op == "add" else -other
                pending += [(made, shift + offset) for made in step.defines if made not in seen]
                seen.update(step.defines)
    if not highs:
        return (0, 255) if spec.dtype == "uint8" and len(spec.shape) > 2 else (1, 1)
    largest = {"bool": 1, "int8": 127, "uint8": 255, "int16": 32767}.get(spec.dtype, 2**31 - 1)
    return max(lows), max(max(lows), min(*highs, largest))


def _index_limit(step: Step, name: str, sizes: Sizes) -> int | None:
    """The size of the axis that the value indexes in this step, if it indexes one."""
    node = step.node
    if node.op == "one_hot":
        classes = node.argument("num_classes")
        return classes if type(classes) is int and classes > 0 else None
    table, indices = node.argument("self", node.argument("weight")), node.argument("indices")
    if "embedding" in node.op and step.value(indices) == name:
        table, axis = node.argument("weight"), 0
    elif type(indices) is tuple and name in map(step.value, indices):
        axis = [step.value(index) for index in indices].index(name)
    elif step.value(node.argument("index")) == name:
        axis = node.argument("dim", 0)
    elif step.value(node.argument("target")) == name and "loss" in node.op:
        axis = 1 if len(step.scope.graph.spec_of(table).shape) > 1 else 0
    else:
        return None
    shape = step.scope.graph.spec_of(table).at(sizes).shape
    size = shape[axis] if type(axis) is int and -len(shape) <= axis < len(shape) else None
    return size if type(size) is int else None


def _scalar_range(program: Program, value: str) -> tuple[int, int]:
    """A small number inside the range that the graph asserts for a value read from a tensor."""
    symbol = str(program.flow.spec(value).value)
    for key, (low, high) in program.ranges.items():
        if str(expressions.parse(key)) == symbol:
            number = max(1, low or 1) if high is None else min(max(1, low or 1), high)
            return number, number
    return 1, 1
