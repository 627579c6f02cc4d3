"""Finds out what an operator does with an axis, by running it on made-up tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pt2kit._runtime.metrics import Tolerance
from pt2kit._runtime.metrics import measure
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Device
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.graph.nodes import TorchEnum
from pt2kit._ir.graph.nodes import map_leaves
from pt2kit._ir.spec import Spec
from pt2kit._runtime.axes.part_runtime_axes_position import Position
from pt2kit._runtime.axes.rules import Effect
from pt2kit._runtime.executor.machine import KERNEL_ERRORS
from pt2kit._runtime.executor.operators import bind
from pt2kit._runtime.tensors import torch_constant
from pt2kit._torch.dispatcher import Kernel
from pt2kit._torch.pytree import tree_leaves

Outcome = tuple[Position | None, Effect]


def joined(parts: list[torch.Tensor], position: Position) -> torch.Tensor:
    """The tensors side by side along the followed axis."""
    axis = position.axis
    split = [part.unflatten(axis, (position.outer, -1)) for part in parts]
    return torch.cat(split, axis + 1).flatten(axis, axis + 1)


def try_out(
    step: Step,
    kernel: Kernel,
    spec_of: Callable[[str], Spec],
    positions: Mapping[str, Position],
    span: int,
) -> list[Outcome] | None:
    """What becomes of the operands' `positions` in each result. None if the trial won't run.

    The operator runs on two sets of operands, and then on both side by side. The slices stay apart
    if that gives the two results side by side.
    """
    generator = torch.Generator().manual_seed(0)

    def made_up(name: str, scale: int) -> Any:
        spec = spec_of(name)
        if spec.kind != "tensor":
            return spec.value
        if "float" in spec.dtype or "complex" in spec.dtype:
            values = torch.randn(spec.sizes, generator=generator, device="cpu") * scale
        else:  # 0 and 1 suit nearly any index or mask.
            values = torch.randint(0, 2, spec.sizes, generator=generator, device="cpu")
        return values.to(torch_constant(spec.dtype))

    try:
        first = {name: made_up(name, 1) for name in step.reads}
        second = first | {name: made_up(name, 3) for name in positions}
        both = first | {n: joined([first[n], second[n]], at) for n, at in positions.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            runs = [_results(step, kernel, operands) for operands in (first, second, both)]
        outcomes = [_outcome(a, b, both, span) for a, b, both in zip(*runs, strict=True)]
    except KERNEL_ERRORS:
        return None
    return outcomes if len(outcomes) == len(step.defines) else None


def _results(step: Step, kernel: Kernel, values: Mapping[str, Any]) -> list[Any]:
    def real(operand: Operand) -> Any:
        if type(operand) is Ref:
            value = values[step.scope.names[operand.name]]
            return value.clone() if isinstance(value, torch.Tensor) else value
        if type(operand) is TorchEnum:
            return torch_constant(operand.name)
        return torch.device("cpu") if type(operand) is Device else operand

    args, kwargs = bind(step.node, kernel)
    return tree_leaves(kernel.call(*map_leaves(tuple(args), real), **map_leaves(kwargs, real)))


def _outcome(first: Any, second: Any, both: Any, span: int) -> Outcome:
    if not isinstance(both, torch.Tensor) or first.shape != second.shape:
        return None, Effect.MIXED
    grown = [axis for axis, size in enumerate(first.shape) if both.shape[axis] != size]
    if len(grown) != 1 or both.shape[grown[0]] != 2 * first.shape[grown[0]]:
        return None, Effect.MIXED
    (axis,) = grown
    others, remainder = divmod(first.shape[axis], span)
    if remainder:
        return Position(axis), Effect.MIXED
    for position in (Position(axis, inner=others), Position(axis, outer=others)):
        if _are_close(joined([first, second], position), both):
            # Two results that are alike would fit even if the slices mixed.
            return position, Effect.UNSURE if _are_close(first, second) else Effect.APART
    return Position(axis, inner=others), Effect.MIXED


def _are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return measure(a, b, Tolerance()).ok
