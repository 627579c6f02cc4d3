"""Floating-point operations per step.

As in `torch.utils.flop_counter`, only the multiply-adds of products, convolutions and attention
count, at two operations each.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable

from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Flow, Scope, Step
from pt2kit._ir.graph.nodes import Node, Operand, refs
from pt2kit._ir.sizes.constraints import Sizes

Shape = tuple[int, ...]
ShapeOf = Callable[[Operand], Shape]

# These move, make or check data, and do no arithmetic.
_FREE = (
    PASS_THROUGH
    | VIEWS
    | frozenset(
        """clone copy _to_copy lift_fresh_copy cat stack repeat embedding index index_select gather
    index_put slice_scatter select_scatter scatter flip roll pad constant_pad_nd fill item
    arange zeros ones full empty scalar_tensor zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty _local_scalar_dense""".split()
    )
)
_LEFT_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "mv", "dot", "_int_mm", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}
_CONVOLUTION = re.compile(r"_?convolution|conv(_transpose)?[123]d")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_COST_OF_AN_ELEMENT = 50


class _UnknownSize(Exception):
    pass


def step_flops(flow: Flow, sizes: Sizes) -> list[int | None]:
    """Each step's count, or None if there is no formula for it or a size depends on data.

    Only the costlier branch of a `cond` counts, and a `while_loop` counts for one turn.
    """
    flops = [_flops(step, sizes) for step in flow.steps]
    for step in flow.steps:
        if step.control and step.control.kind != "block":
            groups = [_indices(body) for body in step.bodies]
            totals = [sum(flops[index] or 0 for index in group) for group in groups]
            for position, group in enumerate(groups):
                times = _turns(step, sizes)
                if step.control.kind == "branch":
                    times = position == totals.index(max(totals))
                for index in group:
                    flops[index] = (count := flops[index]) and count * times
    return flops


class Workload:
    """A rough cost of one run at any sizes, quick enough to search with.

    It is the operations, plus some for each element that is written, since memory takes time too.
    Layers repeat, so steps of one operator on the same shapes are worked out once.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        firsts: dict[Hashable, Step] = {}
        self._counts: Counter[Step] = Counter()
        for step in flow.steps:
            if step.node.op not in VIEWS and step.defines:
                shapes = (flow.spec(name).shape for name in (*step.reads, *step.defines))
                self._counts[firsts.setdefault((step.node.target, *shapes), step)] += 1

    def at(self, sizes: Sizes) -> int:
        total = 0
        for step, count in self._counts.items():
            elements = sum(self._flow.spec(name).at(sizes).numel or 0 for name in step.defines)
            total += count * ((_flops(step, sizes) or 0) + _COST_OF_AN_ELEMENT * elements)
        return total


def _indices(scope: Scope) -> list[int]:
    inner = (index for step in scope.steps for body in step.bodies for index in _indices(body))
    return [*(step.index for step in scope.steps), *inner]


def _turns(step: Step, sizes: Sizes) -> int:
    sliced = step.control.sliced if step.control else ()
    shape = step.scope.graph.spec_of(sliced[0]).at(sizes).shape if sliced else ()
    return shape[0] if shape and type(shape[0]) is int else 1


def _flops(step: Step, sizes: Sizes) -> int | None:
    node = step.node
    if node.op.rstrip("_") in _FREE or not any(ref.kind == "tensor" for ref in refs(node.results)):
        return 0

    def shape_of(operand: Operand) -> Shape:
        spec = step.scope.graph.spec_of(operand).at(sizes)
        if spec.kind != "tensor" or spec.numel is None:
            raise _UnknownSize
        return spec.sizes

    try:
        count = _multiply_adds(node, shape_of) if node.target.startswith("aten.") else None
    except (_UnknownSize, LookupError, TypeError, ZeroDivisionError):
        return None
    if step.control:
        return 0
    return None if count is None else 2 * count


def _multiply_adds(node: Node, shape_of: ShapeOf) -> int | None:
    """The count for a product, convolution, attention or RNN, or None for any other node.

    Most are the elements of one tensor, times the length of the sum that each takes part in.
    """
    op, operands = node.op.rstrip("_"), node.operands
    if op in _LEFT_OPERAND:
        return math.prod(shape_of(node.results[0])) * shape_of(operands[_LEFT_OPERAND[op]])[-1]
    if _CONVOLUTION.fullmatch(op):
        transposed = "transpose" in op or node.argument("transposed")
        visited = shape_of(operands[0] if transposed else node.results[0])
        return math.prod(visited) * math.prod(shape_of(operands[1])[1:])
    if op == "convolution_backward":
        visited = shape_of(operands[1 if node.argument("transposed") else 0])
        passes: int = sum(node.argument("output_mask")[:2])
        return passes * math.prod(visited) * math.prod(shape_of(operands[2])[1:])
    if "scaled_dot_product" in op and "backward" not in op:
        query, key, value = map(shape_of, operands[:3])
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if op == "einsum":
        return _einsum(operands[0], [shape_of(operand) for operand in operands[1]])
    if op in _RECURRENT or op.removesuffix("_cell") in _RECURRENT:
        weights = map(shape_of, refs(operands[2:]))
        rows = math.prod(shape_of(operands[0])[:-1])
        return rows * sum(math.prod(shape) for shape in weights if len(shape) == 2)
    return None


def _einsum(equation: object, shapes: list[Shape]) -> int | None:
    """For two operands, one multiply-add for each combination of indices."""
    if len(shapes) != 2 or not isinstance(equation, str):
        return None
    extents: dict[object, int] = {}
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    for term, shape in zip(terms, shapes, strict=False):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        for label, size in zip(labels, shape, strict=False):
            extents[label] = max(extents.get(label, 0), size)
    return math.prod(extents.values())
